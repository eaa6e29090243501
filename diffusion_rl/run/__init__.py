"""Wires configs to objects: the only layer that knows all the others."""
