"""Stable Diffusion XL: two text encoders, a pooled embedding and size conditioning."""

from dataclasses import replace

import torch
from diffusers import UNet2DConditionModel
from torch import Tensor
from transformers import CLIPTextModelWithProjection

from diffusion_rl.config.sections import Sections
from diffusion_rl.models.codecs import Vae
from diffusion_rl.models.conditioners import Augmentation, TextConditioner
from diffusion_rl.models.families.sd import guidance_of
from diffusion_rl.models.inputs import Condition, Inputs
from diffusion_rl.models.model import DiffusionModel, Family, TextUNet
from diffusion_rl.models.schedulers import latent_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import ClipEncoder

_KOHYA_PREFIXES = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
_ZERO_EMPTY_PROMPT = "force_zeros_for_empty_prompt"


class SDXLUNet(TextUNet):
    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        added = {"text_embeds": condition["pooled"], "time_ids": condition["sizes"]}
        return self.network(
            x, t, condition["text"], timestep_cond=self.embedded_guidance(condition), added_cond_kwargs=added
        ).sample


class SDXLConditioner(TextConditioner):
    def __init__(self, text: dict[str, ClipEncoder], zero_empty_prompt: bool) -> None:
        super().__init__(text)
        self.zero_empty_prompt = zero_empty_prompt

    def encode_prompts(self, prompts: list[str]) -> Condition:
        outputs = [encoder(prompts, output_hidden_states=True) for encoder in self.text.values()]
        text = torch.cat([output.hidden_states[-2] for output in outputs], dim=-1)
        pooled = outputs[1].text_embeds
        if self.zero_empty_prompt:
            has_text = torch.tensor([prompt != "" for prompt in prompts]).to(text.device)
            text = text * has_text[:, None, None]
            pooled = pooled * has_text[:, None]
        return {"text": text, "pooled": pooled}

    def __call__(self, inputs: Inputs, augmentation: Augmentation | None, cache: bool) -> Condition:
        """Adds each picture's original size, its crop and the target size. A drawn image is uncropped."""
        condition = super().__call__(inputs, augmentation, cache)
        target = torch.tensor([inputs.size] * len(inputs), dtype=torch.float32).to(condition["text"].device)
        geometry = inputs.geometry
        if geometry is None:
            geometry = torch.cat([target, torch.zeros_like(target)], dim=1)
        return condition | {"sizes": torch.cat([geometry, target], dim=1)}


def load(source: Source, config: Sections) -> DiffusionModel:
    scheduler = latent_scheduler(source.scheduler(), config.scheduler)
    zero_empty_prompt = source.index().get(_ZERO_EMPTY_PROMPT, True)
    family = Family(
        "StableDiffusionXLPipeline", {_ZERO_EMPTY_PROMPT: zero_empty_prompt}, kohya_prefixes=_KOHYA_PREFIXES
    )
    text = {
        "text_encoder": ClipEncoder.load(source),
        "text_encoder_2": ClipEncoder.load(source, "_2", CLIPTextModelWithProjection),
    }
    unet = source.denoiser(UNet2DConditionModel, "unet")
    family = replace(family, guidance=guidance_of(unet))
    vae = Vae.load(source, unet.config.in_channels)
    return DiffusionModel(family, SDXLUNet(unet), vae, SDXLConditioner(text, zero_empty_prompt), scheduler)
