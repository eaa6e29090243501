"""From decoded examples to what a model is trained on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from diffusion_rl.config.data import FolderConfig, ImagesConfig
from diffusion_rl.data.examples import Example
from diffusion_rl.data.latents import LatentCache
from diffusion_rl.data.loading import to_inputs
from diffusion_rl.errors import InputError
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel


class EncodedImages(NamedTuple):
    inputs: Inputs
    posteriors: dict[DiffusionModel, Gaussian]
    """Over clean samples, for each trained model of the cascade."""


class ImageEncoder:
    """Encodes for the trained `parts` of `model`. Latents are cached unless preprocessing is random."""

    def __init__(self, model: DiffusionModel, parts: list[DiffusionModel], config: ImagesConfig) -> None:
        self.model = model
        self.parts = parts
        self.cache = None
        folder = config.cache_dir if isinstance(config, FolderConfig) else None
        is_repeatable = all(step.type in ("Resize", "CenterCrop") for step in config.preprocessing)
        if model.codec.has_latents and is_repeatable:
            self.cache = LatentCache(model, repr(config.preprocessing), folder)
        elif folder:
            raise InputError("data.cache_dir has no effect, because the model has no VAE or preprocessing is random")

    @torch.no_grad()
    def encode(self, examples: Sequence[Example]) -> EncodedImages:
        inputs = self.model.with_embeddings(to_inputs(examples))
        assert inputs.images is not None
        return EncodedImages(inputs, {part: part.encode(inputs.images) for part in self.parts})

    def encode_cached(self, examples: Sequence[Example]) -> EncodedImages:
        if self.cache is None or not all(example.digest for example in examples):
            return self.encode(examples)
        inputs, posterior = self.cache(examples)
        return EncodedImages(inputs, {self.model: posterior})
