"""The settings of the `ddpo` trainer."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from diffusion_rl.config.base import REQUIRED, Count, Natural, NonNegative, Positive, Section, Share, key
from diffusion_rl.config.sample import SampleConfig
from diffusion_rl.config.trainers.policy import PolicySettings
from diffusion_rl.config.trainers.rewarded import TRAINED_PASS

if TYPE_CHECKING:
    from diffusion_rl.config.stage import Sections


class WindowConfig(Section):
    """The few steps in which a group's samples differ, and which are trained."""

    size: Count = key(1, "Steps in the window.")
    earliest: Natural = key(0, "Each group's window starts at a random step from this one, counted from 0...")
    latest: Natural | None = key(None, "...to this one. Default: the last start that fits.")
    tail_steps: Natural | None = key(
        None, "Finish the image in at most so many steps after the window; 0 suits a window that ends almost clean."
    )


class DDPOConfig(PolicySettings):
    """Policy gradients through the sampler (Black et al. 2023)."""

    implementation = "diffusion_rl.trainers.ddpo:DDPOTrainer"

    type: Literal["ddpo"] = key(REQUIRED, "Reinforcement learning from rewards.")
    timestep_fraction: Share = key(1.0, "Share of each trajectory's steps that is trained.", gt=0)
    clip_range: Positive = key(1e-4, "The probability ratio is clipped to 1 plus or minus this.", resumable=True)
    kl_weight: NonNegative = key(
        0.0, "Weight of the KL divergence from the model that the stage started with.", resumable=True
    )
    flow_step: Literal["sde", "cps", "auto"] = key(
        "sde", "How a flow's steps get their noise. `auto` is `cps` on a flow, and suits other models too."
    )
    normalize_ratio: bool = key(
        False, "Give steps of every noise level the same say, and ratios of the same spread (GRPO-Guard)."
    )
    window: WindowConfig | None = key(None, "Branch and train in a few steps only. Needs `group_size`.")

    @model_validator(mode="after")
    def _window_has_groups(self) -> Self:
        if self.window and not self.group_size:
            raise ValueError("window needs group_size")
        return self

    def passes_per_sample(self, sampler: SampleConfig) -> float:
        if self.window is None:
            return sampler.passes_for(sampler.steps * (1 + TRAINED_PASS * self.timestep_fraction))
        # The steps up to the window's first are shared by a group, and half of the others come after it.
        tail = sampler.steps // 2 if self.window.tail_steps is None else self.window.tail_steps
        own = (self.window.size - 1) * (1 + TRAINED_PASS) + tail
        shared = (sampler.steps / 2 + TRAINED_PASS) / (self.group_size or 1)
        return sampler.passes_for(own + shared)

    def is_on_policy(self, stage: "Sections") -> bool:
        """Whether each rollout gives one update, so that the weights that are trained are those that drew it."""
        return self.samples_per_epoch == stage.train.batch_size and self.inner_epochs == 1

    def is_upset_by_rounding(self, stage: "Sections") -> bool:
        return not self.is_on_policy(stage)

    def check(self, stage: "Sections") -> None:
        super().check(stage)
        if stage.sample.eta == 0:
            raise ValueError("sample.eta: 0 makes sampling deterministic, which leaves ddpo no policy to train")
        if self.window:
            steps = stage.training_sample.steps
            latest = self.window.earliest if self.window.latest is None else self.window.latest
            if latest < self.window.earliest:
                raise ValueError("trainer.window: latest comes before earliest")
            if latest + self.window.size >= steps:
                raise ValueError(f"trainer.window: must end before the last of sample.steps ({steps})")
