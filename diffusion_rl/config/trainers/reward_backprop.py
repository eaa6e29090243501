"""The settings of the `reward_backprop` trainer."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import model_validator

from diffusion_rl.config.base import REQUIRED, Count, Natural, NonNegative, Section, key
from diffusion_rl.config.model import UNetConfig
from diffusion_rl.config.trainers.base import Epoch
from diffusion_rl.config.trainers.rewarded import ANCHOR_WEIGHT, RewardedSettings

if TYPE_CHECKING:
    from diffusion_rl.config.stage import Sections


class RandomStepConfig(Section):
    """The sampler steps at which an image may stop, counted from 0 at the noisiest."""

    earliest: Natural = key(1, "The first step that may be chosen.")
    latest: Natural | None = key(None, "The last step that may be chosen. Default: the sampler's last.")

    def bounds(self, steps: int) -> tuple[int, int]:
        return self.earliest, steps - 1 if self.latest is None else self.latest


class RewardBackpropConfig(RewardedSettings):
    """Gradients of the reward through the VAE and the sampler (DRaFT, AlignProp and ReFL)."""

    implementation = "diffusion_rl.trainers.reward_backprop:RewardBackpropTrainer"

    type: Literal["reward_backprop"] = key(REQUIRED, "Backpropagation of differentiable rewards.")
    last_steps: Count = key(1, "Backpropagate through this many of the sampler's last steps (DRaFT-K).")
    min_last_steps: Count | None = key(None, "Draw each update's number from this up to `last_steps` (AlignProp).")
    repeats: Natural = key(0, "Noise the finished image and take the last step again this often (DRaFT-LV).")
    random_step: RandomStepConfig | None = key(
        None, "Instead, stop each image at a random step and score that step's estimate of it (ReFL)."
    )
    normalize_gradient: bool = key(
        False, "Give every image's gradient the same length, so that the reward's scale does not matter."
    )
    hinge: float | None = key(None, "An image whose reward is above this is pushed no further.", resumable=True)
    anchor_weight: NonNegative = key(0.5, ANCHOR_WEIGHT, resumable=True)
    checkpoint_rewards: bool | None = key(
        None,
        "Recompute the activations of the VAE and the rewards, to save memory. Default: `unet.gradient_checkpointing`.",
        resumable=True,
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.random_step:
            self.refuse("last_steps", "min_last_steps", "repeats", because="random_step trains one step")
        if self.min_last_steps and self.min_last_steps > self.last_steps:
            raise ValueError(f"min_last_steps ({self.min_last_steps}) is more than last_steps ({self.last_steps})")
        for reward in self.rewards:
            if not reward.may_have_gradient:
                raise ValueError(f"the reward {reward.label} has no gradient; train on it with ddpo")
            if reward.is_offloaded:
                raise ValueError(f"the reward {reward.label} cannot be offloaded, because every update uses it")
        return self

    @property
    def has_scale_free_loss(self) -> bool:
        return self.normalize_gradient

    def checkpoints_rewards(self, unet: UNetConfig) -> bool:
        return unet.gradient_checkpointing if self.checkpoint_rewards is None else self.checkpoint_rewards

    def defaults(self) -> dict[str, dict[str, Any]]:
        return {"sample": {"eta": 0.0}}

    def check(self, stage: "Sections") -> None:
        super().check(stage)
        steps = stage.training_sample.steps
        if self.last_steps > steps:
            raise ValueError(f"trainer.last_steps ({self.last_steps}) is more than a rollout's {steps} steps")
        if self.random_step:
            earliest, latest = self.random_step.bounds(steps)
            if not earliest <= latest < steps:
                raise ValueError(f"trainer.random_step: needs earliest <= latest < {steps}, a rollout's steps")

    def epoch(self, stage: "Sections") -> Epoch:
        return Epoch(stage.train.batch_size)
