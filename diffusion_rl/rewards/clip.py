"""Rewards on CLIP and its like: the aesthetic score, agreement with a text, PickScore and HPSv2."""

import hashlib
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from diffusion_rl.config.rewards import AestheticConfig, ClipReward, ClipScoreConfig, HpsConfig, PickScoreConfig
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic, cache_folder, sha256
from diffusion_rl.io.http import request
from diffusion_rl.io.hub import Repository, loading
from diffusion_rl.models.vision import (
    VisionModel,
    is_open_clip_name,
    load_open_clip,
    load_transformers_clip,
    load_vision,
)
from diffusion_rl.rewards.base import VisionReward

HEAD_URL = (
    "https://raw.githubusercontent.com/christophschuhmann/improved-aesthetic-predictor/main/"
    "sac%2Blogos%2Bava1-l14-linearMSE.pth"
)
HEAD_SHA256 = "21dd590f3ccdc646f0d53120778b296013b096a035a2718c9cb0d511bff0f1e0"
_CACHED_TEXTS = 2**16


def _load_clip(config: ClipReward) -> VisionModel:
    is_open_clip = is_open_clip_name(config.model)
    if ":" in config.model or not is_open_clip:
        config.refuse("pretrained", because=f"{config.model} has its own weights")
    return load_open_clip(config.model, config.pretrained) if is_open_clip else load_vision(config.model)


def cached_head() -> Path:
    """Return the path of the published aesthetic head, which is downloaded on first use."""
    path = cache_folder() / "sac+logos+ava1-l14-linearMSE.pth"
    if path.exists() and sha256(path) == HEAD_SHA256:
        return path
    with loading(f"the aesthetic head from {HEAD_URL}", "Download it yourself and set the reward's `head`"):
        content = request(HEAD_URL, None, timeout=120, retries=2, parse=bytes)
        if hashlib.sha256(content).hexdigest() != HEAD_SHA256:
            raise ValueError("its SHA-256 is not the published one")
        with atomic(path) as partial:
            partial.write_bytes(content)
    return path


class AestheticHead:
    """LAION's aesthetic predictor v2: five linear layers, with no activations, on a unit-length embedding."""

    def __init__(self, path: Path) -> None:
        with loading(f"the aesthetic head {path}"):
            is_safetensors = path.suffix == ".safetensors"
            state = load_file(path) if is_safetensors else torch.load(path, map_location="cpu", weights_only=True)
            self.layers = [(state[f"layers.{i}.weight"], state[f"layers.{i}.bias"]) for i in (0, 2, 4, 6, 7)]

    def __call__(self, embeddings: Tensor) -> Tensor:
        x = F.normalize(embeddings)
        for weight, bias in self.layers:
            x = F.linear(x, weight.to(x), bias.to(x))
        return x.squeeze(1)


class Aesthetic(VisionReward):
    def __init__(self, config: AestheticConfig) -> None:
        self.head = AestheticHead(Path(config.head) if config.head else cached_head())
        clip = _load_clip(config)
        image_tower = getattr(clip.network, "visual", clip.network)  # so open_clip's text tower stays off the GPU
        self.model = replace(clip, network=image_tower)

    def with_gradient(self, images: Tensor, prompts: list[str]) -> Tensor:
        return self.head(self.model.forward(images).features)


class TextAgreement(VisionReward):
    """The cosine of an image's embedding and its prompt's."""

    def __init__(self, model: VisionModel, first_text: str = "") -> None:
        if model.embed_texts is None:
            raise InputError(f"{model.name} does not embed text; give a CLIP or SigLIP model")
        self.model = model
        embed_texts = model.embed_texts

        # Each text is embedded alone, so that no other affects its rounding.
        @lru_cache(maxsize=_CACHED_TEXTS)
        @torch.no_grad()
        def unit_embedding(text: str) -> Tensor:
            return F.normalize(embed_texts([text]))[0].cpu()

        self._unit_embedding = unit_embedding
        unit_embedding(first_text)  # a missing tokenizer is bad input, so it is found now

    def _direction(self, prompt: str) -> Tensor:
        return self._unit_embedding(prompt)

    def with_gradient(self, images: Tensor, prompts: list[str]) -> Tensor:
        directions = torch.stack([self._direction(prompt) for prompt in prompts])
        embeddings = F.normalize(self.model.forward(images).features)
        return (embeddings * directions.to(embeddings)).sum(1)


class ClipScore(TextAgreement):
    """cos(image, text) - cos(image, negative text), where the text is by default the image's prompt."""

    def __init__(self, config: ClipScoreConfig) -> None:
        super().__init__(_load_clip(config), config.text or "")
        self.config = config

    def _direction(self, prompt: str) -> Tensor:
        direction = self._unit_embedding(self.config.text or prompt)
        if self.config.negative_text is None:
            return direction
        return direction - self._unit_embedding(self.config.negative_text)


class PickScore(TextAgreement):
    """exp(logit_scale) * cos(image, prompt)."""

    def __init__(self, config: PickScoreConfig) -> None:
        super().__init__(load_transformers_clip(config.model, config.processor))
        self.scale = float(self.model.network.logit_scale.exp())

    def with_gradient(self, images: Tensor, prompts: list[str]) -> Tensor:
        return self.scale * super().with_gradient(images, prompts)


class HumanPreferenceScore(TextAgreement):
    """cos(image, prompt), on the whole image."""

    def __init__(self, config: HpsConfig) -> None:
        weights = _local_file(config.checkpoint)
        super().__init__(load_open_clip(config.architecture, str(weights), pad=True))


def _local_file(checkpoint: str) -> Path:
    """The path is absolute, so that open_clip cannot take it for one of its tags."""
    path = Path(checkpoint)
    if path.is_file():
        return path.absolute()
    if path.is_absolute() or len(path.parts) < 3:
        raise InputError(f"checkpoint: {checkpoint} is neither a file nor OWNER/REPOSITORY/FILE on the hub")
    owner, repository, *file = path.parts
    return Repository(f"{owner}/{repository}").find("/".join(file)).local_path
