"""Drawing trajectories for policy gradients.

A group's samples share everything up to their window, draw their own noise inside it, and share their noise
again after it. The paper's algorithm is the case of groups of one whose window is every step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffusion_rl.config.sample import SampleConfig
from diffusion_rl.config.trainers.ddpo import DDPOConfig, WindowConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import generator, normal_like, randint_between, seeds
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.objectives.rollouts import Drawn, Group
from diffusion_rl.sampling.guidance import guide
from diffusion_rl.sampling.images import initial_noise
from diffusion_rl.sampling.sampler import Sampler, path


class WindowSampler:
    def __init__(
        self, model: DiffusionModel, sampler: Sampler, settings: SampleConfig, trainer: DDPOConfig, seed: int
    ) -> None:
        self.model = model
        self.settings = settings
        self.seed = seed
        self.sampler = sampler
        self.window = trainer.window or self._every_noisy_step()
        self.keeps_means = trainer.normalize_ratio
        self.keeps_x0 = bool(trainer.anchor_weight or trainer.drift_budget)

    def _every_noisy_step(self) -> WindowConfig:
        """A last step with no variance has no log-probability, so it is left out."""
        steps = self.sampler.steps
        t, t_next = self.sampler.timesteps[-2:, None]
        if not self.model.schedule.adds_noise(t, t_next):
            steps -= 1
        if steps == 0:
            raise InputError(f"sample.steps = {self.sampler.steps}: no step adds noise, so none can be trained")
        return WindowConfig(size=steps, earliest=0, latest=0)

    def _start(self, epoch: int, group: int) -> int:
        latest = self.window.latest
        if latest is None:
            latest = self.sampler.steps - self.window.size - 1
        return randint_between(self.window.earliest, latest, generator(self.seed, "window", epoch, group))

    def draw(self, epoch: int, groups: Sequence[Group]) -> Drawn:
        """Keeps `starts` [N], the window's `latents` [N, size + 1, C, H, W] and their `log_probs` [N, size]."""
        inputs = Inputs([group.prompt for group in groups])
        guided = guide(self.model, self.settings, inputs, cache=True)
        group_starts = [self._start(epoch, group.number) for group in groups]
        group_generators = seeds([group.number for group in groups], self.seed, "group", epoch)

        # Up to its window, a group is one row.
        x = initial_noise(self.model, inputs, group_generators)
        x = self.sampler.follow(guided, x, [path(0, start) for start in group_starts], group_generators)
        step = self.sampler.step_in_batches(guided, x, group_starts)

        # In the window, each sample has its own row and noise.
        group_rows = [row for row, group in enumerate(groups) for _ in group.samples]
        generators = seeds([sample for group in groups for sample in group.samples], self.seed, "sample", epoch)
        guided = guided[group_rows]
        step = step[group_rows]
        starts = [group_starts[row] for row in group_rows]
        latents = torch.empty(len(starts), self.window.size + 1, *x.shape[1:])
        log_probs: list[Tensor] = []
        means: list[Tensor] = []
        latents[:, 0] = x.cpu()[group_rows]
        for offset in range(self.window.size):
            if offset > 0:
                step = self.sampler.step_in_batches(guided, x, [start + offset for start in starts])
            x = step.sample(normal_like(step.mean, generators))
            latents[:, offset + 1] = x.cpu()
            log_probs.append(step.log_prob(x).cpu())
            if self.keeps_means:
                means.append(step.mean.cpu())

        # After it, each sample draws from a copy of its group's generator.
        tails = [self.sampler.shortcut(start + self.window.size, self.window.tail_steps) for start in starts]
        x0 = self.sampler.follow(guided, x, tails, [group_generators[row].clone_state() for row in group_rows])
        kept = {"starts": torch.tensor(starts), "latents": latents, "log_probs": torch.stack(log_probs, dim=1)}
        if self.keeps_means:
            kept["means"] = torch.stack(means, dim=1)
        if self.keeps_x0:
            kept["x0"] = x0.cpu()
        return Drawn(x0, kept)
