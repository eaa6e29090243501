"""Stable Diffusion XL: two text encoders, a pooled embedding and size conditioning."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from diffusers import UNet2DConditionModel
from torch import Generator, Tensor
from transformers import CLIPTextModelWithProjection

from diffusion_rl.config.stage import Sections
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.inputs import Condition, Inputs
from diffusion_rl.models.latent import LatentModel
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import TextEncoder


class StableDiffusionXL(LatentModel):
    kohya_prefixes: ClassVar = {"unet": "lora_unet", "text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}
    vae_in_fp32 = True
    zero_empty_prompt = True

    @classmethod
    def load(cls, source: Source, config: Sections) -> DiffusionModel:
        text = {
            "text_encoder": TextEncoder.load(source),
            "text_encoder_2": TextEncoder.load(source, "_2", CLIPTextModelWithProjection),
        }
        model = cls(source, config, source.network(UNet2DConditionModel, "unet"), text)
        model.zero_empty_prompt = source.json("model_index.json").get("force_zeros_for_empty_prompt", True)
        return model

    def encode_prompts(self, prompts: list[str]) -> Condition:
        outputs = [encoder(prompts, output_hidden_states=True) for encoder in self.text.values()]
        text = torch.cat([output.hidden_states[-2] for output in outputs], dim=-1)
        kept = torch.tensor([bool(prompt) or not self.zero_empty_prompt for prompt in prompts]).to(self.device)
        return {"text": text * kept[:, None, None], "pooled": outputs[1].text_embeds * kept[:, None]}

    def condition(self, inputs: Inputs, augment: Sequence[Generator] | None = None) -> Condition:
        sizes = torch.tensor([self.size, self.size, 0.0, 0.0, self.size, self.size]).repeat(len(inputs), 1)
        if inputs.geometry is not None:
            sizes[:, :4] = inputs.geometry
        return {**super().condition(inputs, augment), "sizes": sizes.to(self.device)}

    def denoise(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        added = {"text_embeds": condition["pooled"], "time_ids": condition["sizes"]}
        return self.denoiser(x, t, condition["text"], added_cond_kwargs=added).sample

    def pipeline_name(self) -> str:
        return "StableDiffusionXLPipeline"

    def pipeline_settings(self) -> dict[str, Any]:
        return {"force_zeros_for_empty_prompt": self.zero_empty_prompt}
