"""The image-embedding decoder of DALL-E 2 (Ramesh et al. 2022): a UNet that sees an embedding, then upsamplers."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel, UNet2DModel
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from diffusion_rl.config.model import CascadeArchitecture
from diffusion_rl.config.public import restored
from diffusion_rl.config.sections import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import uniform
from diffusion_rl.functional.schedules import Gaussian
from diffusion_rl.models.codecs import Pixels
from diffusion_rl.models.conditioners import Augmentation, Conditioner
from diffusion_rl.models.families.pixel import build_unet
from diffusion_rl.models.inputs import Condition, Inputs
from diffusion_rl.models.model import Denoiser, DiffusionModel, Family
from diffusion_rl.models.schedulers import NEW_MODEL, resolve_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.vision import VisionModel, load_vision

_SETTINGS = ("image_encoder", "blur_probability")


class ScaledPixels(Pixels):
    """Each UNet of a cascade sees the same pictures at its own size."""

    def __init__(self, channels: int, side: int) -> None:
        super().__init__(channels)
        self.side = side

    def scaled(self, images: Tensor) -> Tensor:
        if images.shape[-1] == self.side:
            return images
        return F.interpolate(images, self.side, mode="bilinear", antialias=True)

    def encode(self, images: Tensor) -> Gaussian:
        return super().encode(self.scaled(images))


class EmbeddingUNet(Denoiser):
    """The embedding enters twice, beside the timestep and by cross-attention."""

    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.network(x, t, condition["embedding"][:, None], class_labels=condition["embedding"]).sample


class Upsampler(Denoiser):
    def __call__(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        return self.network(torch.cat([x, condition["small"]], dim=1), t).sample


class EmbeddingConditioner(Conditioner):
    supports_guidance = True
    embedding_dim: int

    def __init__(self, embedding_dim: int, encoder_name: str | None) -> None:
        super().__init__()
        self.embedding_dim = embedding_dim
        self.encoder_name = encoder_name
        self._encoder: VisionModel | None = None

    def __call__(self, inputs: Inputs, augmentation: Augmentation | None, cache: bool) -> Condition:
        assert inputs.embeddings is not None
        # Unit variance whatever the encoder's scale. A dropped embedding is zero, and stays so.
        return {"embedding": F.normalize(inputs.embeddings.float()) * self.embedding_dim**0.5}

    def with_embeddings(self, inputs: Inputs, device: torch.device) -> Inputs:
        embeddings = self._embed(inputs.images, device) if inputs.embeddings is None else inputs.embeddings
        if embeddings.shape[1] != self.embedding_dim:
            raise InputError(
                f"the embeddings have {embeddings.shape[1]} numbers, "
                f"but unet.architecture.embedding_dim is {self.embedding_dim}"
            )
        return replace(inputs, embeddings=embeddings)

    def _embed(self, images: Tensor | None, device: torch.device) -> Tensor:
        if images is None:
            raise InputError("a cascade draws variations of images, so it needs images or embeddings, not prompts")
        if not self.encoder_name:
            raise InputError("this cascade needs an embedding for each image, or an image encoder to compute it")
        if self._encoder is None:
            self._encoder = load_vision(self.encoder_name).to(device)
        return self._encoder.features(images)


class SmallImageConditioner(Conditioner):
    """The previous UNet's image, enlarged. In training it is sometimes blurred first."""

    def __init__(self, small: ScaledPixels, large: ScaledPixels, blur_probability: float) -> None:
        super().__init__()
        self.small = small
        self.large = large
        self.blur_probability = blur_probability

    def __call__(self, inputs: Inputs, augmentation: Augmentation | None, cache: bool) -> Condition:
        assert inputs.images is not None
        with torch.autocast(inputs.images.device.type, enabled=False):
            images = self.small.scaled(inputs.images)
            if augmentation:
                is_blurred = (uniform(augmentation.generators) < self.blur_probability).to(images.device)
                images = torch.where(is_blurred.view(-1, 1, 1, 1), gaussian_blur(images, [3, 3], [0.6, 0.6]), images)
            return {"small": self.large.encode(images).mean}


def load(source: Source, config: Sections) -> DiffusionModel:
    index = source.index()
    count = sum(name.startswith("unet_") for name in index)
    unets = [source.component(UNet2DConditionModel, "unet_0")]
    unets += [source.component(UNet2DModel, f"unet_{number}") for number in range(1, count)]
    settings = {name: index[name] for name in _SETTINGS}
    if encoder := settings["image_encoder"]:
        whole = restored({"unet": {"architecture": {"image_encoder": encoder}}}, Path(source.name))
        settings["image_encoder"] = os.path.expanduser(whole["unet"]["architecture"]["image_encoder"])
    return _chained(unets, resolve_scheduler(source.scheduler(), config.scheduler), settings)


def build(shape: CascadeArchitecture, config: Sections) -> DiffusionModel:
    scheduler = dict(NEW_MODEL)
    out_channels: int = shape.channels
    if shape.learned_variance:
        if config.scheduler.prediction_type == "flow":
            raise InputError("unet.architecture.learned_variance must be false with a flow schedule")
        scheduler["variance_type"] = "learned_range"
        out_channels *= 2
    projection = {"class_embed_type": "projection", "projection_class_embeddings_input_dim": shape.embedding_dim}
    unets = [
        build_unet(shape.unets[0], shape.sizes[0], shape.channels, out_channels, shape.embedding_dim, **projection)
    ]
    for blocks, size in zip(shape.unets[1:], shape.sizes[1:], strict=True):
        unets.append(build_unet(blocks, size, 2 * shape.channels, out_channels))
    return _chained(unets, resolve_scheduler(scheduler, config.scheduler), shape.model_dump(include=set(_SETTINGS)))


def _chained(unets: list[Any], scheduler: dict[str, Any], settings: dict[str, Any]) -> DiffusionModel:
    """The last UNet's model, which holds those before it."""
    family = Family("Cascade", settings, loads_lora=False, has_fixed_size=True)
    codecs = [ScaledPixels(unets[0].config.in_channels, unet.config.sample_size) for unet in unets]
    embedding = EmbeddingConditioner(unets[0].config.projection_class_embeddings_input_dim, settings["image_encoder"])
    model = DiffusionModel(family, EmbeddingUNet(unets[0], "unet_0"), codecs[0], embedding, scheduler)
    for number in range(1, len(unets)):
        upsampler = Upsampler(unets[number], f"unet_{number}")
        small_image = SmallImageConditioner(codecs[number - 1], codecs[number], settings["blur_probability"])
        model = DiffusionModel(family, upsampler, codecs[number], small_image, scheduler, previous=model)
    return model
