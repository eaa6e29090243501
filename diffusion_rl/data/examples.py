"""From stored records to decoded, preprocessed examples, in order whatever the number of workers."""

import logging
import os
import signal
import threading
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from diffusion_rl.config.data import Transform
from diffusion_rl.data.image_files import decode_image
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import seeded
from diffusion_rl.io.images import Size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Example:
    """One sample. It has `content` as it is stored, `pixels` [H, W, 3] once decoded, or an `error`."""

    name: str
    content: Path | bytes = b""
    caption: str | None = None
    embedding: np.ndarray | None = None
    digest: str | None = None
    position: tuple[int, int] = (0, 0)  # (epoch or block of shards, index in it)
    pixels: np.ndarray | None = None
    geometry: tuple[int, int, int, int] | None = None
    error: str | None = None


class ExampleLoader(Dataset[list[Example]]):
    """Indexed by the examples themselves, so that a DataLoader's workers can decode a stream."""

    def __init__(self, transforms: list[Transform], size: Size | None, seed: tuple[int, ...] | None = None) -> None:
        """With no `seed`, as for validation, the random transforms are left out."""
        self.size, self.seed = size, seed
        kept = [t for t in transforms if seed is not None or t.type in ("Resize", "CenterCrop")]
        self.transforms = [getattr(v2, t.type)(**t.model_dump(exclude={"type"})) for t in kept]
        self.is_random = any(t.type not in ("Resize", "CenterCrop") for t in kept)

    def __getitem__(self, examples: Any) -> list[Example]:
        return [self.decode(example) if example.content else example for example in examples]

    def decode(self, example: Example) -> Example:
        try:
            image = decode_image(example.content, example.name)
            if self.transforms:
                with seeded(*(self.seed or ()), "preprocessing", *example.position):
                    image = v2.Compose(self.transforms)(image)
        except InputError as error:
            return replace(example, content=b"", error=str(error))
        except ValueError as error:
            return replace(example, content=b"", error=f"{example.name}: data.preprocessing: {error}")
        geometry = (image.height, image.width, 0, 0)
        if self.size and (image.height, image.width) != self.size:
            height = min(image.height, image.width * self.size.height // self.size.width)
            width = min(image.width, image.height * self.size.width // self.size.height)
            left, top = (image.width - width) // 2, (image.height - height) // 2
            geometry = (image.height, image.width, top * self.size.height // height, left * self.size.width // width)
            image = image.resize(self.size[::-1], Image.Resampling.BICUBIC, (left, top, left + width, top + height))
        return replace(example, content=b"", pixels=np.asarray(image), geometry=geometry)

    def stream(self, examples: Iterable[Example], workers: int = 0, skip: Container[Any] = ()) -> Iterator[Example]:
        """Decode `examples`, except those whose digest is in `skip`."""
        pending = (replace(example, content=b"") if example.digest in skip else example for example in examples)
        if not workers:
            yield from (self[[example]][0] for example in pending)
            return
        jobs: Any = iter(lambda: list(islice(pending, 16)), [])
        loader = DataLoader(self, None, sampler=jobs, num_workers=workers, collate_fn=list, worker_init_fn=_detach)
        for decoded in loader:
            yield from decoded


def _detach(_worker: int) -> None:
    """Outlive a SIGTERM sent to the whole job, so that the training process can save; obey only its own."""

    def watch() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=watch, daemon=True).start()


class BrokenSamples:
    """Names and counts unusable samples, and stops the run when there are too many."""

    def __init__(self, source: str, max_share: float) -> None:
        self.source, self.max_share = source, max_share
        self.count = 0
        self._named: set[str] = set()

    def add(self, error: str, out_of: int) -> None:
        self.count += 1
        if error not in self._named:
            self._named.add(error)
            log.warning("skipped %s (%d so far)", error, self.count)
        # One bad file among a handful is not a broken data set.
        if self.count > max(self.max_share * out_of, self.max_share > 0):
            raise InputError(
                f"{self.source}: {self.count} samples are unusable, more than data.max_broken ({self.max_share:g}) "
                f"allows. The last was {error}"
            )
