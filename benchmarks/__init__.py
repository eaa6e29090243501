"""The commands behind the manual's figures."""
