"""The files of a folder of images."""

import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from diffusion_rl import limits
from diffusion_rl.data import metadata
from diffusion_rl.data.captions import Lines, caption_lines
from diffusion_rl.data.image_files import EXTENSIONS, is_hidden
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import read_text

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

    def sidecar_caption(self, image: str, extensions: Sequence[str]) -> Lines | None:
        """Read the caption in the file beside an image, if there is one."""
        stem, _ = posixpath.splitext(image)
        # The last form comes from typing ".txt" where Windows hides extensions.
        candidates = [f"{stem}.{extension}" for extension in extensions] + [f"{image}.txt", f"{stem}.txt.txt"]
        for name in filter(None, map(self.find, candidates)):
            path = self.files[name]
            return caption_lines(read_text(path, _CAPTION_FILE_BYTES), str(path))
        return None
