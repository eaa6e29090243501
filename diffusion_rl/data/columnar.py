"""Parquet and Arrow files, which hold pictures as bytes and are read a group of rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from diffusion_rl.errors import InputError

COLUMNAR = (".parquet", ".arrow")
GROUPS_SHUFFLED_TOGETHER = 4


class ColumnarFile:
    """An Arrow file, as `datasets` saves one to disk, is one group that is mapped into memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._whole = None
        with self._reading():
            if path.suffix.lower() == ".arrow":
                self._whole = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))).read_all()
                self.schema, self.groups = self._whole.schema, 1
            else:
                self._parquet = pyarrow.parquet.ParquetFile(path)
                self.schema, self.groups = self._parquet.schema_arrow, self._parquet.num_row_groups

    @property
    def picture_columns(self) -> list[str]:
        """Bytes, or Hugging Face's images, which are bytes and a path."""
        return [field.name for field in self.schema if "binary" in str(field.type)]

    def read(self, group: int, columns: Sequence[str]) -> Any:
        with self._reading():
            if self._whole is not None:
                return self._whole.select(columns)
            return self._parquet.read_row_group(group, list(columns))

    def rows(self, columns: Sequence[str]) -> list[list[dict[str, Any]]]:
        """Each group's rows."""
        return [self.read(group, columns).to_pylist() for group in range(self.groups)]

    def plain_rows(self) -> list[list[dict[str, Any]]]:
        return self.rows([name for name in self.schema.names if name not in self.picture_columns])

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"{self.path}: not a readable {self.path.suffix[1:]} file ({error})") from None


@dataclass(frozen=True)
class Cell:
    """A picture that is read when it is called."""

    path: Path
    row_group: int
    row: int
    column: str

    def __call__(self) -> bytes:
        value = _column(self.path, self.row_group, self.column)[self.row].as_py()
        content = value.get("bytes") if isinstance(value, dict) else value
        if not isinstance(content, bytes):
            raise InputError(f"{self.path}: {self.column} does not hold a picture's bytes")
        return content


@lru_cache(maxsize=2 * (GROUPS_SHUFFLED_TOGETHER + 1))  # a pair has two columns
def _column(path: Path, group: int, name: str) -> Any:
    return ColumnarFile(path).read(group, [name])[name]


def forget_cells() -> None:
    """The files may have changed since an earlier run of this process."""
    _column.cache_clear()
