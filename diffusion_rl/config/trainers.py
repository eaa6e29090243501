"""The `trainer` section: what kinds of trainers share, and then one class for each, which `TrainerConfig` lists."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import ConfigDict, StringConstraints, Tag, field_validator, model_validator

from diffusion_rl.config.base import (
    PLUGIN,
    REQUIRED,
    Count,
    Examples,
    Images,
    InputFile,
    Name,
    Natural,
    NonNegative,
    Off,
    Positive,
    Prompt,
    Prompts,
    Reference,
    Section,
    Share,
    Width,
    by_type,
    key,
    located,
)
from diffusion_rl.config.data import FolderConfig
from diffusion_rl.config.model import LoraConfig, UNetConfig
from diffusion_rl.config.rewards import RatingsConfig, RewardConfig, Vlm
from diffusion_rl.config.sections import SampleConfig, SamplerChanges, Sections
from diffusion_rl.config.train import EmaConfig, LrScheduleConfig, OptimizerConfig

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

    @property
    def needs_start_in_updates(self) -> bool:
        return super().needs_start_in_updates or self.kl_weight > 0

    def passes_per_sample(self, sampler: SampleConfig) -> float:
        if self.window is None:
            return sampler.passes_for(sampler.steps * (1 + TRAINED_PASS * self.timestep_fraction))
        # The steps up to the window's first are shared by a group, and half of the others come after it.
        tail = sampler.steps // 2 if self.window.tail_steps is None else self.window.tail_steps
        own = (self.window.size - 1) * (1 + TRAINED_PASS) + tail
        shared = (sampler.steps / 2 + TRAINED_PASS) / (self.group_size or 1)
        return sampler.passes_for(own + shared)

    def is_on_policy(self, stage: Sections) -> bool:
        """Whether each rollout gives one update, so that the weights that are trained are those that drew it."""
        return self.samples_per_epoch == stage.train.batch_size and self.inner_epochs == 1

    def avoids_bf16(self, stage: Sections, has_fp16: bool) -> bool:
        return not self.is_on_policy(stage)

    def check(self, stage: Sections) -> None:
        super().check(stage)
        if stage.sample.eta == 0:
            raise ValueError("sample.eta: 0 makes sampling deterministic, which leaves ddpo no policy to train")
        if self.window:
            steps = stage.sample.with_changes(self.sample).steps
            latest = self.window.earliest if self.window.latest is None else self.window.latest
            if latest < self.window.earliest:
                raise ValueError("trainer.window: latest comes before earliest")
            if latest + self.window.size >= steps:
                raise ValueError(f"trainer.window: must end before the last of sample.steps ({steps})")


class BranchConfig(PolicySettings):
    """Steps along the reward's gradient, as it is estimated from a few branches of one trajectory."""

    implementation = "diffusion_rl.trainers.branch:BranchTrainer"
    takes_prompts_in_turn = True
    longest_stride = 0.1

    type: Literal["branch"] = key(REQUIRED, "Reinforcement learning from rewards, with few network passes.")
    samples_per_epoch: Images = key(32, "Images in one rollout, over all processes.", ge=2)
    group_size: Images = key(4, "Branches of one trajectory. They come in pairs with opposite noise.", multiple_of=2)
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

    def usual_lr(self, lora: LoraConfig | None) -> float:
        if lora is None:
            return 5e-5
        return 1e-3 if lora.targets == "all" else 3e-3

    def check(self, stage: Sections) -> None:
        super().check(stage)
        steps = stage.sample.with_changes(self.sample).steps
        if self.latest_of(steps) + 1 >= steps:
            raise ValueError(f"trainer.latest: a trajectory must branch before the last of a rollout's {steps} steps")


class NFTConfig(PolicySettings):
    """Reinforcement learning on the forward process (DiffusionNFT, Zheng et al. 2025)."""

    implementation = "diffusion_rl.trainers.nft:NFTTrainer"

    type: Literal["nft"] = key(REQUIRED, "Reinforcement learning from rewards, with no log-probabilities.")
    group_size: Images = key(8, "Samples that share a prompt, and are compared.")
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

    def harm_to_few_steps(self) -> str:
        return "nft would blur it, because it trains on freshly noised pictures; use branch or critic"


