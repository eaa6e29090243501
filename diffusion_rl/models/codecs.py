"""Between images in [0, 1] and the samples that a denoiser works on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import torch
from diffusers import AutoencoderKL
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from diffusion_rl.errors import InputError
from diffusion_rl.functional.schedules import Gaussian
from diffusion_rl.io.hub import fingerprint
from diffusion_rl.models.source import Source
from diffusion_rl.parallel.precision import at_least_fp32

_PIXELS_A_PASS = 2**19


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
        """Recompute the decoder's activations in the backward pass."""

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
    """A VAE's latents, as (latent - shift) x scale, which has about unit variance. Both may differ by channel."""

    has_latents = True

    def __init__(self, network: Any, channels: int, downscale: int, scale: Tensor, shift: Tensor) -> None:
        self.network = network
        self.channels = channels
        self.downscale = downscale
        self.scale = scale.view(-1, 1, 1)
        self.shift = shift.view(-1, 1, 1)
        self.recomputes_slices = False

    @staticmethod
    def load(source: Source, denoiser_channels: int) -> "Vae":
        network = source.component(AutoencoderKL, "vae")
        config = network.config
        if config.latents_mean or config.latents_std:
            raise InputError(f"the VAE of {source.name} uses latents_mean, which is not supported for this family")
        downscale = 2 ** (len(config.block_out_channels) - 1)
        scale, shift = torch.tensor([config.scaling_factor, config.shift_factor or 0.0], dtype=torch.float64)
        return Vae(network, config.latent_channels, downscale, scale, shift).checked(source, denoiser_channels)

    def checked(self, source: Source, denoiser_channels: int) -> Self:
        """The latents must be all that the denoiser reads."""
        if self.channels == denoiser_channels:
            return self
        if source.replacement_vae:
            raise InputError(f"model.vae has {self.channels} latent channels, and the model {denoiser_channels}")
        raise InputError(f"{source.name} is an inpainting or depth model, which is not supported")

    def raw_posterior(self, pixels: Tensor) -> Gaussian:
        posterior = self.network.encode(pixels.to(self.network.dtype)).latent_dist
        return Gaussian(at_least_fp32(posterior.mean), at_least_fp32(posterior.std))

    def raw_pixels(self, latents: Tensor) -> Tensor:
        return at_least_fp32(self.network.decode(latents.to(self.network.dtype)).sample)

    def encode(self, images: Tensor) -> Gaussian:
        raw = Gaussian.joined([self.raw_posterior(part) for part in _slices(images * 2 - 1, upscale=1)])
        scale, shift = self.scale.to(raw.mean), self.shift.to(raw.mean)
        return Gaussian((raw.mean - shift) * scale, raw.std * scale)

    def decode(self, x0: Tensor) -> Tensor:
        latents = x0 / self.scale.to(x0) + self.shift.to(x0)
        decode = (
            partial(checkpoint, self.raw_pixels, use_reentrant=False) if self.recomputes_slices else self.raw_pixels
        )
        pixels = torch.cat([decode(part) for part in _slices(latents, self.downscale)])
        return _to_images(pixels)

    def networks(self) -> dict[str, Any]:
        return {"vae": self.network}

    def enable_gradient_checkpointing(self) -> None:
        if self.network._supports_gradient_checkpointing:
            self.network.enable_gradient_checkpointing()
        else:
            self.recomputes_slices = True

    def set_precision(self, dtype: torch.dtype) -> None:
        """As in a stock pipeline, with no autocast, whose fp32 norms would double the largest activations."""
        overflows = dtype == torch.float16
        torch.nn.Module.to(self.network, torch.float32 if overflows else dtype)

    def fingerprint(self) -> str:
        settings = " ".join(map(str, [*self.scale.flatten().tolist(), *self.shift.flatten().tolist()]))
        return fingerprint(self.network, settings + (" in tiles" if self.network.use_tiling else ""))


def _slices(batch: Tensor, upscale: int) -> Sequence[Tensor]:
    """A VAE's activations are as large as the images, so it takes only a few at a time."""
    pixels = batch.shape[2] * batch.shape[3] * upscale**2
    return batch.split(max(1, _PIXELS_A_PASS // pixels))


def _to_images(pixels: Tensor) -> Tensor:
    return (pixels / 2 + 0.5).clamp(0, 1).expand(-1, 3, -1, -1)
