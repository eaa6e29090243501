"""Data whose examples can all be listed: folders and drawn shapes."""

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import count, islice
from typing import Any

from diffusion_rl.config.data import ImagesConfig
from diffusion_rl.data.base import ImageData, split
from diffusion_rl.data.examples import BrokenSamples, Example, ExampleLoader
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import permutation
from diffusion_rl.io.images import Size
from diffusion_rl.parallel.processes import Processes


class ListedData(ImageData):
    """Epochs follow one another with no short batch between them, so the step alone gives the position."""

    def __init__(
        self, examples: list[Example], config: ImagesConfig, size: Size, seed: int, processes: Processes
    ) -> None:
        self.config, self.size, self.seed, self.processes = config, size, seed, processes
        self.parts = split(examples, config.splits, seed, "images")
        self.captions = [example.caption for example in self.parts["train"] if example.caption is not None]
        self.broken = BrokenSamples("data", config.max_broken)

    @property
    def epoch_samples(self) -> int:
        return len(self.parts["train"])

    def batches(self, step: int, batch_size: int, skip: Container[Any] = ()) -> Iterator[list[Example]]:
        train, rows = self.parts["train"], self.processes.shard(range(batch_size))
        decoder = ExampleLoader(self.config.preprocessing, self.size, (self.seed,))

        @lru_cache(maxsize=1)
        def order(epoch: int) -> list[int]:
            return (
                permutation(len(train), self.seed, "order", epoch) if self.config.shuffle else list(range(len(train)))
            )

        def at(position: int) -> Example:
            epoch, index = divmod(position, len(train))
            example = train[order(epoch)[index]]
            # With a random transform the file no longer stands for its pixels.
            return replace(example, position=(epoch, index), digest=None if decoder.is_random else example.digest)

        def usable(example: Example) -> Example:
            """A file that broke after the start is stood in for by the next, so that no later position shifts."""
            epoch, index = example.position
            for offset in range(1, len(train) + 1):
                if not example.error:
                    return example
                if example.name not in lost:
                    lost.add(example.name)
                    self.broken.add(example.error, len(train))
                example = decoder.decode(at(epoch * len(train) + index + offset))
            raise InputError(f"no usable image is left; the last was {example.error}")

        lost: set[str] = set()
        records = (at(update * batch_size + row) for update in count(step) for row in rows)
        examples = decoder.stream(records, self.config.workers, skip)
        while True:
            yield [usable(example) for example in islice(examples, len(rows))]

    def read(self, *splits: str) -> Iterator[Example]:
        part = next((self.parts[name] for name in splits if self.parts[name]), [])
        shuffled = (part[index] for index in permutation(len(part), self.seed, "held out"))
        return (x for x in ExampleLoader(self.config.preprocessing, self.size).stream(shuffled) if not x.error)
