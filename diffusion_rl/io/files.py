"""Writing files so that a crash never leaves half of one."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("diffusion_rl", appauthor=False)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden path at which to write a file or folder; on success it takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        if durable:
            for written in [*partial.rglob("*"), partial]:
                _flush(written)
        if path.is_dir():
            remove(path)
        partial.replace(path)
        if durable:
            _flush(path.parent)
    finally:
        remove(partial)


def remove(path: Path) -> None:
    """Delete a file or folder, if it exists. A folder is hidden first, so that it is never seen half deleted."""
    if path.is_dir() and not path.is_symlink():
        hidden = path.with_name(f".partial-old-{os.getpid()}-{path.name}")
        path.replace(hidden)
        shutil.rmtree(hidden)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
