"""The `ratings` reward: what a person clicks on a local page."""
