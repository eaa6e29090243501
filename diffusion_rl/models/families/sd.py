"""Stable Diffusion 1.x and 2.x."""

from diffusers import UNet2DConditionModel

from diffusion_rl.config.stage import Sections
from diffusion_rl.models.codecs import Vae
from diffusion_rl.models.denoiser import TextUNet
from diffusion_rl.models.model import DiffusionModel, Family
from diffusion_rl.models.schedulers import latent_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.text.clip import ClipEncoder
from diffusion_rl.models.text.conditioner import TextConditioner

FAMILY = Family(
    "StableDiffusionPipeline",
    {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False},
    kohya_prefixes={"unet": "lora_unet", "text_encoder": "lora_te"},
)


def load(source: Source, config: Sections) -> DiffusionModel:
    saved = source.scheduler() | {"steps_offset": 1}  # as the stock pipeline insists
    scheduler = latent_scheduler(saved, config.scheduler)
    conditioner = TextConditioner({"text_encoder": ClipEncoder.load(source)})
    unet = source.network(UNet2DConditionModel, "unet")
    return DiffusionModel(FAMILY, TextUNet(unet), Vae.load(source, unet), conditioner, scheduler)
