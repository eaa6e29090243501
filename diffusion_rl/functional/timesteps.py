"""Which noise levels supervised training visits."""

import torch
from torch import Tensor

LOSS_HISTORY = 10


def logit_normal_probabilities(levels: int) -> Tensor:
    """[T]: the mass of sigmoid(N(0, 1)) in each of T equal bins (Esser et al. 2024)."""
    return torch.special.ndtr(torch.linspace(0, 1, levels + 1, dtype=torch.float64).logit()).diff()


def loss_aware_probabilities(history: Tensor) -> Tensor:
    """[T] proportional to the RMS of each row of `history` [T, 10] (Nichol and Dhariwal 2021, eq. 18).

    Uniform while any entry is NaN, which stands for a loss not seen yet. A thousandth always stays uniform.
    """
    uniform = torch.full((len(history),), 1 / len(history), dtype=torch.float64)
    rms = history.double().square().mean(1).sqrt()
    return 0.999 * rms / rms.sum() + 0.001 * uniform if rms.sum() > 0 else uniform


def record_losses(history: Tensor, levels: Tensor, losses: Tensor) -> Tensor:
    """`history` [T, 10] with each of `losses` [B] pushed onto the row of its level."""
    history = history.clone()
    for level, loss in zip(levels.tolist(), losses, strict=True):
        history[level] = torch.cat([history[level, 1:], loss[None]])
    return history


def draw_levels(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """[B] indices into `probabilities` [T], by the inverse CDF of `uniform` [B]."""
    return torch.searchsorted(probabilities.cumsum(0), uniform.double(), right=True).clamp(max=len(probabilities) - 1)
