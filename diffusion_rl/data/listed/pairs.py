"""Pairs of a chosen and a rejected picture: in a folder, or in Pick-a-Pic's parquet columns.

A pair is the chosen picture's example, which holds the rejected one.
"""

from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from diffusion_rl import redaction
from diffusion_rl.config.data import PairsConfig
from diffusion_rl.data.examples import BrokenSamples, Example
from diffusion_rl.data.listed.folder import Folder
from diffusion_rl.data.sources import Sources, listed_sources
from diffusion_rl.data.tables import COLUMNAR, Cell, ColumnarFile, forget_cells, local_copy, object_rows, training_files
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import hash_texts, sha256
from diffusion_rl.io.images import comparable
from diffusion_rl.io.text import clean_line

log = redaction.logger(__name__)


_TABLE = "metadata.jsonl"
_KEYS = ("prompt", "chosen", "rejected")

_PICTURES = ("jpg_0", "jpg_1")
_LABEL = "label_0"  # 1 if the first picture wins, 0 if the second does, and 0.5 for a tie


def read_pairs(config: PairsConfig, needs_prompts: bool, sources: Sources = "ignored") -> list[Example]:
    """Every pair that is not a tie. Pictures are not decoded until they are needed."""
    path = local_copy(config.path)
    if not path.exists():
        raise InputError(f"data.path: {path} does not exist")
    if path.name == _TABLE:
        path = path.parent
    if path.is_file() and path.suffix.lower() not in COLUMNAR:
        raise InputError(f"data.path: {path} is no parquet file; give its folder, with the pairs in a {_TABLE}")
    needs_prompts = needs_prompts and config.caption is None
    tables = [path] if path.is_file() else training_files(path, [".parquet"])
    if (path / _TABLE).is_file():
        pairs, ties = _folder_pairs(path, needs_prompts, sources, BrokenSamples(config.path, config.max_broken))
    elif tables:
        pairs, ties = parquet_pairs(tables, needs_prompts)
    else:
        raise InputError(f"{path} has neither a {_TABLE} with {', '.join(_KEYS)} nor .parquet files")
    if not pairs:
        raise InputError(f"{path} has no usable pair; {ties} are ties")
    log.info("%s: %d pairs, and %d ties that are left out", path, len(pairs), ties)
    if config.caption is None:
        return pairs
    return [replace(pair, caption=config.caption) for pair in pairs]


def _folder_pairs(
    path: Path, needs_prompts: bool, sources: Sources, broken: BrokenSamples
) -> tuple[list[Example], int]:
    """The pairs, and the number of ties, which are the rows that name one picture twice."""
    folder = Folder(path)
    rows = object_rows(path / _TABLE)
    required = _KEYS if needs_prompts else _KEYS[1:]
    pairs = []
    ties = 0
    for row, source in zip_longest(rows, listed_sources([(path / _TABLE, row) for row in rows], sources)):
        if not all(isinstance(row.cells.get(name), str) for name in required):
            raise InputError(f"{row.where}: needs the texts {', '.join(required)}, but has {', '.join(row.cells)}")
        names = [folder.find(comparable(row.cells[side])) for side in ("chosen", "rejected")]
        files = [folder.files[name] for name in names if name]
        if len(files) < 2:
            broken.add(f"{row.where}: {row.cells['rejected' if names[0] else 'chosen']} does not exist", len(rows))
        elif files[0] == files[1]:
            ties += 1
        else:
            prompt = clean_line(row.cells["prompt"], row.where) if needs_prompts else None
            pairs.append(_pair(files[0], files[1], prompt, source))
    return pairs, ties


def _pair(chosen: Path, rejected: Path, prompt: str | None, source: Path | None) -> Example:
    digest = hash_texts([sha256(chosen), sha256(source)]) if source else sha256(chosen)
    # The rejected picture is fitted to the chosen one's size, so its pixels depend on both files.
    partner = Example(str(rejected), rejected, digest=hash_texts([digest, sha256(rejected)]))
    return Example(str(chosen), chosen, prompt, digest=digest, rejected=partner, source_content=source)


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
