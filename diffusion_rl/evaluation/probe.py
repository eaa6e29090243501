"""The same prompts and seeds, drawn again and again to see how a model changes."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from diffusion_rl.config.sections import SampleConfig
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import generate
from diffusion_rl.parallel.processes import Processes


@dataclass(frozen=True)
class FixedSeeds:
    model: DiffusionModel
    settings: SampleConfig
    prompts: list[str]
    seeds_each: int
    key: tuple[int | str, ...]
    """What the seeds are derived from."""
    processes: Processes

    def __len__(self) -> int:
        return len(self.prompts) * self.seeds_each

    def own_batches(self) -> Iterator[tuple[Tensor, list[str]]]:
        """This process's share of the images, with their prompts."""
        for rows in chunks(self.processes.shard(range(len(self))), self.settings.batch_size):
            prompts = [self.prompts[row // self.seeds_each] for row in rows]
            yield generate(self.model, self.settings, Inputs(prompts), generators_for(rows, *self.key)), prompts

    def by_prompt(self, own_parts: list[Tensor]) -> Tensor:
        """[prompts, seeds, ...], from what every process made of its batches."""
        parts = [part for own in self.processes.gather_objects(own_parts) for part in own]
        return torch.cat(parts).unflatten(0, (len(self.prompts), self.seeds_each))
