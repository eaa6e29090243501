"""The settings that all trainers with rewards share."""

from typing import TYPE_CHECKING, Self

from pydantic import model_validator

from diffusion_rl.config.base import REQUIRED, key
from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.config.sample import SamplerChanges
from diffusion_rl.config.trainers.base import TrainerSettings

if TYPE_CHECKING:
    from diffusion_rl.config.stage import Sections


class RewardedSettings(TrainerSettings):
    """A trainer that draws images from prompts and raises their reward."""

    rolls_out = True
    needs_trained_model = True

    rewards: list[RewardConfig] = key(REQUIRED, "The rewards; their weighted sum is maximised.", min_length=1)
    sample: SamplerChanges = key(SamplerChanges(), "Where rollouts differ from the `sample` section.")

    @model_validator(mode="after")
    def _rewards_have_their_own_names(self) -> Self:
        labels = ["mean", "std", *(reward.label for reward in self.rewards)]
        if len(set(labels)) < len(labels):
            raise ValueError("each reward needs its own name, and not `mean` or `std`")
        return self

    def check(self, stage: "Sections") -> None:
        if stage.data and stage.data.kind != "prompts":
            raise ValueError(f"data.type: the {self.type} trainer takes prompts, not {stage.data.type}")

    def training_sampler(self) -> SamplerChanges:
        return self.sample

    def can_rank_checkpoints(self, stage: "Sections") -> bool:
        return stage.evaluate is not None
