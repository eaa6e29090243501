"""Nested lists and dicts of tensors and plain values, as JSON and a flat dict of tensors."""

from typing import Any

from torch import Tensor


def split(node: Any, tensors: dict[str, Tensor]) -> Any:
    """`node` as JSON, with each tensor moved to `tensors` and {"$tensor": its key} in its place."""
    if isinstance(node, Tensor):
        key = str(len(tensors))
        tensors[key] = node
        return {"$tensor": key}
    if isinstance(node, dict):
        return {name: split(value, tensors) for name, value in node.items()}
    return [split(item, tensors) for item in node] if isinstance(node, list | tuple) else node


def join(node: Any, tensors: dict[str, Tensor]) -> Any:
    """The inverse of `split`, with lists for tuples."""
    if isinstance(node, list):
        return [join(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    if "$tensor" in node:
        return tensors[node["$tensor"]]
    return {name: join(value, tensors) for name, value in node.items()}
