"""From a folder to its examples. Each picture is decoded once, which gives its size and finds the broken ones."""

import json
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from diffusion_rl import limits, redaction
from diffusion_rl.config.data import FolderConfig
from diffusion_rl.data.examples import (
    BrokenSamples,
    Captioner,
    Example,
    Lines,
    caption_columns,
    caption_lines,
    with_bytes,
)
from diffusion_rl.data.images import Geometry, check_same_shape
from diffusion_rl.data.listed import layouts
from diffusion_rl.data.sources import Sources, check_no_source_is_lost, listed_sources, matching_sources
from diffusion_rl.data.tables import (
    COLUMNAR,
    Cell,
    ColumnarFile,
    Row,
    find_column,
    forget_cells,
    local_copy,
    training_files,
)
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.io.files import atomic, cache_folder, hash_texts
from diffusion_rl.io.images import EXTENSIONS, Size, decode_image, images_among, list_files, without_labels
from diffusion_rl.io.text import read_text

log = redaction.logger(__name__)


_CAPTION_FILE_BYTES = 8 * limits.TEXT_CHARACTERS

_MAX_THREADS = 16
_PICTURES_A_JOB = 64


class Folder:
    """The files of a folder that holds images, by their relative names."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder")
        self.files = list_files(path)
        self.images = images_among(self.files)
        if not self.images:
            raise InputError(f"{path} holds no images; looked in its subfolders too, for .{', .'.join(EXTENSIONS)}")
        self.tables = [name for name, file in self.files.items() if file.name.lower() in layouts.NAMES]
        self._spellings = {name.lower(): name for name in self.files}

    def find(self, name: str) -> str | None:
        """Return the name of the file that is called `name`, in any case of letters."""
        return name if name in self.files else self._spellings.get(name.lower())

    def listed_in(self, table: str, written: str) -> str | None:
        """As `find`, for a name that is relative to one of its tables."""
        return self.find(posixpath.normpath(posixpath.join(posixpath.dirname(table), written)))

    def sidecar_caption(self, image: str, extensions: Sequence[str]) -> Lines | None:
        """Read the caption in the file beside an image, if there is one."""
        stem, _ = posixpath.splitext(image)
        # The last form comes from typing ".txt" where Windows hides extensions.
        candidates = [f"{stem}.{extension}" for extension in extensions] + [f"{image}.txt", f"{stem}.txt.txt"]
        for name in filter(None, map(self.find, candidates)):
            path = self.files[name]
            return caption_lines(read_text(path, _CAPTION_FILE_BYTES), str(path))
        return None


@dataclass(frozen=True)
class _Listed:
    """A picture that has not been opened yet, and how to get its caption."""

    example: Example
    caption: Callable[[], Lines | None]


def check_layout(config: FolderConfig, sources: Sources = "ignored") -> None:
    """Refuse subfolders and columns which say that pictures are meant to be read otherwise than they would be."""
    path = local_copy(config.path)
    files = list_files(path)
    names = without_labels(images_among(files))
    if config.layout != "auto" or not names:
        return
    layouts.check_folder_names(config.path, names)
    if config.source_path:
        return
    tables = [file for file in files.values() if file.name.lower() in layouts.NAMES]
    rows = [(table, row) for table in tables for row in layouts.metadata_rows(table)]
    results = {table.parent / layouts.file_name(row) for table, row in rows}
    check_no_source_is_lost(rows, sources, {files[name] for name in names} - results)
    if not listed_sources(rows, sources):
        layouts.check_no_folder_of_sources(config.path, names)


def scan_folder(config: FolderConfig, read_captions: bool, sources: Sources = "ignored") -> list[Example]:
    """Return the usable examples."""
    broken = BrokenSamples(config.path, config.max_broken)
    listed = _list_pictures(config, read_captions and config.caption is None, sources, broken)
    captioner = Captioner(config.caption_lines)

    def examine(job: Sequence[_Listed]) -> list[Example]:
        return [_examined(picture, captioner, sizes) for picture in job]

    with _known_sizes(config.path) as sizes, ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        examined = list(chain.from_iterable(pool.map(examine, chunks(listed, _PICTURES_A_JOB))))

    usable = [example for example in examined if not example.error]
    if not usable:
        first_error = examined[0].error
        raise InputError(f"{config.path}: none of its {len(examined)} images is usable; the first was {first_error}")
    for example in examined:
        if example.error:
            broken.add(example.error, len(examined))
    for example in usable:
        if example.source_content and example.digest and not config.crop_sources:
            sides = sizes[example.digest]
            check_same_shape(Size(*sides[:2]), Size(*sides[2:]), example.name)
    _log_counts(config.path, usable, broken.count, read_captions)
    return usable


def _examined(picture: _Listed, captioner: Captioner, sizes: dict[str, list[int]]) -> Example:
    """`sizes` has the heights and widths of the pictures and sources that are known to decode, and takes new ones."""
    example = picture.example
    try:
        read = with_bytes(replace(example, digest=""))
        assert read.digest and isinstance(read.content, bytes)
        if len(sizes.get(read.digest, ())) < (4 if read.source_content else 2):
            image = decode_image(read.content, example.name)
            found = [image.height, image.width]
            if read.mask_content:
                decode_image(read.mask_content, str(example.mask_content))
            if read.source_content is not None:
                source = decode_image(read.source_content, str(example.source_content))
                found += [source.height, source.width]
            sizes[read.digest] = found
        examined = replace(example, digest=read.digest, geometry=Geometry(*sizes[read.digest][:2]))
        return captioner(examined, picture.caption())
    except InputError as error:
        return Example(example.name, error=str(error))


@contextmanager
def _known_sizes(folder: str) -> Iterator[dict[str, list[int]]]:
    """They are kept in the user's cache, so that a folder's pictures are not all decoded at every start."""
    path = cache_folder() / "sizes" / hash_texts([os.path.abspath(folder)])
    sizes = {}
    with suppress(OSError, ValueError):
        sizes = json.loads(path.read_text())
    known = len(sizes)
    yield sizes
    if len(sizes) > known:
        with suppress(OSError), atomic(path, durable=False) as partial:  # without it, only time is lost
            partial.write_text(json.dumps(sizes))


def _list_pictures(config: FolderConfig, read_captions: bool, sources: Sources, broken: BrokenSamples) -> list[_Listed]:
    path = local_copy(config.path)
    tables = [path] if path.suffix.lower() in COLUMNAR else training_files(path, COLUMNAR)
    tables = [table for table in tables if _has_pictures(table)]
    loose = images_among(list_files(path)) if tables else {}
    # A data set's page may have a few pictures beside its tables.
    if not tables or (loose and not (path / "README.md").exists()):
        folder = Folder(path)
        edits = [] if config.source_path else _listed_edits(folder, config, read_captions, sources)
        return edits or _picture_files(folder, config, read_captions, broken)
    if config.source_path:
        raise InputError(f"data.source_path has no effect, because {config.path} holds its pictures in tables")
    if config.masks:
        raise InputError(f"data.masks has no effect, because {config.path} holds its pictures in tables")
    if loose:
        log.info("%s: the pictures in its tables are read, and not the %d beside them", config.path, len(loose))
    forget_cells()
    return [picture for table in tables for picture in _table_pictures(table, config, read_captions)]


def _has_pictures(table: Path) -> bool:
    return bool(ColumnarFile(table).picture_columns)


def _table_pictures(path: Path, config: FolderConfig, read_captions: bool) -> list[_Listed]:
    file = ColumnarFile(path)
    pictures = find_column(file.picture_columns, ["image", "img"]) or file.picture_columns[0]
    captions = find_column(file.schema.names, caption_columns(config.caption_column)) if read_captions else None
    if read_captions and config.caption_column and not captions:
        raise InputError(f"{path}: has no column {config.caption_column}, but {', '.join(file.schema.names)}")
    listed: list[_Listed] = []
    for group, rows in enumerate(file.rows([captions] if captions else [])):
        for row, cells in enumerate(rows):
            name = f"{path}, row {len(listed) + 1}"
            example = Example(name, Cell(path, group, row, pictures), config.caption, block=(path, group))
            listed.append(_Listed(example, partial(caption_lines, cells[captions], name) if captions else _no_caption))
    return listed


def _no_caption() -> None:
    return None


def _picture_files(folder: Folder, config: FolderConfig, read_captions: bool, broken: BrokenSamples) -> list[_Listed]:
    is_plain = config.layout == "plain"
    names = list(folder.images) if is_plain else without_labels(folder.images)
    if not names:
        raise InputError(f"{config.path} holds masks, and no other images")
    masks = _masks(folder, config, len(folder.images) - len(names))
    sources = {}
    if config.source_path:
        source_folder = Path(config.source_path)
        names = [name for name in names if not folder.images[name].resolve().is_relative_to(source_folder.resolve())]
        if not names:
            raise InputError(f"data.source_path: {source_folder} holds the results too; give each a folder of its own")
        sources = matching_sources(source_folder, {name: folder.images[name] for name in names})
    concepts = {} if is_plain else layouts.concepts_by_folder(config.path, names)
    in_tables = _listed_captions(folder, config, broken) if read_captions else {}

    def caption(name: str) -> Lines | None:
        if in_tables.get(name):
            return in_tables[name]
        own = folder.sidecar_caption(name, ["txt"] if is_plain else ["txt", "caption"])
        if own is None and name in in_tables:
            return in_tables[name]
        concept = concepts.get(posixpath.dirname(name))
        return caption_lines(concept.caption, name) if own is None and concept else own

    listed = []
    for name in names:
        path = folder.images[name]
        repeats = concepts[posixpath.dirname(name)].repeats if concepts else 1
        example = Example(str(path), path, config.caption, repeats=repeats, mask_content=masks.get(name))
        example = replace(example, source_content=sources.get(name))
        listed.append(_Listed(example, partial(caption, name) if read_captions else _no_caption))
    return listed


def _listed_edits(folder: Folder, config: FolderConfig, read_captions: bool, sources: Sources) -> list[_Listed]:
    """One for each row of the metadata, if it names sources. The folder's other pictures are not results."""
    if sources == "ignored":
        return []
    rows = [(table, row) for table in folder.tables for row in layouts.metadata_rows(folder.files[table])]
    files = listed_sources([(folder.files[table], row) for table, row in rows], sources)
    if not files:
        return []
    masks = _masks(folder, config, len(folder.images) - len(without_labels(folder.images)))
    listed = []
    for (table, row), source in zip(rows, files, strict=True):
        name = folder.listed_in(table, layouts.file_name(row))
        if name is None:
            raise InputError(f"{row.where}: {layouts.file_name(row)} does not exist")
        path = folder.files[name]
        example = Example(str(path), path, config.caption, mask_content=masks.get(name), source_content=source)
        listed.append(_Listed(example, partial(_caption_of, row, config) if read_captions else _no_caption))
    return listed


