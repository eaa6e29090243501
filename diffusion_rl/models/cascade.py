"""The image-embedding decoder of DALL-E 2 (Ramesh et al. 2022): a UNet that sees an embedding, then upsamplers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import UNet2DConditionModel, UNet2DModel
from torch import Generator, Tensor
from torchvision.transforms.v2.functional import gaussian_blur

from diffusion_rl.config.model import CascadeArchitecture
from diffusion_rl.config.stage import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.functional.randomness import uniform
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.inputs import Condition, Inputs
from diffusion_rl.models.schedulers import NEW_MODEL, resolve_scheduler
from diffusion_rl.models.source import Source
from diffusion_rl.models.unets import build_unet
from diffusion_rl.models.vision import VisionModel, load_vision


def _scaled(images: Tensor, size: int) -> Tensor:
    return images if images.shape[-1] == size else F.interpolate(images, size, mode="bilinear", antialias=True)


class Cascade(DiffusionModel):
    """The last UNet of a cascade, which holds the cascade before it."""

    stock_loads_lora = False
    embedding_dim: int

    def __init__(self, unets: list[Any], scheduler: dict[str, Any], settings: dict[str, Any]) -> None:
        super().__init__(unets[-1], scheduler, name=f"unet_{len(unets) - 1}")
        self.settings = settings
        self.previous = Cascade(unets[:-1], scheduler, settings) if len(unets) > 1 else None
        self.networks = {f"unet_{index}": unet for index, unet in enumerate(unets)}
        self.denoiser_names = list(self.networks)
        self.channels = unets[0].config.in_channels
        self.embedding_dim = unets[0].config.projection_class_embeddings_input_dim

    @classmethod
    def load(cls, source: Source, config: Sections) -> DiffusionModel:
        index = source.json("model_index.json")
        count = sum(name.startswith("unet_") for name in index)
        unets = [source.network(UNet2DModel if i else UNet2DConditionModel, f"unet_{i}") for i in range(count)]
        settings = {name: index[name] for name in ("image_encoder", "blur_probability")}
        return cls(unets, resolve_scheduler(source.scheduler(), config.scheduler), settings)

    @classmethod
    def build(cls, shape: CascadeArchitecture, config: Sections) -> DiffusionModel:
        if shape.learned_variance and config.scheduler.prediction_type == "flow":
            raise InputError("unet.architecture.learned_variance must be false with a flow schedule")
        saved = NEW_MODEL | ({"variance_type": "learned_range"} if shape.learned_variance else {})
        channels, out = shape.channels, shape.channels * (1 + shape.learned_variance)
        # The embedding enters twice, beside the timestep and by cross-attention.
        projection = {"class_embed_type": "projection", "projection_class_embeddings_input_dim": shape.embedding_dim}
        unets = [build_unet(shape.unets[0], shape.sizes[0], (channels, out), shape.embedding_dim, **projection)]
        for blocks, size in zip(shape.unets[1:], shape.sizes[1:], strict=True):
            unets.append(build_unet(blocks, size, (2 * channels, out)))
        settings = shape.model_dump(include={"image_encoder", "blur_probability"})
        return cls(unets, resolve_scheduler(saved, config.scheduler), settings)

    @property
    def levels(self) -> list[DiffusionModel]:
        return [*self.previous.levels, self] if self.previous else [self]

    @property
    def guided(self) -> bool:
        return self.previous is None

    def resize(self, size: int) -> None:
        raise InputError("sample.size does not apply to a cascade, whose sizes are part of its architecture")

    @cached_property
    def _encoder(self) -> VisionModel:
        if not self.settings["image_encoder"]:
            raise InputError("this cascade needs an embedding for each image, or an image encoder to compute it")
        return load_vision(self.settings["image_encoder"]).to(self.device)

    def complete(self, inputs: Inputs) -> Inputs:
        embeddings = inputs.embeddings
        if embeddings is None:
            if inputs.images is None:
                raise InputError("a cascade draws variations of images, so it needs images or embeddings, not prompts")
            with self.autocast():
                embeddings = self._encoder.features(inputs.images)
        if embeddings.shape[1] != self.embedding_dim:
            raise InputError(
                f"the embeddings have {embeddings.shape[1]} numbers, "
                f"but unet.architecture.embedding_dim is {self.embedding_dim}"
            )
        return replace(inputs, embeddings=embeddings)

    def encode(self, images: Tensor) -> Gaussian:
        return super().encode(_scaled(images, self.size))

    def condition(self, inputs: Inputs, augment: Sequence[Generator] | None = None) -> Condition:
        if self.previous is None:
            assert inputs.embeddings is not None
            # Unit variance whatever the encoder's scale. A dropped embedding is zero, and stays so.
            return {"embedding": F.normalize(inputs.embeddings.to(self.device).float()) * self.embedding_dim**0.5}
        assert inputs.images is not None
        small = _scaled(inputs.images.to(self.device), self.previous.size)
        if augment is not None:
            blur = (uniform(augment) < self.settings["blur_probability"]).to(self.device).view(-1, 1, 1, 1)
            small = torch.where(blur, gaussian_blur(small, [3, 3], [0.6, 0.6]), small)
        return {"small": self.encode(small).mean}

    def denoise(self, x: Tensor, t: Tensor, condition: Condition) -> Tensor:
        if self.previous is None:
            return self.denoiser(x, t, condition["embedding"][:, None], class_labels=condition["embedding"]).sample
        return self.denoiser(torch.cat([x, condition["small"]], dim=1), t).sample

    def pipeline_settings(self) -> dict[str, Any]:
        return self.settings
