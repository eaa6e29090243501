"""Text encoders, and the conditioners on them."""
