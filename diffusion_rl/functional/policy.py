"""Advantages and the clipped policy loss."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from diffusion_rl.functional.gaussian import Gaussian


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


def standardize(values: Tensor, population: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """(values - mean) / (std + eps) along the last dimension, with the statistics of `population` or their own."""
    std, mean = torch.std_mean(values if population is None else population, dim=-1, correction=0, keepdim=True)
    return torch.where(std > 0, (values - mean) / (std + eps), 0)


def group_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """[N]: rewards standardised within each run of `group_size` (GRPO, Shao et al. 2024)."""
    return standardize(rewards.view(-1, group_size)).flatten()


def centered_group_advantages(rewards: Tensor, group_size: int) -> Tensor:
    """[N]: (reward - its group's mean) / (the std of all N + 1e-4), so a group that barely differs barely counts."""
    groups = rewards.view(-1, group_size)
    return (groups - groups.mean(1, keepdim=True)).flatten() / (rewards.std(correction=0) + 1e-4)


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
