"""Noise schedules, x_t = alpha x0 + sigma noise, and their sampler steps, for diffusion and for flows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from diffusion_rl.functional.batching import per_row


@dataclass(frozen=True)
class Gaussian:
    """N(mean, std^2), with `mean` [B, ...] and a `std` that broadcasts to it."""

    mean: Tensor
    std: Tensor

    def __getitem__(self, rows: Sequence[int]) -> "Gaussian":
        # Unlike indexing, index_select sums the gradients of a repeated row in a fixed order.
        index = torch.tensor(rows).to(self.mean.device)
        return Gaussian(self.mean.index_select(0, index), self.std.index_select(0, index))

    @staticmethod
    def joined(parts: Sequence["Gaussian"]) -> "Gaussian":
        return Gaussian(torch.cat([part.mean for part in parts]), torch.cat([part.std for part in parts]))

    def to(self, device: torch.device | str) -> "Gaussian":
        return Gaussian(self.mean.to(device), self.std.to(device))

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.std * noise

    def log_prob(self, x: Tensor) -> Tensor:
        """[B]: -(x - mean)^2 / (2 std^2) - log(std sqrt(2 pi)), as a mean over dimensions (Black et al. 2023)."""
        density = -0.5 * ((x - self.mean) / self.std) ** 2 - self.std.log() - 0.5 * math.log(2 * math.pi)
        return density.flatten(1).mean(1)

    def kl(self, other: "Gaussian") -> Tensor:
        """[B]: KL(self || other) = ((m1 - m2)^2 / s2^2 + r - 1 - log r) / 2, r = (s1 / s2)^2, as a mean like above."""
        ratio = (self.std / other.std) ** 2
        divergence = 0.5 * (((self.mean - other.mean) / other.std) ** 2 + (ratio - 1 - ratio.log()))
        return divergence.flatten(1).mean(1)


def make_betas(name: str, steps: int, start: float, end: float) -> Tensor:
    """[T] betas: linear and quadratic (Ho et al. 2020), cosine (Nichol and Dhariwal 2021), sigmoid, or 1 / (T - t)."""
    ramp = torch.linspace(0, 1, steps, dtype=torch.float64)
    match name:
        case "linear":
            return start + ramp * (end - start)
        case "quadratic" | "scaled_linear":
            return (start**0.5 + ramp * (end**0.5 - start**0.5)) ** 2
        case "sigmoid":
            return start + torch.sigmoid(12 * ramp - 6) * (end - start)
        case "jsd":
            return (1 / torch.arange(steps, 0, -1, dtype=torch.float64)).clamp(max=0.999)
        case "cosine" | "squaredcos_cap_v2":
            times = torch.linspace(0, 1, steps + 1, dtype=torch.float64)
            alpha_bar = torch.cos((times + 0.008) / 1.008 * math.pi / 2) ** 2
            return (1 - alpha_bar[1:] / alpha_bar[:-1]).clamp(max=0.999)
    raise ValueError(f"unknown beta schedule {name}")


def zero_terminal_snr(alpha_bar: Tensor) -> Tensor:
    """Shift and scale sqrt(alpha_bar) [T] so that its first entry stays and its last is 0 (Lin et al. 2023)."""
    alpha = alpha_bar.sqrt()
    return ((alpha - alpha[-1]) * alpha[0] / (alpha[0] - alpha[-1])) ** 2


class Schedule(ABC):
    """Samples are [B, C, ...]; `t` is [B], on their device, in the units that the network takes."""

    prediction_type: str
    learned_variance: bool = False
    clip: float | None = None
    initial_std: float = 1.0
    """Of the noise that sampling starts from."""
    usual_min_snr_gamma: ClassVar[float | None]
    usual_timestep_sampling: ClassVar[str]

    @abstractmethod
    def levels(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """alpha and sigma, each [B]."""

    def coefficients(self, t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """alpha and sigma, shaped to multiply the samples `like`."""
        alpha, sigma = self.levels(t)
        return per_row(alpha, like), per_row(sigma, like)

    @abstractmethod
    def training_timesteps(self) -> Tensor:
        """[T] every noise level of training, least noisy first."""

    @abstractmethod
    def sampling_timesteps(self, steps: int) -> Tensor:
        """[steps + 1] the levels that a sampler visits, noisiest first, and the one that it ends at."""

    @abstractmethod
    def multistep_timesteps(self, steps: int) -> Tensor:
        """[steps + 1] the levels of DPM-Solver++: even strides from the noisiest to the clean sample."""

    @abstractmethod
    def ending_clean(self, timesteps: Tensor) -> Tensor:
        """These levels, and then that of the clean sample."""

    @abstractmethod
    def transition(self, output: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float) -> Gaussian:
        """The distribution of the sample at `t_next`, given the network's output for `x` at `t`."""

    def adds_noise(self, t: Tensor, t_next: Tensor) -> bool:
        """Whether a stochastic step from `t` [1] to `t_next` [1] has any variance."""
        _, sigma = self.levels(t)
        _, sigma_next = self.levels(t_next)
        return bool(0 < sigma_next < sigma)

    def step_length(self, t: Tensor, t_next: Tensor) -> Tensor:
        """[B]: how far a deterministic step moves for each unit of the network's output; for a flow, |s - s'|."""
        alpha, sigma = self.levels(t)
        alpha_next, sigma_next = self.levels(t_next)
        a, b = self._target_mix(alpha, sigma)
        return ((alpha * sigma_next - sigma * alpha_next) / (alpha * b - sigma * a)).abs()

    def snr(self, t: Tensor) -> Tensor:
        """[B]: alpha^2 / sigma^2."""
        alpha, sigma = self.levels(t)
        return (alpha / sigma) ** 2

    def noise_share(self, t: Tensor) -> Tensor:
        """[B]: sigma / (alpha + sigma), which means the same on every schedule. For a flow it is sigma."""
        alpha, sigma = self.levels(t)
        return sigma / (alpha + sigma)

    def add_noise(self, x0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
        alpha, sigma = self.coefficients(t, x0)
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
        a, b = self._target_mix(*self.coefficients(t, x0))
        return a * x0 + b * noise

    def split(self, prediction: Tensor, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """(x0, noise) that solve x = alpha x0 + sigma noise and prediction = a x0 + b noise."""
        alpha, sigma = self.coefficients(t, x)
        a, b = self._target_mix(alpha, sigma)
        determinant = alpha * b - sigma * a
        return (b * x - sigma * prediction) / determinant, (alpha * prediction - a * x) / determinant

    def clipped(self, x0: Tensor, noise: Tensor, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """A split of `x` as the sampler uses it: x0 within the data's range, and the noise that goes with that."""
        if self.clip is None:
            return x0, noise
        alpha, sigma = self.coefficients(t, x)
        x0 = x0.clamp(-self.clip, self.clip)
        return x0, (x - alpha * x0) / sigma

    def output_change(self, change: Tensor, t: Tensor) -> Tensor:
        """What to add to the network's output, so that its estimate of x0 gains `change` at the same x_t."""
        alpha, sigma = self.coefficients(t, change)
        return self.target(change, -alpha / sigma * change, t)

    def second_order_estimate(
        self, x0: Tensor, earlier_x0: Tensor, t_earlier: Tensor, t: Tensor, t_next: Tensor
    ) -> Tensor:
        """x0 + (h / (2 h_earlier)) (x0 - earlier x0), where each h is a step's rise in log SNR.

        A deterministic DDIM step with this estimate is one of DPM-Solver++ (2M) (Lu et al. 2022, algorithm 2).
        """
        earlier, now, following = (per_row(self.snr(times).log(), x0) for times in (t_earlier, t, t_next))
        return x0 + (following - now) / (2 * (now - earlier)) * (x0 - earlier_x0)

    def moved(self, x: Tensor, x0: Tensor, t: Tensor, t_next: Tensor) -> Tensor:
        """alpha' x0 + sigma' noise, where noise = (x - alpha x0) / sigma."""
        alpha, sigma = self.coefficients(t, x)
        return self.add_noise(x0, (x - alpha * x0) / sigma, t_next)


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
    initial_std: float = 1.0
    own_eta: float | None = None
    """A few-step model's sampler may add noise whatever the settings say."""
    distilled_levels: int = 50
    """With the `consistency` spacing: how many evenly spaced timesteps the model was distilled at."""

    def __post_init__(self) -> None:
        table = torch.cat([self.alpha_bar, self.alpha_bar.new_ones(1)])
        self._tables = {torch.device("cpu"): torch.stack([table.sqrt(), (1 - table).sqrt()]).to(self.dtype)}

    def levels(self, t: Tensor) -> tuple[Tensor, Tensor]:
        if t.device not in self._tables:
            self._tables[t.device] = self._tables[torch.device("cpu")].to(t.device)
        alpha, sigma = self._tables[t.device][:, t]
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
            case "consistency":
                levels = self.distilled_levels
                t = (levels - (index * (levels / steps)).floor()) * (total // levels) - 1
            case "trailing":
                t = (total - index * (total / steps)).round() - 1
            case _:
                t = torch.linspace(total - 1, 0, steps, dtype=torch.float64).round()
        return torch.cat([t.long(), torch.tensor([-1 if self.ends_clean else 0])])

    def multistep_timesteps(self, steps: int) -> Tensor:
        return replace(self, spacing="trailing", ends_clean=True).sampling_timesteps(steps)

    def ending_clean(self, timesteps: Tensor) -> Tensor:
        return torch.cat([timesteps.long(), torch.tensor([-1])])

    def step_variances(self, x: Tensor, t: Tensor, t_next: Tensor) -> tuple[Tensor, Tensor]:
        """beta = 1 - a / a' and the posterior's beta (1 - a') / (1 - a); a and a' are alpha_bar at t and t_next."""
        (alpha, sigma), (alpha_next, sigma_next) = self.coefficients(t, x), self.coefficients(t_next, x)
        # In this form nothing cancels at the smallest timesteps, where alpha is nearly 1.
        beta = (sigma**2 - (alpha / alpha_next * sigma_next) ** 2).clamp(min=0) * per_row(t != t_next, x)
        return beta, beta * (sigma_next / sigma) ** 2

    def posterior_mean(self, x0: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float = 1.0) -> Tensor:
        """alpha' x0 + sqrt(sigma'^2 - eta^2 posterior variance) noise, where noise = (x - alpha x0) / sigma."""
        (alpha, sigma), (alpha_next, sigma_next) = self.coefficients(t, x), self.coefficients(t_next, x)
        kept = (sigma_next**2 - eta**2 * self.step_variances(x, t, t_next)[1]).clamp(min=0).sqrt()
        return alpha_next * x0 + kept * (x - alpha * x0) / sigma

    def transition(self, output: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float) -> Gaussian:
        """The DDIM step (Song et al. 2021, eq. 12 and 16), with a learned variance where the network has one."""
        eta = eta if self.own_eta is None else self.own_eta
        x0, _ = self.split(output[:, : x.shape[1]], x, t)
        if self.clip is not None:
            x0 = x0.clamp(-self.clip, self.clip)
        beta, variance = self.step_variances(x, t, t_next)
        std = variance.sqrt()
        if self.learned_variance:
            std = interpolate_std(output[:, x.shape[1] :], beta, variance) * (variance > 0)
        return Gaussian(self.posterior_mean(x0, x, t, t_next, eta), eta * std)


@dataclass
class ConsistencySchedule(DiscreteSchedule):
    """A latent consistency model's sampler (Luo et al. 2023), which noises each estimate afresh."""

    timestep_scaling: float = 10.0

    def transition(self, output: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float) -> Gaussian:
        """N(alpha' (c_skip x + c_out x0), sigma'^2), for the scaled timestep s and the data's deviation d = 0.5.

        c_skip = d^2 / (s^2 + d^2), and c_out = s / sqrt(s^2 + d^2).
        """
        x0, _ = self.clipped(*self.split(output, x, t), x, t)
        s = self.timestep_scaling * per_row(t, x)
        denoised = 0.25 / (s**2 + 0.25) * x + s / (s**2 + 0.25).sqrt() * x0
        alpha_next, sigma_next = self.coefficients(t_next, x)
        return Gaussian(alpha_next * denoised, sigma_next)


def interpolate_std(output: Tensor, upper: Tensor, lower: Tensor) -> Tensor:
    """sqrt(exp(v log upper + (1 - v) log lower)), v = (output + 1) / 2 (Nichol and Dhariwal 2021, eq. 15)."""
    v = (output + 1) / 2
    return (0.5 * (v * upper.clamp(min=1e-20).log() + (1 - v) * lower.clamp(min=1e-20).log())).exp()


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

    def levels(self, t: Tensor) -> tuple[Tensor, Tensor]:
        sigma = t / self.train_timesteps
        return 1 - sigma, sigma

    def training_timesteps(self) -> Tensor:
        levels = torch.arange(1, self.train_timesteps + 1).double() / self.train_timesteps
        return (shifted(levels, self.shift) * self.train_timesteps).float()

    def sampling_timesteps(self, steps: int) -> Tensor:
        levels = self.grid(steps) if self.grid else self._twice_shifted_grid(steps)
        return self.ending_clean(levels * self.train_timesteps)

    def ending_clean(self, timesteps: Tensor) -> Tensor:
        return torch.cat([timesteps.float(), torch.zeros(1)])

    def multistep_timesteps(self, steps: int) -> Tensor:
        """As in diffusers, the first level is just short of pure noise, whose log SNR is infinite."""
        levels = torch.linspace(1 - 1 / self.train_timesteps, 0, steps + 1, dtype=torch.float64)
        return (shifted(levels, self.shift) * self.train_timesteps).float()

    def _twice_shifted_grid(self, steps: int) -> Tensor:
        """As in diffusers, it ends at the least training level, which is then shifted a second time."""
        least = float(self.training_timesteps()[0]) / self.train_timesteps
        return shifted(torch.linspace(1, least, steps, dtype=torch.float64), self.shift)

    def transition(self, output: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float) -> Gaussian:
        """An Euler-Maruyama step of the SDE with the flow's marginals (Flow-GRPO, Liu et al. 2025).

        With g^2 = eta^2 s / (1 - s) and h = s - s': mean = x - h (v + g^2 noise / (2 s)), std = g sqrt(h).
        At s = 1, where g is infinite, 1 - s' stands for 1 - s. The step to s' = 0 adds no noise.
        """
        (alpha, sigma), (alpha_next, sigma_next) = self.coefficients(t, x), self.coefficients(t_next, x)
        _, noise = self.split(output, x, t)
        length = sigma - sigma_next
        variance = eta**2 * length * sigma / torch.where(alpha > 0, alpha, alpha_next) * (sigma_next > 0)
        return Gaussian(x - length * output - variance / (2 * sigma) * noise, variance.sqrt())


class CoefficientPreservingFlow(FlowSchedule):
    """The same flow with another stochastic step, whose noise adds up to exactly s' however long the step is."""

    def transition(self, output: Tensor, x: Tensor, t: Tensor, t_next: Tensor, eta: float) -> Gaussian:
        """mean = (1 - s') x0 + s' cos(eta pi / 2) noise, std = s' sin(eta pi / 2) (CPS, Wang and Yu 2025)."""
        x0, noise = self.split(output, x, t)
        alpha_next, sigma_next = self.coefficients(t_next, x)
        angle = eta * math.pi / 2
        return Gaussian(alpha_next * x0 + sigma_next * math.cos(angle) * noise, sigma_next * math.sin(angle))
