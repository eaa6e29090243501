"""Stable Diffusion 1.x and 2.x."""

from typing import Any, ClassVar

from diffusers import UNet2DConditionModel
from torch import Tensor

from diffusion_rl.config.stage import Sections
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.inputs import Condition
from diffusion_rl.models.latent import LatentModel
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import TextEncoder


class StableDiffusion(LatentModel):
    kohya_prefixes: ClassVar = {"unet": "lora_unet", "text_encoder": "lora_te"}
    scheduler_overrides: ClassVar = {"steps_offset": 1}  # as the stock pipeline insists

    @classmethod
    def load(cls, source: Source, config: Sections) -> DiffusionModel:
        text = {"text_encoder": TextEncoder.load(source)}
        return cls(source, config, source.network(UNet2DConditionModel, "unet"), text)

    def denoise(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.denoiser(x, t, condition["text"]).sample

    def pipeline_name(self) -> str:
        return "StableDiffusionPipeline"

    def pipeline_settings(self) -> dict[str, Any]:
        return {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False}
