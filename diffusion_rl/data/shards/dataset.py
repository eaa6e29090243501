"""Data that is streamed from WebDataset shards, of which some may be missing."""

import glob
import math
import random
import zlib
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import chain, count, islice, zip_longest
from pathlib import Path
from typing import Any

from braceexpand import braceexpand

from diffusion_rl import limits, redaction
from diffusion_rl.config.data import WebDatasetConfig
from diffusion_rl.data.examples import (
    BrokenSamples,
    Captions,
    Example,
    ExampleLoader,
    ImageData,
    Position,
    first_filled,
    split,
)
from diffusion_rl.data.images import Buckets
from diffusion_rl.data.shards.embeddings import Embeddings, MissingEmbeddingError
from diffusion_rl.data.shards.tars import READ_ERRORS, BadEndError, CaptionReader, TarSample, count_images, read_tar
from diffusion_rl.data.shards.transfer import is_local, is_pipe, why_missing
from diffusion_rl.data.sources import Sources
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import derive_seed
from diffusion_rl.io.files import hash_texts
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.redaction import redact_location

log = redaction.logger(__name__)


_HASHED_BYTES = 2**28  # over all shards, so that a large set starts as quickly as a small one
_MAX_PROBES = 200
_PARALLEL_PROBES = 16

SHARDS_A_BLOCK = 4
_LEAST_SAMPLES_FOR_A_SHARE = 1000  # so that a few bad samples at the start do not end a run


class Shards:
    """The shards that some patterns name. More than the share `max_missing` of missing ones is an InputError.

    Missing local shards are left out of `urls`. Remote ones stay in it, so that the splits and the order of the
    others do not depend on what a server answers.
    """

    def __init__(self, patterns: list[str], max_missing: float) -> None:
        named = [match for url in expand(patterns) for match in _glob(url.removeprefix("file://"))]
        self.max_missing = max_missing
        self.total = len(named)
        self.missing = {url: "" for url in named if is_local(url) and not Path(url).is_file()}
        """The reason for each missing shard, where one is known."""
        self.urls = [url for url in named if url not in self.missing]

        remote = [url for url in self.urls if not is_local(url) and not is_pipe(url)]
        probed = remote[:: math.ceil(len(remote) / _MAX_PROBES)] if remote else []
        with ThreadPoolExecutor(_PARALLEL_PROBES) as pool:
            for url, reason in zip(probed, pool.map(why_missing, probed), strict=True):
                if reason is not None:
                    self.missing[url] = reason

        if self.missing:
            checked = self.total - len(remote) + len(probed)
            self._refuse_if_too_many(checked)
            log.warning("%s", self._describe_missing(checked))

    def read(self, url: str, captions: CaptionReader | None) -> Iterator[TarSample]:
        """Yield a shard's samples. A missing or damaged shard ends with one sample that has an error."""
        name = redact_location(url)
        is_empty = True
        try:
            for sample in read_tar(url, captions):
                is_empty = False
                yield sample
        except READ_ERRORS as error:
            command_failed = is_pipe(url) and isinstance(error, OSError)
            reason = "its command failed" if command_failed else str(error)
            if isinstance(error, FileNotFoundError) or (is_pipe(url) and is_empty):
                self.missing[url] = reason
                self._refuse_if_too_many(self.total)
                yield TarSample(Example(name, error=f"{name}, which is missing: {reason}"))
            else:
                damage = Example(name, error=f"the rest of {name}, which is damaged: {reason}")
                # A bad end interrupts no member, so it leaves the order of the samples as it is.
                yield TarSample(damage, takes_a_place=not isinstance(error, BadEndError))

    def fingerprint(self) -> str:
        """Hash each local shard's size and its start, and the number of remote ones."""
        paths = [Path(url) for url in self.urls if is_local(url)]
        parts = [str(len(self.urls))]
        for path in paths:
            with path.open("rb") as file:
                parts.append(f"{path.stat().st_size} {zlib.crc32(file.read(_HASHED_BYTES // len(paths)))}")
        return hash_texts(parts)

    def _refuse_if_too_many(self, checked: int) -> None:
        if len(self.missing) == checked or len(self.missing) > self.max_missing * checked:
            raise InputError(self._describe_missing(checked))

    def _describe_missing(self, checked: int) -> str:
        shards = "shards" if checked == self.total else "sampled shards"
        names = ", ".join(redact_location(url) for url in islice(self.missing, 20))
        report = f"{len(self.missing)} of {checked} {shards} are missing: {names}"
        first_reason = next(iter(self.missing.values()))
        return f"{report} ({first_reason})" if first_reason else report