def _caption_of(row: Row, config: FolderConfig) -> Lines:
    _, caption = layouts.name_and_caption(row, config.caption_column)
    return caption


def _masks(folder: Folder, config: FolderConfig, labels: int) -> dict[str, Path]:
    masks = layouts.masks_by_picture(folder.images) if labels else {}
    if not config.masks:
        if labels:
            log.info("%s: %d masks are not trained on; data.masks weights the loss by them", config.path, labels)
        return {}
    if not masks:
        raise InputError(f"data.masks has no effect, because {config.path} has no NAME-masklabel.png beside a picture")
    log.info("%s: %d pictures have masks, which weight their loss", config.path, len(masks))
    return {name: folder.images[mask] for name, mask in masks.items()}


def _listed_captions(folder: Folder, config: FolderConfig, broken: BrokenSamples) -> dict[str, Lines]:
    """Return the captions that the folder's metadata files give, by the image's name."""
    tables = {name: folder.files[name] for name in folder.tables}
    if config.caption_column and not tables:
        raise InputError(
            f"data.caption_column has no effect, because {config.path} has no {' or '.join(layouts.NAMES)}"
        )
    folders_with_a_table = {path.parent for path in tables.values()}
    if len(folders_with_a_table) < len(tables):
        kinds = sorted({path.name for path in tables.values()})
        raise InputError(f"{config.path} has both {' and '.join(kinds)}; keep one")

    captions = {}
    for table, path in tables.items():
        rows = layouts.read_metadata(path, config.caption_column)
        for written, caption in rows.items():
            name = folder.listed_in(table, written)
            if name:
                captions[name] = caption
            else:
                broken.add(f"{written}: listed in {path}, but there is no such file", len(rows))
    return captions


def _log_counts(path: str, examples: list[Example], skipped: int, read_captions: bool) -> None:
    if not read_captions:
        log.info("%s: %d images, %d skipped", path, len(examples), skipped)
        return
    captioned = sum(bool(example.caption) for example in examples)
    log.info("%s: %d images, %d with captions, %d skipped", path, len(examples), captioned, skipped)
