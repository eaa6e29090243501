"""Pick-a-Pic's parquet columns: `caption`, the pictures `jpg_0` and `jpg_1`, and `label_0`."""

from pathlib import Path
from typing import Any

from diffusion_rl.data.columnar import Cell, ColumnarFile, forget_cells
from diffusion_rl.data.examples import Example
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import clean_line

_PICTURES = ("jpg_0", "jpg_1")
_LABEL = "label_0"  # 1 if the first picture wins, 0 if the second does, and 0.5 for a tie


def parquet_pairs(paths: list[Path], needs_prompts: bool) -> tuple[list[Example], int]:
    """The pairs, and the number of ties."""
    forget_cells()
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
    file = ColumnarFile(path)
    present = file.schema.names
    if missing := [name for name in (*columns, *_PICTURES) if name not in present]:
        raise InputError(f"{path}: has no column {missing[0]}; its columns are {', '.join(present)}")
    return file.rows(columns)
