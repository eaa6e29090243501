"""Images and their captions in a folder."""

import os
import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from diffusion_rl import limits, redaction
from diffusion_rl.config.data import FolderConfig
from diffusion_rl.data import metadata
from diffusion_rl.data.examples import BrokenSamples, Example
from diffusion_rl.data.image_files import EXTENSIONS, decode_image, is_hidden
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import sha256
from diffusion_rl.io.text import clean_line, read_text
from diffusion_rl.parallel.processes import Processes

log = redaction.logger(__name__)

_MAX_THREADS = 8
_CAPTION_FILE_BYTES = 8 * limits.TEXT_CHARACTERS


def list_files(folder: Path) -> dict[str, Path]:
    """Return every visible file under `folder` by its relative name, sorted alike on every file system."""
    files = {}
    visited = set()  # symbolic links can form a cycle
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        visible = [name for name in subfolders if not is_hidden(name)]
        subfolders[:] = sorted(name for name in visible if Path(parent, name).resolve() not in visited)
        for name in names:
            if not is_hidden(name):
                path = Path(parent, name)
                files[metadata.comparable(path.relative_to(folder).as_posix())] = path
    return dict(sorted(files.items()))


def images_among(files: dict[str, Path]) -> dict[str, Path]:
    """The images, without the overview grids that `diffusion-rl sample` writes beside its own."""
    grids = {name.replace("-000.png", "-grid.png") for name in files if re.search(r"(^|/)\d{4,}-000\.png$", name)}
    return {name: path for name, path in files.items() if path.suffix[1:].lower() in EXTENSIONS and name not in grids}


class Folder:
    """The files of a folder that holds images, by their relative names."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder")
        self.files = list_files(path)
        self.images = images_among(self.files)
        if not self.images:
            raise InputError(f"{path} holds no images; looked in its subfolders too, for .{', .'.join(EXTENSIONS)}")
        self._spellings = {name.lower(): name for name in self.files}

    def find(self, name: str) -> str | None:
        """Return the name of the file that is called `name`, in any case of letters."""
        return name if name in self.files else self._spellings.get(name.lower())

    def sidecar_caption(self, image: str) -> str | None:
        """Read the caption in the .txt file beside an image, if there is one."""
        stem, _ = posixpath.splitext(image)
        # The last form comes from typing ".txt" where Windows hides extensions.
        for candidate in (f"{stem}.txt", f"{image}.txt", f"{stem}.txt.txt"):
            name = self.find(candidate)
            if name:
                path = self.files[name]
                return clean_line(read_text(path, _CAPTION_FILE_BYTES), str(path))
        return None


def scan_folder(config: FolderConfig, read_captions: bool, processes: Processes | None = None) -> list[Example]:
    """Return the usable examples. Every image is decoded once, so that broken ones are known before training.

    With `processes`, each one examines a part of the images, so all of them must make this call.
    """
    processes = processes or Processes()
    folder = Folder(Path(config.path))
    broken = BrokenSamples(config.path, config.max_broken)
    listed = {}
    if read_captions and config.caption is None:
        listed = _listed_captions(folder, config, broken)

    def examine(name: str) -> Example:
        path = folder.images[name]
        caption = listed.get(name, config.caption)
        try:
            decode_image(path, str(path))
            if read_captions and caption is None:
                caption = folder.sidecar_caption(name)
            return Example(str(path), path, caption, digest=sha256(path))
        except InputError as error:
            return Example(str(path), error=str(error))

    own_names = processes.shard(list(folder.images))
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        own_examples = list(pool.map(examine, own_names))
    examined = list(chain.from_iterable(processes.gather_objects(own_examples)))

    usable = [example for example in examined if not example.error]
    if not usable:
        first_error = examined[0].error
        raise InputError(f"{config.path}: none of its {len(examined)} images is usable; the first was {first_error}")
    for example in examined:
        if example.error:
            broken.add(example.error, len(examined))
    _log_counts(config.path, usable, broken.count, read_captions)
    return usable


def _log_counts(path: str, examples: list[Example], skipped: int, read_captions: bool) -> None:
    if not read_captions:
        log.info("%s: %d images, %d skipped", path, len(examples), skipped)
        return
    uncaptioned = [example.name for example in examples if not example.caption]
    captioned = len(examples) - len(uncaptioned)
    log.info("%s: %d images, %d with captions, %d skipped", path, len(examples), captioned, skipped)
    if captioned and uncaptioned:
        names = ", ".join(uncaptioned[:5])
        log.warning("%d images have no caption and train with an empty one: %s", len(uncaptioned), names)


def _listed_captions(folder: Folder, config: FolderConfig, broken: BrokenSamples) -> dict[str, str]:
    """Return the captions that the folder's metadata files give, by the image's name."""
    tables = {name: path for name, path in folder.files.items() if path.name.lower() in metadata.NAMES}
    if config.caption_column and not tables:
        raise InputError(
            f"data.caption_column has no effect, because {config.path} has no {' or '.join(metadata.NAMES)}"
        )
    folders_with_a_table = {path.parent for path in tables.values()}
    if len(folders_with_a_table) < len(tables):
        raise InputError(f"{config.path} has both {' and '.join(metadata.NAMES)}; keep one")

    captions = {}
    for table, path in tables.items():
        rows = metadata.read_metadata(path, config.caption_column)
        for written, caption in rows.items():
            relative = posixpath.normpath(posixpath.join(posixpath.dirname(table), written))
            name = folder.find(relative)
            if name:
                captions[name] = caption
            else:
                broken.add(f"{written}: listed in {path}, but there is no such file", len(rows))
    return captions
