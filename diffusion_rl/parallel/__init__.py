"""Processes, placement and precision."""
