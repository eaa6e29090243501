"""Where an editing model's source pictures come from: a table's column, or a folder with matching names."""

import posixpath
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from PIL.Image import Image

from diffusion_rl.data.images import Geometry, fit
from diffusion_rl.data.tables import Row, find_column
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import sha256
from diffusion_rl.io.images import Size
from diffusion_rl.io.pictures import EXTENSIONS, comparable, decode_image, images_among, list_files
from diffusion_rl.models.editing import SourcePicture
from diffusion_rl.models.model import DiffusionModel

Sources = Literal["required", "optional", "ignored"]
COLUMN = "source"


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


def matching_sources(folder: Path, results: dict[str, Path]) -> dict[str, Path]:
    """For each result, the picture in `folder` that has its name, with any extension."""
    if not folder.is_dir():
        raise InputError(f"data.source_path: {folder} is not a folder")
    by_stem: dict[str, list[Path]] = {}
    for name, file in images_among(list_files(folder)).items():
        by_stem.setdefault(_stem(name), []).append(file)
    for name, file in results.items():
        count = len(by_stem.get(_stem(name), []))
        if count != 1:
            raise InputError(f"{file}: needs one source of its name in {folder}, which has {count}")
    return {name: by_stem[_stem(name)][0] for name in results}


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
