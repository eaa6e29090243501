"""Examples: how they are captioned, split and decoded. Their order does not depend on the number of workers."""

import hashlib
import math
import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset

from diffusion_rl import limits, redaction
from diffusion_rl.config.data import Splits, Transform
from diffusion_rl.data.images import (
    Buckets,
    Geometry,
    apply_transforms,
    check_same_shape,
    fit,
    is_random,
    to_torchvision,
)
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import derive_seed, permutation, seeded
from diffusion_rl.io.files import hash_texts
from diffusion_rl.io.images import Size, decode_image
from diffusion_rl.io.text import clean_line

log = redaction.logger(__name__)


_EXAMPLES_A_JOB = 16

Lines = tuple[str, ...]

Item = TypeVar("Item")
Captions = Literal["required", "optional", "completed", "ignored"]
"""Those that are `completed` are read, and the trainer writes any that are missing."""


class Position(NamedTuple):
    """An example's place in the training order. For listed data, a block is an epoch."""

    block: int
    offset: int


_START = Position(0, 0)


@dataclass(frozen=True)
class Example:
    """One sample. It has `content` as it is stored, `pixels` [H, W, 3] once it is decoded, or an `error`."""

    name: str
    content: Path | bytes | Callable[[], bytes] = b""
    caption: str | None = None
    embedding: np.ndarray | None = None
    digest: str | None = None
    position: Position = _START
    pixels: np.ndarray | None = None
    geometry: Geometry | None = None
    error: str | None = None
    rejected: "Example | None" = None
    """In a pair, the picture that this one was preferred to."""
    block: Hashable = None
    """Names the examples that are stored, and best read, together."""
    size: Size | None = None
    """What it is, or will be, fitted to."""
    alternatives: tuple[str, ...] = ()
    """Captions of which one is drawn each time."""
    repeats: int = 1
    """How often an epoch has it."""
    mask_content: Path | bytes | None = None
    mask: np.ndarray | None = None
    """[H, W], once it is decoded: 255 where the loss counts in full."""
    source_content: Path | bytes | None = None
    source: Image.Image | None = None
    """Once it is decoded, the picture of which this one is an edit."""


class ExampleLoader(Dataset[list[Example]]):
    """Decodes and preprocesses examples. It is indexed by the examples themselves, so workers can decode a stream."""

    def __init__(
        self,
        transforms: list[Transform],
        buckets: Buckets | None,
        seed: tuple[int, ...] | None = None,
        crops_sources: bool = False,
    ) -> None:
        """With no `seed`, as for validation, the random transforms are left out. With no `buckets`, sizes are kept."""
        if seed is None:
            transforms = [transform for transform in transforms if not is_random(transform)]
        self.buckets = buckets
        self.seed = seed or ()
        self.crops_sources = crops_sources
        self.transforms = [to_torchvision(transform) for transform in transforms]
        self.is_random = any(is_random(transform) for transform in transforms)

    def __getitem__(self, examples: list[Example]) -> list[Example]:
        return [self._decode_if_needed(example) for example in examples]

    def _decode_if_needed(self, example: Example) -> Example:
        return self.decode(example) if example.content else example

    def decode(self, example: Example) -> Example:
        """Replace the example's content by its pixels and geometry, or by an error."""
        try:
            example = with_bytes(example)
            image = _picture(example)
            decoded = self._processed(example, image)
            # With the same size and the same position, a source and a rejected picture get the same crop and flip.
            if example.source_content is not None:
                source = decode_image(example.source_content, f"the source of {example.name}")
                pixels = self._processed(example, self._aligned(source, image, example.name)).pixels
                decoded = replace(decoded, source_content=None, source=Image.fromarray(np.asarray(pixels)))
            if example.rejected is None:
                return decoded
            rejected = replace(example.rejected, caption=example.caption, position=example.position)
            other = self._processed(rejected, ImageOps.fit(_picture(rejected), image.size))
            return replace(decoded, rejected=replace(other, source=decoded.source))
        except InputError as error:
            return replace(example, content=b"", error=str(error))
        except ValueError as error:
            return replace(example, content=b"", error=f"{example.name}: data.preprocessing: {error}")

    def _aligned(self, source: Image.Image, result: Image.Image, name: str) -> Image.Image:
        if self.crops_sources:
            return ImageOps.fit(source, result.size)
        check_same_shape(Size(result.height, result.width), Size(source.height, source.width), name)
        return source.resize(result.size, Image.Resampling.BICUBIC)

    def _processed(self, example: Example, image: Image.Image) -> Example:
        geometry = Geometry(image.height, image.width)
        mask = _mask(example, image)
        if self.transforms:
            with seeded(*self.seed, "preprocessing", *example.position):
                image, mask, geometry = apply_transforms(image, mask, self.transforms)
        size = Size(image.height, image.width)
        if self.buckets:
            size = example.size or self.buckets.nearest(size)
            image, geometry = fit(image, geometry, size)
            if mask:
                mask, _ = fit(mask, geometry, size)
        decoded = replace(example, content=b"", pixels=np.asarray(image), geometry=geometry, size=size)
        return replace(decoded, mask_content=None, mask=np.asarray(mask)) if mask else decoded

    def stream(self, examples: Iterable[Example], workers: int = 0, skip: Container[Any] = ()) -> Iterator[Example]:
        """Decode `examples`, except those whose digest is in `skip`."""
        pending = (replace(example, content=b"") if example.digest in skip else example for example in examples)
        if not workers:
            yield from map(self._decode_if_needed, pending)
            return
        jobs = batched(pending, _EXAMPLES_A_JOB)
        loader = DataLoader(self, None, sampler=jobs, num_workers=workers, collate_fn=list, worker_init_fn=_detach)
        for decoded in loader:
            yield from decoded


