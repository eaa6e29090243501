"""The `trainer` section. A built-in trainer is one settings class, which `TrainerConfig` lists."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Tag, field_validator, model_validator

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
    Prompts,
    Section,
    Share,
    Width,
    by_type,
    key,
)
from diffusion_rl.config.data import FolderConfig
from diffusion_rl.config.model import LoraConfig, UNetConfig
from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.config.sections import SampleConfig, Sections
from diffusion_rl.config.train import EmaConfig, LrScheduleConfig, OptimizerConfig
from diffusion_rl.config.trainer_kinds import (
    ADVANTAGE_SCALE,
    ANCHOR_WEIGHT,
    DRIFT_CHECK_EVERY,
    TRAINED_PASS,
    AdvantageScale,
    CustomTrainerConfig,
    Epoch,
    ImageTrainerSettings,
    PolicySettings,
    RandomStepConfig,
    RewardedSettings,
    SubjectConfig,
    SupervisedSettings,
    WindowConfig,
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
