"""Backpropagation of the reward through the VAE and the sampler.

The gradient passes through the last K steps (DRaFT, Clark et al. 2023; AlignProp, Prabhudesai et al. 2023), or
through one step's estimate of the clean sample (ReFL, Xu et al. 2023). Earlier steps are taken without one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
from torch import Generator, Tensor

from diffusion_rl.config.trainers import RewardBackpropConfig
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.losses import noised, unit_slope
from diffusion_rl.functional.randomness import generator, generators_for, randint_between
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.sampler import GuidedModel, initial_noise, path
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.rewarded import AnchorPoint, RewardedTrainer


@dataclass(frozen=True)
class Unfinished:
    """Samples that have been drawn as far as their first trained step."""

    inputs: Inputs
    x: Tensor
    positions: list[int]
    generators: list[Generator]
    anchor: AnchorPoint | None


class RewardBackpropTrainer(RewardedTrainer):
    Settings = RewardBackpropConfig
    settings: RewardBackpropConfig

    def prepare(self) -> None:
        super().prepare()
        self.rewards.require_gradients(self.model.default_size, self.prompts.training[0])
        self.scores_seen: set[float] = set()
        self.recompute = self.settings.checkpoints_rewards(self.config.unet)
        if self.recompute:
            self.model.codec.enable_gradient_checkpointing()

    def updates(self, step: int) -> Iterator[Update]:
        size = self.config.train.batch_size
        micro_batches = chunks(self.processes.shard(range(size)), self.config.train.micro_batch_size)
        for current in count(step):
            self.signal.check()
            yield Update(map(partial(self._begin, current, self.prompts.draw(current, size)), micro_batches), size)

    def end_update(self, step: int) -> None:
        if not self.signal.was_seen:
            scores = self.processes.gather(torch.tensor(list(self.scores_seen), dtype=torch.float64))
            self.signal.note(self.config.train.batch_size, differ=len(scores.unique()) > 1)

    def _first_trained_step(self, update: int, own: Generator) -> int:
        steps, settings = self.sampler.steps, self.settings
        if settings.random_step:
            return randint_between(*settings.random_step.bounds(steps), own)
        shared = generator(self.config.seed, "last steps", update)
        return steps - randint_between(settings.min_last_steps or settings.last_steps, settings.last_steps, shared)

    @torch.no_grad()
    def _begin(self, update: int, prompts: list[str], samples: Sequence[int]) -> Unfinished:
        inputs = Inputs([prompts[sample] for sample in samples])
        guided = self.guide(inputs)
        generators = generators_for(samples, self.config.seed, "rollout", update)
        x = initial_noise(self.model, inputs, generators)
        choices = generators_for(samples, self.config.seed, "trained steps", update)
        starts = [self._first_trained_step(update, own) for own in choices]

        # A LoRA changes every noise level, and not only the last steps, so the anchor is at a random one.
        anchor_positions = starts
        if not self.settings.random_step:
            anchor_positions = [randint_between(0, start, own) for start, own in zip(starts, choices, strict=True)]
        to_the_anchor = [path(0, position) for position in anchor_positions]
        x = self.sampler.follow(guided, x, to_the_anchor, generators)
        anchor = self.anchor.at(guided, x, anchor_positions) if self.anchor else None
        onwards = [path(position, start) for position, start in zip(anchor_positions, starts, strict=True)]
        x = self.sampler.follow(guided, x, onwards, generators)
        return Unfinished(inputs, x, starts, generators, anchor)

    def _finish(self, guided: GuidedModel, batch: Unfinished) -> list[Tensor]:
        """The clean samples to score: one batch, and another for each of DRaFT-LV's repeats."""
        if self.settings.random_step:
            return [self.sampler.estimate(guided, batch.x, batch.positions)]
        generators = [rng.clone_state() for rng in batch.generators]
        end = self.sampler.steps
        versions = [self.sampler.follow(guided, batch.x, [path(first, end) for first in batch.positions], generators)]
        last = [end - 1] * len(batch.x)
        for _ in range(self.settings.repeats):
            again = noised(
                self.model.schedule, versions[0].detach(), self.sampler.times(last, batch.x.device), generators
            )
            versions.append(self.sampler.estimate(guided, again.x, last))
        return versions

    def loss(self, batch: Unfinished) -> dict[str, Tensor]:
        guided = self.guide(batch.inputs)
        versions = self._finish(guided, batch)
        latents = torch.cat(versions)
        scored = latents.detach().requires_grad_() if self.settings.normalize_gradient else latents
        images = self.model.decode(scored)
        scores = self.rewards.with_gradient(images, batch.inputs.prompts * len(versions), self.recompute)
        scores = scores.unflatten(0, (len(versions), -1))  # [versions, B, rewards]
        reward = scores @ self.rewards.weights.to(scores)
        self.showcase.add(images[: len(batch.x)], batch.inputs.prompts, reward[0])
        if not self.signal.was_seen:
            self.scores_seen.update(reward[0].tolist())
        shortfall = -reward if self.settings.hinge is None else (self.settings.hinge - reward).clamp(min=0)
        if self.settings.normalize_gradient:
            (gradient,) = torch.autograd.grad(shortfall.sum(), scored)
            shortfall = unit_slope(latents, gradient).view_as(shortfall)

        terms = {"loss": shortfall.mean(0), "reward/mean": reward[0]}
        terms |= {f"reward/{name}": column for name, column in zip(self.rewards.names, scores[0].T, strict=True)}
        if not (self.anchor and (point := batch.anchor)):
            return terms
        x0 = versions[0] if self.settings.random_step else self.sampler.estimate(guided, point.x, point.positions)
        return self.anchor.added_to(terms, point.reference_x0, x0)
