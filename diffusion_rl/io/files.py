"""Writing files so that a crash never leaves half of one."""

import hashlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

_IN_USE = (5, 32)  # Windows' "access is denied" and "sharing violation"
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2, 4)


def cache_folder() -> Path:
    return platformdirs.user_cache_path("diffusion_rl", appauthor=False)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_texts(texts: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps(list(texts)).encode()).hexdigest()


def files_under(path: Path) -> list[Path]:
    """The files and links anywhere inside the folder `path`, or else `path` itself if it exists."""
    if not path.is_dir():
        return [path] if os.path.lexists(path) else []
    return [file for file in path.rglob("*") if file.is_symlink() or not file.is_dir()]


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a hidden path at which to write a file; on success it takes the place of `path`."""
    with scratch(path) as partial:
        yield partial
        publish(partial, path, durable)


@contextmanager
def scratch(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`. Whatever is there afterwards is deleted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.randbelow(10**9)}-{path.name}")
    try:
        yield partial
    finally:
        _delete(partial)


def publish(partial: Path, path: Path, durable: bool) -> None:
    """Put a finished file or folder in the place of `path`. A `durable` one is on the disk first."""
    if durable:
        for written in [*partial.rglob("*"), partial]:
            _flush(written)
    with scratch(path) as old:
        if partial.is_dir() and path.is_dir():
            rename(path, old)
        rename(partial, path)
    if durable:
        _flush(path.parent)


def rename(path: Path, target: Path) -> None:
    """On Windows a virus scanner may hold a fresh file open for a moment."""
    for pause in _PAUSES:
        try:
            path.replace(target)
            return
        except OSError as error:
            if getattr(error, "winerror", None) not in _IN_USE:
                raise
        time.sleep(pause)
    path.replace(target)


def remove_leftovers(folder: Path) -> None:
    """Delete what a crash left half written."""
    for path in folder.glob(".partial-*"):
        if re.match(r"\.partial-(old-)?\d+-", path.name):
            _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
