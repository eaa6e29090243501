"""The settings of trainers that roll out and learn from advantages."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import model_validator

from diffusion_rl.config.base import Count, Off, Positive, Section, key
from diffusion_rl.config.trainers.base import Epoch
from diffusion_rl.config.trainers.rewarded import RewardedSettings

if TYPE_CHECKING:
    from diffusion_rl.config.stage import Sections

AdvantageScale = Literal["group", "rollout", "rank"]
ADVANTAGE_SCALE = (
    "With groups: whose standard deviation a sample's lead over its group is divided by. With `rank`, only the order "
    "of a group's rewards counts."
)


class PromptStatsConfig(Section):
    """A baseline for each prompt, from its recent rewards."""

    buffer_size: Count = key(16, "Rewards remembered for each prompt.", ge=2)
    min_count: Count = key(16, "A prompt with fewer uses the whole rollout's statistics.", ge=2)

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.min_count > self.buffer_size:
            raise ValueError(f"min_count ({self.min_count}) is more than buffer_size ({self.buffer_size}) can hold")
        return self


class PolicySettings(RewardedSettings):
    """Rollouts, and how their rewards become advantages."""

    takes_prompts_in_turn: ClassVar[bool] = False
    """Whether rollouts go through the prompts in shuffled passes, and not at random."""

    normalize_rewards: bool | Literal["group"] = key(
        False, "Standardise each reward before the sum: over the rollout, or within each group."
    )
    samples_per_epoch: Count = key(256, "Images in one rollout, over all processes.", ge=2)
    inner_epochs: Count = key(1, "Passes over each rollout.")
    advantage_clip: Positive = key(5.0, "Advantages are clipped to plus or minus this.", resumable=True)
    group_size: Count | None = key(None, "Samples that share a prompt and initial noise, and are compared.")
    advantage_scale: AdvantageScale = key("group", ADVANTAGE_SCALE)
    per_prompt_stats: PromptStatsConfig | Off = key(PromptStatsConfig(), "On by default unless groups are used.")

    @model_validator(mode="before")
    @classmethod
    def _groups_replace_statistics(cls, raw: Any) -> Any:
        if isinstance(raw, dict) and raw.get("group_size"):
            return {"per_prompt_stats": False, **raw}
        return raw

    @model_validator(mode="after")
    def _groups_are_usable(self) -> Self:
        if self.group_size == 1:
            raise ValueError("group_size 1 gives every sample zero advantage; use 2 or more, or leave it out")
        if self.group_size and self.samples_per_epoch % self.group_size:
            raise ValueError(
                f"samples_per_epoch ({self.samples_per_epoch}) must be a multiple of group_size ({self.group_size})"
            )
        if self.group_size and self.per_prompt_stats:
            raise ValueError("per_prompt_stats does not apply with group_size: the group is the baseline")
        if not self.group_size:
            self.refuse("advantage_scale", because="there is no group_size")
            if self.normalize_rewards == "group":
                raise ValueError('normalize_rewards "group" needs group_size')
        return self

    def defaults(self) -> dict[str, dict[str, Any]]:
        return {"train": {"batch_size": min(64, self.samples_per_epoch)}}

    def check(self, stage: "Sections") -> None:
        super().check(stage)
        if self.samples_per_epoch % stage.train.batch_size:
            raise ValueError(
                f"trainer.samples_per_epoch ({self.samples_per_epoch}) must be a multiple of "
                f"train.batch_size ({stage.train.batch_size})"
            )

    def epoch(self, stage: "Sections") -> Epoch:
        return Epoch(self.samples_per_epoch, self.inner_epochs)
