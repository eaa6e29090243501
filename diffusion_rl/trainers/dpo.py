"""Direct preference optimisation (Diffusion-DPO, Wallace et al. 2023).

The model learns to denoise each chosen picture better, and its rejected partner worse, than it did at the start.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import Generator, Tensor, nn

from diffusion_rl.config.trainers import DPOConfig
from diffusion_rl.data.examples import Example, by_size
from diffusion_rl.errors import InputError
from diffusion_rl.functional.losses import Noised, denoising_error, dpo_loss, noised, preference_margin, ranked_rightly
from diffusion_rl.functional.randomness import generators_for, normal_like, uniform
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.models.weights.trainable import WeightCopy, network_parameters
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.images import ImageTrainer, timestep_sampler

# A held-out pair is ranked by its mean margin over this many evenly spread noise levels.
_VALIDATION_LEVELS = 4


@dataclass(frozen=True)
class NoisedPairs:
    """B chosen pictures and then their B rejected ones, at one or more noise levels. A pair shares its noise."""

    inputs: Inputs
    samples: list[Noised]
    reference_errors: Tensor  # [2, B]


class DPOTrainer(ImageTrainer):
    Settings = DPOConfig
    settings: DPOConfig

    def parameters(self) -> dict[str, nn.Parameter]:
        if self.model.embedding_dim:
            raise InputError("dpo does not apply to a cascade, because the two pictures of a pair must share one input")
        return network_parameters(self.model, self.config.unet)

    def prepare(self) -> None:
        if self.settings.caption_dropout and not self.model.reads_text:
            raise InputError("trainer.caption_dropout has no effect, because the model reads no text")
        super().prepare()
        self.timesteps = timestep_sampler("auto", self.model.schedule, self.processes)
        self.reference = WeightCopy(trained_weights(self.model))

    def updates(self, step: int) -> Iterator[Update]:
        size = self.config.train.batch_size
        batches = self.data.batches(step, size)
        for current in count(step):
            generators = generators_for(self.processes.shard(range(size)), self.config.seed, "train", current)
            yield Update(self._micro_batches(next(batches), generators), size)

    def _micro_batches(self, pairs: Sequence[Example], generators: Sequence[Generator]) -> Iterator[NoisedPairs]:
        for rows in by_size(pairs, range(len(pairs)), self.config.train.micro_batch_size):
            own_generators = [generators[row] for row in rows]
            own_pairs = [self._with_dropout(pairs[row], generators[row]) for row in rows]
            yield self._noised(own_pairs, own_generators, [self.timesteps.draw(own_generators)])

    def _with_dropout(self, pair: Example, rng: Generator) -> Example:
        if not (self.settings.caption_dropout and uniform([rng]) < self.settings.caption_dropout):
            return pair
        return replace(pair, caption="")

    def validation_batch(self, rows: Sequence[int]) -> NoisedPairs:
        total = len(self.timesteps.probabilities)
        indices = [(2 * level + 1) * total // (2 * _VALIDATION_LEVELS) for level in range(_VALIDATION_LEVELS)]
        levels = [torch.full((len(rows),), index) for index in indices]
        pairs = [self.validation_examples[row] for row in rows]
        return self._noised(pairs, generators_for(rows, self.config.seed, "validation"), levels)

    @torch.no_grad()
    def _noised(self, pairs: Sequence[Example], generators: Sequence[Generator], levels: list[Tensor]) -> NoisedPairs:
        schedule = self.model.schedule
        rejected = [replace(pair.rejected, caption=pair.caption) for pair in pairs if pair.rejected]
        images = self.encoder.encode_cached([*pairs, *rejected])
        twin_generators = [*generators, *(rng.clone_state() for rng in generators)]
        posterior = images.posteriors[self.model]
        x0 = posterior.sample(normal_like(posterior.mean, twin_generators))
        times = [schedule.training_timesteps()[indices].repeat(2).to(self.model.device) for indices in levels]
        samples = [noised(schedule, x0, t, twin_generators) for t in times]
        with self.reference.active():
            return NoisedPairs(images.inputs, samples, self._errors(images.inputs, samples))

    def _errors(self, inputs: Inputs, samples: list[Noised]) -> Tensor:
        """[2, B]: the denoising errors of the chosen and of the rejected pictures, as means over the noise levels."""
        model = self.model
        condition = model.condition(inputs, cache=True)
        errors = [
            denoising_error(model.schedule, model.forward(sample.x, sample.t, condition), sample) for sample in samples
        ]
        return torch.stack(errors).mean(0).view(2, -1)

    def loss(self, batch: NoisedPairs) -> dict[str, Tensor]:
        margin = preference_margin(self._errors(batch.inputs, batch.samples), batch.reference_errors)
        return {"loss": dpo_loss(margin, self.settings.beta), "accuracy": ranked_rightly(margin)}
