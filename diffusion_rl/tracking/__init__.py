"""Where progress is shown."""
