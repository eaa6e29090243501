"""Look up users' classes and functions by `package.module:name`."""

import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from diffusion_rl.errors import InputError

IN_MEMORY = "__memory__:"
"""How the reference to an object starts that was handed over from Python, and that no module holds."""

_OPTIONAL_PACKAGES = ("bitsandbytes", "prodigyopt")
_held: ContextVar[Mapping[str, object]] = ContextVar("held")


def find(reference: str) -> object:
    """Import the module, from the working directory too, and return the object without calling it."""
    if reference.startswith(IN_MEMORY):
        return _find_in_memory(reference)
    module, _, name = reference.partition(":")
    _search_working_directory()
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:  # importing runs the user's code
        message = f"cannot import {reference}: {type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name in _OPTIONAL_PACKAGES:
            message += f". Install it with: pip install {error.name}"
        if module.endswith(".py"):
            message += f". Leave out .py, as in {module.removesuffix('.py')}:{name}"
        raise InputError(message) from error


@contextmanager
def searching(folders: Iterable[str]) -> Iterator[None]:
    """Import from these folders too, after the environment and the working directory."""
    _search_working_directory()
    added = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    sys.path.extend(added)
    try:
        yield
    finally:
        sys.path[:] = [folder for folder in sys.path if folder not in added]


@contextmanager
def holding(objects: Mapping[str, object]) -> Iterator[None]:
    """Let `find` return these objects for their references."""
    token = _held.set(objects)
    try:
        yield
    finally:
        _held.reset(token)


def _search_working_directory() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _find_in_memory(reference: str) -> object:
    held = _held.get({})
    if reference not in held:
        raise InputError(
            "it was passed to diffusion_rl.train as a Python object, which a run cannot save. To resume, call "
            "diffusion_rl.train(config, resume=True) from Python with the same reward. To evaluate, ask for other "
            "--metrics, pass it to diffusion_rl.evaluate among the rewards, or give --reward module:name"
        )
    return held[reference]
