"""The settings of the `sft` trainer."""

from typing import Literal

from diffusion_rl.config.base import REQUIRED, Share, key
from diffusion_rl.config.trainers.supervised import SupervisedSettings


class SFTConfig(SupervisedSettings):
    """Supervised fine-tuning, or training from scratch."""

    implementation = "diffusion_rl.trainers.sft:SFTTrainer"

    type: Literal["sft"] = key(REQUIRED, "Supervised training on images.")
    caption_dropout: Share | None = key(
        None, "How often the caption or embedding is dropped, to teach guidance. Default: 0; 0.1 for new models."
    )
    train_text_encoder: bool | None = key(None, "Train the CLIP text encoders too. Default: only a new one.")
