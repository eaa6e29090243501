"""Tables as spreadsheets and data sets save them: CSV, TSV, JSON, JSON lines, parquet and Arrow."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from diffusion_rl.config.parsing import parse_json, unique_keys
from diffusion_rl.data.columnar import COLUMNAR, ColumnarFile
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import read_text

DELIMITED = (".csv", ".tsv")
SUFFIXES = (*DELIMITED, ".json", ".jsonl", ".ndjson", *COLUMNAR)
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MAX_TITLE_LINES = 20
_JSON_FORMATS = "a .json file holds one list of rows, and a .jsonl file one object a line"


class Row(NamedTuple):
    where: str  # the file and the line, for messages
    cells: Any
    """A dict by column. A row of JSON may be any value."""


class NoHeaderError(InputError):
    pass


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    columns: list[str]


def read_rows(path: Path, wanted: Sequence[str]) -> list[Row]:
    """The rows of a table. The header of a CSV file is the first line that names one of the `wanted` columns."""
    suffix = path.suffix.lower()
    if suffix in DELIMITED:
        return _delimited_rows(path, wanted)
    if suffix in COLUMNAR:
        rows = (cells for group in ColumnarFile(path).plain_rows() for cells in group)
        return [Row(f"{path}, row {number}", cells) for number, cells in enumerate(rows, start=1)]
    return _json_rows(path) if suffix == ".json" else list(_json_lines(path))


def object_rows(path: Path, wanted: Sequence[str] = ()) -> list[Row]:
    """As `read_rows`, for a table each of whose rows has columns."""
    rows = read_rows(path, wanted)
    for row in rows:
        if not isinstance(row.cells, dict):
            raise InputError(f"{row.where}: expected one JSON object a line")
    return rows


def heading(name: str) -> str:
    """Spell a heading in snake case, so that "File Name" and "filename" both mean file_name."""
    words = name.lower().replace("-", " ").split()
    return "_".join(words).replace("filename", "file_name")


def find_column(columns: Iterable[str], wanted: Sequence[str]) -> str | None:
    """The table's own spelling of the first of `wanted` that it has."""
    spellings = {heading(column): column for column in columns}
    return next((spellings[heading(name)] for name in wanted if heading(name) in spellings), None)


def _json_lines(path: Path) -> Iterator[Row]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            # Files that were joined have a byte-order mark at each seam.
            yield Row(where, json.loads(line.lstrip("\ufeff"), object_pairs_hook=unique_keys))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: expected one JSON object a line ({error})") from None


def _json_rows(path: Path) -> list[Row]:
    text = read_text(path)
    try:
        entries = parse_json(text, finite=False)
    except ValueError as error:
        raise InputError(f"{path}: {error}; {_JSON_FORMATS}") from None
    if isinstance(entries, dict):
        entries = _rows_inside(entries)
    if not isinstance(entries, list):
        raise InputError(f"{path} is not a list; {_JSON_FORMATS}")
    return [Row(f"{path}, entry {number}", entry) for number, entry in enumerate(entries, start=1)]


def _rows_inside(members: dict[str, Any]) -> list[Any] | None:
    """Published sets also wrap their list in an object, as COCO does, or give each row under its id."""
    lists = [value for value in members.values() if isinstance(value, list)]
    if isinstance(members.get("annotations"), list):
        return members["annotations"]
    if len(lists) == 1:
        return lists[0]
    return list(members.values()) if all(isinstance(value, dict) for value in members.values()) else None


def _delimited_rows(path: Path, wanted: Sequence[str]) -> list[Row]:
    lines = io.StringIO(read_text(path)).readlines()
    header = _find_header(lines, path, wanted)
    body = lines[header.line_number :]
    while body and body[-1].strip() in ("", "```"):  # the end of a table that was copied from Markdown
        body.pop()
    # A spreadsheet quotes whole cells. Published TSV files, and single columns, keep a text's quotes as they are.
    has_bare_quotes = header.delimiter in ("\t", _NO_DELIMITER) and not _is_quoted_by_cell(body, header.delimiter)
    reader = csv.DictReader(
        body,
        header.columns,
        restval="",
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if has_bare_quotes else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    rows = []
    try:
        for cells in reader:
            where = f"{path}, line {header.line_number + reader.line_num}"
            if any(cell.strip() for cell in cells.pop(None, [])):
                raise InputError(
                    f"{where}: more cells than the header has; put quotes around a text that holds {header.delimiter!r}"
                )
            is_blank = not any(cell.strip() for cell in cells.values())
            repeats_the_header = all(column == cell for column, cell in cells.items())
            if not is_blank and not repeats_the_header:
                rows.append(Row(where, cells))
    except csv.Error as error:
        raise InputError(f"{path}: {error}; check its quotes") from None
    if rows and len(header.columns) > 1 and rows[-1].cells[header.columns[0]].strip().lower() == "total":
        raise InputError(f"{rows[-1].where}: this looks like a spreadsheet's row of totals; delete it")
    return rows


def _is_quoted_by_cell(lines: list[str], delimiter: str) -> bool:
    try:
        list(csv.reader(lines, delimiter=delimiter, strict=True))
    except csv.Error:
        return False
    return True


def _find_header(lines: list[str], path: Path, wanted: Sequence[str]) -> _Header:
    """A title or Excel's `sep=;` may stand above the header."""
    for number, line in enumerate(lines[:_MAX_TITLE_LINES], start=1):
        # csv.Sniffer would choose the comma in a header such as `file_name;text;size, px`.
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
        for delimiter, columns in splits.items():
            if not find_column(columns, wanted):
                continue
            headings = [heading(column) for column in columns if column.strip()]
            if len(set(headings)) < len(headings):
                raise InputError(f"{path}, line {number}: the header repeats a column")
            if len(columns) == 1:
                return _Header(number, _NO_DELIMITER, columns)
            while not columns[-1].strip():
                columns.pop()
            return _Header(number, delimiter, columns)
    raise NoHeaderError(f"{path}: no header with a {' or '.join(wanted)} column")
