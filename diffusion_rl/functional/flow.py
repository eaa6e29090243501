"""The rectified-flow schedule and its stochastic sampler step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.functional.schedule import Schedule


def shifted(s: Tensor, shift: float) -> Tensor:
    """shift s / (1 + (shift - 1) s), which moves levels towards high noise (Esser et al. 2024, eq. 23)."""
    return shift * s / (1 + (shift - 1) * s)


def even_grid(steps: int, shift: float, last: float | None = None) -> Tensor:
    """[steps]: the levels 1, ..., 1 / steps, shifted, and then stretched to end at `last`."""
    s = shifted(torch.linspace(1, 1 / steps, steps, dtype=torch.float64), shift)
    if last and steps > 1:
        return 1 - (1 - s) * (1 - last) / (1 - s[-1])
    return s


@dataclass
class FlowSchedule(Schedule):
    """x_t = (1 - s) x0 + s noise, with s = t / T (Liu et al. 2022; Esser et al. 2024)."""

    prediction_type = "flow"
    usual_min_snr_gamma = None
    usual_timestep_sampling = "logit_normal"

    train_timesteps: int = 1000
    shift: float = 1.0
    grid: Callable[[int], Tensor] | None = None
    """The levels s of a sampler with so many steps, where they are not Stable Diffusion 3's."""

    def coefficients(self, t: Tensor) -> tuple[Tensor, Tensor]:
        sigma = t.view(-1, 1, 1, 1) / self.train_timesteps
        return 1 - sigma, sigma

    def training_timesteps(self) -> Tensor:
        levels = torch.arange(1, self.train_timesteps + 1).double() / self.train_timesteps
        return (shifted(levels, self.shift) * self.train_timesteps).float()

    def sampling_timesteps(self, steps: int) -> Tensor:
        levels = self.grid(steps) if self.grid else self._twice_shifted_grid(steps)
        return torch.cat([(levels * self.train_timesteps).float(), torch.zeros(1)])

    def _twice_shifted_grid(self, steps: int) -> Tensor:
        """As in diffusers, it ends at the least training level, which is then shifted a second time."""
        least = float(self.training_timesteps()[0]) / self.train_timesteps
        return shifted(torch.linspace(1, least, steps, dtype=torch.float64), self.shift)

    def transition(self, output: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float) -> Gaussian:
        """An Euler-Maruyama step of the SDE with the flow's marginals (Flow-GRPO, Liu et al. 2025).

        With g^2 = eta^2 s / (1 - s) and h = s - s': mean = x - h (v + g^2 noise / (2 s)), std = g sqrt(h).
        At s = 1, where g is infinite, 1 - s' stands for 1 - s. The step to s' = 0 adds no noise.
        """
        (alpha, sigma), (alpha_next, sigma_next) = self.coefficients(t), self.coefficients(t_next)
        _, noise = self.split(output, x, t)
        length = sigma - sigma_next
        variance = eta**2 * length * sigma / torch.where(alpha > 0, alpha, alpha_next) * (sigma_next > 0)
        return Gaussian(x - length * output - variance / (2 * sigma) * noise, variance.sqrt())


class CoefficientPreservingFlow(FlowSchedule):
    """The same flow with another stochastic step, whose noise adds up to exactly s' however long the step is."""

    def transition(self, output: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float) -> Gaussian:
        """mean = (1 - s') x0 + s' cos(eta pi / 2) noise, std = s' sin(eta pi / 2) (CPS, Wang and Yu 2025)."""
        x0, noise = self.split(output, x, t)
        alpha_next, sigma_next = self.coefficients(t_next)
        angle = eta * math.pi / 2
        return Gaussian(alpha_next * x0 + sigma_next * math.cos(angle) * noise, sigma_next * math.sin(angle))
