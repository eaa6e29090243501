"""Stable Diffusion 1.x and 2.x."""

from dataclasses import replace
from typing import Any

from diffusers import UNet2DConditionModel
from packaging.version import Version

from diffusion_rl.config.sections import Sections
from diffusion_rl.models.codecs import Vae
from diffusion_rl.models.conditioners import TextConditioner
from diffusion_rl.models.model import DiffusionModel, Family, Guidance, TextUNet
from diffusion_rl.models.schedulers import latent_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import ClipEncoder

FAMILY = Family(
    "StableDiffusionPipeline",
    {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False},
    kohya_prefixes={"unet": "lora_unet", "text_encoder": "lora_te"},
)


def load(source: Source, config: Sections) -> DiffusionModel:
    saved = source.scheduler() | {"steps_offset": 1}  # as the stock pipeline insists
    scheduler = latent_scheduler(saved, config.scheduler)
    conditioner = TextConditioner({"text_encoder": ClipEncoder.load(source)})
    unet = source.denoiser(UNet2DConditionModel, "unet")
    if _has_an_early_size(unet.config):
        unet.register_to_config(sample_size=64)
    family = replace(FAMILY, guidance=guidance_of(unet))
    return DiffusionModel(family, TextUNet(unet), Vae.load(source, unet.config.in_channels), conditioner, scheduler)


def guidance_of(unet: Any) -> Guidance:
    """A latent consistency model may read the scale as an input."""
    return Guidance("embedded", 8.0) if unet.config.time_cond_proj_dim else Guidance()


def _has_an_early_size(config: Any) -> bool:
    """The first releases of diffusers saved a wrong size, which the stock pipeline corrects."""
    version = config.get("_diffusers_version")
    is_early = version is not None and Version(version).release < (0, 9)
    return is_early and isinstance(config.sample_size, int) and config.sample_size < 64
