"""Reinforcement learning on the forward process (DiffusionNFT, Zheng et al. 2025).

The old policy draws images, of which only the clean samples are kept. They are noised afresh, and the model learns
to denoise the better ones better, and the worse ones worse, than the old policy does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffusion_rl.config.trainers import NFTConfig
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.losses import noised
from diffusion_rl.functional.policy import nft_loss
from diffusion_rl.functional.randomness import generator, generators_for, permutation
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.sampler import conditioned, initial_noise, path
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.rewarded import AnchorPoint
from diffusion_rl.trainers.rollouts import Drawn, Group, PolicyTrainer, RolloutBatch


@dataclass(frozen=True)
class Renoised:
    """Finished samples `x0`, noised to `x` at some of the sampler's positions."""

    inputs: Inputs
    x0: Tensor
    x: Tensor
    positions: list[int]
    advantages: Tensor
    old_estimate: Tensor
    anchor: AnchorPoint | None


class NFTTrainer(PolicyTrainer):
    Settings = NFTConfig
    settings: NFTConfig

    def prepare(self) -> None:
        super().prepare()
        self.old_policy = WeightCopy(trained_weights(self.model))
        self.trained_levels = max(1, int(self.sampler.steps * self.settings.timestep_fraction + 1e-9))

    def updates(self, step: int) -> Iterator[Update]:
        size = self.config.train.batch_size * self.trained_levels
        for batch in self.rollouts.batches(step, self._draw):
            terms = [(sample, position) for sample in batch.samples for position in self._positions(batch, sample)]
            micro_batches = map(partial(self._renoised, batch), chunks(terms, self.config.train.micro_batch_size))
            yield Update(micro_batches, size, batch.metrics, batch.histograms)

    def _draw(self, epoch: int, groups: Sequence[Group]) -> Drawn:
        inputs = Inputs([group.prompt for group in groups])
        guided = self.guide(inputs)[[row for row, group in enumerate(groups) for _ in group.samples]]
        generators = generators_for(
            [sample for group in groups for sample in group.samples], self.config.seed, "sample", epoch
        )
        x = initial_noise(self.model, inputs, generators)
        with self.old_policy.active():
            x0 = self.sampler.follow(guided, x, [path(0, self.sampler.steps)] * len(x), generators)
        return Drawn(x0, {"x0": x0.cpu()})

    def _positions(self, batch: RolloutBatch, sample: int) -> list[int]:
        order = permutation(self.sampler.steps, self.config.seed, "timesteps", batch.epoch, batch.inner_epoch, sample)
        return order[: self.trained_levels]

    @torch.no_grad()
    def _renoised(self, batch: RolloutBatch, terms: Sequence[tuple[int, int]]) -> Renoised:
        experience, device = batch.experience, self.model.device
        samples = [sample for sample, _ in terms]
        positions = [position for _, position in terms]
        inputs = Inputs([experience.prompts[sample] for sample in samples])
        x0 = torch.stack([experience.kept[sample]["x0"] for sample in samples]).to(device)
        generators = [generator(self.config.seed, "noise", batch.epoch, batch.inner_epoch, *term) for term in terms]
        x = noised(self.model.schedule, x0, self.sampler.times(positions, device), generators).x
        predict = conditioned(self.model, self.config.training_sample, inputs)
        with self.old_policy.active():
            old_estimate = self.sampler.estimate(predict, x, positions)
        anchor = self.anchor.at(predict, x, positions) if self.anchor else None
        return Renoised(inputs, x0, x, positions, experience.advantages[samples].to(device), old_estimate, anchor)

    def loss(self, batch: Renoised) -> dict[str, Tensor]:
        settings = self.settings
        predict = conditioned(self.model, self.config.training_sample, batch.inputs)
        estimate = self.sampler.estimate(predict, batch.x, batch.positions)
        loss = nft_loss(
            estimate, batch.old_estimate, batch.x0, batch.advantages, settings.beta, settings.advantage_clip
        )
        if self.anchor and batch.anchor:
            return self.anchor.added_to({"loss": loss}, batch.anchor.reference_x0, estimate)
        return {"loss": loss}

    def end_update(self, step: int) -> None:
        if step % self.updates_per_epoch() == 0:
            self.old_policy.follow(min(self.settings.old_decay_rate * step, self.settings.old_decay))

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        others = super().freeze_state()
        return lambda: others() | {"old_policy": self.old_policy.values}  # which only finished updates change

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.old_policy.load(state["old_policy"])
