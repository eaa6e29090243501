"""What `evaluate --real` and `--fake` read: a folder, shards, or saved statistics."""

import hashlib
import zipfile
from collections.abc import Iterator
from itertools import count, groupby, islice
from pathlib import Path

import numpy as np
import torch

from diffusion_rl.config.data import FolderConfig
from diffusion_rl.data import shards
from diffusion_rl.data.examples import BrokenSamples, Example, ExampleLoader
from diffusion_rl.data.folder import find_images, images_among, list_files, scan_folder
from diffusion_rl.data.loading import to_inputs
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.measure import ImageSet
from diffusion_rl.functional.metrics import moments
from diffusion_rl.io.files import atomic, sha256
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.parallel.processes import Processes

_MAX_BROKEN = 0.1
_BATCH_PIXELS = 2**24


class ImageSource:
    """Images that are read one batch at a time, at their own size."""

    def __init__(self, location: str, captions: bool, allow_pipe: bool) -> None:
        self.location, self.captions, path = location, captions, Path(location)
        self.files: list[Path] = []
        self.shards: list[str] = []
        if not path.is_dir():
            if shards.is_local(location) and not path.exists() and not set("{*") & set(location):
                raise InputError(f"{location}: no such folder, shard or statistics file")
            shards.check_pipes([location], allow_pipe)
            self.shards = shards.find_shards([location], _MAX_BROKEN)
        elif (tars := sorted(path.glob("[!.]*.tar"))) and not images_among(list_files(path)):
            self.shards = [str(tar) for tar in tars]
        else:
            self.files = list(find_images(path)[0].values())

    def digest(self) -> str | None:
        """A hash of the content; None if it is not all on this machine."""
        if not all(map(shards.is_local, self.shards)):
            return None
        return hashlib.sha256(" ".join(sha256(Path(x)) for x in self.files or self.shards).encode()).hexdigest()

    def records(self) -> Iterator[Example]:
        if self.shards:
            return (example for url in self.shards for example, _, _ in shards.read_shard(url, self.captions))
        if self.captions:
            return iter(scan_folder(FolderConfig(type="folder", path=self.location), read_captions=True))
        return (Example(str(file), file) for file in self.files)

    def batches(self, size: int, processes: Processes) -> Iterator[tuple[int, Inputs]]:
        """This process's batches, each with a number that gives its place."""
        records, broken = self.records(), BrokenSamples(shards.redacted(self.location), _MAX_BROKEN)
        for turn in count():
            if not (chunk := list(islice(records, size))):
                return
            if turn % processes.count != processes.rank:
                continue
            place = turn * size
            for shape, run in groupby(ExampleLoader([], None).stream(chunk), lambda x: x.geometry):
                if shape is None:
                    for example in run:
                        broken.add(example.error or "", len(self.files) or max(1000, place))
                    continue
                while batch := list(islice(run, max(1, _BATCH_PIXELS // (shape[0] * shape[1])))):
                    yield place, to_inputs(batch)
                    place += 1


def is_statistics(location: str) -> bool:
    return location.endswith(".npz")


def write_statistics(images: ImageSet, extractor: str, path: Path) -> None:
    """`mu` and `sigma` as pytorch-fid reads them, with each image's features for the other metrics."""
    mean, covariance = images.moments or moments(images.table["features"])
    arrays = {name: images.table[name].numpy() for name in ("features", "logits") if name in images.table}
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, mu=mean.numpy(), sigma=covariance.numpy(), extractor=extractor, **arrays)


def read_statistics(path: Path, extractor: str) -> ImageSet:
    """A file that names no extractor is taken for pytorch-fid's, which is Inception."""
    try:
        with np.load(path, allow_pickle=False) as saved:
            own = str(saved["extractor"]) if "extractor" in saved else f"inception-{len(saved['mu'])}"
            table = {name: torch.from_numpy(saved[name]) for name in ("features", "logits") if name in saved}
            images = ImageSet(
                table, (torch.from_numpy(saved["mu"]).double(), torch.from_numpy(saved["sigma"]).double())
            )
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: not a readable statistics file with mu and sigma ({error})") from None
    if own.partition(" (")[0] != extractor.partition(" (")[0]:
        raise InputError(f"{path} holds features of {own}, not of {extractor}; pass the same --features")
    return images
