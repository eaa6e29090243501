"""Pick-a-Pic's parquet columns: `caption`, the pictures `jpg_0` and `jpg_1`, and `label_0`."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from diffusion_rl.data.examples import Example
from diffusion_rl.data.listed import BLOCKS_SHUFFLED_TOGETHER
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import clean_line

_PICTURES = ("jpg_0", "jpg_1")
_LABEL = "label_0"  # 1 if the first picture wins, 0 if the second does, and 0.5 for a tie


@dataclass(frozen=True)
class Cell:
    """A picture that is read when it is called. A file is read one whole row group at a time."""

    path: Path
    row_group: int
    row: int
    column: str

    def __call__(self) -> bytes:
        value = _pictures(self.path, self.row_group)[self.column][self.row].as_py()
        content = value.get("bytes") if isinstance(value, dict) else value  # as Hugging Face's image columns hold it
        if not isinstance(content, bytes):
            raise InputError(f"{self.path}: {self.column} does not hold a picture's bytes")
        return content


@lru_cache(maxsize=BLOCKS_SHUFFLED_TOGETHER + 1)
def _pictures(path: Path, row_group: int) -> Any:
    try:
        return pyarrow.parquet.ParquetFile(path).read_row_group(row_group, list(_PICTURES))
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path}: row group {row_group} cannot be read: {error}") from None


def parquet_pairs(paths: list[Path], needs_prompts: bool) -> tuple[list[Example], int]:
    """The pairs, and the number of ties."""
    _pictures.cache_clear()  # the files may have changed since an earlier run of this process
    pairs = []
    ties = 0
    for path in paths:
        number = 0
        for row_group, rows in enumerate(_labels(path, needs_prompts)):
            for row, cells in enumerate(rows):
                number += 1
                name = f"{path}, row {number}"
                if cells[_LABEL] in (0.5, None):
                    ties += 1
                    continue
                if cells[_LABEL] not in (0, 1):
                    raise InputError(f"{name}: {_LABEL} is {cells[_LABEL]!r}, and should be 0, 0.5 or 1")
                columns = _PICTURES if cells[_LABEL] == 1 else _PICTURES[::-1]
                chosen, rejected = (Cell(path, row_group, row, column) for column in columns)
                prompt = clean_line(cells["caption"] or "", name) if needs_prompts else None
                block = (path, row_group)
                pairs.append(Example(name, chosen, prompt, rejected=Example(name, rejected), block=block))
    return pairs, ties


def _labels(path: Path, needs_prompts: bool) -> list[list[dict[str, Any]]]:
    """Each row group's rows, without their pictures."""
    columns = [_LABEL, "caption"] if needs_prompts else [_LABEL]
    try:
        file = pyarrow.parquet.ParquetFile(path)
        present = file.schema_arrow.names
        if missing := [name for name in (*columns, *_PICTURES) if name not in present]:
            raise InputError(f"{path}: has no column {missing[0]}; its columns are {', '.join(present)}")
        return [file.read_row_group(index, columns).to_pylist() for index in range(file.num_row_groups)]
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path}: not a readable parquet file ({error})") from None
