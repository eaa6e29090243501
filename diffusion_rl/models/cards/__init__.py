"""What an export says of itself: its model card, and the metadata of its kohya file."""
