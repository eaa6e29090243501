"""Stable Diffusion 3 and 3.5: a rectified-flow transformer on two CLIP encoders and, optionally, T5."""

import torch
import torch.nn.functional as F
from diffusers import SD3Transformer2DModel
from torch import Tensor
from transformers import CLIPTextModelWithProjection

from diffusion_rl.config.sections import Sections
from diffusion_rl.models.codecs import Vae
from diffusion_rl.models.conditioners import Augmentation, TextConditioner
from diffusion_rl.models.inputs import Condition, Inputs
from diffusion_rl.models.model import DiffusionModel, Family, Transformer
from diffusion_rl.models.schedulers import latent_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import ClipEncoder, T5Encoder

PIPELINE = "StableDiffusion3Pipeline"


class SD3Transformer(Transformer):
    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.network(x, condition["text"], condition["pooled"], timestep=t).sample

    @property
    def side_multiple(self) -> int:
        return self.network.config.patch_size


class SD3Conditioner(TextConditioner):
    """CLIP's tokens, padded to the transformer's `width`, and then T5's, which are zero if it is left out."""

    def __init__(self, text: dict[str, ClipEncoder], t5: T5Encoder | None, t5_tokens: int, width: int) -> None:
        super().__init__(text, {"text_encoder_3": t5} if t5 else {})
        self.t5 = t5
        self.t5_tokens = t5_tokens
        self.width = width

    def encode_prompts(self, prompts: list[str]) -> Condition:
        outputs = [encoder(prompts, output_hidden_states=True) for encoder in self.text.values()]
        clip = torch.cat([output.hidden_states[-2] for output in outputs], dim=-1)
        pooled = torch.cat([output.text_embeds for output in outputs], dim=-1)
        return {"text": F.pad(clip, (0, self.width - clip.shape[-1])), "pooled": pooled}

    def __call__(self, inputs: Inputs, augmentation: Augmentation | None, cache: bool) -> Condition:
        condition = super().__call__(inputs, augmentation, cache)
        clip = condition["text"]
        t5 = self.t5(inputs.prompts).states if self.t5 else clip.new_zeros(len(clip), self.t5_tokens, self.width)
        return condition | {"text": torch.cat([clip, t5.to(clip.dtype)], dim=1)}


def load(source: Source, config: Sections) -> DiffusionModel:
    scheduler = latent_scheduler(source.scheduler(), config.scheduler)
    text = {
        "text_encoder": ClipEncoder.load(source, "", CLIPTextModelWithProjection),
        "text_encoder_2": ClipEncoder.load(source, "_2", CLIPTextModelWithProjection),
    }
    has_t5 = config.model.t5 and source.has("text_encoder_3")
    t5 = T5Encoder.load(source, "_3", config.model.t5_tokens) if has_t5 else None
    transformer = source.denoiser(SD3Transformer2DModel, "transformer")
    conditioner = SD3Conditioner(text, t5, config.model.t5_tokens, transformer.config.joint_attention_dim)
    absent = {} if t5 else {"text_encoder_3": [None, None], "tokenizer_3": [None, None]}
    family = Family(PIPELINE, absent, loads_tokens=False, exports_scaled_lora=True)
    denoiser = SD3Transformer(transformer, "transformer")
    return DiffusionModel(family, denoiser, Vae.load(source, transformer.config.in_channels), conditioner, scheduler)
