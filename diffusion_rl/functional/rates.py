"""Numbers that change with the step: learning rate, EMA decay and norm decay."""

import math

from torch import Tensor

# Each falls from 1 to 0 as its argument goes from 0 to 1.
_FALLS = {
    "linear": lambda p: 1 - p,
    "cos": lambda p: (1 + math.cos(math.pi * p)) / 2,
    "half_cos": lambda p: 1 - math.sin(math.pi * p / 2),
}


def lr_factor(
    step: int,
    total: int,
    warmup: int,
    type: str,
    cycles: int = 1,
    power: float = 1.0,
    start_factor: float = 0.04,
    warmup_shape: str = "cos",
    warmup_power: float = 1.0,
    anneal_shape: str = "cos",
) -> float:
    """The share of the peak learning rate for the update after `step` of `total` (one_cycle: Smith and Topin 2017)."""
    if step < warmup:
        if type != "one_cycle":
            return step / warmup
        return start_factor + (1 - start_factor) * (1 - _FALLS[warmup_shape](step / warmup)) ** warmup_power
    progress = (step - warmup) / max(1, total - warmup)
    match type:
        case "linear" | "polynomial":
            return (1 - progress) ** power
        case "cosine" | "cosine_with_restarts":
            return _FALLS["cos"](progress * cycles % 1)
        case "one_cycle":
            return _FALLS[anneal_shape](progress) ** power
    return 1.0


def ema_warmup_decay(step: int, inv_gamma: float, power: float, ceiling: float) -> float:
    """clamp(1 - (1 + step / inv_gamma)^-power, 0, ceiling)."""
    return min(max(1 - (1 + step / inv_gamma) ** -power, 0), ceiling)


def norm_decay_fraction(lr: float, peak_lr: float, start: float, factor: float) -> float:
    """clamp(factor (lr - start) / (peak_lr - start), 0, 1); a step at `start` when the peak is no higher."""
    share = (lr - start) / (peak_lr - start) if peak_lr > start else float(lr >= start)
    return min(max(factor * share, 0), 1)


def decay_norms(vectors: Tensor, target: float, fraction: float) -> Tensor:
    """[N, D]: each row's norm moved towards `target` by `fraction` of the gap."""
    norms = vectors.norm(dim=-1, keepdim=True).clamp(min=1e-12)
    return vectors * (1 + fraction * (target / norms - 1))
