"""Judging a model: fixed seeds, their scores, and the choice of the best step."""
