"""Prompts and images, in an order that the seed alone decides."""
