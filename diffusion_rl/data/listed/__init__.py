"""Data sets whose examples can all be listed: folders, pairs and drawn shapes."""
