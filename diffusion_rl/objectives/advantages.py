"""How much better each sample is than those that it is compared with."""

from collections.abc import Sequence

import torch
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.trainers.policy import PolicySettings
from diffusion_rl.functional import policy

log = redaction.logger(__name__)


class Advantages:
    """Rewards standardised within each group, by each prompt's recent rewards, or over the whole rollout."""

    def __init__(self, settings: PolicySettings) -> None:
        self.settings = settings
        self.weights = torch.tensor([reward.weight for reward in settings.rewards], dtype=torch.float64)
        self.history: dict[str, list[float]] = {}

    def __call__(self, scores: Tensor, prompts: Sequence[str]) -> Tensor:
        """[N] advantages for `scores` [N, rewards]. The prompts' histories take them in."""
        if self.settings.normalize_rewards == "group":
            scores = policy.standardize(scores.T.unflatten(1, (-1, self.settings.group_size)), eps=0).flatten(1).T
        elif self.settings.normalize_rewards:
            scores = policy.standardize(scores.T, eps=0).T
        rewards = scores @ self.weights
        advantages = self._standardized(rewards, prompts)
        if (rewards == rewards[0]).all() or not advantages.any():
            log.warning("the rewards that are compared are all equal, so this rollout teaches nothing")
            advantages = torch.zeros_like(rewards)
        return advantages.clamp(-self.settings.advantage_clip, self.settings.advantage_clip).float()

    def _standardized(self, rewards: Tensor, prompts: Sequence[str]) -> Tensor:
        if self.settings.group_size and self.settings.advantage_scale == "rollout":
            return policy.centered_group_advantages(rewards, self.settings.group_size)
        if self.settings.group_size and self.settings.advantage_scale == "rank":
            return policy.rank_advantages(rewards, self.settings.group_size)
        if self.settings.group_size:
            return policy.group_advantages(rewards, self.settings.group_size)
        if stats := self.settings.per_prompt_stats:
            advantages, self.history = policy.per_prompt_advantages(
                rewards, prompts, self.history, stats.buffer_size, stats.min_count
            )
            return advantages
        return policy.standardize(rewards)
