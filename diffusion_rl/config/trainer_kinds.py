"""What the settings of all trainers share, and those of each kind: with rewards, or on real images."""

import re
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import ConfigDict, StringConstraints, model_validator

from diffusion_rl.config.base import (
    REQUIRED,
    Count,
    Images,
    Name,
    Natural,
    NonNegative,
    Off,
    Positive,
    Prompt,
    Prompts,
    Reference,
    Section,
    key,
    located,
)
from diffusion_rl.config.model import LoraConfig
from diffusion_rl.config.rewards import RatingsConfig, RewardConfig, Vlm
from diffusion_rl.config.sections import SampleConfig, SamplerChanges, Sections

ANCHOR_WEIGHT = "Weight of the squared distance from the starting model's estimate of the image."
DRIFT_CHECK_EVERY = "Updates between the measurements by which `drift_budget` is held."
TRAINED_PASS = 3
"""What a forward and a backward pass cost together, in forward passes."""

AdvantageScale = Literal["group", "rollout", "rank"]
ADVANTAGE_SCALE = (
    "With groups: whose standard deviation a sample's lead over its group is divided by. With `rank`, only the order "
    "of a group's rewards counts."
)


class Epoch(NamedTuple):
    """The size of an epoch. `samples` is None until the data has been opened."""

    samples: int | None
    passes: int = 1


class TrainerSettings(Section):
    """The keys of a trainer, and what it needs from the other sections."""

    implementation: ClassVar[str]
    """`package.module:Class` of the trainer, which is imported only when it runs."""
    rolls_out: ClassVar[bool] = False
    """Whether it trains on images that the model draws and rewards score."""
    needs_single_steps: ClassVar[bool] = False
    """Whether it trains on its sampler's steps, each of which must then stand alone."""
    needs_trained_model: ClassVar[bool] = False
    """Whether it makes no sense on a new network with random weights."""

    type: str

    @property
    def reference(self) -> str:
        return self.implementation

    def defaults(self) -> dict[str, dict[str, Any]]:
        """Its own defaults for keys of the `train` and `sample` sections, by section."""
        return {}

    def usual_lr(self, lora: LoraConfig | None) -> float:
        """The default of `train.lr` for a LoRA, or for the whole weights of a trained model."""
        return 3e-4 if lora else 1e-5

    def check(self, stage: Sections) -> None:
        """Raise ValueError where another section contradicts this one."""

    def unused_keys(self) -> dict[str, str]:
        """The keys of other sections that it cannot use, each with the reason."""
        return {}

    def harm_to_few_steps(self) -> str | None:
        """Why it may not train a model that was distilled to a few steps, and what to do instead."""
        return None

    def training_sampler(self) -> SamplerChanges | None:
        """How the images that it draws to train on differ from the `sample` section, or None if it draws none."""
        return SamplerChanges()

    def can_rank_checkpoints(self, stage: Sections) -> bool:
        """Whether the run may have a score by which one checkpoint is the best."""
        return True

    def avoids_bf16(self, stage: Sections, has_fp16: bool) -> bool:
        """Whether bf16 rounding would swamp the loss. Unless the model `has_fp16`, avoiding it takes fp32."""
        return False

    def epoch(self, stage: Sections) -> Epoch:
        return Epoch(stage.data.known_epoch_samples if stage.data else None)


class CustomTrainerConfig(TrainerSettings):
    """A trainer of your own. Its `Settings` model checks the other keys before training starts."""

    model_config = ConfigDict(extra="allow")

    type: Reference = key(REQUIRED, "`package.module:Class` of a subclass of `diffusion_rl.Trainer`.")

    @property
    def reference(self) -> str:
        return self.type


