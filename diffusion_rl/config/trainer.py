"""The `trainer` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Tag, field_validator, model_validator

from diffusion_rl.config.base import (
    PLUGIN,
    REQUIRED,
    Count,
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
    by_type,
    key,
)
from diffusion_rl.config.rewards import RewardConfig


class PromptStatsConfig(Section):
    """A baseline for each prompt, from its recent rewards."""

    buffer_size: Count = key(16, "Rewards remembered for each prompt.", ge=2)
    min_count: Count = key(16, "A prompt with fewer uses the whole rollout's statistics.", ge=2)

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.min_count > self.buffer_size:
            raise ValueError(f"min_count ({self.min_count}) is more than buffer_size ({self.buffer_size}) can hold")
        return self


class WindowConfig(Section):
    """The few steps in which a group's samples differ, and which are trained."""

    size: Count = key(1, "Steps in the window.")
    earliest: Natural = key(0, "Each group's window starts at a random step from this one, counted from 0...")
    latest: Natural | None = key(None, "...to this one. Default: the last start that fits.")
    tail_steps: Natural | None = key(
        None, "Finish the image in at most so many steps after the window; 0 suits a window that ends almost clean."
    )


class DDPOConfig(Section):
    """Policy gradients through the sampler (Black et al. 2023)."""

    type: Literal["ddpo"] = key(REQUIRED, "Reinforcement learning from rewards.")
    rewards: list[RewardConfig] = key(REQUIRED, "The rewards; their weighted sum is maximised.", min_length=1)
    normalize_rewards: bool = key(False, "Standardise each reward over the rollout before the sum.")
    samples_per_epoch: Count = key(256, "Images in one rollout, over all processes.", ge=2)
    inner_epochs: Count = key(1, "Passes over each rollout.")
    timestep_fraction: Share = key(1.0, "Share of each trajectory's steps that is trained.", gt=0)
    clip_range: Positive = key(1e-4, "The probability ratio is clipped to 1 plus or minus this.")
    advantage_clip: Positive = key(5.0, "Advantages are clipped to plus or minus this.")
    kl_weight: NonNegative = key(0.0, "Weight of the KL divergence from the model that the stage started with.")
    group_size: Count | None = key(None, "Samples that share a prompt and initial noise, and are compared.")
    window: WindowConfig | None = key(None, "Branch and train in a few steps only. Needs `group_size`.")
    per_prompt_stats: PromptStatsConfig | Off = key(PromptStatsConfig(), "On by default unless groups are used.")

    @model_validator(mode="before")
    @classmethod
    def _groups_replace_statistics(cls, raw: Any) -> Any:
        return {"per_prompt_stats": False, **raw} if isinstance(raw, dict) and raw.get("group_size") else raw

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.group_size == 1:
            raise ValueError("group_size 1 gives every sample zero advantage; use 2 or more, or leave it out")
        if self.group_size and self.samples_per_epoch % self.group_size:
            raise ValueError(
                f"samples_per_epoch ({self.samples_per_epoch}) must be a multiple of group_size ({self.group_size})"
            )
        if self.group_size and self.per_prompt_stats:
            raise ValueError("per_prompt_stats does not apply with group_size: the group is the baseline")
        if self.window and not self.group_size:
            raise ValueError("window needs group_size")
        labels = ["mean", "std", *(reward.label for reward in self.rewards)]
        if len(set(labels)) < len(labels):
            raise ValueError("each reward needs its own name, and not `mean` or `std`")
        return self


class PriorConfig(Section):
    """Prior preservation (Ruiz et al. 2022): a second loss on pictures of the subject's class."""

    prompt: Prompt = key(REQUIRED, "Caption of the class images.")
    path: Name = key(REQUIRED, "Their folder. Missing images are generated into it once.")
    images: Count = key(100, "How many it should hold.")
    weight: Positive = key(1.0, "Weight of their loss.")


class DenoisingConfig(Section):
    """The supervised loss."""

    loss: Literal["l2", "l1", "huber"] = key("l2", "Distance between prediction and target.")
    min_snr_gamma: Positive | Literal["auto"] | Off = key("auto", "Min-SNR weighting. `auto`: 5; off for flows.")
    scale_v_loss: bool = key(False, "Scale a v-prediction loss like noise prediction. Min-SNR includes this.")
    input_perturbation: NonNegative = key(0.0, "Extra noise in the input that the target lacks; 0.1 is usual.")
    offset_noise: NonNegative = key(0.0, "Noise shared by all pixels of a channel; 0.1 is usual.")
    timestep_sampling: Literal["auto", "uniform", "logit_normal", "loss_aware"] = key(
        "auto", "How timesteps are drawn. `auto`: uniform; logit-normal for flows."
    )
    prior: PriorConfig | None = key(None, "Prior preservation.")


class SFTConfig(DenoisingConfig):
    """Supervised fine-tuning, or training from scratch."""

    type: Literal["sft"] = key(REQUIRED, "Supervised training on images.")
    caption_dropout: Share | None = key(
        None, "How often the caption or embedding is dropped, to teach guidance. Default: 0; 0.1 for new models."
    )
    train_text_encoder: bool | None = key(None, "Train the CLIP text encoders too. Default: only a new one.")


class TokenConfig(Section):
    """One new word."""

    placeholder: Name = key(REQUIRED, "The new word, such as `<my-cat>`: lower case, with no spaces.")
    initializer: Name | None = key(None, "Words that its vectors start from. Leave out for a loaded placeholder.")
    vectors: Count | None = key(None, "Vectors that it has. Default: one for each token of the initialiser.")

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


class TextualInversionConfig(DenoisingConfig):
    """New word vectors for a frozen model (Gal et al. 2022)."""

    type: Literal["textual_inversion"] = key(REQUIRED, "Learn new tokens from images.")
    tokens: list[TokenConfig] = key(REQUIRED, "The new words.", min_length=1)
    templates: Literal["object", "style"] | Prompts | None = key(
        None, "Captions with `{}` for the placeholder. Default: the data's captions, or `object` if it has none."
    )
    vector_shuffle: bool = key(False, "Shuffle a placeholder's vectors in training.")
    vector_dropout: Share = key(0.0, "Chance that a vector is left out in training; one always stays.", lt=1)
    norm_decay: NormDecayConfig | Off = key(NormDecayConfig(), "Keep the vectors' norms near those of real words.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [token.placeholder for token in self.tokens]
        if len(set(names)) < len(names):
            raise ValueError("a placeholder is listed twice")
        if self.templates and len(names) > 1:
            raise ValueError("templates fit one placeholder; with several, name them in the images' captions")
        if isinstance(self.templates, list) and not all("{}" in template for template in self.templates):
            raise ValueError("each of the templates needs {} where the placeholder goes")
        return self


class CustomTrainerConfig(Section):
    """A trainer of your own. Its `Settings` model checks the other keys before training starts."""

    model_config = ConfigDict(extra="allow")

    type: Reference = key(REQUIRED, "`package.module:Class` of a subclass of `diffusion_rl.Trainer`.")


TrainerConfig = Annotated[
    Annotated[DDPOConfig, Tag("ddpo")]
    | Annotated[SFTConfig, Tag("sft")]
    | Annotated[TextualInversionConfig, Tag("textual_inversion")]
    | Annotated[CustomTrainerConfig, Tag(PLUGIN)],
    by_type(),
]