def with_bytes(example: Example) -> Example:
    """The example with its files read. Its digest is made afresh, since they may have been edited."""
    content = _read(example.content, example.name)
    mask = example.mask_content and _read(example.mask_content, f"the mask of {example.name}")
    source = example.source_content and _read(example.source_content, f"the source of {example.name}")
    read = replace(example, content=content, mask_content=mask, source_content=source)
    if example.digest is None:
        return read
    digest = hashlib.sha256(content).hexdigest()
    if source:
        digest = hash_texts([digest, "from", hashlib.sha256(source).hexdigest()])
    if example.rejected and example.rejected.content:
        other = _read(example.rejected.content, example.rejected.name)
        both = hash_texts([digest, hashlib.sha256(other).hexdigest()])
        read = replace(read, rejected=replace(example.rejected, content=other, digest=both))
    return replace(read, digest=hash_texts([digest, hashlib.sha256(mask).hexdigest()]) if mask else digest)


def _read(content: Path | bytes | Callable[[], bytes], name: str) -> bytes:
    if not isinstance(content, Path):
        return content() if callable(content) else content
    try:
        if content.stat().st_size > limits.IMAGE_BYTES:
            raise InputError(f"{name}: larger than the limit of {limits.IMAGE_BYTES:,} bytes")
        return content.read_bytes()
    except OSError as error:
        raise InputError(f"{name}: unreadable image ({error.strerror})") from None


def _picture(example: Example) -> Image.Image:
    return decode_image(_read(example.content, example.name), example.name)


def _mask(example: Example, image: Image.Image) -> Image.Image | None:
    if example.mask_content is None:
        return None
    return decode_image(example.mask_content, f"the mask of {example.name}").convert("L").resize(image.size)


def by_size(examples: Sequence[Example], rows: Iterable[int], limit: int) -> list[Sequence[int]]:
    """`rows` of `examples` in micro-batches of at most `limit`, each with pictures of one size."""
    groups: dict[Size | None, list[int]] = {}
    for row in rows:
        groups.setdefault(examples[row].size, []).append(row)
    return [micro_batch for group in groups.values() for micro_batch in chunks(group, limit)]


def batched(examples: Iterator[Example], size: int) -> Iterator[list[Example]]:
    while batch := list(islice(examples, size)):
        yield batch


def _detach(_worker: int) -> None:
    """Make a worker obey only its parent's SIGTERM, so that the parent can save when the whole job is signalled."""

    def watch() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=watch, daemon=True).start()


class BrokenSamples:
    """Names and counts unusable samples, and stops the run when there are too many."""

    def __init__(self, source: str, max_share: float) -> None:
        self.source = source
        self.max_share = max_share
        self.count = 0
        self._named: set[str] = set()

    def add(self, error: str, out_of: int) -> None:
        self.count += 1
        if error not in self._named:
            self._named.add(error)
            log.warning("skipped %s (%d so far)", error, self.count)
        allowed = self.max_share * out_of
        if self.max_share > 0:
            allowed = max(allowed, 1)  # one bad file among a handful is not a broken data set
        if self.count > allowed:
            raise InputError(
                f"{self.source}: {self.count} samples are unusable, more than data.max_broken ({self.max_share:g}) "
                f"allows. The last was {error}"
            )


