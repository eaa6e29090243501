"""Noise schedules, x_t = alpha x0 + sigma noise, and the sampler step of discrete diffusion."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from diffusion_rl.functional.gaussian import Gaussian


class Schedule(ABC):
    """Samples are [B, C, H, W]; `t` is [B], on their device, in the units that the network takes."""

    prediction_type: str
    learned_variance: bool = False
    usual_min_snr_gamma: ClassVar[float | None]
    usual_timestep_sampling: ClassVar[str]

    @abstractmethod
    def coefficients(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """alpha and sigma, each [B, 1, 1, 1]."""

    @abstractmethod
    def training_timesteps(self) -> Tensor:
        """[T] every noise level of training, least noisy first."""

    @abstractmethod
    def sampling_timesteps(self, steps: int) -> Tensor:
        """[steps + 1] the levels that a sampler visits, noisiest first, and the one that it ends at."""

    @abstractmethod
    def transition(self, output: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float) -> Gaussian:
        """The distribution of the sample at `t_next`, given the network's output for `x` at `t`."""

    def adds_noise(self, t: Tensor, t_next: Tensor) -> bool:
        """Whether a stochastic step from `t` [1] to `t_next` [1] has any variance."""
        _, sigma = self.coefficients(t)
        _, sigma_next = self.coefficients(t_next)
        return bool(0 < sigma_next < sigma)

    def step_length(self, t: Tensor, t_next: Tensor) -> Tensor:
        """[B]: how far a deterministic step moves for each unit of the network's output; for a flow, |s - s'|."""
        alpha, sigma = self.coefficients(t)
        alpha_next, sigma_next = self.coefficients(t_next)
        a, b = self._target_mix(alpha, sigma)
        return ((alpha * sigma_next - sigma * alpha_next) / (alpha * b - sigma * a)).abs().flatten()

    def snr(self, t: Tensor) -> Tensor:
        """[B]: alpha^2 / sigma^2."""
        alpha, sigma = self.coefficients(t)
        return (alpha / sigma).flatten() ** 2

    def add_noise(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        alpha, sigma = self.coefficients(t)
        return alpha * x0 + sigma * noise

    def _target_mix(self, alpha: Tensor, sigma: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """(a, b) with target = a x0 + b noise; v is that of Salimans and Ho 2022."""
        mixes: dict[str, tuple[Tensor | float, Tensor | float]] = {
            "epsilon": (0.0, 1.0),
            "sample": (1.0, 0.0),
            "v_prediction": (-sigma, alpha),
            "flow": (-1.0, 1.0),
        }
        return mixes[self.prediction_type]

    def target(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        """What the network should output."""
        a, b = self._target_mix(*self.coefficients(t))
        return a * x0 + b * noise

    def split(self, prediction: Tensor, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """(x0, noise) that solve x = alpha x0 + sigma noise and prediction = a x0 + b noise."""
        alpha, sigma = self.coefficients(t)
        a, b = self._target_mix(alpha, sigma)
        determinant = alpha * b - sigma * a
        return (b * x - sigma * prediction) / determinant, (alpha * prediction - a * x) / determinant


@dataclass
class DiscreteSchedule(Schedule):
    """Variance-preserving diffusion over a table `alpha_bar` [T]. Timestep -1 is the clean sample."""

    usual_min_snr_gamma = 5.0
    usual_timestep_sampling = "uniform"

    alpha_bar: Tensor
    prediction_type: str = "epsilon"
    spacing: str = "leading"
    steps_offset: int = 0
    ends_clean: bool = True
    clip: float | None = None
    learned_variance: bool = False
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        table = torch.cat([self.alpha_bar, self.alpha_bar.new_ones(1)])
        self._tables = {torch.device("cpu"): torch.stack([table.sqrt(), (1 - table).sqrt()]).to(self.dtype)}

    def coefficients(self, t: Tensor) -> tuple[Tensor, Tensor]:
        if t.device not in self._tables:
            self._tables[t.device] = self._tables[torch.device("cpu")].to(t.device)
        alpha, sigma = self._tables[t.device][:, t].view(2, -1, 1, 1, 1)
        return alpha, sigma

    def training_timesteps(self) -> Tensor:
        return torch.arange(len(self.alpha_bar))

    def sampling_timesteps(self, steps: int) -> Tensor:
        """The spacings of Lin et al. 2023, table 2."""
        total, index = len(self.alpha_bar), torch.arange(steps, dtype=torch.float64)
        match self.spacing:
            case "leading":
                stride = total // steps
                t = index.flip(0) * stride + min(self.steps_offset, total - 1 - (steps - 1) * stride)
            case "trailing":
                t = (total - index * (total / steps)).round() - 1
            case _:
                t = torch.linspace(total - 1, 0, steps, dtype=torch.float64).round()
        return torch.cat([t.long(), torch.tensor([-1 if self.ends_clean else 0])])

    def step_variances(self, t: Tensor, t_next: Tensor) -> tuple[Tensor, Tensor]:
        """beta = 1 - a / a' and the posterior's beta (1 - a') / (1 - a); a and a' are alpha_bar at t and t_next."""
        (alpha, sigma), (alpha_next, sigma_next) = self.coefficients(t), self.coefficients(t_next)
        # In this form nothing cancels at the smallest timesteps, where alpha is nearly 1.
        beta = (sigma**2 - (alpha / alpha_next * sigma_next) ** 2).clamp(min=0) * (t != t_next).view(-1, 1, 1, 1)
        return beta, beta * (sigma_next / sigma) ** 2

    def posterior_mean(self, x0: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float = 1.0) -> Tensor:
        """alpha' x0 + sqrt(sigma'^2 - eta^2 posterior variance) noise, where noise = (x - alpha x0) / sigma."""
        (alpha, sigma), (alpha_next, sigma_next) = self.coefficients(t), self.coefficients(t_next)
        kept = (sigma_next**2 - eta**2 * self.step_variances(t, t_next)[1]).clamp(min=0).sqrt()
        return alpha_next * x0 + kept * (x - alpha * x0) / sigma

    def transition(self, output: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float) -> Gaussian:
        """The DDIM step (Song et al. 2021, eq. 12 and 16), with a learned variance where the network has one."""
        x0, _ = self.split(output[:, : x.shape[1]], x, t)
        if self.clip is not None:
            x0 = x0.clamp(-self.clip, self.clip)
        beta, variance = self.step_variances(t, t_next)
        std = variance.sqrt()
        if self.learned_variance:
            std = interpolate_std(output[:, x.shape[1] :], beta, variance) * (variance > 0)
        return Gaussian(self.posterior_mean(x0, x, t, t_next, eta), eta * std)


def interpolate_std(output: Tensor, upper: Tensor, lower: Tensor) -> Tensor:
    """sqrt(exp(v log upper + (1 - v) log lower)), v = (output + 1) / 2 (Nichol and Dhariwal 2021, eq. 15)."""
    v = (output + 1) / 2
    return (0.5 * (v * upper.clamp(min=1e-20).log() + (1 - v) * lower.clamp(min=1e-20).log())).exp()
