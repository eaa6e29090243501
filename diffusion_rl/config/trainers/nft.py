"""The settings of the `nft` trainer."""

from typing import Any, Literal

from diffusion_rl.config.base import REQUIRED, Count, NonNegative, Off, Positive, Share, key
from diffusion_rl.config.sample import SampleConfig
from diffusion_rl.config.trainers.policy import ADVANTAGE_SCALE, AdvantageScale, PolicySettings
from diffusion_rl.config.trainers.rewarded import ANCHOR_WEIGHT, TRAINED_PASS


class NFTConfig(PolicySettings):
    """Reinforcement learning on the forward process (DiffusionNFT, Zheng et al. 2025)."""

    implementation = "diffusion_rl.trainers.nft:NFTTrainer"

    type: Literal["nft"] = key(REQUIRED, "Reinforcement learning from rewards, with no log-probabilities.")
    group_size: Count = key(8, "Samples that share a prompt, and are compared.")
    per_prompt_stats: Off = key(False, "The group is always the baseline.")
    advantage_scale: AdvantageScale = key("rollout", ADVANTAGE_SCALE)
    timestep_fraction: Share = key(1.0, "Share of the sampler's noise levels at which each image is trained.", gt=0)
    beta: Positive = key(1.0, "A smaller one lets the model move further from the old policy.", resumable=True)
    old_decay: Share = key(
        0.5, "After each rollout the old policy keeps this share of itself, at most.", lt=1, resumable=True
    )
    old_decay_rate: NonNegative = key(0.001, "That share starts at 0 and grows by this each update.", resumable=True)
    anchor_weight: NonNegative = key(1e-4, ANCHOR_WEIGHT, resumable=True)

    def passes_per_sample(self, sampler: SampleConfig) -> float:
        # Each trained level has a pass of the old policy and one of the starting model, too.
        return sampler.passes_for(sampler.steps) + self.timestep_fraction * sampler.steps * (TRAINED_PASS + 2)

    def defaults(self) -> dict[str, dict[str, Any]]:
        return super().defaults() | {"sample": {"eta": 0.0, "guidance_scale": 1.0}}