def caption_columns(chosen: str | None) -> tuple[str, ...]:
    return (chosen,) if chosen else ("text", "caption", "prompt")


def caption_lines(value: Any, where: str) -> Lines:
    """The lines of a text, or the texts of a list, that are not blank."""
    if isinstance(value, str):
        value = value.split("\n")
    elif value is None:
        value = []
    if not isinstance(value, list) or not all(isinstance(line, str) for line in value):
        raise InputError(f"{where}: the caption {value!r:.80} is not text")
    return tuple(filter(None, (clean_line(line, where) for line in value)))


class Captioner:
    """Gives an example its caption, as `data.caption_lines` says."""

    def __init__(self, choice: str | None) -> None:
        self.choice = choice

    def __call__(self, example: Example, lines: Lines | None) -> Example:
        if lines is None:
            return example
        if len(lines) > 1 and self.choice is None:
            self.choice = "join"
            log.warning(
                'captions of several lines, such as that of %s, are joined. Set data.caption_lines to "random" to '
                'draw one each time, as OneTrainer does, or to "first", as kohya\'s scripts do',
                example.name,
            )
        if len(lines) > 1 and self.choice != "join":
            return replace(example, caption=lines[0], alternatives=lines if self.choice == "random" else ())
        return replace(example, caption=clean_line(" ".join(lines), example.name))


class ImageData(ABC):
    """An endless, seeded order of training examples, and fixed held-out ones."""

    captions: list[str] | None = None
    """Every training caption, where they are known beforehand."""
    has_sources: bool

    @property
    @abstractmethod
    def epoch_samples(self) -> int: ...

    @abstractmethod
    def batches(self, step: int, batch_size: int, skip: Container[Any] = ()) -> Iterator[list[Example]]:
        """Yield this process's part of each batch from `step` on. Images with a digest in `skip` stay undecoded."""

    @abstractmethod
    def read(self, *splits: str, buckets: Buckets | None = None) -> Iterator[Example]:
        """Read the first of `splits` that is not empty, alike on every process and with no random transform.

        `buckets` replace those of training.
        """

    @abstractmethod
    def fingerprints(self) -> dict[str, str]:
        """Return a hash of each part of the data, by its name in a sentence."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


def split(
    items: Sequence[Item], identify: Callable[[Item], str], shares: Splits | None, seed: int, unit: str
) -> dict[str, list[Item]]:
    """Divide `items` into seeded train, val and test parts, each in the original order."""
    if shares is None:
        return {"val": [], "test": [], "train": list(items)}
    wanted = {"val": shares.val, "test": shares.test}
    if shares.by == "order":
        order = permutation(len(items), seed, "splits")
        val_count, test_count = (_part_size(share, len(items)) for share in wanted.values())
        held_out = val_count + test_count
        parts = {"val": order[:val_count], "test": order[val_count:held_out], "train": order[held_out:]}
    else:
        parts = _by_lot([derive_seed(seed, "splits", identify(item)) / 2**63 for item in items], shares)
    if not parts["train"] or any(share and not parts[name] for name, share in wanted.items()):
        raise InputError(f"data.splits: {len(items)} {unit} are too few to give each split at least one")
    return {name: [items[index] for index in sorted(part)] for name, part in parts.items()}


def _by_lot(lots: list[float], shares: Splits) -> dict[str, list[int]]:
    """Each item has a lot in [0, 1). The lowest lots are for validation and the highest for the test.

    Where chance leaves a part of a small set empty, it takes the nearest item.
    """
    order = sorted(range(len(lots)), key=lots.__getitem__)
    val_count = max(sum(lot < shares.val for lot in lots), math.ceil(shares.val))
    test_count = max(sum(lot >= 1 - shares.test for lot in lots), math.ceil(shares.test))
    if val_count + test_count >= len(lots):
        val_count, test_count = (_part_size(share, len(lots)) for share in (shares.val, shares.test))
    test_start = max(val_count, len(lots) - test_count)
    return {"val": order[:val_count], "test": order[test_start:], "train": order[val_count:test_start]}


def _part_size(share: float, total: int) -> int:
    """A part that has a share is never empty."""
    return max(1, round(share * total)) if share else 0


def first_filled(parts: Mapping[str, list[Item]], names: Sequence[str]) -> list[Item]:
    """Return the first of the named parts that is not empty."""
    return next((parts[name] for name in names if parts[name]), [])
