"""Drawing samples: the one sampler step, the one guided prediction, and whole images from both."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol, Self

import torch
from torch import Generator, Tensor

from diffusion_rl.config.sections import MULTISTEP, SampleConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import normal, normal_like
from diffusion_rl.functional.schedules import DiscreteSchedule, Gaussian, Schedule
from diffusion_rl.models.inputs import Condition, Inputs, concatenate, select
from diffusion_rl.models.model import DiffusionModel

Positions = Sequence[int]
"""Places on a sampler's way: 0 is pure noise, and `steps` is the finished sample. Step i starts at position i."""


class Predictor(Protocol):
    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        """The network's output for `x` [B, C, H, W] at `t` [B]."""

    def __getitem__(self, rows: Sequence[int]) -> Self:
        """The predictor for those rows of the batch."""


class Sampler:
    """Each step is DDIM's on a diffusion schedule, and Euler's on a flow. Only `draw` can be DPM-Solver++.

    Gradients pass through it unless they are switched off.
    """

    def __init__(self, schedule: Schedule, settings: SampleConfig) -> None:
        self.schedule = schedule
        self.steps = settings.steps
        self.eta = settings.eta
        self.batch_size = settings.batch_size
        self.is_multistep = settings.sampler == MULTISTEP
        if settings.timesteps:  # of which a look with fewer steps takes some
            places = torch.arange(settings.steps) * len(settings.timesteps) // settings.steps
            self.timesteps = schedule.ending_clean(torch.tensor(settings.timesteps)[places])
        elif self.is_multistep:
            self.timesteps = schedule.multistep_timesteps(settings.steps)
        else:
            self.timesteps = schedule.sampling_timesteps(settings.steps)

    def times(self, positions: Positions, device: torch.device) -> Tensor:
        return self.timesteps[list(positions)].to(device)

    def step_lengths(self, at: Positions, device: torch.device) -> Tensor:
        return self.schedule.step_length(self.times(at, device), self.times(_next(at), device))

    def step(self, predict: Predictor, x: Tensor, at: Positions, to: Positions | None = None) -> Gaussian:
        """The distribution of each row of `x` after its move from `at` to `to`, by default the next position."""
        t = self.times(at, x.device)
        t_next = self.times(to or _next(at), x.device)
        return self.schedule.transition(predict(x, t), x, t, t_next, self.eta)

    def step_in_batches(self, predict: Predictor, x: Tensor, at: Positions, to: Positions | None = None) -> Gaussian:
        """As `step`, with at most `batch_size` rows in a call of the network."""
        to = to or _next(at)
        parts = [
            self.step(predict[rows], x[list(rows)], [at[row] for row in rows], [to[row] for row in rows])
            for rows in chunks(range(len(x)), self.batch_size)
        ]
        return Gaussian.joined(parts)

    def split(self, predict: Predictor, x: Tensor, at: Positions) -> tuple[Tensor, Tensor]:
        """The clean sample and the noise that the network expects behind each row of `x`, with no clipping."""
        t = self.times(at, x.device)
        prediction = predict(x, t)[:, : x.shape[1]]
        return self.schedule.split(prediction, x, t)

    def estimate(self, predict: Predictor, x: Tensor, at: Positions) -> Tensor:
        x0, _ = self.split(predict, x, at)
        return x0

    def shortcut(self, first: int, most_steps: int | None) -> list[int]:
        """The path from position `first` to the finished sample, in at most so many even strides."""
        remaining = self.steps - first
        strides = remaining if most_steps is None else min(remaining, most_steps)
        return [first, *(first + round(remaining * stride / strides) for stride in range(1, strides + 1))]

    def follow(
        self, predict: Predictor, x: Tensor, paths: Sequence[Positions], generators: Sequence[Generator]
    ) -> Tensor:
        """Take each row of `x` from the first position of its path to the last, with noise from its own generator."""
        for leg in range(max(map(len, paths)) - 1):
            moving = [row for row, path in enumerate(paths) if leg + 1 < len(path)]
            at = [paths[row][leg] for row in moving]
            to = [paths[row][leg + 1] for row in moving]
            step = self.step_in_batches(predict[moving], x[moving], at, to)
            moved = step.sample(normal_like(step.mean, [generators[row] for row in moving]))
            x = x.index_copy(0, torch.tensor(moving).to(x.device), moved)
        return x

    def draw(self, predict: Predictor, noise: Tensor, generators: Sequence[Generator]) -> Tensor:
        """The finished samples, for at most `batch_size` rows of `noise`."""
        if not self.is_multistep:
            return self.follow(predict, noise, [path(0, self.steps)] * len(noise), generators)
        schedule, x = self.schedule, noise
        times = [self.times([position] * len(x), x.device) for position in path(0, self.steps)]
        earlier_x0 = None
        for step, (t, t_next) in enumerate(pairwise(times)):
            x0, _ = schedule.clipped(*self.split(predict, x, [step] * len(x)), x, t)
            estimate = x0
            if earlier_x0 is not None and step < self.steps - 1:  # the last step's rise in log SNR is infinite
                estimate = schedule.second_order_estimate(x0, earlier_x0, times[step - 1], t, t_next)
            x = schedule.moved(x, estimate, t, t_next)
            earlier_x0 = x0
        return x


