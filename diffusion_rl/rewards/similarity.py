"""Likeness to example pictures, in a vision model's features."""

from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl.config.rewards import SimilarityConfig
from diffusion_rl.io.files import atomic, cache_folder, hash_texts, sha256
from diffusion_rl.io.hub import checksum
from diffusion_rl.io.images import decode_image, example_files, to_uint8
from diffusion_rl.models.editing import source_images, source_picture
from diffusion_rl.models.vision import load_vision
from diffusion_rl.rewards.base import VisionReward


class Similarity(VisionReward):
    """mean cos(image, liked) - mean cos(image, disliked). What is liked may be the image's own source."""

    def __init__(self, config: SimilarityConfig) -> None:
        liked = example_files("liked", config.liked) if config.liked else []
        disliked = example_files("disliked", config.disliked) if config.disliked else []
        self.fingerprint = hash_texts([*map(sha256, liked), "against", *map(sha256, disliked)])
        self.model = load_vision(config.model)
        self.liked = self._mean_features(liked) if liked else None
        self.disliked = self._mean_features(disliked) if disliked else torch.zeros(())

    def check_prompt(self, prompt: str) -> None:
        if self.liked is None:
            source_picture(prompt)

    def _mean_features(self, files: list[Path]) -> Tensor:
        """They are cached by the files' content and the model."""
        model = [self.model.name, str(self.model.preprocess), checksum(self.model.network)]
        path = cache_folder() / "similarity" / hash_texts([*model, *map(sha256, files)])
        with suppress(OSError, SafetensorError):
            return load(path.read_bytes())["mean"]
        features = [self.model.features(pil_to_tensor(decode_image(file, str(file)))[None]) for file in files]
        mean = F.normalize(torch.cat(features).float()).mean(0).cpu()
        with suppress(OSError), atomic(path) as partial:  # without it, only time is lost
            partial.write_bytes(save({"mean": mean}))
        return mean

    def with_gradient(self, images: Tensor, prompts: list[str]) -> Tensor:
        features = F.normalize(self.model.forward(images).features)
        liked = F.normalize(self.model.features(to_uint8(source_images(prompts)))) if self.liked is None else self.liked
        return (features * (liked.to(features) - self.disliked.to(features))).sum(1)
