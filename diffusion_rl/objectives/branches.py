"""Drawing groups whose samples are branches of one trajectory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from diffusion_rl.config.sample import SampleConfig
from diffusion_rl.config.trainers.branch import BranchConfig
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.branching import refreshed, regression_directions
from diffusion_rl.functional.randomness import normal, randint_between, seeds
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.objectives.rollouts import Drawn, Group
from diffusion_rl.sampling.guidance import GuidedModel, guide
from diffusion_rl.sampling.images import initial_noise
from diffusion_rl.sampling.sampler import Sampler, path

_RIDGE = 0.3


@dataclass(frozen=True)
class BranchSampler:
    model: DiffusionModel
    sampler: Sampler
    settings: SampleConfig
    trainer: BranchConfig
    seed: int

    def draw(self, epoch: int, groups: Sequence[Group]) -> Drawn:
        """Keeps each sample's `fork`, its `position`, and the `direction` that it speaks for.

        A direction depends on the whole group, so a group that is split between processes is drawn by each.
        """
        size = self.trainer.group_size
        inputs = Inputs([group.prompt for group in groups])
        guided = guide(self.model, self.settings, inputs, cache=True)
        generators = seeds([group.number for group in groups], self.seed, "group", epoch)
        positions = [randint_between(0, self.trainer.latest_of(self.sampler.steps), source) for source in generators]
        x = initial_noise(self.model, inputs, generators)
        forks = self.sampler.follow(guided, x, [path(0, position) for position in positions], generators)

        fresh = normal(generators, (size // 2, *x.shape[1:])).to(x)
        branches = self._branches(guided, forks, positions, torch.cat([fresh, -fresh], dim=1))
        fork_rows = [row for row in range(len(groups)) for _ in range(size)]
        tails = [self.sampler.shortcut(positions[row] + 1, self.trainer.tail_steps) for row in fork_rows]
        x0 = self.sampler.follow(
            guided[fork_rows], branches, tails, [generators[row].clone_state() for row in fork_rows]
        )
        directions = regression_directions(x0.cpu().unflatten(0, (-1, size)), _RIDGE).flatten(0, 1)

        own = [row * size + sample % size for row, group in enumerate(groups) for sample in group.samples]
        kept = {
            "fork": forks.cpu()[fork_rows],
            "position": torch.tensor(positions)[fork_rows],
            "direction": directions,
        }
        return Drawn(x0[own], {name: values[own] for name, values in kept.items()})

    def _branches(self, guided: GuidedModel, forks: Tensor, positions: list[int], fresh: Tensor) -> Tensor:
        """One step from each fork for each of its `fresh` noises [forks, G, C, H, W], as one batch."""
        schedule, branches = self.sampler.schedule, []
        for rows in chunks(range(len(forks)), self.sampler.batch_size):
            at = [positions[row] for row in rows]
            x0, noise = self.sampler.split(guided[rows], forks[list(rows)], at)
            t_next = self.sampler.times([position + 1 for position in at], x0.device)
            noises = refreshed(noise, fresh[list(rows)].transpose(0, 1), self.trainer.fresh_noise)
            branches.append(schedule.add_noise(x0, noises, t_next).transpose(0, 1))
        return torch.cat(branches).flatten(0, 1)
