"""Which noise levels supervised training visits."""

import torch
from torch import Tensor

LOSS_HISTORY = 10


def uniform_probabilities(count: int) -> Tensor:
    return torch.full((count,), 1 / count, dtype=torch.float64)


def logit_normal_probabilities(count: int) -> Tensor:
    """[T]: the mass of sigmoid(N(0, 1)) in each of T equal bins (Esser et al. 2024)."""
    return torch.special.ndtr(torch.linspace(0, 1, count + 1, dtype=torch.float64).logit()).diff()


def loss_aware_probabilities(history: Tensor) -> Tensor:
    """[T] proportional to the RMS of each row of `history` [T, 10] (Nichol and Dhariwal 2021, eq. 18).

    Uniform while any entry is NaN, which stands for a loss not seen yet. A thousandth always stays uniform.
    """
    uniform = uniform_probabilities(len(history))
    if history.isnan().any() or not history.any():
        return uniform
    rms = history.double().square().mean(1).sqrt()
    return 0.999 * rms / rms.sum() + 0.001 * uniform


def record_losses(history: Tensor, indices: Tensor, losses: Tensor) -> Tensor:
    """`history` [T, 10] with each of `losses` [B] pushed onto the row of its timestep."""
    history = history.clone()
    for index, loss in zip(indices.tolist(), losses, strict=True):
        history[index] = torch.cat([history[index, 1:], loss[None]])
    return history


def draw_indices(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """[B] indices into `probabilities` [T], by the inverse CDF of `uniform` [B]."""
    return torch.searchsorted(probabilities.cumsum(0), uniform.double(), right=True).clamp(max=len(probabilities) - 1)
