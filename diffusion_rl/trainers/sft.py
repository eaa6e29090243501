"""Supervised fine-tuning, and training from scratch."""

from torch import nn

from diffusion_rl.config.model import UNetArchitecture
from diffusion_rl.config.trainer import SFTConfig
from diffusion_rl.errors import InputError
from diffusion_rl.models.weights import network_parameters
from diffusion_rl.trainers.supervised import SupervisedTrainer


class SFTTrainer(SupervisedTrainer):
    Settings = SFTConfig
    settings: SFTConfig

    def parameters(self) -> dict[str, nn.Parameter]:
        architecture, train_text = self.config.unet.architecture, self.settings.train_text_encoder
        if train_text and not self.model.text:
            raise InputError("trainer.train_text_encoder has no effect, because the model reads no text")
        if train_text is None and isinstance(architecture, UNetArchitecture) and architecture.text_encoder:
            train_text = not architecture.text_encoder.pretrained and not self.config.unet.lora
        return network_parameters(self.model, self.config.unet, text=bool(train_text))

    def prepare(self) -> None:
        dropout, guided = self.settings.caption_dropout, self.model.levels[0].guided
        if dropout and not guided:
            raise InputError("trainer.caption_dropout has no effect, because the model is unconditional")
        usual = 0.1 if guided and (self.config.unet.architecture or self.model.embedding_dim) else 0.0
        self.caption_dropout = usual if dropout is None else dropout
        super().prepare()
