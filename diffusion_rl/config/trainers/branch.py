"""The settings of the `branch` trainer."""

from typing import TYPE_CHECKING, Any, Literal

from diffusion_rl.config.base import REQUIRED, Count, Natural, NonNegative, Off, Share, key
from diffusion_rl.config.sample import SampleConfig
from diffusion_rl.config.trainers.policy import ADVANTAGE_SCALE, AdvantageScale, PolicySettings
from diffusion_rl.config.trainers.rewarded import ANCHOR_WEIGHT, DRIFT_CHECK_EVERY, TRAINED_PASS

if TYPE_CHECKING:
    from diffusion_rl.config.stage import Sections


class BranchConfig(PolicySettings):
    """Steps along the reward's gradient, as it is estimated from a few branches of one trajectory."""

    implementation = "diffusion_rl.trainers.branch:BranchTrainer"
    takes_prompts_in_turn = True
    longest_stride = 0.1

    type: Literal["branch"] = key(REQUIRED, "Reinforcement learning from rewards, with few network passes.")
    samples_per_epoch: Count = key(32, "Images in one rollout, over all processes.", ge=2)
    group_size: Count = key(4, "Branches of one trajectory. They come in pairs with opposite noise.", multiple_of=2)
    per_prompt_stats: Off = key(False, "The group is always the baseline.")
    advantage_scale: AdvantageScale = key("rank", ADVANTAGE_SCALE)
    latest: Natural | None = key(
        None, "A trajectory branches at a random step up to this one, counted from 0. Default: half of the steps."
    )
    fresh_noise: Share = key(0.75, "Share of the noise's variance that each branch draws afresh.", gt=0)
    tail_steps: Count = key(1, "Finish each branch in at most so many steps.")
    anchor_weight: NonNegative = key(0.03, f"{ANCHOR_WEIGHT} `drift_budget` may raise it.", resumable=True)
    drift_check_every: Count = key(5, DRIFT_CHECK_EVERY, resumable=True)

    @property
    def has_scale_free_loss(self) -> bool:
        return True

    def latest_of(self, steps: int) -> int:
        return (steps - 1) // 2 if self.latest is None else self.latest

    def passes_per_sample(self, sampler: SampleConfig) -> float:
        shared = self.latest_of(sampler.steps) / 2 + 2 + TRAINED_PASS  # with the fork's own pass, and the anchor's
        return sampler.passes_for(self.tail_steps + shared / self.group_size)

    def defaults(self) -> dict[str, dict[str, Any]]:
        return super().defaults() | {"sample": {"eta": 0.0}}

    def check(self, stage: "Sections") -> None:
        super().check(stage)
        steps = stage.training_sample.steps
        if self.latest_of(steps) + 1 >= steps:
            raise ValueError(f"trainer.latest: a trajectory must branch before the last of a rollout's {steps} steps")
