"""The settings that all trainers with rewards share."""

from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import model_validator

from diffusion_rl.config.base import REQUIRED, Count, NonNegative, Positive, key
from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.config.sample import SampleConfig, SamplerChanges
from diffusion_rl.config.trainers.base import TrainerSettings

if TYPE_CHECKING:
    from diffusion_rl.config.stage import Sections

ANCHOR_WEIGHT = "Weight of the squared distance from the starting model's estimate of the image."
DRIFT_CHECK_EVERY = "Updates between the measurements by which `drift_budget` is held."
TRAINED_PASS = 3
"""What a forward and a backward pass cost together, in forward passes."""


class RewardedSettings(TrainerSettings):
    """A trainer that draws images from prompts and raises their reward."""

    rolls_out = True
    needs_trained_model = True
    longest_stride: ClassVar[float] = 0.05
    """The share of a drift budget by which one update may move the median picture."""

    rewards: list[RewardConfig] = key(REQUIRED, "The rewards; their weighted sum is maximised.", min_length=1)
    sample: SamplerChanges = key(SamplerChanges(), "Where rollouts differ from the `sample` section.")
    drift_budget: Positive | None = key(
        None,
        "How far the pictures may move from the starting model's: at 1 they change as much as with a new seed.",
        resumable=True,
    )
    drift_check_every: Count = key(1, DRIFT_CHECK_EVERY, resumable=True)
    anchor_weight: NonNegative = key(0.0, ANCHOR_WEIGHT, resumable=True)

    @property
    def has_scale_free_loss(self) -> bool:
        """Whether one `anchor_weight` suits every reward, so that a drift budget starts from it."""
        return False

    @model_validator(mode="after")
    def _one_way_to_anchor(self) -> Self:
        if not self.drift_budget:
            self.refuse("drift_check_every", because="there is no drift_budget")
        elif not self.has_scale_free_loss:
            self.refuse("anchor_weight", because="drift_budget sets that weight")
        return self

    @model_validator(mode="after")
    def _rewards_have_their_own_names(self) -> Self:
        labels = ["mean", "std", *(reward.label for reward in self.rewards)]
        if len(set(labels)) < len(labels):
            raise ValueError("each reward needs its own name, and not `mean` or `std`")
        return self

    def check(self, stage: "Sections") -> None:
        if stage.data and stage.data.kind != "prompts":
            raise ValueError(f"data.type: the {self.type} trainer takes prompts, not {stage.data.type}")

    def passes_per_sample(self, sampler: SampleConfig) -> float:
        """Roughly what a sample costs to draw and train on, in forward passes of the denoiser."""
        return sampler.passes_for(sampler.steps + TRAINED_PASS)

    def training_sampler(self) -> SamplerChanges:
        return self.sample

    def can_rank_checkpoints(self, stage: "Sections") -> bool:
        return bool(stage.evaluate or stage.watch)
