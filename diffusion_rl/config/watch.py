"""The `watch` section."""

from typing import Self

from pydantic import model_validator

from diffusion_rl.config.base import Count, Section, Share, key
from diffusion_rl.config.rewards import RewardConfig


class WatchConfig(Section):
    """A look at a run with rewards, prompt by prompt, on fixed held-out seeds. It needs no download."""

    all_resumable = True

    every_steps: Count | None = key(None, "Updates between looks. Default: as often as a tenth of the time allows.")
    max_prompts: Count = key(16, "Prompts that are watched, at most.")
    seeds: Count | None = key(None, "Images of each prompt. Default: from 4 to 16, for about 32 in all.", ge=2)
    steps: Count | None = key(None, "Denoising steps. Default: those of evaluation, and 10 at most.")
    min_variety: Share = key(0.5, "A prompt that keeps less of its variety or of its contrast has collapsed.")
    rewards: list[RewardConfig] = key([], "Rewards that are watched and not trained.")

    @model_validator(mode="after")
    def _rewards_stand_alone(self) -> Self:
        for reward in self.rewards:
            reward.refuse("weight", because="watched rewards are not summed")
        if len({reward.label for reward in self.rewards}) < len(self.rewards):
            raise ValueError("each watched reward needs its own name")
        return self
