"""Image embeddings in .npy files beside the shards, or inside them."""

import hashlib
import io
import re
from pathlib import Path

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from diffusion_rl.config.data import EmbeddingsConfig
from diffusion_rl.data.shards import is_local, redacted
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic, cache_folder


class MissingEmbeddingError(InputError):
    """One sample has no embedding, and is skipped."""


class Embeddings:
    """A key's last `index_width` digits are its row, and the digits before them the number of its file."""

    def __init__(self, config: EmbeddingsConfig, dimension: int, shards: list[str]) -> None:
        self.config, self.dimension = config, dimension
        self.files: dict[int, str] = {}
        self._tables: dict[int, np.ndarray] = {}
        if config.path:
            self._list_files(config.path)
            for shard in filter(is_local, shards):
                if (number := _shard_number(shard)) is not None:
                    self._file(number, shard)

    def _list_files(self, path: str) -> None:
        try:
            self.filesystem, root = fsspec.url_to_fs(path)
            names = sorted(self.filesystem.ls(root, detail=False))
        except (OSError, ImportError, ValueError) as error:
            raise InputError(f"data.embeddings.path: cannot list {redacted(path)}: {error}") from None
        for name in names:
            number = re.search(r"(\d+)\.npy$", name)
            if number and not Path(name).name.startswith(".") and self.files.setdefault(int(number[1]), name) != name:
                raise InputError(f"{name} and {self.files[int(number[1])]} are both for shard {int(number[1])}")

    def _file(self, number: int, sample: str) -> str:
        if number not in self.files:
            raise InputError(f"{sample}: no file PREFIX_{number}.npy for it in {redacted(self.config.path or '')}")
        return self.files[number]

    def _table(self, number: int, name: str) -> np.ndarray:
        if number not in self._tables:
            path = Path(name)
            if not isinstance(self.filesystem, LocalFileSystem):
                # Only a local file can be memory-mapped.
                version = hashlib.sha256(f"{name} {self.filesystem.ukey(name)}".encode()).hexdigest()
                if not (path := cache_folder() / "embeddings" / f"{version}.npy").exists():
                    with atomic(path) as partial:
                        self.filesystem.get_file(name, str(partial))
            table = load_array(path, name, mmap_mode="r")
            if table.ndim != 2 or table.shape[1] != self.dimension:
                raise InputError(f"{name} has the shape {table.shape}; the model needs rows of {self.dimension}")
            self._tables = dict([*list(self._tables.items())[-7:], (number, table)])
        return self._tables[number]

    def find(self, shard: str, key: str, member: bytes | None) -> np.ndarray:
        sample = f"{redacted(shard)}: {key}"
        if self.config.path is None:
            if member is None:
                raise MissingEmbeddingError(f"{sample}: no .npy member")
            vector, where = load_array(io.BytesIO(member), f"{sample}.npy").squeeze(), "its .npy member"
            if vector.shape != (self.dimension,):
                raise InputError(f"{sample}.npy has the shape {vector.shape}; the model needs {self.dimension} numbers")
        else:
            width = self.config.index_width
            if not (digits := re.search(rf"(\d+)(\d{{{width}}})$", key)):
                raise InputError(f"{sample}: its key must end in the shard's number and {width} digits (index_width)")
            number, row = int(digits[1]), int(digits[2])
            if _shard_number(shard) not in (None, number):
                raise InputError(f"{sample}: with index_width {width} its key names shard {number}, not its own")
            name = self._file(number, sample)
            table, where = self._table(number, name), f"row {row} of {name}"
            if row >= len(table):
                raise InputError(f"{sample}: needs {where}, which has {len(table)} rows")
            vector = table[row]
        if not vector.any() or not np.isfinite(vector).all():
            raise MissingEmbeddingError(f"{sample}: {where} is all zero or not finite")
        return np.array(vector, dtype=np.float32)


def _shard_number(url: str) -> int | None:
    number = re.search(r"(\d+)\.(?:tar|tgz)", url)
    return int(number[1]) if number else None


def load_array(file: Path | io.BytesIO, name: str, mmap_mode: str | None = None) -> np.ndarray:
    try:
        array = np.load(file, mmap_mode, allow_pickle=False)  # type: ignore[arg-type]
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{name}: not a readable .npy array ({error})") from None
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        raise InputError(f"{name}: not an array of numbers")
    return array
