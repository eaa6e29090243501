"""What `evaluate --real` and `--fake` read: a folder, shards, or saved statistics."""

import hashlib
import zipfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
import torch

from diffusion_rl.config.data import FolderConfig
from diffusion_rl.data.examples import BrokenSamples, Example, ExampleLoader, batched
from diffusion_rl.data.listed.folder import Folder, scan_folder
from diffusion_rl.data.loading import to_inputs
from diffusion_rl.data.shards.dataset import Shards, check_pipes
from diffusion_rl.data.shards.tars import CaptionReader
from diffusion_rl.data.shards.transfer import is_local
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.scores import ImageSet
from diffusion_rl.functional.metrics import moments
from diffusion_rl.io.files import atomic, sha256
from diffusion_rl.io.images import images_among, list_files, without_labels
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.redaction import redact_location

_MAX_BROKEN = 0.1
_LEAST_SAMPLES_FOR_A_SHARE = 1000
_BATCH_PIXELS = 2**24


class ImageSource:
    """Images that are read one batch at a time, at their own size."""

    def __init__(self, location: str, captions: bool, allow_pipe: bool) -> None:
        self.location = location
        self.captions = captions
        self.files: list[Path] = []
        self.shards: Shards | None = None

        path = Path(location)
        if path.is_dir():
            tars = sorted(str(tar) for tar in path.glob("[!.]*.tar"))
            if tars and not images_among(list_files(path)):
                self.shards = Shards(tars, _MAX_BROKEN)
            else:
                images = Folder(path).images
                self.files = [images[name] for name in without_labels(images)]
        else:
            is_pattern = "{" in location or "*" in location
            if is_local(location) and not is_pattern and not path.exists():
                raise InputError(f"{location}: no such folder, shard or statistics file")
            check_pipes([location], allow_pipe)
            self.shards = Shards([location], _MAX_BROKEN)

    def digest(self) -> str | None:
        """Return a hash of the content, or None if some of it is remote."""
        paths = self.files
        if self.shards:
            if not all(is_local(url) for url in self.shards.urls):
                return None
            paths = [Path(url) for url in self.shards.urls]
        file_hashes = " ".join(sha256(path) for path in paths)
        return hashlib.sha256(file_hashes.encode()).hexdigest()

    def records(self) -> Iterator[Example]:
        """Yield the examples undecoded."""
        if self.shards:
            for url in self.shards.urls:
                yield from (
                    sample.example for sample in self.shards.read(url, CaptionReader() if self.captions else None)
                )
        elif self.captions:
            yield from scan_folder(FolderConfig(type="folder", path=self.location), read_captions=True)
        else:
            yield from (Example(str(file), file) for file in self.files)

    def batches(self, size: int, processes: Processes) -> Iterator[tuple[int, Inputs]]:
        """Yield this process's batches, each with a number that gives its place among those of all processes."""
        broken = BrokenSamples(redact_location(self.location), _MAX_BROKEN)
        loader = ExampleLoader([], None)
        for turn, records in enumerate(batched(self.records(), size)):
            if turn % processes.count != processes.rank:
                continue
            place = turn * size
            total = len(self.files) or max(_LEAST_SAMPLES_FOR_A_SHARE, place)
            # Only neighbours of one size can be stacked.
            for shape, examples in groupby(loader.stream(records), lambda example: example.size):
                if shape is None:
                    for example in examples:
                        broken.add(example.error or "", total)
                    continue
                batch_size = max(1, _BATCH_PIXELS // (shape.height * shape.width))
                for batch in batched(examples, batch_size):
                    yield place, to_inputs(batch)
                    place += 1


def is_statistics(location: str) -> bool:
    return location.endswith(".npz")


def write_statistics(images: ImageSet, extractor: str, path: Path) -> None:
    """Save `mu` and `sigma` as pytorch-fid reads them, with each image's features for the other metrics."""
    mean, covariance = images.moments or moments(images.table["features"])
    arrays = {name: images.table[name].numpy() for name in ("features", "logits") if name in images.table}
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, mu=mean.numpy(), sigma=covariance.numpy(), extractor=extractor, **arrays)


def read_statistics(path: Path, extractor: str) -> ImageSet:
    """Read saved statistics. A file that names no extractor is taken for pytorch-fid's, which uses Inception."""
    try:
        with np.load(path, allow_pickle=False) as saved:
            mean = torch.from_numpy(saved["mu"]).double()
            covariance = torch.from_numpy(saved["sigma"]).double()
            table = {name: torch.from_numpy(saved[name]) for name in ("features", "logits") if name in saved}
            saved_extractor = str(saved["extractor"]) if "extractor" in saved else f"inception-{len(mean)}"
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: not a readable statistics file with mu and sigma ({error})") from None
    if _without_remark(saved_extractor) != _without_remark(extractor):
        raise InputError(f"{path} holds features of {saved_extractor}, not of {extractor}; pass the same --features")
    return ImageSet(table, (mean, covariance))


def _without_remark(extractor: str) -> str:
    return extractor.partition(" (")[0]