class RewardBackpropConfig(RewardedSettings):
    """Gradients of the reward through the VAE and the sampler (DRaFT, AlignProp and ReFL)."""

    implementation = "diffusion_rl.trainers.reward_backprop:RewardBackpropTrainer"

    type: Literal["reward_backprop"] = key(REQUIRED, "Backpropagation of differentiable rewards.")
    last_steps: Count = key(1, "Backpropagate through this many of the sampler's last steps (DRaFT-K).")
    min_last_steps: Count | None = key(None, "Draw each update's number from this up to `last_steps` (AlignProp).")
    repeats: Natural = key(0, "Noise the finished image and take the last step again this often (DRaFT-LV).", le=100)
    random_step: RandomStepConfig | None = key(
        None, "Instead, score the estimate at a random step (ReFL). Default: yes, normalised, if no way is named."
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
        if not self.model_fields_set & {"last_steps", "min_last_steps", "repeats", "random_step"}:
            # The last step alone hardly changes a picture, and nor does a small reward against the anchor.
            normalize = self.with_defaults(normalize_gradient=True).normalize_gradient
            vars(self).update(random_step=RandomStepConfig(), normalize_gradient=normalize)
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

    def harm_to_few_steps(self) -> str | None:
        return "trainer.repeats would train it on freshly noised pictures; leave that out" if self.repeats else None

    def usual_lr(self, lora: LoraConfig | None) -> float:
        if lora is None:
            return 5e-5
        return 2e-3 if lora.targets == "all" else 5e-3

    def check(self, stage: Sections) -> None:
        super().check(stage)
        steps = stage.sample.with_changes(self.sample).steps
        if self.last_steps > steps:
            raise ValueError(f"trainer.last_steps ({self.last_steps}) is more than a rollout's {steps} steps")
        if self.random_step:
            earliest, latest = self.random_step.bounds(steps)
            if not earliest <= latest < steps:
                raise ValueError(f"trainer.random_step: needs earliest <= latest < {steps}, a rollout's steps")

    def epoch(self, stage: Sections) -> Epoch:
        return Epoch(stage.train.batch_size)


class CriticConfig(RewardedSettings):
    """Learning from few scores: a stand-in for them guides the drawing, and the model learns what it guides to."""

    implementation = "diffusion_rl.trainers.critic:CriticTrainer"
    needs_single_steps = False

    type: Literal["critic"] = key(
        REQUIRED, "Learning from about 100 scores of any reward, from examples or from clicks."
    )
    rewards: list[RewardConfig] = key([], "The rewards, whose weighted sum scores each round.")
    liked: Examples | None = key(None, "A folder of pictures to move towards.")
    disliked: Examples | None = key(None, "A folder of pictures to move away from.")
    scores: InputFile | None = key(
        None, "A table with the columns `file_name`, `score` and optionally `prompt`; or an earlier run."
    )
    strength: Positive | None = key(
        None, "How far the pictures move. Default: it is found by drawing at rising strengths.", resumable=True
    )
    first_scores: Images = key(32, "Pictures of the starting model that are scored before it is guided.", ge=4)
    rounds: Natural = key(4, "Guided rounds that follow them. On the steering page, you decide that.", le=10_000)
    samples_per_epoch: Images = key(16, "Pictures in a round.", ge=4)
    updates_per_epoch: Count = key(5, "Updates in each of `train.epochs`, which default to 9 here.")

    @model_validator(mode="after")
    def _has_scores(self) -> Self:
        if not (self.rewards or self.liked or self.disliked or self.scores):
            raise ValueError("needs one of rewards, liked, disliked and scores")
        if self.asks_a_person:
            self.refuse("rounds", because="a person rates as many rounds as they like")
        return self

    @property
    def planned_pictures(self) -> int:
        return self.samples_per_epoch * (math.ceil(self.first_scores / self.samples_per_epoch) + self.rounds)

    @property
    def learns_from_rewards_alone(self) -> bool:
        return not (self.asks_a_person or self.liked or self.disliked or self.scores)

    @property
    def needs_start_in_updates(self) -> bool:
        return True

    def defaults(self) -> dict[str, dict[str, Any]]:
        train = {
            "epochs": 9,
            "batch_size": 16,
            "lr_schedule": LrScheduleConfig(type="one_cycle", start_factor=0.3, power=0.7),
            "optimizer": OptimizerConfig(betas=[0.8, 0.99]),
            "ema": EmaConfig(decay=0.65, warmup=False),
        }
        return {"train": train, "sample": {"eta": 0.0, "steps": 20}}

    def usual_lr(self, lora: LoraConfig | None) -> float:
        if lora is None:
            return 1e-4
        return 2e-3 if lora.targets == "all" else 6e-3

    def passes_per_sample(self, sampler: SampleConfig) -> float:
        # The target takes a pass of the starting model, and half a backward pass for the guide.
        return sampler.passes_for(TRAINED_PASS + 1.5)

    def check(self, stage: Sections) -> None:
        super().check(stage)
        if stage.train.sharding:
            raise ValueError("train.sharding: the critic needs gradients through a part of the denoiser; leave it out")

    def epoch(self, stage: Sections) -> Epoch:
        return Epoch(self.updates_per_epoch * stage.train.batch_size)


class SFTConfig(SupervisedSettings):
    """Supervised fine-tuning, or training from scratch."""

    implementation = "diffusion_rl.trainers.sft:SFTTrainer"

    type: Literal["sft"] = key(REQUIRED, "Supervised training on images.")
    caption_dropout: Share | None = key(
        None, "How often the caption or embedding is dropped, to teach guidance. Default: 0; 0.1 for new models."
    )
    train_text_encoder: bool | None = key(None, "Train the CLIP text encoders too. Default: only a new one.")
    subject: SubjectConfig | None = key(
        None, "Teach one subject or style under a word, and keep other prompts as they are."
    )

    def check(self, stage: Sections) -> None:
        super().check(stage)
        if self.subject and not (isinstance(stage.data, FolderConfig) and stage.data.caption is None):
            raise ValueError("trainer.subject needs folder data, and no data.caption, since it writes the captions")


class TokenConfig(Section):
    """One new word."""

    placeholder: Name = key(REQUIRED, "The new word, such as `<my-cat>`: lower case, with no spaces.")
    initializer: Name | None = key(None, "Words that its vectors start from. Leave out for a loaded placeholder.")
    vectors: Width | None = key(None, "Vectors that it has. Default: one for each token of the initialiser.")

    @field_validator("placeholder")
    @classmethod
    def _loadable(cls, placeholder: str) -> str:
        if placeholder != placeholder.lower() or placeholder.split() != [placeholder]:
            raise ValueError("must be lower case with no spaces, or stock pipelines will not expand it")
        return placeholder


class NormDecayConfig(Section):
    """Pulls each vector's norm towards a target after every update."""

    target: Positive = key(0.4, "The norm; about that of CLIP's word vectors.")
    factor: Positive = key(1.0, "Share of the gap that closes at the peak learning rate.")
    start: NonNegative = key(1e-4, "Learning rate below which nothing moves.")


class TextualInversionConfig(SupervisedSettings):
    """New word vectors for a frozen model (Gal et al. 2022)."""

    implementation = "diffusion_rl.trainers.textual_inversion:TextualInversionTrainer"
    needs_trained_model = True

    type: Literal["textual_inversion"] = key(REQUIRED, "Learn new tokens from images.")
    tokens: list[TokenConfig] = key(REQUIRED, "The new words.", min_length=1)
    templates: Literal["object", "style"] | Prompts | None = key(
        None, "Captions with `{}` for the placeholder. Default: the data's captions, or `object` if it has none."
    )
    vector_shuffle: bool = key(False, "Shuffle a placeholder's vectors in training.")
    vector_dropout: Share = key(0.0, "Chance that a vector is left out in training; one always stays.", lt=1)
    norm_decay: NormDecayConfig | Off = key(NormDecayConfig(), "Keep the vectors' norms near those of real words.")

    @property
    def placeholders(self) -> list[str]:
        return [token.placeholder for token in self.tokens]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = self.placeholders
        if len(set(names)) < len(names):
            raise ValueError("a placeholder is listed twice")
        if self.templates and len(names) > 1:
            raise ValueError("templates fit one placeholder; with several, name them in the images' captions")
        if isinstance(self.templates, list) and not all("{}" in template for template in self.templates):
            raise ValueError("each of the templates needs {} where the placeholder goes")
        return self

    def defaults(self) -> dict[str, dict[str, Any]]:
        one_cycle = LrScheduleConfig(type="one_cycle")
        return {"train": {"lr": 5e-3, "weight_decay": 0.0, "ema": EmaConfig(), "lr_schedule": one_cycle}}

    def unused_keys(self) -> dict[str, str]:
        frozen = dict.fromkeys(["unet.lora", "unet.train_mask"], "textual_inversion trains only the new tokens")
        return frozen | super().unused_keys()


class DPOConfig(ImageTrainerSettings):
    """Learning from chosen and rejected pictures (Diffusion-DPO, Wallace et al. 2023)."""

    implementation = "diffusion_rl.trainers.dpo:DPOTrainer"
    needs_trained_model = True

    type: Literal["dpo"] = key(REQUIRED, "Direct preference optimisation on `pairs` data.")
    beta: Positive = key(5000.0, "A larger one keeps the model nearer to its start. Flows usually take 100.")
    caption_dropout: Share = key(0.0, "How often a pair's prompt is left empty, which trains guidance too.")

    def avoids_bf16(self, stage: Sections, has_fp16: bool) -> bool:
        return has_fp16  # beta multiplies the rounding too; a flow's beta is small

    def check(self, stage: Sections) -> None:
        if stage.data is None or stage.data.kind != "pairs":
            raise ValueError('data: the dpo trainer needs {"type": "pairs", "path": ...}')


TrainerConfig = Annotated[
    Annotated[DDPOConfig, Tag("ddpo")]
    | Annotated[BranchConfig, Tag("branch")]
    | Annotated[RewardBackpropConfig, Tag("reward_backprop")]
    | Annotated[NFTConfig, Tag("nft")]
    | Annotated[CriticConfig, Tag("critic")]
    | Annotated[DPOConfig, Tag("dpo")]
    | Annotated[SFTConfig, Tag("sft")]
    | Annotated[TextualInversionConfig, Tag("textual_inversion")]
    | Annotated[CustomTrainerConfig, Tag(PLUGIN)],
    by_type(),
]
