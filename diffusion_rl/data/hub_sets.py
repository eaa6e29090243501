"""Hugging Face data sets, on the hub or in a folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from diffusion_rl import redaction
from diffusion_rl.data.image_files import is_hidden
from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import loading

log = redaction.logger(__name__)

_ADDRESS = re.compile(r"hf://datasets/(?P<repository>[^/]+/[^/@]+)(?:@(?P<revision>[^/]+))?/?(?P<part>.*?)/?")
_TRAINING_SPLIT = re.compile(r"(^|[^a-z])train(ing)?([^a-z]|$)")
_NOT_DATA = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")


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
