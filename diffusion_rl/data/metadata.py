"""Captions from a metadata.jsonl or metadata.csv, as Hugging Face's image folders have."""

import csv
import io
import json
import posixpath
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from diffusion_rl.config.parsing import unique_keys
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import clean_line, read_text

NAMES = ("metadata.jsonl", "metadata.csv")
_FILE_COLUMN = "file_name"
_CAPTION_COLUMNS = ("text", "caption", "prompt")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20


class _Row(NamedTuple):
    where: str  # the file and the line, for messages
    cells: dict[str, Any]


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    columns: list[str]


def comparable(name: str) -> str:
    """Spell a relative path so that it compares alike on Windows, macOS and Linux."""
    forward_slashes = name.strip().replace("\\", "/")
    return posixpath.normpath(unicodedata.normalize("NFC", forward_slashes))


def read_metadata(path: Path, column: str | None) -> dict[str, str]:
    """Return the captions by file name, relative to the metadata file."""
    caption_columns = (_heading(column),) if column else _CAPTION_COLUMNS
    rows = _csv_rows(path) if path.suffix.lower() == ".csv" else json_rows(path)
    captions: dict[str, str] = {}
    for row in rows:
        name, caption = _name_and_caption(row, caption_columns)
        if name in captions and captions[name] != caption:
            raise InputError(f"{row.where}: {name} is listed twice, with different captions")
        captions[name] = caption
    return captions


def _name_and_caption(row: _Row, caption_columns: tuple[str, ...]) -> tuple[str, str]:
    cells = {_heading(column): value for column, value in row.cells.items()}
    name = cells.get(_FILE_COLUMN)
    captions = [cells[column] for column in caption_columns if column in cells]
    if not isinstance(name, str) or len(captions) != 1:
        raise InputError(
            f"{row.where}: needs {_FILE_COLUMN} and one of {', '.join(caption_columns)}, "
            f"but has {', '.join(row.cells)}; data.caption_column names the captions' column"
        )
    caption = captions[0]
    if not isinstance(caption, str | None):
        raise InputError(f"{row.where}: the caption {caption!r:.80} is not text")
    if not name.strip():
        raise InputError(f"{row.where}: {_FILE_COLUMN} is empty")
    return comparable(name), clean_line(caption or "", row.where)


def _heading(name: str) -> str:
    """Spell a heading in snake case, so that "File Name" and "filename" both mean file_name."""
    words = name.lower().replace("-", " ").split()
    return "_".join(words).replace("filename", _FILE_COLUMN)


def json_lines(path: Path) -> dict[str, Any]:
    """Return each line's value under its place in the file, as messages name it."""
    values = {}
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            # Files that were joined have a byte-order mark at each seam.
            values[where] = json.loads(line.lstrip("\ufeff"), object_pairs_hook=unique_keys)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: expected one JSON object a line ({error})") from None
    return values


def json_rows(path: Path) -> Iterator[_Row]:
    for where, cells in json_lines(path).items():
        if not isinstance(cells, dict):
            raise InputError(f"{where}: expected one JSON object a line")
        yield _Row(where, cells)


def _csv_rows(path: Path) -> Iterator[_Row]:
    lines = io.StringIO(read_text(path)).readlines()
    try:
        header = _find_header(lines, path)
        body = lines[header.line_number :]
        reader = csv.DictReader(
            body, header.columns, restval="", delimiter=header.delimiter, skipinitialspace=True, strict=True
        )
        for cells in reader:
            where = f"{path}, line {header.line_number + reader.line_num}"
            surplus = cells.pop(None, [])
            if any(cell.strip() for cell in surplus):
                raise InputError(
                    f"{where}: more cells than the header has; "
                    f"put quotes around a caption that holds {header.delimiter!r}"
                )
            is_blank = not any(cell.strip() for cell in cells.values())
            repeats_the_header = all(column == cell for column, cell in cells.items())
            if not is_blank and not repeats_the_header:
                yield _Row(where, cells)
    except csv.Error as error:
        raise InputError(f"{path}: {error}; check its quotes") from None


def _find_header(lines: list[str], path: Path) -> _Header:
    """Find the first line that has the file column. A title or Excel's `sep=;` may stand above it."""
    for number, line in enumerate(lines[:_MAX_TITLE_LINES], start=1):
        # csv.Sniffer would choose the comma in a header such as `file_name;text;size, px`.
        for delimiter in _DELIMITERS:
            columns = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            headings = [_heading(column) for column in columns if column.strip()]
            if len(headings) < 2 or _FILE_COLUMN not in headings:
                continue
            if len(set(headings)) < len(headings):
                raise InputError(f"{path}, line {number}: the header repeats a column")
            while not columns[-1].strip():
                columns.pop()
            return _Header(number, delimiter, columns)
    raise InputError(f"{path}: no header with a {_FILE_COLUMN} column and a captions' column")
