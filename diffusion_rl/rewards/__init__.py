"""Rewards: images in [0, 1] and prompts in, one number an image out."""
