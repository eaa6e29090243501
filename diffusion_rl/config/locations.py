"""The config's values that may name a file or a folder, and how exports record them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel

from diffusion_rl.config.base import Name

ELSEWHERE = "<local>/"
"""Stands for the folder of a path that an export may not reveal."""


class _LocationText(str):
    """Marks a value, so that every location of a config can be found."""


Location = Annotated[Name, AfterValidator(lambda text: _LocationText(os.path.expanduser(text)))]


def locations(node: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """The key and the value of each location in a config. A value may also be a hub id or a URL."""
    if isinstance(node, _LocationText):
        yield path, node
    elif isinstance(node, BaseModel):
        for name, value in node:
            yield from locations(value, f"{path}.{name}".lstrip("."))
    elif isinstance(node, list):
        for item in node:
            yield from locations(item, path)


def shareable(node: Any) -> Any:
    """JSON with no absolute path: each is relative to the working or the home folder, or else only its name."""
    if isinstance(node, dict):
        return {name: shareable(value) for name, value in node.items()}
    if isinstance(node, list):
        return [shareable(item) for item in node]
    if not isinstance(node, str):
        return node
    path = Path(node.removeprefix("file://").removeprefix("local-dir:"))
    # A prompt may start with a slash too, but not with a folder that exists.
    if not (path.is_absolute() and path.name and os.path.isdir(Path(*path.parts[:2]))):
        return node
    for folder, prefix in ((Path.cwd(), ""), (Path.home(), "~/")):
        if path.is_relative_to(folder) and folder != folder.parent:
            return prefix + path.relative_to(folder).as_posix()
    return ELSEWHERE + path.name


def is_safetensors(location: str) -> bool:
    return location.lower().endswith(".safetensors")
