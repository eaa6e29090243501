"""Pretrained vision models, which rewards, metrics and cascades use."""
