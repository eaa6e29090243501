"""Image embeddings in .npy files beside the shards, or inside them."""

import hashlib
import io
import re
from pathlib import Path
from typing import Literal

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from diffusion_rl.config.data import EmbeddingsConfig
from diffusion_rl.data.shards.transfer import is_local
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic, cache_folder
from diffusion_rl.redaction import redact_location

_MAX_OPEN_TABLES = 8


class MissingEmbeddingError(InputError):
    """One sample has no embedding, and is skipped."""


class Embeddings:
    """Finds each sample's embedding.

    In a folder of tables, a key's last `index_width` digits are its row, and the digits before them number its file.
    """

    def __init__(self, config: EmbeddingsConfig, dimension: int, shards: list[str]) -> None:
        self.config = config
        self.dimension = dimension
        self.files: dict[int, str] = {}
        self._open_tables: dict[str, np.ndarray] = {}
        if config.path:
            self._list_files(config.path)
            for shard in shards:
                number = _shard_number(shard)
                if is_local(shard) and number is not None:
                    self._file(number, shard)  # a missing table is refused before training starts

    def find(self, shard: str, key: str, member: bytes | None) -> np.ndarray:
        """Return the embedding of the sample `key`. `member` is the sample's .npy member, if it has one."""
        sample = f"{redact_location(shard)}: {key}"
        if self.config.path is None:
            return self._from_member(sample, member)
        return self._from_table(sample, shard, key)

    def _from_member(self, sample: str, member: bytes | None) -> np.ndarray:
        if member is None:
            raise MissingEmbeddingError(f"{sample}: no .npy member")
        vector = load_array(io.BytesIO(member), f"{sample}.npy").squeeze()
        if vector.shape != (self.dimension,):
            raise InputError(f"{sample}.npy has the shape {vector.shape}; the model needs {self.dimension} numbers")
        return _usable(vector, f"{sample}: its .npy member")

    def _from_table(self, sample: str, shard: str, key: str) -> np.ndarray:
        width = self.config.index_width
        digits = re.search(rf"(\d+)(\d{{{width}}})$", key)
        if not digits:
            raise InputError(f"{sample}: its key must end in the shard's number and {width} digits (index_width)")
        number = int(digits[1])
        row = int(digits[2])
        if _shard_number(shard) not in (None, number):
            raise InputError(f"{sample}: with index_width {width} its key names shard {number}, not its own")

        name = self._file(number, sample)
        table = self._table(name)
        if row >= len(table):
            raise InputError(f"{sample}: needs row {row} of {name}, which has {len(table)} rows")
        return _usable(table[row], f"{sample}: row {row} of {name}")

    def _list_files(self, path: str) -> None:
        try:
            self.filesystem, root = fsspec.url_to_fs(path)
            names = sorted(self.filesystem.ls(root, detail=False))
        except (OSError, ImportError, ValueError) as error:
            raise InputError(f"data.embeddings.path: cannot list {redact_location(path)}: {error}") from None
        for name in names:
            digits = re.search(r"(\d+)\.npy$", name)
            if not digits or Path(name).name.startswith("."):
                continue
            number = int(digits[1])
            earlier = self.files.setdefault(number, name)
            if earlier != name:
                raise InputError(f"{name} and {earlier} are both for shard {number}")

    def _file(self, number: int, sample: str) -> str:
        if number not in self.files:
            raise InputError(
                f"{sample}: no file PREFIX_{number}.npy for it in {redact_location(self.config.path or '')}"
            )
        return self.files[number]

    def _table(self, name: str) -> np.ndarray:
        if name not in self._open_tables:
            table = load_array(self._local_path(name), name, mmap_mode="r")
            if table.ndim != 2 or table.shape[1] != self.dimension:
                raise InputError(f"{name} has the shape {table.shape}; the model needs rows of {self.dimension}")
            if len(self._open_tables) == _MAX_OPEN_TABLES:
                oldest = next(iter(self._open_tables))
                del self._open_tables[oldest]
            self._open_tables[name] = table
        return self._open_tables[name]

    def _local_path(self, name: str) -> Path:
        """Download a remote table to the cache, because only a local file can be memory-mapped."""
        if isinstance(self.filesystem, LocalFileSystem):
            return Path(name)
        version = hashlib.sha256(f"{name} {self.filesystem.ukey(name)}".encode()).hexdigest()
        path = cache_folder() / "embeddings" / f"{version}.npy"
        if not path.exists():
            with atomic(path) as partial:
                self.filesystem.get_file(name, str(partial))
        return path


def _usable(vector: np.ndarray, name: str) -> np.ndarray:
    if not vector.any() or not np.isfinite(vector).all():
        raise MissingEmbeddingError(f"{name} is all zero or not finite")
    return np.array(vector, dtype=np.float32)


def _shard_number(url: str) -> int | None:
    digits = re.search(r"(\d+)\.(?:tar|tgz)", url)
    return int(digits[1]) if digits else None


def load_array(file: Path | io.BytesIO, name: str, mmap_mode: Literal["r"] | None = None) -> np.ndarray:
    try:
        array = np.load(file, mmap_mode, allow_pickle=False)
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{name}: not a readable .npy array ({error})") from None
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiu":
        raise InputError(f"{name}: not an array of numbers")
    return array
