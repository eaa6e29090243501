"""Drawing trajectories for policy gradients.

A group's samples share everything up to their window, draw their own noise inside it, and share their noise
again after it. The paper's algorithm is the case of groups of one whose window is every step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from diffusion_rl.config.trainer import DDPOConfig
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.functional.randomness import generator, randint
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.sampling import Guidance, Sampler, seeds


@dataclass(frozen=True)
class Trajectories:
    """The trained part of N trajectories, on the CPU."""

    starts: Tensor  # [N]: the sampler step at which the window opens
    latents: Tensor  # [N, window + 1, C, H, W]
    log_probs: Tensor  # [N, window]


class Rollout:
    def __init__(self, sampler: Sampler, settings: DDPOConfig, seed: int) -> None:
        self.sampler, self.window, self.seed = sampler, settings.window, seed
        self.group_size = settings.group_size or 1
        self.steps = len(sampler.timesteps) - 1
        self.width = self.window.size if self.window else self._noisy_steps()

    def _noisy_steps(self) -> int:
        """A last step with no variance has no log-probability, so it is left out of the window."""
        model, (t, t_next) = self.sampler.model, self.sampler.timesteps[-2:, None]
        x = torch.zeros(1, 1, 1, 1)
        last = model.schedule.transition(x.expand(1, 1 + model.schedule.learned_variance, 1, 1), x, t, t_next, 1.0)
        return self.steps - int(last.std.max() == 0)

    def empty(self, count: int) -> Trajectories:
        latents = torch.empty(count, self.width + 1, *self.sampler.model.latent_shape)
        return Trajectories(torch.empty(count, dtype=torch.long), latents, torch.empty(count, self.width))

    def _start(self, epoch: int, group: int) -> int:
        if not self.window:
            return 0
        latest = self.steps - self.width - 1 if self.window.latest is None else self.window.latest
        choices = latest - self.window.earliest + 1
        return self.window.earliest + randint(choices, generator(self.seed, "window", epoch, group))

    def _tail(self, start: int) -> list[int]:
        first = start + self.width
        count = self.steps - first
        if self.window and self.window.tail_steps is not None:
            count = min(count, self.window.tail_steps)
        return [first + round((self.steps - first) * index / max(count, 1)) for index in range(count + 1)]

    @torch.no_grad()
    def draw(self, epoch: int, samples: Sequence[int], prompts: list[str], into: Trajectories, rows: slice) -> Tensor:
        """Fill `rows` of `into` with the samples of these global indices, and return their final latents."""
        groups = list(dict.fromkeys(sample // self.group_size for sample in samples))
        group_of = torch.tensor([groups.index(sample // self.group_size) for sample in samples])
        starts = [self._start(epoch, group) for group in groups]
        shared, own = seeds(groups, self.seed, "group", epoch), seeds(samples, self.seed, "sample", epoch)
        guidance = self.sampler.guidance(Inputs([prompts[group] for group in groups]))
        each_group = torch.arange(len(groups))

        x = self._follow(self.sampler.noise(shared), each_group, [range(s + 1) for s in starts], guidance, shared)
        into.starts[rows] = torch.tensor(starts)[group_of]
        into.latents[rows, 0] = x.cpu()[group_of]
        for offset in range(self.width):
            if offset == 0:  # the group still shares one state, so one prediction serves all of it
                at = torch.tensor(starts)
                step = self._step(x, at, at + 1, guidance, each_group)[group_of.to(x.device)]
            else:
                at = into.starts[rows] + offset
                step = self._step(x, at, at + 1, guidance, group_of)
            x = step.sample(self.sampler.noise(own))
            into.latents[rows, offset + 1], into.log_probs[rows, offset] = x.cpu(), step.log_prob(x).cpu()
        return self._follow(x, group_of, [self._tail(start) for start in starts], guidance, shared)

    def _follow(
        self, x: Tensor, group_of: Tensor, paths: Sequence[Sequence[int]], guidance: Guidance, shared: list[Generator]
    ) -> Tensor:
        """Take each row of `x` along its group's path of sampler steps, with its group's noise."""
        for index in range(max(map(len, paths)) - 1):
            moving = torch.tensor([group for group, path in enumerate(paths) if len(path) > index + 1])
            rows = torch.isin(group_of, moving).nonzero().flatten()
            mover_of = torch.searchsorted(moving, group_of[rows])
            at, to = torch.tensor([list(paths[group][index : index + 2]) for group in moving])[mover_of].T
            noise = self.sampler.noise([shared[group] for group in moving])[mover_of.to(x.device)]
            step = self._step(x[rows.to(x.device)], at, to, guidance, group_of[rows])
            x = x.index_copy(0, rows.to(x.device), step.sample(noise))
        return x

    def _step(self, x: Tensor, at: Tensor, to: Tensor, guidance: Guidance, group_of: Tensor) -> Gaussian:
        """One step for every row, `sample.batch_size` rows at a time."""
        t = self.sampler.timesteps
        parts = zip(*(whole.split(self.sampler.settings.batch_size) for whole in (x, at, to, group_of)), strict=True)
        steps = [self.sampler.step(x, t[at], t[to], guidance[groups]) for x, at, to, groups in parts]
        return Gaussian(torch.cat([step.mean for step in steps]), torch.cat([step.std for step in steps]))
