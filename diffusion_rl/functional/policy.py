"""Learning from rewards: advantages, the clipped policy loss, NFT, and the regression over branches."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from diffusion_rl.functional.schedules import Gaussian

_LEAST_VARIANCE = 1e-12
_TINY = 1e-3


def clipped_policy_loss(log_ratio: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """[B]: max(-A rho, -A clip(rho, 1 - c, 1 + c)), rho = exp(log_ratio) (Schulman et al. 2017)."""
    ratio = log_ratio.exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip_range, 1 + clip_range))


def normalized_log_ratio(mean: Tensor, old: Gaussian, x_next: Tensor) -> Tensor:
    """[B]: s (log p - log p_old + D) for a step of deviation s, D = mean((m - m_old)^2) / (2 s^2) (GRPO-Guard, 2025).

    That equals mean(z (m - m_old)) for the noise z that was drawn, which has mean 0 at every noise level.
    """
    noise = (x_next - old.mean) / old.std
    return (noise * (mean - old.mean)).flatten(1).mean(1)


def _scaled(eps: float, values: Tensor) -> Tensor:
    """An epsilon that shrinks with values which are all tiny, such as small probabilities, and so never swamps them."""
    return eps * (values.abs().max() / _TINY).clamp(min=torch.finfo(values.dtype).tiny, max=1)


def standardize(values: Tensor, population: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """(values - mean) / (std + eps) along the last dimension, with the statistics of `population` or their own."""
    std, mean = torch.std_mean(values if population is None else population, dim=-1, correction=0, keepdim=True)
    return torch.where(std > 0, (values - mean) / (std + _scaled(eps, mean.abs() + std)), 0)


def group_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """[N]: rewards standardised within each run of `group_size` (GRPO, Shao et al. 2024)."""
    return standardize(rewards.view(-1, group_size)).flatten()


def centered_group_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """[N]: (reward - its group's mean) / (the std of all N + 1e-4), so a group that barely differs barely counts."""
    groups = rewards.view(-1, group_size)
    return (groups - groups.mean(1, keepdim=True)).flatten() / (rewards.std(correction=0) + _scaled(1e-4, rewards))


def rank_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """[N]: how many of its group a sample beats less how many beat it, standardised over all N. Ties are equal."""
    groups = rewards.view(-1, group_size)
    wins = (groups[:, :, None] - groups[:, None, :]).sign().sum(2)
    return standardize(wins.flatten())


def per_prompt_advantages(
    rewards: Tensor, prompts: Sequence[str], history: Mapping[str, list[float]], buffer_size: int, min_count: int
) -> tuple[Tensor, dict[str, list[float]]]:
    """[N] rewards standardised by each prompt's last `buffer_size`, and the new history (Black et al. 2023).

    The current rewards count among them. A prompt with fewer than `min_count` uses the statistics of all N.
    """
    advantages, updated = standardize(rewards), dict(history)
    for prompt in dict.fromkeys(prompts):
        rows = torch.tensor([other == prompt for other in prompts])
        updated[prompt] = [*history.get(prompt, []), *rewards[rows].tolist()][-buffer_size:]
        if len(updated[prompt]) >= min_count:
            advantages[rows] = standardize(rewards[rows], rewards.new_tensor(updated[prompt]))
    return advantages, updated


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


def refreshed(noise: Tensor, fresh: Tensor, share: float) -> Tensor:
    """sqrt(1 - share) noise + sqrt(share) fresh, which has unit variance if both have."""
    return math.sqrt(1 - share) * noise + math.sqrt(share) * fresh


def regression_directions(samples: Tensor, ridge: float) -> Tensor:
    """[groups, G, C, H, W]: directions V for which sum_i A_i V_i is the slope of a plane fitted to any values A_i.

    With the rows of U the group's `samples` less their mean, scaled to mean(U^2) = 1, and with D dimensions,
    V = (U U^T / D + ridge I)^-1 U. That is ridge regression in its dual form (Saunders et al. 1998).
    """
    rows = samples.flatten(2)
    centered = rows - rows.mean(1, keepdim=True)
    variance = centered.square().mean((1, 2), keepdim=True)
    scaled = centered / variance.clamp(min=_LEAST_VARIANCE).sqrt()
    gram = scaled @ scaled.mT / scaled.shape[2]
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve(gram + ridge * identity, scaled).view_as(samples)
