"""What the models that work on a VAE's latents share."""

from typing import Any, ClassVar

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from diffusion_rl.config.stage import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.schedulers import resolve_scheduler
from diffusion_rl.models.source import Source, fingerprint
from diffusion_rl.models.text import TextEncoder


class LatentModel(DiffusionModel):
    has_latents = True
    vae_in_fp32: ClassVar[bool] = False
    scheduler_overrides: ClassVar[dict[str, Any]] = {}

    def __init__(
        self, source: Source, config: Sections, denoiser: Any, text: dict[str, TextEncoder], name: str = "unet"
    ) -> None:
        # DDIM clips by default, which ruins latents.
        saved = source.scheduler() | self.scheduler_overrides
        saved |= {} if "Flow" in saved["_class_name"] else {"clip_sample": False}
        super().__init__(denoiser, resolve_scheduler(saved, config.scheduler), text, name)
        self.vae = self.networks["vae"] = source.network(AutoencoderKL, "vae")
        if self.channels != self.vae.config.latent_channels or denoiser.config.get("time_cond_proj_dim"):
            raise InputError(f"{source.name} is an inpainting, depth or guidance-distilled model; none is supported")
        self.downscale = 2 ** (len(self.vae.config.block_out_channels) - 1)
        self.size *= self.downscale
        self._scale, self._shift = self.vae.config.scaling_factor, self.vae.config.shift_factor or 0.0

    def storage_dtype(self, network: str) -> torch.dtype:
        overflows = network == "vae" and (self.vae_in_fp32 or self.dtype == torch.float16)
        return torch.float32 if overflows else self.dtype

    def encode(self, images: Tensor) -> Gaussian:
        with self.autocast(self.storage_dtype("vae")):
            posterior = self.vae.encode(images.to(self.device) * 2 - 1).latent_dist
        return Gaussian((posterior.mean.float() - self._shift) * self._scale, posterior.std.float() * self._scale)

    def encoder_fingerprint(self) -> str:
        return fingerprint(self.vae, f"{self._scale} {self._shift}")

    def decode(self, x0: Tensor) -> Tensor:
        with self.autocast(self.storage_dtype("vae")):
            return super().decode(self.vae.decode(x0 / self._scale + self._shift).sample.float())
