"""Captions from a metadata.jsonl or metadata.csv, as Hugging Face's image folders have."""

import csv
import io
import json
import posixpath
import unicodedata
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from diffusion_rl.errors import InputError
from diffusion_rl.io.text import clean_line, read_text

NAMES = ("metadata.jsonl", "metadata.csv")
_FILE_COLUMN = "file_name"
_CAPTION_COLUMNS = ("text", "caption", "prompt")


def comparable(name: str) -> str:
    """A relative path as it compares between Windows, macOS and Linux."""
    return posixpath.normpath(unicodedata.normalize("NFC", name.strip().replace("\\", "/")))


def read_metadata(path: Path, column: str | None) -> dict[str, str]:
    """Captions by file name, relative to the metadata file."""
    captions: dict[str, str] = {}
    wanted = [_heading(column)] if column else _CAPTION_COLUMNS
    for line, raw in (_csv_rows if path.suffix.lower() == ".csv" else _json_rows)(path):
        row, where = {_heading(name): value for name, value in raw.items()}, f"{path}, line {line}"
        found = [name for name in wanted if name in row]
        if not isinstance(row.get(_FILE_COLUMN), str) or len(found) != 1:
            raise InputError(
                f"{where}: needs {_FILE_COLUMN} and one of {', '.join(wanted)}, but has {', '.join(raw)}; "
                "data.caption_column names the captions' column"
            )
        if not isinstance(text := row[found[0]], str | None):
            raise InputError(f"{where}: the caption {text!r:.80} is not text")
        if not row[_FILE_COLUMN].strip():
            raise InputError(f"{where}: {_FILE_COLUMN} is empty")
        name, caption = comparable(row[_FILE_COLUMN]), clean_line(text or "", where)
        if captions.setdefault(name, caption) != caption:
            raise InputError(f"{where}: {name} is listed twice, with different captions")
    return captions


def _heading(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split()).replace("filename", _FILE_COLUMN)


def _json_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(row := dict(pairs)) < len(pairs):
            raise ValueError("a key appears twice")
        return row

    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            try:
                row = json.loads(line.lstrip("\ufeff"), object_pairs_hook=unique)
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number}: expected one JSON object a line ({error})") from None
            if not isinstance(row, dict):
                raise InputError(f"{path}, line {number}: expected one JSON object a line")
            yield number, row


def _csv_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = io.StringIO(read_text(path)).readlines()
    try:
        skipped, delimiter, header = _find_header(lines, path)
        reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise InputError(
                    f"{path}, line {skipped + reader.line_num}: more cells than the header has; "
                    f"put quotes around a caption that holds {delimiter!r}"
                )
            if any(cell.strip() for cell in row) and row[: len(header)] != header:
                yield skipped + reader.line_num, dict(zip(header, row + [""] * len(header), strict=False))
    except csv.Error as error:
        raise InputError(f"{path}: {error}; check its quotes") from None


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The number, delimiter and cells of the first line that has the file column. Titles may stand above it."""
    for (number, line), delimiter in product(enumerate(lines[:20], start=1), ",;\t|"):
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        named = [_heading(name) for name in header if name.strip()]
        if len(named) > 1 and _FILE_COLUMN in named:
            if len(set(named)) < len(named):
                raise InputError(f"{path}, line {number}: the header repeats a column")
            while not header[-1].strip():
                header.pop()
            return number, delimiter, header
    raise InputError(f"{path}: no header with a {_FILE_COLUMN} column and a captions' column")
