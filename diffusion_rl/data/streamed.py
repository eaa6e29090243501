"""Data that is streamed from shards."""

import logging
import random
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice, zip_longest
from typing import Any

import torch

from diffusion_rl.config.data import WebDatasetConfig
from diffusion_rl.data.base import Captions, ImageData, split
from diffusion_rl.data.embeddings import Embeddings, MissingEmbeddingError
from diffusion_rl.data.examples import BrokenSamples, Example, ExampleLoader
from diffusion_rl.data.shards import count_images, find_shards, is_local, read_shard, redacted
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import derive_seed
from diffusion_rl.io.images import Size
from diffusion_rl.parallel.processes import Processes

log = logging.getLogger(__name__)

SHARDS_A_BLOCK = 4
_LEAST_SAMPLES_FOR_A_SHARE = 1000


class StreamedData(ImageData):
    """Each process cycles through its own shards, so processes see disjoint samples and take equal steps.

    Shards are read in blocks, interleaved and shuffled within each. A position is (block, index in it),
    so resuming reads at most one block again.
    """

    def __init__(
        self,
        config: WebDatasetConfig,
        size: Size,
        seed: int,
        processes: Processes,
        captions: Captions,
        embedding_dim: int | None,
    ) -> None:
        self.config, self.size, self.seed, self.processes, self.needs_captions = config, size, seed, processes, captions
        shards = find_shards(config.patterns, config.max_broken)
        self.parts = split(shards, config.splits, seed, "shards")
        self.embeddings = config.embeddings and Embeddings(config.embeddings, embedding_dim or 0, shards)
        self.position = (0, 0)
        self.source = redacted(config.patterns[0])
        log.info("%s: %s", self.source, ", ".join(f"{len(x)} {name} shards" for name, x in self.parts.items() if x))

    @cached_property
    def epoch_samples(self) -> int:
        if self.config.epoch_samples:
            return self.config.epoch_samples
        if not all(map(is_local, self.parts["train"])):
            raise InputError("remote shards are not counted; set data.epoch_samples, or count in steps, not epochs")
        return max(1, sum(map(count_images, self.parts["train"])))

    def _records(self, shard: str) -> Iterator[Example]:
        for example, key, member in read_shard(shard, self.needs_captions != "ignored" and self.config.caption is None):
            if self.config.caption is not None:
                example = replace(example, caption=self.config.caption)
            if self.needs_captions == "required" and example.caption is None and not example.error:
                example = Example(example.name, error=f"{example.name}: no .txt caption")
            if self.embeddings and not example.error:
                try:
                    example = replace(example, embedding=self.embeddings.find(shard, key, member))
                except MissingEmbeddingError as error:
                    example = Example(example.name, error=str(error))
            yield example

    def _block(self, block: int) -> Iterator[Example]:
        train, rank, ranks = self.parts["train"], self.processes.rank, self.processes.count
        # With fewer shards than processes, all read every shard and take turns.
        shards, turns = (
            (train[rank::ranks], (0, None, 1)) if len(train) >= ranks else (list(train), (rank, None, ranks))
        )
        lap, part = divmod(block, -(-len(shards) // SHARDS_A_BLOCK))
        order = random.Random(derive_seed(self.seed, "shards", lap, rank))
        if self.config.resample:
            shards = order.choices(shards, k=len(shards))
        elif self.config.shuffle:
            order.shuffle(shards)
        streams = [islice(self._records(x), *turns) for x in shards[part * SHARDS_A_BLOCK :][:SHARDS_A_BLOCK]]
        if not self.config.shuffle:
            return (example for stream in streams for example in stream)
        mixed = (example for row in zip_longest(*streams) for example in row if example)
        return _shuffled(mixed, self.config.shuffle_buffer, derive_seed(self.seed, "samples", block, rank))

    def _endless(self, first_block: int, skipped: int) -> Iterator[Example]:
        empty = 0
        for block in count(first_block):
            empty += 1
            for index, example in islice(enumerate(self._block(block)), skipped if block == first_block else 0, None):
                empty = 0
                yield replace(example, position=(block, index))
            if empty > len(self.parts["train"]) + 1:
                raise InputError(f"{self.source}: process {self.processes.rank} finds no images in its shards")

    def _usable(self, examples: Iterable[Example]) -> Iterator[Example]:
        broken, good = BrokenSamples(self.source, min(self.config.max_broken, 0.999)), 0
        for example in examples:
            if example.error:
                broken.add(example.error, max(good + broken.count + 1, _LEAST_SAMPLES_FOR_A_SHARE))
            else:
                good += 1
                yield example
        if not good:
            raise InputError(f"{self.source}: no usable sample; each needs an image member, such as KEY.jpg")

    def batches(self, step: int, batch_size: int, skip: Container[Any] = ()) -> Iterator[list[Example]]:
        decoder = ExampleLoader(self.config.preprocessing, self.size, (self.seed, self.processes.rank))
        examples = self._usable(decoder.stream(self._endless(*self.position), self.config.workers))
        while True:
            batch = list(islice(examples, len(self.processes.shard(range(batch_size)))))
            self.position = (batch[-1].position[0], batch[-1].position[1] + 1)
            yield batch

    def read(self, *splits: str) -> Iterator[Example]:
        if not (shards := next((self.parts[name] for name in splits if self.parts[name]), None)):
            return iter(())
        records = (example for shard in shards for example in self._records(shard))
        return self._usable(ExampleLoader(self.config.preprocessing, self.size).stream(records))

    def state_dict(self) -> dict[str, Any]:
        return {"positions": self.processes.gather(torch.tensor([self.position])).tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        positions = state["positions"]
        if len(positions) == self.processes.count:
            self.position = tuple(positions[self.processes.rank])
        else:
            self.position = (max(block for block, _ in positions) + 1, 0)
            log.warning("the shards were being read by %d processes, so their order will not be exact", len(positions))


def _shuffled(examples: Iterable[Example], size: int, seed: int) -> Iterator[Example]:
    order, buffer = random.Random(seed), []
    for example in examples:
        buffer.append(example)
        if len(buffer) >= size:
            index = order.randrange(size)
            buffer[index], buffer[-1] = buffer[-1], buffer[index]
            yield buffer.pop()
    order.shuffle(buffer)
    while buffer:
        yield buffer.pop()