def check_pipes(patterns: list[str], allowed: bool) -> None:
    for url in expand(patterns):
        if is_pipe(url) and not allowed:
            raise InputError(f"{redact_location(url)} runs a shell command; pass --allow-pipe if you trust it")


def expand(patterns: list[str]) -> list[str]:
    """Expand brace patterns such as `{000..099}`. In a local path a backslash may be Windows' separator."""
    try:
        expanded = chain.from_iterable(braceexpand(pattern, escape=not is_local(pattern)) for pattern in patterns)
        urls = list(islice(expanded, limits.SHARDS + 1))
    except ValueError:  # its message quotes the whole URL
        raise InputError(f"unbalanced braces in {', '.join(map(redact_location, patterns))}") from None
    if len(urls) > limits.SHARDS:
        raise InputError(f"{redact_location(patterns[0])}: more than the limit of {limits.SHARDS:,} shards")
    return urls


def _glob(url: str) -> list[str]:
    """Return the files that a local pattern matches. Anything else stands for itself."""
    if not is_local(url) or Path(url).exists():
        return [url]
    return sorted(glob.glob(url)) or [url]


class _Tally:
    """Counts the good and the broken samples of one pass over a stream, whose length is not known."""

    def __init__(self, source: str, max_broken: float) -> None:
        max_share = min(max_broken, 0.999)  # an endless stream of nothing but errors must stop
        self.broken = BrokenSamples(source, max_share)
        self.good = 0

    def add_error(self, error: str) -> None:
        seen = self.good + self.broken.count + 1
        self.broken.add(error, max(seen, _LEAST_SAMPLES_FOR_A_SHARE))

    def usable(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            if example.error:
                self.add_error(example.error)
            else:
                self.good += 1
                yield example
        if not self.good:
            raise InputError(f"{self.broken.source}: no usable sample; each needs an image member, such as KEY.jpg")


class StreamedData(ImageData):
    """Each process cycles through its own shards, so processes see disjoint samples and take equal steps.

    Shards are read in blocks, and the samples of a block are interleaved and shuffled. The position is a block and
    an index in it, so resuming reads at most one block again.
    """

    def __init__(
        self,
        config: WebDatasetConfig,
        buckets: Buckets,
        seed: int,
        processes: Processes,
        captions: Captions,
        embedding_dim: int | None,
        sources: Sources = "ignored",
    ) -> None:
        self.config = config
        self.buckets = buckets
        self.seed = seed
        self.processes = processes
        self.needs_captions = captions
        reads_captions = captions != "ignored" and config.caption is None
        self.caption_reader = CaptionReader(config.caption_column, config.caption_lines) if reads_captions else None
        self.source = redact_location(config.patterns[0])
        self.shards = Shards(config.patterns, config.max_broken)
        self.parts = split(self.shards.urls, _file_name, config.splits, seed, "shards")
        self.position = Position(0, 0)
        self.embeddings: Embeddings | None = None
        if config.embeddings:
            self.embeddings = Embeddings(config.embeddings, embedding_dim or 0, self.shards.urls)
        self.has_sources = sources == "required" or (sources == "optional" and self._begins_with_a_source())
        counts = [f"{len(urls)} {name} shards" for name, urls in self.parts.items() if urls]
        log.info("%s: %s", self.source, ", ".join(counts))

    def _begins_with_a_source(self) -> bool:
        examples = (sample.example for url in self.shards.urls for sample in self.shards.read(url, None))
        return next((example.source_content is not None for example in examples if not example.error), False)

    @cached_property
    def epoch_samples(self) -> int:
        if self.config.epoch_samples:
            return self.config.epoch_samples
        if not all(is_local(url) for url in self.parts["train"]):
            raise InputError("remote shards are not counted; set data.epoch_samples, or count in steps, not epochs")
        return max(1, sum(count_images(path) for path in self.parts["train"]))

    def batches(self, step: int, batch_size: int, skip: Container[Any] = ()) -> Iterator[list[Example]]:
        seed = (self.seed, self.processes.rank)
        loader = ExampleLoader(self.config.preprocessing, self.buckets, seed, self.config.crop_sources)
        tally = _Tally(self.source, self.config.max_broken)
        examples = tally.usable(loader.stream(self._endless(self.position, tally), self.config.workers))
        own_batch_size = len(self.processes.shard(range(batch_size)))
        while True:
            batch = list(islice(examples, own_batch_size))
            last = batch[-1].position
            self.position = Position(last.block, last.offset + 1)
            yield batch

    def read(self, *splits: str, buckets: Buckets | None = None) -> Iterator[Example]:
        urls = first_filled(self.parts, splits)
        if not urls:
            return iter(())
        tally = _Tally(self.source, self.config.max_broken)
        records = chain.from_iterable(self._records(url, tally) for url in urls)
        loader = ExampleLoader(self.config.preprocessing, buckets or self.buckets, None, self.config.crop_sources)
        return tally.usable(loader.stream(records))

    def fingerprints(self) -> dict[str, str]:
        return {"the shards": self.shards.fingerprint()}

    def state_dict(self) -> dict[str, Any]:
        return {"positions": self.processes.gather_objects(list(self.position))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        positions = [Position(*position) for position in state["positions"]]
        if len(positions) == self.processes.count:
            self.position = positions[self.processes.rank]
        else:
            self.position = Position(max(position.block for position in positions) + 1, 0)
            log.warning("the shards were being read by %d processes, so their order will not be exact", len(positions))

    def _endless(self, start: Position, tally: _Tally) -> Iterator[Example]:
        """Yield this process's examples from `start` on, each with its position."""
        empty_blocks = 0
        for block in count(start.block):
            empty_blocks += 1
            already_seen = start.offset if block == start.block else 0
            for offset, example in islice(enumerate(self._block(block, tally)), already_seen, None):
                empty_blocks = 0
                yield replace(example, position=Position(block, offset))
            if empty_blocks > len(self.parts["train"]) + 1:
                raise InputError(f"{self.source}: process {self.processes.rank} finds no images in its shards")

    @property
    def _shares_shards(self) -> bool:
        """With fewer shards than processes, all of them read every shard and take its samples in turn."""
        return len(self.parts["train"]) < self.processes.count

    def _block(self, block: int, tally: _Tally) -> Iterator[Example]:
        rank = self.processes.rank
        streams = [self._records(url, tally) for url in self._block_shards(block)]
        if self._shares_shards:
            streams = [islice(stream, rank, None, self.processes.count) for stream in streams]
        if not self.config.shuffle:
            return chain.from_iterable(streams)
        interleaved = (example for row in zip_longest(*streams) for example in row if example is not None)
        return _shuffled(interleaved, self.config.shuffle_buffer, derive_seed(self.seed, "samples", block, rank))

    def _block_shards(self, block: int) -> list[str]:
        """Choose the shards of a block. Each lap over this process's shards has its own order."""
        rank = self.processes.rank
        urls = list(self.parts["train"])
        if not self._shares_shards:
            urls = urls[rank :: self.processes.count]
        blocks_a_lap = math.ceil(len(urls) / SHARDS_A_BLOCK)
        lap, block_in_lap = divmod(block, blocks_a_lap)

        rng = random.Random(derive_seed(self.seed, "shards", lap, rank))
        if self.config.resample:
            urls = rng.choices(urls, k=len(urls))
        elif self.config.shuffle:
            rng.shuffle(urls)
        first = block_in_lap * SHARDS_A_BLOCK
        return urls[first : first + SHARDS_A_BLOCK]

    def _records(self, url: str, tally: _Tally) -> Iterator[Example]:
        for sample in self.shards.read(url, self.caption_reader):
            if sample.takes_a_place:
                yield self._with_conditions(sample, url)
            elif sample.example.error:
                tally.add_error(sample.example.error)

    def _with_conditions(self, sample: TarSample, url: str) -> Example:
        """Give the example its caption and embedding, or an error if it lacks one that is needed."""
        example = sample.example
        if example.error:
            return example
        if not self.has_sources:
            example = replace(example, source_content=None)
        elif example.source_content is None:
            raise InputError(f"{example.name}: needs a KEY.source.png, the picture to be edited")
        if not self.config.masks:
            example = replace(example, mask_content=None)
        if self.config.caption is not None:
            example = replace(example, caption=self.config.caption)
        if self.needs_captions == "required" and example.caption is None:
            return Example(
                example.name, error=f"{example.name}: no .txt caption, nor one in a .json (see data.caption_column)"
            )
        if self.embeddings is None:
            return example
        try:
            return replace(example, embedding=self.embeddings.find(url, sample.key, sample.npy))
        except MissingEmbeddingError as error:
            return Example(example.name, error=str(error))


def _shuffled(examples: Iterable[Example], buffer_size: int, seed: int) -> Iterator[Example]:
    """Shuffle a stream by holding `buffer_size` examples back and letting a random one go."""
    rng = random.Random(seed)
    buffer = []
    for example in examples:
        buffer.append(example)
        if len(buffer) >= buffer_size:
            index = rng.randrange(buffer_size)
            buffer[index], buffer[-1] = buffer[-1], buffer[index]
            yield buffer.pop()
    rng.shuffle(buffer)
    while buffer:
        yield buffer.pop()


def _file_name(url: str) -> str:
    """What stays of a shard's address when the set is moved, or its key renewed."""
    return redact_location(url).partition("?")[0].replace("\\", "/").rpartition("/")[2]
