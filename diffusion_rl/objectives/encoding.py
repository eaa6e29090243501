"""From decoded examples to what a model is trained on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffusion_rl.config.data import FolderConfig, ImagesConfig, StoredImagesConfig
from diffusion_rl.data.examples import Example
from diffusion_rl.data.latents import LatentCache
from diffusion_rl.data.loading import to_inputs, to_masks
from diffusion_rl.errors import InputError
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel


class EncodedImages(NamedTuple):
    inputs: Inputs
    posteriors: dict[DiffusionModel, Gaussian]
    """Over clean samples, for each trained model of the cascade."""
    weights: Tensor | None = None
    """[B, 1, H, W], at any scale: how much each place counts in the loss."""


class ImageEncoder:
    """Encodes for the trained `parts` of `model`. Latents are cached unless preprocessing is random."""

    def __init__(self, model: DiffusionModel, parts: list[DiffusionModel], config: ImagesConfig) -> None:
        self.model = model
        self.parts = parts
        self.cache = None
        self.unmasked_weight = config.unmasked_weight if isinstance(config, StoredImagesConfig) else 1.0
        folder = config.cache_dir if isinstance(config, FolderConfig) else None
        is_repeatable = all(step.type in ("Resize", "CenterCrop") for step in config.preprocessing)
        if model.codec.has_latents and is_repeatable:
            settings = repr(config.preprocessing) + (" in buckets" if config.buckets else "")
            self.cache = LatentCache(model, settings, folder)
        elif folder:
            raise InputError("data.cache_dir has no effect, because the model has no VAE or preprocessing is random")

    @torch.no_grad()
    def encode(self, examples: Sequence[Example]) -> EncodedImages:
        inputs = self.model.with_embeddings(to_inputs(examples))
        assert inputs.images is not None
        posteriors = {part: part.encode(inputs.images) for part in self.parts}
        return EncodedImages(inputs, posteriors, self._weights(to_masks(examples)))

    def encode_cached(self, examples: Sequence[Example]) -> EncodedImages:
        if self.cache is None or not all(example.digest for example in examples):
            return self.encode(examples)
        inputs, posterior, masks = self.cache(examples)
        return EncodedImages(inputs, {self.model: posterior}, self._weights(masks))

    def _weights(self, masks: Tensor | None) -> Tensor | None:
        if masks is None:
            return None
        return (self.unmasked_weight + (1 - self.unmasked_weight) * masks).to(self.model.device)
