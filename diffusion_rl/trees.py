"""Walking nested dicts and lists, such as a config's JSON."""

from collections.abc import Callable, Iterator
from typing import Any

KeyPath = tuple[str | int, ...]


def leaves(node: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value that is neither a dict nor a list, with the keys and indices that lead to it."""
    if not isinstance(node, dict | list | tuple):
        yield path, node
        return
    for step, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from leaves(child, (*path, step))


def map_leaves(function: Callable[[KeyPath, Any], Any], node: Any, path: KeyPath = ()) -> Any:
    """A copy of `node` with function(path, value) in place of each leaf. Tuples become lists."""
    if isinstance(node, dict):
        return {name: map_leaves(function, child, (*path, name)) for name, child in node.items()}
    if isinstance(node, list | tuple):
        return [map_leaves(function, child, (*path, index)) for index, child in enumerate(node)]
    return function(path, node)


def without_nulls(node: Any) -> Any:
    if isinstance(node, dict):
        return {name: without_nulls(value) for name, value in node.items() if value is not None}
    return list(map(without_nulls, node)) if isinstance(node, list) else node


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def key_names(path: KeyPath) -> list[str]:
    """The path without its indices."""
    return [step for step in path if isinstance(step, str)]
