"""Losses that learn from rewards on noised copies of finished samples, with no log-probabilities.

Each takes estimates of the clean sample [B, C, H, W], so it serves every kind of prediction.
"""

from torch import Tensor


def nft_loss(
    x0: Tensor, old_x0: Tensor, sample: Tensor, advantages: Tensor, beta: float, advantage_clip: float
) -> Tensor:
    """[B]: (c / beta) (p l(old + beta (x0 - old)) + (1 - p) l(old - beta (x0 - old))) (Zheng et al. 2025).

    p = 1/2 + A / (2 c) for advantages A within [-c, c]. With d = estimate - sample, l = mean(d^2) / mean(|d|), and
    no gradient passes through that divisor.
    """
    probability = 0.5 + advantages / (2 * advantage_clip)
    move = beta * (x0 - old_x0)
    positive = _self_weighted_error(old_x0 + move - sample)
    negative = _self_weighted_error(old_x0 - move - sample)
    return advantage_clip / beta * (probability * positive + (1 - probability) * negative)


def _self_weighted_error(error: Tensor) -> Tensor:
    size = error.detach().abs().flatten(1).mean(1).clamp(min=1e-5)
    return error.square().flatten(1).mean(1) / size