class RewardedSettings(TrainerSettings):
    """A trainer that draws images from prompts and raises their reward."""

    rolls_out = True
    needs_single_steps = True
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
    def ratings(self) -> RatingsConfig | None:
        return next((reward for reward in self.rewards if isinstance(reward, RatingsConfig)), None)

    @property
    def asks_a_person(self) -> bool:
        return self.ratings is not None

    @property
    def learns_from_rewards_alone(self) -> bool:
        """If not, the rewards are only a part of what it learns, and its steps must not be judged by them."""
        return True

    @property
    def has_scale_free_loss(self) -> bool:
        """Whether one `anchor_weight` suits every reward, so that a drift budget starts from it."""
        return False

    @property
    def needs_start_in_updates(self) -> bool:
        """Whether every update runs the starting model, whose weights must then stay on the device."""
        return bool(self.drift_budget or self.anchor_weight)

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
        if sum(isinstance(reward, RatingsConfig) for reward in self.rewards) > 1:
            raise ValueError("there may be only one ratings reward")
        if len(set(labels)) < len(labels):
            raise ValueError("each reward needs its own name, and not `mean` or `std`")
        return self

    def check(self, stage: Sections) -> None:
        if self.asks_a_person and self.type != "critic":
            raise ValueError("trainer.rewards: ratings are too few for any trainer but the critic; set trainer.type")
        if stage.data and stage.data.kind != "prompts":
            raise ValueError(f"data.type: the {self.type} trainer takes prompts, not {stage.data.type}")

    def passes_per_sample(self, sampler: SampleConfig) -> float:
        """Roughly what a sample costs to draw and train on, in forward passes of the denoiser."""
        return sampler.passes_for(sampler.steps + TRAINED_PASS)

    def training_sampler(self) -> SamplerChanges:
        return self.sample

    def can_rank_checkpoints(self, stage: Sections) -> bool:
        return bool(stage.evaluate or stage.watch)


class PromptStatsConfig(Section):
    """A baseline for each prompt, from its recent rewards."""

    buffer_size: Images = key(16, "Rewards remembered for each prompt.", ge=2)
    min_count: Images = key(16, "A prompt with fewer uses the whole rollout's statistics.", ge=2)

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
    samples_per_epoch: Images = key(256, "Images in one rollout, over all processes.", ge=2)
    inner_epochs: Count = key(1, "Passes over each rollout.")
    advantage_clip: Positive = key(5.0, "Advantages are clipped to plus or minus this.", resumable=True)
    group_size: Images | None = key(None, "Samples that share a prompt and initial noise, and are compared.")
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

    def check(self, stage: Sections) -> None:
        super().check(stage)
        if self.samples_per_epoch % stage.train.batch_size:
            raise ValueError(
                f"trainer.samples_per_epoch ({self.samples_per_epoch}) must be a multiple of "
                f"train.batch_size ({stage.train.batch_size})"
            )

    def epoch(self, stage: Sections) -> Epoch:
        return Epoch(self.samples_per_epoch, self.inner_epochs)


class WindowConfig(Section):
    """The few steps in which a group's samples differ, and which are trained."""

    size: Count = key(1, "Steps in the window.")
    earliest: Natural = key(0, "Each group's window starts at a random step from this one, counted from 0...")
    latest: Natural | None = key(None, "...to this one. Default: the last start that fits.")
    tail_steps: Natural | None = key(
        None, "Finish the image in at most so many steps after the window; 0 suits a window that ends almost clean."
    )


class RandomStepConfig(Section):
    """The sampler steps at which an image may stop, counted from 0 at the noisiest."""

    earliest: Natural = key(1, "The first step that may be chosen.")
    latest: Natural | None = key(None, "The last step that may be chosen. Default: the sampler's last.")

    def bounds(self, steps: int) -> tuple[int, int]:
        earliest = self.earliest if self.changed("earliest") else min(1, steps - 1)
        return earliest, steps - 1 if self.latest is None else self.latest


