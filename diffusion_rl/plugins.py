"""Look up users' classes and functions by `package.module:name`."""

import importlib
import os
import sys

from diffusion_rl.errors import InputError


def find(reference: str) -> object:
    """Import the module, from the working directory too, and return the object without calling it."""
    module, _, name = reference.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:  # importing runs the user's code
        raise InputError(f"cannot import {reference}: {type(error).__name__}: {error}") from error
