"""The one guided sampler step, which rollouts, replay, previews and `sample` all use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Generator, Tensor

from diffusion_rl.config.sample import SampleConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.functional.randomness import generator, normal
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.inputs import Condition, Inputs, concatenate, select
from diffusion_rl.parallel.processes import chunks

DEFAULT_GUIDANCE = 5.0


@dataclass(frozen=True)
class Guidance:
    """What a batch is steered towards, and away from."""

    positive: Condition
    negative: Condition | None

    def __getitem__(self, rows: Tensor) -> "Guidance":
        return Guidance(select(self.positive, rows), self.negative and select(self.negative, rows))


class Sampler:
    """Sampling steps of one model, or of one level of a cascade."""

    def __init__(self, model: DiffusionModel, settings: SampleConfig) -> None:
        self.model, self.settings = model, settings
        self.scale = DEFAULT_GUIDANCE if settings.guidance_scale is None else settings.guidance_scale
        self.timesteps = model.schedule.sampling_timesteps(settings.steps)

    def guidance(self, inputs: Inputs) -> Guidance:
        if not self.model.guided or self.scale == 1:
            return Guidance(self.model.condition(inputs), None)
        negative = inputs.dropped([True] * len(inputs), self.settings.negative_prompt)
        return Guidance(self.model.condition(inputs), self.model.condition(negative))

    def predict(self, x: Tensor, t: Tensor, guidance: Guidance) -> Tensor:
        """negative + scale (positive - negative) (Ho and Salimans 2022). A learned variance is not guided."""
        if guidance.negative is None:
            return self.model.forward(x, t, guidance.positive)
        both = concatenate([guidance.negative, guidance.positive])
        negative, positive = self.model.forward(torch.cat([x, x]), torch.cat([t, t]), both).chunk(2)
        guided = negative + self.scale * (positive - negative)
        return torch.cat([guided[:, : x.shape[1]], positive[:, x.shape[1] :]], dim=1)

    def step(self, x: Tensor, t: Tensor, t_next: Tensor, guidance: Guidance) -> Gaussian:
        """The distribution of the next sample, for `x` [B, C, H, W] at `t` [B]."""
        t, t_next = t.to(x.device), t_next.to(x.device)
        return self.model.schedule.transition(self.predict(x, t, guidance), x, t, t_next, self.settings.eta)

    def noise(self, generators: Sequence[Generator]) -> Tensor:
        return normal(generators, self.model.latent_shape).to(self.model.device)


def check_settings(model: DiffusionModel, settings: SampleConfig) -> None:
    """Refuse settings that this model cannot use."""
    if settings.steps > (levels := len(model.schedule.training_timesteps())):
        raise InputError(f"sample.steps = {settings.steps}: the schedule has only {levels} timesteps")
    if settings.guidance_scale not in (None, 1) and not model.levels[0].guided:
        raise InputError("sample.guidance_scale has no effect, because the model is unconditional")
    for name in [] if model.text else settings.changed("negative_prompt", "preview_prompts"):
        raise InputError(f"sample.{name} has no effect, because the model reads no text")


@torch.no_grad()
def generate(model: DiffusionModel, settings: SampleConfig, inputs: Inputs, generators: Sequence[Generator]) -> Tensor:
    """Images [B, 3, H, W] in [0, 1] on the CPU. Each takes all its noise from its own generator."""
    images = []
    for rows in chunks(range(len(inputs)), settings.batch_size):
        batch, sources = replace(model.complete(inputs[rows]), geometry=None), [generators[row] for row in rows]
        for level in model.levels:
            sampler = Sampler(level, settings)
            guidance, x = sampler.guidance(batch), sampler.noise(sources)
            for t, t_next in pairwise(sampler.timesteps):
                x = sampler.step(x, t.expand(len(x)), t_next.expand(len(x)), guidance).sample(sampler.noise(sources))
            batch = replace(batch, images=(drawn := level.decode(x)))
        images.append(drawn.cpu())
    return torch.cat(images)


def seeds(indices: Sequence[int], *key: int | str) -> list[Generator]:
    return [generator(*key, index) for index in indices]
