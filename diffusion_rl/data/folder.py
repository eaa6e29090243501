"""Images and their captions in a folder."""

import logging
import os
import posixpath
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from diffusion_rl import limits
from diffusion_rl.config.data import FolderConfig
from diffusion_rl.data import metadata
from diffusion_rl.data.examples import BrokenSamples, Example
from diffusion_rl.data.image_files import EXTENSIONS, decode_image, is_hidden
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import sha256
from diffusion_rl.io.text import clean_line, read_text

log = logging.getLogger(__name__)


def list_files(folder: Path) -> dict[str, Path]:
    """Every visible file under `folder` by its relative name, sorted the same way on every file system."""
    files, visited = {}, set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(x for x in folders if not is_hidden(x) and Path(parent, x).resolve() not in visited)
        for path in (Path(parent, name) for name in names if not is_hidden(name)):
            files[metadata.comparable(path.relative_to(folder).as_posix())] = path
    return dict(sorted(files.items()))


def images_among(files: dict[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if path.suffix[1:].lower() in EXTENSIONS}


def find_images(folder: Path) -> tuple[dict[str, Path], dict[str, Path]]:
    """The images, of which there must be some, and all the files."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    files = list_files(folder)
    if images := images_among(files):
        return images, files
    raise InputError(f"{folder} holds no images; looked in its subfolders too, for .{', .'.join(EXTENSIONS)}")


def scan_folder(config: FolderConfig, read_captions: bool) -> list[Example]:
    """The usable examples. Every image is decoded once, so that broken ones are known before training starts."""
    images, files = find_images(Path(config.path))
    broken = BrokenSamples(config.path, config.max_broken)
    folded = {name.lower(): path for name, path in files.items()}
    listed = _listed_captions(files, config, broken) if read_captions and config.caption is None else {}

    def examine(name: str) -> Example:
        example = Example(str(images[name]), images[name], listed.get(name, config.caption))
        try:
            decode_image(example.content, example.name)
            beside = [f"{posixpath.splitext(name)[0]}.txt", f"{name}.txt", f"{posixpath.splitext(name)[0]}.txt.txt"]
            sidecar = next(filter(None, (files.get(x) or folded.get(x.lower()) for x in beside)), None)
            if read_captions and example.caption is None and sidecar:
                text = read_text(sidecar, 8 * limits.TEXT_CHARACTERS)
                example = replace(example, caption=clean_line(text, str(sidecar)))
            return replace(example, digest=sha256(images[name]))
        except InputError as error:
            return replace(example, error=str(error))

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        examined = list(pool.map(examine, images))
    if not (examples := [example for example in examined if not example.error]):
        raise InputError(
            f"{config.path}: none of its {len(images)} images is usable; the first was {examined[0].error}"
        )
    for example in examined:
        if example.error:
            broken.add(example.error, len(images))
    bare = [example.name for example in examples if not example.caption]
    coverage = f", {len(examples) - len(bare)} with captions" if read_captions else ""
    log.info("%s: %d images%s, %d skipped", config.path, len(examples), coverage, broken.count)
    if read_captions and 0 < len(bare) < len(examples):
        log.warning("%d images have no caption and train with an empty one: %s", len(bare), ", ".join(bare[:5]))
    return examples


def _listed_captions(files: dict[str, Path], config: FolderConfig, broken: BrokenSamples) -> dict[str, str]:
    captions: dict[str, str] = {}
    tables = {name: path for name, path in files.items() if path.name.lower() in metadata.NAMES}
    if config.caption_column and not tables:
        raise InputError(
            f"data.caption_column has no effect, because {config.path} has no {' or '.join(metadata.NAMES)}"
        )
    if len({path.parent for path in tables.values()}) < len(tables):
        raise InputError(f"{config.path} has both {' and '.join(metadata.NAMES)}; keep one")
    spelling = {name.lower(): name for name in files}
    for table, path in tables.items():
        rows = metadata.read_metadata(path, config.caption_column)
        for written, caption in rows.items():
            name = posixpath.normpath(posixpath.join(posixpath.dirname(table), written))
            if found := name if name in files else spelling.get(name.lower()):
                captions[found] = caption
            else:
                broken.add(f"{written}: listed in {path}, but there is no such file", len(rows))
    return captions
