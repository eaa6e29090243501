"""The settings of the `textual_inversion` trainer."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from diffusion_rl.config.base import REQUIRED, Count, Name, NonNegative, Off, Positive, Prompts, Section, Share, key
from diffusion_rl.config.train import EmaConfig, LrScheduleConfig
from diffusion_rl.config.trainers.supervised import SupervisedSettings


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
