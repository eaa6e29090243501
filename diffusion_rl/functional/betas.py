"""Tables of noise levels for discrete diffusion, in float64."""

import math

import torch
from torch import Tensor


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
