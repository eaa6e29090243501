"""Supervised fine-tuning, and training from scratch."""

from torch import nn

from diffusion_rl.config.model import UNetArchitecture
from diffusion_rl.config.trainers.sft import SFTConfig
from diffusion_rl.errors import InputError
from diffusion_rl.models.weights.trainable import network_parameters
from diffusion_rl.trainers.supervised import SupervisedTrainer

_DROPOUT_OF_NEW_MODELS = 0.1


class SFTTrainer(SupervisedTrainer):
    Settings = SFTConfig
    settings: SFTConfig

    def parameters(self) -> dict[str, nn.Parameter]:
        return network_parameters(self.model, self.config.unet, text=self._trains_text())

    def _trains_text(self) -> bool:
        if self.settings.train_text_encoder and not self.model.text:
            raise InputError("trainer.train_text_encoder has no effect, because the model has no CLIP text encoder")
        if self.settings.train_text_encoder is not None:
            return self.settings.train_text_encoder
        architecture = self.config.unet.architecture
        encoder = architecture.text_encoder if isinstance(architecture, UNetArchitecture) else None
        is_new = encoder is not None and not encoder.pretrained
        return is_new and not self.config.unet.lora

    def caption_dropout(self) -> float:
        if self.settings.caption_dropout and not self.model.supports_guidance:
            raise InputError("trainer.caption_dropout has no effect, because the model is unconditional")
        if self.settings.caption_dropout is not None:
            return self.settings.caption_dropout
        is_our_own = self.config.unet.architecture or self.model.embedding_dim
        return _DROPOUT_OF_NEW_MODELS if is_our_own and self.model.supports_guidance else 0.0
