"""Reinforcement learning from the branches of a trajectory.

A trajectory forks at one step, and each branch is finished and scored. A plane fitted to the scores estimates the
reward's gradient at the finished sample, and the model's estimate of that sample at the fork is moved along it.
The branching is Flow-GRPO-Fast's (Liu et al. 2025); one direction for a group is as in DiffusionART (2026).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from diffusion_rl.config.sections import SampleConfig
from diffusion_rl.config.trainers import BranchConfig
from diffusion_rl.functional.batching import chunks, per_row
from diffusion_rl.functional.policy import refreshed, regression_directions
from diffusion_rl.functional.randomness import generators_for, normal, randint_between
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import GuidedModel, Sampler, guide, initial_noise, path
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.rewarded import AnchorPoint
from diffusion_rl.trainers.rollouts import Drawn, Experience, Group, PolicyTrainer

_RIDGE = 0.3


@dataclass(frozen=True)
class Forks:
    """Where some groups branched, and the direction in which each one's reward rises."""

    inputs: Inputs
    x: Tensor
    positions: list[int]
    gradients: Tensor
    samples: Tensor
    """How many of the update's samples each fork stands for."""
    anchor: AnchorPoint | None


class BranchTrainer(PolicyTrainer):
    Settings = BranchConfig
    settings: BranchConfig

    def updates(self, step: int) -> Iterator[Update]:
        config, group_size = self.config, self.settings.group_size
        branches = BranchSampler(self.model, self.sampler, config.training_sample, self.settings, config.seed)
        for batch in self.rollouts.batches(step, branches.draw):
            groups = [list(own) for _, own in groupby(sorted(batch.samples), lambda sample: sample // group_size)]
            forks = map(partial(self._forks, batch.experience), chunks(groups, config.train.micro_batch_size))
            yield Update(forks, config.train.batch_size, batch.metrics, batch.histograms)

    def _forks(self, experience: Experience, groups: Sequence[list[int]]) -> Forks:
        kept, device = experience.kept, self.model.device

        def gradient(samples: list[int]) -> Tensor:
            directions = torch.stack([kept[sample]["direction"] for sample in samples])
            return (per_row(experience.advantages[samples], directions) * directions).mean(0)

        firsts = [samples[0] for samples in groups]
        inputs = Inputs([experience.prompts[sample] for sample in firsts])
        x = torch.stack([kept[sample]["fork"] for sample in firsts]).to(device)
        positions = [int(kept[sample]["position"]) for sample in firsts]
        gradients = torch.stack([gradient(samples) for samples in groups]).to(device)
        sizes = torch.tensor([len(samples) for samples in groups]).to(device)
        anchor = self.anchor.at(self.guide(inputs), x, positions) if self.anchor else None
        return Forks(inputs, x, positions, gradients, sizes, anchor)

    def loss(self, batch: Forks) -> dict[str, Tensor]:
        x0 = self.sampler.estimate(self.guide(batch.inputs), batch.x, batch.positions)
        terms = {"loss": -(batch.gradients * x0).flatten(1).mean(1)}
        if self.anchor and batch.anchor:
            terms = self.anchor.added_to(terms, batch.anchor.reference_x0, x0)
        return {name: batch.samples * values for name, values in terms.items()}


@dataclass(frozen=True)
class BranchSampler:
    model: DiffusionModel
    sampler: Sampler
    settings: SampleConfig
    trainer: BranchConfig
    seed: int

    def draw(self, epoch: int, groups: Sequence[Group]) -> Drawn:
        """Draw groups of branches. Store each sample's fork latent, fork step and regression direction [C, H, W].

        A direction depends on the whole group, so a group that is split between processes is drawn by each.
        """
        size = self.trainer.group_size
        inputs = Inputs([group.prompt for group in groups])
        guided = guide(self.model, self.settings, inputs, cache=True)
        generators = generators_for([group.number for group in groups], self.seed, "group", epoch)
        positions = [randint_between(0, self.trainer.latest_of(self.sampler.steps), rng) for rng in generators]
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
            x0, noise = schedule.clipped(x0, noise, forks[list(rows)], self.sampler.times(at, x0.device))
            t_next = self.sampler.times([position + 1 for position in at], x0.device)
            noises = refreshed(noise, fresh[list(rows)].transpose(0, 1), self.trainer.fresh_noise)
            branches.append(schedule.add_noise(x0, noises, t_next).transpose(0, 1))
        return torch.cat(branches).flatten(0, 1)
