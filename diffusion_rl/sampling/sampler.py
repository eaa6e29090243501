"""Sampler steps, for any function that predicts. Nothing here knows of models."""

from collections.abc import Sequence
from typing import Protocol, Self

import torch
from torch import Generator, Tensor

from diffusion_rl.config.sample import SampleConfig
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.functional.randomness import normal_like
from diffusion_rl.functional.schedule import Schedule

Positions = Sequence[int]
"""Places on a sampler's way: 0 is pure noise, and `steps` is the finished sample. Step i starts at position i."""


class Predictor(Protocol):
    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        """The network's output for `x` [B, C, H, W] at `t` [B]."""

    def __getitem__(self, rows: Sequence[int]) -> Self:
        """The predictor for those rows of the batch."""


class Sampler:
    """DDIM on a diffusion schedule, and Euler on a flow. Gradients pass through it unless they are switched off."""

    def __init__(self, schedule: Schedule, settings: SampleConfig) -> None:
        self.schedule = schedule
        self.steps = settings.steps
        self.eta = settings.eta
        self.batch_size = settings.batch_size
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


def _next(positions: Positions) -> list[int]:
    return [position + 1 for position in positions]


def path(first: int, last: int) -> range:
    """Every position from `first` to `last`."""
    return range(first, last + 1)
