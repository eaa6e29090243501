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

from diffusion_rl.config.trainers.branch import BranchConfig
from diffusion_rl.functional.batching import chunks
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.objectives.anchor import AnchorPoint
from diffusion_rl.objectives.branches import BranchSampler
from diffusion_rl.objectives.rollouts import Experience
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.policy import PolicyTrainer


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
            return (experience.advantages[samples].view(-1, 1, 1, 1) * directions).mean(0)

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
            terms = self.anchor.added_to(terms, batch.anchor, x0)
        return {name: batch.samples * values for name, values in terms.items()}
