"""Fixed prompts and seeds, drawn again and again to see how a model changes.

The drift budget, the watch, evaluation and previews each have one.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from diffusion_rl.config.sections import SampleConfig
from diffusion_rl.config.stage import RunConfig
from diffusion_rl.functional import pictures
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.io.messages import Counter
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import generate
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.collection import Rewards

Table = dict[str, Tensor]
"""What is known of some images, such as their "features". Every value has one row for each image."""

Measure = Callable[[Tensor, Sequence[int]], Table]
"""Describes a batch of images [B, 3, H, W], given their indices in the probe."""


class Drawing(NamedTuple):
    table: Table
    scores: list[Tensor]
    """[N, rewards] for each list of rewards."""


@dataclass(frozen=True)
class Probe:
    """Image number i always has the same input, and noise that is derived from `key` and i."""

    batches: Callable[[], Iterable[Inputs]]
    """Gives the inputs afresh, so that real pictures need not stay in memory."""
    sampler: SampleConfig
    key: tuple[int | str, ...]
    processes: Processes
    total: int
    """The images, at most."""
    seeds_each: int = 1
    """How many images in a row share one input."""

    @classmethod
    def of(
        cls, inputs: Inputs, seeds_each: int, sampler: SampleConfig, key: tuple[int | str, ...], processes: Processes
    ) -> "Probe":
        repeated = inputs[[row for row in range(len(inputs)) for _ in range(seeds_each)]]
        return cls(lambda: [repeated], sampler, key, processes, len(repeated), seeds_each)

    @torch.no_grad()
    def draw(self, model: DiffusionModel, measure: Measure, rewards: Sequence[Rewards] = ()) -> Drawing:
        """Draw, measure and score the images. Every process draws a share, and gets all the results in order."""
        tables = []
        counter = Counter(f"pictures ({self.key[-1]})", math.ceil(self.total / self.processes.count))
        with ExitStack() as stack:
            scorings = [stack.enter_context(own.scoring(self.processes)) for own in rewards]
            for indices, inputs in self._own_batches():
                images = generate(model, self.sampler, inputs, generators_for(indices, *self.key))
                for scoring in scorings:
                    scoring.submit(images, inputs.prompts)
                tables.append((indices, measure(images, indices)))
                counter.add(len(indices))
            scores = [scoring.gather() for scoring in scorings]
        table, order = joined_in_order(tables, self.processes)
        return Drawing(table, [rows[order] for rows in scores])

    def thumbnails(self, model: DiffusionModel) -> Tensor:
        """[inputs, seeds, 3, H, W]. A pixel that is not a number counts as far from any picture."""
        drawing = self.draw(model, lambda images, _: {"thumbnails": pictures.thumbnails(images)})
        return self.by_input(drawing.table["thumbnails"]).nan_to_num(1e3)

    def measure_real_images(self, measure: Measure) -> Table:
        """Measure the pictures that came with the inputs."""
        tables = []
        for indices, inputs in self._own_batches():
            assert inputs.images is not None
            tables.append((indices, measure(inputs.images, indices)))
        return joined_in_order(tables, self.processes)[0]

    def by_input(self, column: Tensor) -> Tensor:
        """[N, ...] as [inputs, seeds, ...]."""
        return column.unflatten(0, (len(column) // self.seeds_each, self.seeds_each))

    def _own_batches(self) -> Iterator[tuple[list[int], Inputs]]:
        """This process's inputs, each with its index among those of all processes."""
        done = 0
        for inputs in self.batches():
            for rows in chunks(self.processes.shard(range(len(inputs))), self.sampler.batch_size):
                yield [done + row for row in rows], inputs[rows]
            done += len(inputs)


def joined_in_order(own: list[tuple[list[int], Table]], processes: Processes) -> tuple[Table, Tensor]:
    """Every process's tables as one, sorted by the indices that come with them; and the order that sorts them."""
    parts = [part for parts in processes.gather_objects(own) for part in parts]
    order = torch.tensor([index for indices, _ in parts for index in indices]).argsort()
    names = parts[0][1] if parts else []
    return {name: torch.cat([table[name] for _, table in parts])[order] for name in names}, order


def draw_previews(model: DiffusionModel, config: RunConfig, inputs: Inputs, processes: Processes) -> Tensor:
    """One image of each input, from the run's preview seeds."""
    probe = Probe.of(inputs, 1, config.evaluation_sample, (config.seed, "preview"), processes)
    return probe.draw(model, lambda images, _: {"images": images}).table["images"]
