"""Tables as spreadsheets and Hugging Face data sets save them: CSV, TSV, JSON, JSON lines, parquet and Arrow."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow
import pyarrow.parquet
from huggingface_hub import snapshot_download

from diffusion_rl import redaction
from diffusion_rl.config.parsing import parse_json, unique_keys
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import hash_texts
from diffusion_rl.io.hub import loading
from diffusion_rl.io.images import is_hidden
from diffusion_rl.io.text import read_text

log = redaction.logger(__name__)


COLUMNAR = (".parquet", ".arrow")
GROUPS_SHUFFLED_TOGETHER = 4

DELIMITED = (".csv", ".tsv")
SUFFIXES = (*DELIMITED, ".json", ".jsonl", ".ndjson", *COLUMNAR)
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MAX_TITLE_LINES = 20
_JSON_FORMATS = "a .json file holds one list of rows, and a .jsonl file one object a line"

_ADDRESS = re.compile(r"hf://datasets/(?P<repository>[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?/?(?P<part>.*?)/?")
_TRAINING_SPLIT = re.compile(r"(^|[^a-z])train(ing)?([^a-z]|$)")
_NOT_DATA = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")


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

    @property
    def identity(self) -> str:
        return f"{_footer_digest(self.path)} {self.row_group} {self.row} {self.column}"

    def __call__(self) -> bytes:
        value = _column(self.path, self.row_group, self.column)[self.row].as_py()
        content = value.get("bytes") if isinstance(value, dict) else value
        if not isinstance(content, bytes):
            raise InputError(f"{self.path}: {self.column} does not hold a picture's bytes")
        return content


@lru_cache(maxsize=2 * (GROUPS_SHUFFLED_TOGETHER + 1))  # a pair has two columns
def _column(path: Path, group: int, name: str) -> Any:
    return ColumnarFile(path).read(group, [name])[name]


@cache
def _footer_digest(path: Path) -> str:
    """A parquet file's footer has the size and the statistics of every column of every row group."""
    return hash_texts([json.dumps(pyarrow.parquet.read_metadata(path).to_dict(), default=str)])


def forget_cells() -> None:
    """The files may have changed since an earlier run of this process."""
    _column.cache_clear()
    _footer_digest.cache_clear()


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
    """Published sets also wrap their list in an object, as COCO does."""
    lists = [value for value in members.values() if isinstance(value, list)]
    if isinstance(members.get("annotations"), list):
        return members["annotations"]
    return lists[0] if len(lists) == 1 else None


def _delimited_rows(path: Path, wanted: Sequence[str]) -> list[Row]:
    lines = io.StringIO(read_text(path)).readlines()
    header = _find_header(lines, path, wanted)
    body = lines[header.line_number :]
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
            if list(cells.values()) == header.columns or cells[header.columns[0]].strip() == "```":
                raise InputError(f"{where}: this is a second header or Markdown's fence, and no row; delete it")
            if any(cell.strip() for cell in cells.values()):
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
        if len(line) > csv.field_size_limit():
            raise InputError(f"{path}, line {number}: too long for a header, at {len(line):,} characters")
        # csv.Sniffer would choose the comma in a header such as `file_name;text;size, px`.
        splits = {mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True), []) for mark in _DELIMITERS}
        for delimiter, columns in splits.items():
            if not find_column(columns, wanted):
                continue
            if not _is_plainly_a_header(line, delimiter, columns, lines[: number - 1], wanted):
                raise InputError(
                    f"{path}, line {number}: cannot tell whether {line.strip():.80} is the header or a row. Make the "
                    f"header the first line, with a column called {wanted[0]}, or save a plain list as a .txt file"
                )
            headings = [heading(column) for column in columns if column.strip()]
            if len(set(headings)) < len(headings):
                raise InputError(f"{path}, line {number}: the header repeats a column")
            if len(columns) == 1:
                return _Header(number, _NO_DELIMITER, columns)
            while not columns[-1].strip():
                columns.pop()
            return _Header(number, delimiter, columns)
    raise NoHeaderError(f"{path}: no header with a {' or '.join(wanted)} column")


def _is_plainly_a_header(
    line: str, delimiter: str, columns: list[str], above: list[str], wanted: Sequence[str]
) -> bool:
    """A prompt that is a list of tags may have one that is called "text", with a space after each comma."""
    has_spaces = f"{delimiter} " in line
    titles = [cells for cells in csv.reader(above, delimiter=delimiter) if any(cells)]
    if find_column(columns, wanted[:1]):
        return not (titles and has_spaces)
    is_under_rows = any(sum(map(bool, cells)) >= len(columns) for cells in titles)
    return not (has_spaces or is_under_rows)


def local_copy(location: str) -> Path:
    """The path itself, or the downloaded copy of `hf://datasets/OWNER/NAME[@REVISION][/FILE_OR_FOLDER]`."""
    if not location.startswith("hf://"):
        return Path(location)
    address = _ADDRESS.fullmatch(location)
    if address is None:
        raise InputError(f"{location}: a data set on the hub is named hf://datasets/OWNER/NAME")
    part = address["part"]
    with loading(location):
        folder = snapshot_download(
            address["repository"],
            repo_type="dataset",
            revision=address["revision"],
            allow_patterns=[part, f"{part}/*"] if part else None,
        )
    if not Path(folder, part).exists():
        raise InputError(f"{location}: the data set has no {part}")
    return Path(folder, part)


def training_files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The folder's files of these kinds. Where their names give a `train` split, the other splits are left out."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    tables = [name for name in names if name.lower().endswith(tuple(suffixes)) and not is_hidden(name)]
    tables = [name for name in tables if Path(name).name not in _NOT_DATA and not Path(name).name.startswith("cache-")]
    training = [name for name in tables if _TRAINING_SPLIT.search(name.lower())] or tables
    if others := sorted(set(tables) - set(training)):
        log.info("%s: the train split is read, and not %s", folder, ", ".join(others[:5]))
    return [folder / name for name in training]
