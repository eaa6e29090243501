"""Captions from the metadata table of a Hugging Face image folder."""

import posixpath
import unicodedata
from pathlib import Path

from diffusion_rl.data.captions import Lines, caption_columns, caption_lines
from diffusion_rl.data.tables import Row, heading, object_rows
from diffusion_rl.errors import InputError

NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_FILE_COLUMN = "file_name"


def comparable(name: str) -> str:
    """Spell a relative path so that it compares alike on Windows, macOS and Linux."""
    forward_slashes = name.strip().replace("\\", "/")
    return posixpath.normpath(unicodedata.normalize("NFC", forward_slashes))


def read_metadata(path: Path, column: str | None) -> dict[str, Lines]:
    """Return the captions by file name, relative to the metadata file."""
    columns = [heading(name) for name in caption_columns(column)]
    captions: dict[str, Lines] = {}
    for row in object_rows(path, [_FILE_COLUMN]):
        name, caption = _name_and_caption(row, columns)
        if name in captions and captions[name] != caption:
            raise InputError(f"{row.where}: {name} is listed twice, with different captions")
        captions[name] = caption
    return captions


def _name_and_caption(row: Row, columns: list[str]) -> tuple[str, Lines]:
    cells = {heading(column): value for column, value in row.cells.items()}
    name = cells.get(_FILE_COLUMN)
    captions = [cells[column] for column in columns if column in cells]
    if not isinstance(name, str) or len(captions) != 1:
        raise InputError(
            f"{row.where}: needs {_FILE_COLUMN} and one of {', '.join(columns)}, "
            f"but has {', '.join(row.cells)}; data.caption_column names the captions' column"
        )
    if not name.strip():
        raise InputError(f"{row.where}: {_FILE_COLUMN} is empty")
    return comparable(name), caption_lines(captions[0], row.where)
