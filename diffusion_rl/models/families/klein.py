"""FLUX.2 klein: three layers of Qwen3 side by side, and a VAE whose latents are normalised patch by patch."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLFlux2, Flux2Transformer2DModel
from torch import Tensor

from diffusion_rl.config.sections import Sections
from diffusion_rl.functional.schedules import Gaussian
from diffusion_rl.io.images import Size
from diffusion_rl.models.codecs import Vae
from diffusion_rl.models.conditioners import LanguageConditioner
from diffusion_rl.models.editing import Editing
from diffusion_rl.models.families.patches import JOINT_ATTENTION, TIMESTEPS, PatchTransformer
from diffusion_rl.models.inputs import Condition
from diffusion_rl.models.model import DiffusionModel, Family, Guidance
from diffusion_rl.models.schedulers import sized_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import Qwen3Encoder

_TEXT_LAYERS = (9, 18, 27)
_PICTURE_SPACING = 10
_LARGEST_SOURCE = 1024**2
_TARGETS = (*JOINT_ATTENTION, "to_qkv_mlp_proj", "attn.to_out", "linear_in", "linear_out")


class KleinTransformer(PatchTransformer):
    patch = 1  # the VAE has made the patches

    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        words = torch.arange(condition["text"].shape[1], device=x.device)
        pictures = self.pictures(x, condition)
        image_ids = F.pad(self.positions(pictures, _PICTURE_SPACING), (0, 1))
        text_ids = F.pad(words[:, None], (3, 0))
        output = self.network(self.joined_tokens(pictures), condition["text"], t / TIMESTEPS, image_ids, text_ids)
        return self.from_tokens(output.sample, x)

    def sampling_mu(self, config: dict[str, Any], tokens: int, steps: int) -> float:
        """Its makers' fit: a line through the values for 10 and for 200 steps."""
        for_10 = 8.73809524e-5 * tokens + 1.89833333
        for_200 = 1.6927e-4 * tokens + 0.45666666
        return for_200 if tokens > 4300 else for_10 + (for_200 - for_10) * (steps - 10) / 190


class KleinEncoder(Qwen3Encoder):
    def encode(self, prompts: list[str]) -> list[Tensor]:
        """The transformer reads the padding too."""
        layers = self.hidden_states(self.chat_tokens(prompts, thinking=False))
        return list(torch.cat([layers[number] for number in _TEXT_LAYERS], dim=-1))


class KleinVae(Vae):
    def __init__(self, network: Any) -> None:
        std = (network.bn.running_var + network.config.batch_norm_eps).sqrt()
        downscale = 2 ** len(network.config.block_out_channels)
        super().__init__(network, len(std), downscale, 1 / std, network.bn.running_mean.clone())

    def raw_posterior(self, pixels: Tensor) -> Gaussian:
        """The model was trained on the posterior's mean."""
        mean = F.pixel_unshuffle(super().raw_posterior(pixels).mean, 2)
        return Gaussian(mean, torch.zeros_like(mean))

    def raw_pixels(self, latents: Tensor) -> Tensor:
        return super().raw_pixels(F.pixel_shuffle(latents, 2))


def _stock_arguments(scale: float, negative_prompt: str) -> list[str]:
    negative = [f"negative_prompt_embeds=pipeline.encode_prompt({negative_prompt})[0]"] if negative_prompt else []
    return [f"guidance_scale={scale}", *negative]


def _source_size(size: Size, multiple: int) -> Size:
    zoom = min(1.0, math.sqrt(_LARGEST_SOURCE / (size.height * size.width)))
    return Size(*(int(zoom * side) // multiple * multiple for side in size))


def load(source: Source, config: Sections) -> DiffusionModel:
    scheduler = sized_scheduler(source.scheduler(), config.scheduler)
    is_distilled = source.index().get("is_distilled", False)
    guidance = Guidance("distilled", 1.0) if is_distilled else Guidance("classifier-free", 4.0, _stock_arguments)
    family = Family.large_flow("Flux2KleinPipeline", guidance, _TARGETS, {"is_distilled": is_distilled})
    family = replace(
        family, unadapted=("time_guidance_embed.", "double_stream_modulation_", "single_stream_modulation.")
    )
    transformer = source.denoiser(Flux2Transformer2DModel, "transformer")
    vae = KleinVae(source.component(AutoencoderKLFlux2, "vae")).checked(source, transformer.config.in_channels)
    conditioner = LanguageConditioner(KleinEncoder.load(source))
    family = replace(family, editing=Editing(partial(_source_size, multiple=vae.downscale), is_required=False))
    return DiffusionModel(family, KleinTransformer(transformer), vae, conditioner, scheduler)
