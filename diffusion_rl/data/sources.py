"""Where an editing model's source pictures come from: a table's column, or a folder with matching names."""

import os
import posixpath
import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from PIL.Image import Image

from diffusion_rl import redaction
from diffusion_rl.data.images import Geometry, fit
from diffusion_rl.data.tables import Row, find_column, heading
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import sha256
from diffusion_rl.io.images import EXTENSIONS, Size, comparable, decode_image, images_among, list_files
from diffusion_rl.models.editing import SourcePicture
from diffusion_rl.models.model import DiffusionModel

Sources = Literal["required", "optional", "ignored"]
COLUMN = "source"
_LIKE_A_SOURCE = re.compile(r"source|src|before|control|condition|input|original")
_CHECKED_ROWS = 100

log = redaction.logger(__name__)


def sources_for(model: DiffusionModel) -> Sources:
    if model.family.editing:
        return "required" if model.family.editing.is_required else "optional"
    return "optional" if model.family.editing_twin else "ignored"


def listed_sources(rows: Sequence[tuple[Path, Row]], sources: Sources) -> list[Path]:
    """The source of each row, which is relative to the row's table. There are none if the rows are not edits."""
    cells = [_source_cell(row) for _, row in rows]
    # For a model that need not edit, a column that only says where a row came from is no mistake.
    names_pictures = any(cell.lower().endswith(EXTENSIONS) and "://" not in cell for cell in cells)
    if sources == "ignored" or (sources == "optional" and not names_pictures):
        return []
    files = []
    for (table, row), cell in zip(rows, cells, strict=True):
        if not cell:
            raise InputError(f'{row.where}: needs a "{COLUMN}", the picture to be edited')
        files.append(table.parent / comparable(cell))
        if not files[-1].is_file():
            raise InputError(f"{row.where}: its source {cell} does not exist")
    return files


def _source_cell(row: Row) -> str:
    column = find_column(row.cells, [COLUMN]) if isinstance(row.cells, dict) else None
    cell = row.cells[column] if column else None
    return cell.strip() if isinstance(cell, str) else ""


def check_no_source_is_lost(rows: Sequence[tuple[Path, Row]], sources: Sources, trained: Collection[Path] = ()) -> None:
    """Refuse a column that names pictures and is not read: sources, or pictures that would be `trained` on instead."""
    is_read = bool(listed_sources(rows, sources))
    for table, row in rows[:_CHECKED_ROWS]:
        for column, cell in row.cells.items() if isinstance(row.cells, dict) else ():
            is_like_a_source = bool(_LIKE_A_SOURCE.search(heading(column)))
            if (
                not isinstance(cell, str)
                or not (is_like_a_source or trained)
                or (is_read and heading(column) == COLUMN)
            ):
                continue
            picture = _named_picture(table.parent, cell)
            if picture and (is_like_a_source or (picture in trained and not is_read)):
                raise InputError(f'{row.where}: "{column}" names {picture}, {_advice(column, sources, is_read)}')


def _named_picture(folder: Path, cell: str) -> Path | None:
    name = comparable(cell)
    candidates = [name] if name.lower().endswith(EXTENSIONS) else [f"{name}.{ending}" for ending in EXTENSIONS]
    return next((folder / own for own in candidates if os.path.isfile(folder / own)), None)


def _advice(column: str, sources: Sources, is_read: bool) -> str:
    if sources == "ignored":
        return (
            "but this model reads no second picture. Choose a model that edits, or take that column and its files out"
        )
    if is_read:
        return "but each result has only one source"
    if heading(column) == COLUMN:
        return "but without its extension; write that too"
    return f'which is not read as a source. Call the column "{COLUMN}", or take it and its files out'


def matching_sources(folder: Path, results: dict[str, Path]) -> dict[str, Path]:
    """For each result, the picture in `folder` that has its name, or that name and a number, with any extension."""
    if not folder.is_dir():
        raise InputError(f"data.source_path: {folder} is not a folder")
    found: dict[str, list[Path]] = {_stem(name): [] for name in results}
    unused: list[Path] = []
    for name, file in images_among(list_files(folder)).items():
        stem = _stem(name) if _stem(name) in found else re.sub(r"_\d+$", "", _stem(name))
        found.get(stem, unused).append(file)
    for name, file in results.items():
        if len(own := found[_stem(name)]) != 1:
            named = "".join(f", {source.name}" for source in own)
            raise InputError(f"{file}: needs one source of its name in {folder}, which has {len(own)}{named}")
    if unused := [file for file in unused if file not in results.values()]:
        log.warning("%d sources have no result, and are not trained on, such as %s", len(unused), unused[0])
    return {name: found[_stem(name)][0] for name in results}


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0].lower()


def read_source(file: Path, size: Size) -> SourcePicture:
    """It is read again whenever it is needed, so that thousands take no memory."""
    source = SourcePicture(f"{tuple(size)} {sha256(file)}", partial(_fitted, file, size))
    source.read()  # a broken file fails before any training
    return source


def _fitted(file: Path, size: Size) -> Image:
    image = decode_image(file, str(file))
    fitted, _ = fit(image, Geometry(image.height, image.width), size)
    return fitted
