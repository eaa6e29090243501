"""Between images in [0, 1] and the samples that a denoiser works on."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from diffusion_rl.errors import InputError
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.io.hub import fingerprint
from diffusion_rl.models.source import Source
from diffusion_rl.parallel.precision import at_least_fp32, autocast, store_frozen_layers


class Codec(ABC):
    channels: int
    downscale = 1
    """Pixels along one side of an element of the sample."""
    has_latents = False

    @abstractmethod
    def encode(self, images: Tensor) -> Gaussian:
        """The posterior over clean samples."""

    @abstractmethod
    def decode(self, x0: Tensor) -> Tensor:
        """Images [B, 3, H, W], clipped to [0, 1]."""

    def networks(self) -> dict[str, Any]:
        return {}

    def set_precision(self, dtype: torch.dtype) -> None:
        """Store and run its networks in `dtype`, where they can bear it."""

    def enable_gradient_checkpointing(self) -> None:
        for network in self.networks().values():
            network.enable_gradient_checkpointing()

    def fingerprint(self) -> str:
        """A hash of what decides the result of `encode`."""
        return ""


class Pixels(Codec):
    """The pixels themselves, in [-1, 1]."""

    def __init__(self, channels: int) -> None:
        self.channels = channels

    def encode(self, images: Tensor) -> Gaussian:
        x0 = images * 2 - 1
        if self.channels == 1:
            x0 = x0.mean(1, keepdim=True)
        return Gaussian(x0, x0.new_zeros(len(x0), 1, 1, 1))

    def decode(self, x0: Tensor) -> Tensor:
        return _to_images(x0)


class Vae(Codec):
    """A VAE's latents, shifted and scaled to about unit variance."""

    has_latents = True

    def __init__(self, network: Any) -> None:
        self.network = network
        self.needs_fp32 = False
        self.channels = network.config.latent_channels
        self.downscale = 2 ** (len(network.config.block_out_channels) - 1)
        self.scale = network.config.scaling_factor
        self.shift = network.config.shift_factor or 0.0
        self.dtype = torch.float32

    @classmethod
    def load(cls, source: Source, denoiser: Any) -> "Vae":
        """The checkpoint's VAE, whose latents must be all that the `denoiser` network reads."""
        vae = cls(source.component(AutoencoderKL, "vae"))
        if vae.network.config.latents_mean or vae.network.config.latents_std:
            raise InputError(f"the VAE of {source.name} uses latents_mean, which is not supported for this family")
        if source.replacement_vae and vae.channels != denoiser.config.in_channels:
            raise InputError(
                f"model.vae has {vae.channels} latent channels, and the model {denoiser.config.in_channels}"
            )
        if denoiser.config.in_channels != vae.channels or denoiser.config.get("time_cond_proj_dim"):
            raise InputError(f"{source.name} is an inpainting, depth or guidance-distilled model; none is supported")
        return vae

    def encode(self, images: Tensor) -> Gaussian:
        with autocast(images.device, self.dtype):
            posterior = self.network.encode(images * 2 - 1).latent_dist
        mean = (at_least_fp32(posterior.mean) - self.shift) * self.scale
        return Gaussian(mean, at_least_fp32(posterior.std) * self.scale)

    def decode(self, x0: Tensor) -> Tensor:
        with autocast(x0.device, self.dtype):
            pixels = self.network.decode(x0 / self.scale + self.shift).sample
        return _to_images(at_least_fp32(pixels))

    def networks(self) -> dict[str, Any]:
        return {"vae": self.network}

    def set_precision(self, dtype: torch.dtype) -> None:
        overflows = self.needs_fp32 or dtype == torch.float16
        self.dtype = torch.float32 if overflows else dtype
        store_frozen_layers(self.network, self.dtype)

    def fingerprint(self) -> str:
        return fingerprint(self.network, f"{self.scale} {self.shift}")


def _to_images(pixels: Tensor) -> Tensor:
    return (pixels / 2 + 0.5).clamp(0, 1).expand(-1, 3, -1, -1)
