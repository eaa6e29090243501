"""What a folder says of its pictures: Hugging Face's metadata table, OneTrainer's masks and kohya's counts."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from diffusion_rl import redaction
from diffusion_rl.data.examples import Lines, caption_columns, caption_lines
from diffusion_rl.data.tables import Row, find_column, heading, object_rows
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import LABEL, comparable, without_labels

log = redaction.logger(__name__)


NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_FILE_COLUMN = "file_name"

# Not a year, nor a number such as 01, which puts folders in order.
_COUNTED_FOLDER = re.compile(r"(?P<repeats>[1-9]\d{0,2})_(?P<words>.*)")
_OTHER_PURPOSES = {"test", "val", "valid", "validation", "reg", "regularization", "regularisation"}
_FOLDERS_OF_SOURCES = {"before", "source", "sources", "control", "controls", "conditioning_images", "mask", "masks"}


def read_metadata(path: Path, column: str | None) -> dict[str, Lines]:
    """Return the captions by file name, relative to the metadata file."""
    captions: dict[str, Lines] = {}
    for row in metadata_rows(path):
        name, caption = name_and_caption(row, column)
        if name in captions and captions[name] != caption:
            raise InputError(f"{row.where}: {name} is listed twice, with different captions")
        captions[name] = caption
    return captions


def metadata_rows(path: Path) -> list[Row]:
    return object_rows(path, [_FILE_COLUMN])


def file_name(row: Row) -> str:
    """The row's picture, relative to the metadata file."""
    name = row.cells.get(find_column(row.cells, [_FILE_COLUMN]))
    if not isinstance(name, str):
        raise InputError(f"{row.where}: needs {_FILE_COLUMN}, but has {', '.join(row.cells)}")
    if not name.strip():
        raise InputError(f"{row.where}: {_FILE_COLUMN} is empty")
    return comparable(name)


def name_and_caption(row: Row, caption_column: str | None) -> tuple[str, Lines]:
    columns = [heading(name) for name in caption_columns(caption_column)]
    cells = {heading(column): value for column, value in row.cells.items()}
    name = cells.get(_FILE_COLUMN)
    captions = [cells[column] for column in columns if column in cells]
    if not isinstance(name, str) or len(captions) != 1:
        raise InputError(
            f"{row.where}: needs {_FILE_COLUMN} and one of {', '.join(columns)}, "
            f"but has {', '.join(row.cells)}; data.caption_column names the captions' column"
        )
    return file_name(row), caption_lines(captions[0], row.where)


class Concept(NamedTuple):
    """What a folder such as `5_zwx bag` says of its pictures."""

    repeats: int
    caption: str


def masks_by_picture(names: Collection[str]) -> dict[str, str]:
    labels = filter(None, map(LABEL.fullmatch, names))
    masks = {label["stem"].lower(): label.string for label in labels if label["kind"].lower() == "mask"}
    stems = {name: posixpath.splitext(name)[0].lower() for name in without_labels(names)}
    return {name: masks[stem] for name, stem in stems.items() if stem in masks}


def concepts_by_folder(source: str, names: Collection[str]) -> dict[str, Concept]:
    """kohya's layout holds only where every picture is in a folder with a count."""
    folders = sorted({posixpath.dirname(name) for name in names})
    matches = {folder: _COUNTED_FOLDER.fullmatch(posixpath.basename(folder)) for folder in folders}
    concepts = {folder: Concept(int(match["repeats"]), match["words"]) for folder, match in matches.items() if match}
    if len(concepts) < len(folders):
        return {}
    counts = ", ".join(f"{folder} {concept.repeats} times" for folder, concept in list(concepts.items())[:10])
    log.info(
        '%s: as in kohya\'s scripts, an epoch has the pictures of %s; data.layout "plain" ends that', source, counts
    )
    return concepts


def check_folder_names(source: str, names: Collection[str]) -> None:
    settle = 'Name a subfolder in data.path, or set data.layout to "plain" to train on every picture once'
    parts = {part for name in names for part in PurePosixPath(name).parts[:-1]}
    if others := sorted(part for part in parts if part.lower() in _OTHER_PURPOSES):
        raise InputError(
            f"{source}: the pictures in {' and '.join(others)} would be trained on like all others. {settle}. "
            "data.splits holds pictures out, and class images go in trainer.prior.path"
        )
    folders = {posixpath.dirname(name) for name in names}
    counted = [folder for folder in folders if _COUNTED_FOLDER.fullmatch(posixpath.basename(folder))]
    if 0 < len(counted) < len(folders):
        raise InputError(f"{source}: {min(counted)} has a count, but not every picture's folder has one. {settle}")


def check_no_folder_of_sources(source: str, names: Collection[str]) -> None:
    tops = {PurePosixPath(name).parts[0] for name in names}
    for folder in sorted(tops) if len(tops) > 1 else ():
        if folder.lower() in _FOLDERS_OF_SOURCES:
            raise InputError(
                f"{source}: the pictures in {folder} would be trained on as results. Name the results' own folder in "
                f'data.path, and for editing {folder} in data.source_path; or set data.layout to "plain"'
            )
