"""The steering page: its server, what that shares with the worker, and the worker, which owns the model."""