def _next(positions: Positions) -> list[int]:
    return [position + 1 for position in positions]


def path(first: int, last: int) -> range:
    """Every position from `first` to `last`."""
    return range(first, last + 1)


@dataclass(frozen=True)
class GuidedModel:
    """A model with a batch's conditions: a function of (x, t), whose rows can be selected like a tensor's."""

    model: DiffusionModel
    positive: Condition
    negative: Condition | None
    scale: float
    rows: Tensor
    """For each row of `x`, its row of the conditions. A group's samples share one."""

    def __getitem__(self, rows: Sequence[int]) -> "GuidedModel":
        return replace(self, rows=self.rows[list(rows)])

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        """negative + scale (positive - negative) (Ho and Salimans 2022). A learned variance is not guided."""
        if self.negative is None:
            return self.model.forward(x, t, select(self.positive, self.rows))
        both = concatenate([select(self.negative, self.rows), select(self.positive, self.rows)])
        negative, positive = self.model.forward(torch.cat([x, x]), torch.cat([t, t]), both).chunk(2)
        return self._combined(negative, positive, x.shape[1])

    def given(self, positive: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """The same prediction, where the conditional pass has been made already."""
        if self.negative is None:
            return positive
        negative = self.model.forward(x, t, select(self.negative, self.rows))
        return self._combined(negative, positive, x.shape[1])

    def _combined(self, negative: Tensor, positive: Tensor, channels: int) -> Tensor:
        guided = self.model.denoiser.rescaled(negative + self.scale * (positive - negative), positive)
        return torch.cat([guided[:, :channels], positive[:, channels:]], dim=1)


def guide(model: DiffusionModel, settings: SampleConfig, inputs: Inputs, cache: bool = False) -> GuidedModel:
    """Encode `inputs`, and their unconditional twins if guidance applies. As in diffusers, it starts above 1."""
    guided = conditioned(model, settings, inputs, cache)
    if not model.has_classifier_free_guidance or guided.scale <= 1:
        return guided
    unconditional = inputs.dropped([True] * len(inputs), settings.negative_prompt)
    return replace(guided, negative=model.condition(unconditional, cache=cache))


def conditioned(model: DiffusionModel, settings: SampleConfig, inputs: Inputs, cache: bool = True) -> GuidedModel:
    """The conditional prediction alone. A model with embedded guidance is still told the scale."""
    scale = model.family.guidance.scale(settings)
    positive = model.condition(inputs, cache=cache, guidance_scale=scale)
    return GuidedModel(model, positive, None, scale, torch.arange(len(inputs)))


def check_settings(model: DiffusionModel, settings: SampleConfig, steps_section: str = "sample") -> None:
    """Refuse settings that this model cannot use."""
    timesteps = len(model.schedule.training_timesteps())
    if isinstance(model.schedule, DiscreteSchedule) and model.schedule.spacing == "consistency":
        timesteps = model.schedule.distilled_levels
    if settings.timesteps:
        timesteps = len(settings.timesteps)
    if settings.steps > timesteps:
        raise InputError(f"{steps_section}.steps = {settings.steps}: the schedule has only {timesteps} timesteps")
    if (settings.guidance_scale or 0) > 1 and not model.supports_guidance:
        raise InputError("sample.guidance_scale has no effect, because the model is unconditional")
    text_keys = settings.changed("negative_prompt", "preview_prompts")
    if text_keys and not model.reads_text:
        raise InputError(f"sample.{text_keys[0]} has no effect, because the model reads no text")
    if settings.publish_sources and not model.family.editing:
        raise InputError("sample.publish_sources has no effect, because the model does not edit pictures")
    guidance = model.family.guidance.kind
    if guidance == "distilled" and (settings.guidance_scale or 0) > 1:
        raise InputError("sample.guidance_scale has no effect, because this model is distilled; leave it out")
    if guidance != "classifier-free" and settings.negative_prompt:
        raise InputError(f"sample.negative_prompt has no effect, because this model's guidance is {guidance}")
    _check_sampler(model, settings)


def _check_sampler(model: DiffusionModel, settings: SampleConfig) -> None:
    is_discrete = isinstance(model.schedule, DiscreteSchedule)
    if not (is_discrete and model.codec.has_latents):  # for which no stock pipeline could draw the same
        first_order = "ddim" if is_discrete else "euler"
        if settings.sampler not in (None, first_order, MULTISTEP):
            raise InputError(
                f'sample.sampler = "{settings.sampler}": this model takes "{first_order}" or "{MULTISTEP}"'
            )
        if settings.timesteps and not model.codec.has_latents:
            raise InputError("sample.timesteps does not apply to a model that works on pixels")
    noisiest = float(model.schedule.training_timesteps()[-1])
    for timestep in settings.timesteps or []:
        if timestep > noisiest or (is_discrete and timestep % 1):
            kind = "whole numbers" if is_discrete else "numbers"
            raise InputError(f"sample.timesteps: this model's are {kind} up to {noisiest:g}, and {timestep:g} is not")
    if settings.sampler == MULTISTEP and settings.eta and "eta" in settings.model_fields_set:
        raise InputError(f'an eta of {settings.eta:g} has no effect, because the sampler "{MULTISTEP}" adds no noise')


def initial_noise(model: DiffusionModel, inputs: Inputs, generators: Sequence[Generator]) -> Tensor:
    return model.schedule.initial_std * normal(generators, model.latent_shape_for(inputs.size)).to(model.device)


@torch.no_grad()
def generate(model: DiffusionModel, settings: SampleConfig, inputs: Inputs, generators: Sequence[Generator]) -> Tensor:
    """Images [B, 3, H, W] in [0, 1] on the CPU. Each takes all its noise from its own generator."""
    images = []
    for rows in chunks(range(len(inputs)), settings.batch_size):
        # A real picture's crop does not describe the image that is drawn from its caption.
        batch = replace(model.with_embeddings(inputs[rows]), geometry=None)
        images.append(_draw(model, settings, batch, [generators[row] for row in rows]).cpu())
    return torch.cat(images)


def _draw(model: DiffusionModel, settings: SampleConfig, inputs: Inputs, generators: Sequence[Generator]) -> Tensor:
    if model.previous:
        small = _draw(model.previous, settings, replace(inputs, size=model.previous.default_size), generators)
        inputs = replace(inputs, images=small)
    sampler = Sampler(model.schedule_for(inputs.size), settings)
    x0 = sampler.draw(guide(model, settings, inputs), initial_noise(model, inputs, generators), generators)
    return model.decode(x0)