class PriorConfig(Section):
    """Prior preservation (Ruiz et al. 2022): a second loss on pictures of the subject's class."""

    prompt: Prompt = key(REQUIRED, "Caption of the class images.")
    path: Annotated[Name, located(may_move=True, is_made=True, pictures="training")] = key(
        REQUIRED, "Their folder. Missing images are generated into it once."
    )
    images: Images = key(100, "How many it should hold.")
    weight: Positive = key(1.0, "Weight of their loss.")


class SubjectConfig(Section):
    """One subject or style, which a word calls up and other prompts do not."""

    word: Annotated[str, StringConstraints(pattern=r"^\S+$", max_length=100)] = key(
        REQUIRED, "A rare word, such as `ohwx`. It is put into every caption."
    )
    kind: Prompt | None = key(None, "What the subject is, such as `dog`.", min_length=1)
    style: bool = key(False, "The pictures share a style, and no subject.")
    captioner: Vlm | None = key(None, "Describes the pictures that have no caption. Default: they get `a WORD KIND`.")
    anchor_weight: NonNegative = key(
        1.0, "Weight of the distance from the starting model on prompts without the word.", resumable=True
    )
    as_drawn: bool = key(
        False, "Fit the guided prediction, and most of all at high noise, where a picture's content is decided."
    )
    anchor_pictures: Images = key(96, "Pictures of such prompts that the starting model draws first.", ge=3)
    anchor_prompts: Prompts | None = key(None, "Prompts that must stay, besides the kind's. Default: a wide list.")

    @model_validator(mode="after")
    def _is_one_of_the_two(self) -> Self:
        if self.style == (self.kind is not None):
            raise ValueError("needs either a kind, or style")
        if not self.anchor_weight:
            self.refuse("anchor_prompts", "anchor_pictures", because="anchor_weight is 0")
        return self

    @property
    def noun(self) -> str:
        """The kind with no article."""
        return re.sub(r"^(an?|the) ", "", self.kind or "picture", flags=re.IGNORECASE)

    @property
    def prompt(self) -> str:
        return f"a picture in {self.word} style" if self.style else f"a {self.word} {self.noun}"


class ImageTrainerSettings(TrainerSettings):
    """A trainer on real images."""

    def unused_keys(self) -> dict[str, str]:
        return dict.fromkeys(["evaluate.prompts", "evaluate.max_drift"], "it applies to trainers with rewards alone")

    def training_sampler(self) -> SamplerChanges | None:
        return None

    def can_rank_checkpoints(self, stage: Sections) -> bool:
        return stage.has_validation


class SupervisedSettings(ImageTrainerSettings):
    """The supervised loss."""

    loss: Literal["l2", "l1", "huber"] = key("l2", "Distance between prediction and target.")
    min_snr_gamma: Positive | Literal["auto"] | Off = key("auto", "Min-SNR weighting. `auto`: 5; off for flows.")
    scale_v_loss: bool = key(False, "Scale a v-prediction loss like noise prediction. Min-SNR includes this.")
    input_perturbation: NonNegative = key(0.0, "Extra noise in the input that the target lacks; 0.1 is usual.")
    offset_noise: NonNegative = key(0.0, "Noise shared by all pixels of a channel; 0.1 is usual.")
    timestep_sampling: Literal["auto", "uniform", "logit_normal", "loss_aware"] = key(
        "auto", "How timesteps are drawn. `auto`: uniform; logit-normal for flows."
    )
    timestep_shift: Positive | None = key(
        None, "For a flow: train at the noise levels of this shift. Default: the checkpoint's, which sampling keeps."
    )
    prior: PriorConfig | None = key(None, "Prior preservation.")

    def check(self, stage: Sections) -> None:
        if stage.data is None or stage.data.kind != "images":
            raise ValueError(f"data: the {self.type} trainer needs folder, webdataset or shapes data")
        if self.scale_v_loss and stage.scheduler.prediction_type not in (None, "v_prediction"):
            raise ValueError("trainer.scale_v_loss needs scheduler.prediction_type v_prediction")

    def training_sampler(self) -> SamplerChanges | None:
        return SamplerChanges() if self.prior else None
