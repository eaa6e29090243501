"""Rewards on CLIP's embeddings: the aesthetic score, and agreement with the prompt."""

import hashlib
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from diffusion_rl.config.rewards import AestheticConfig, ClipReward, ClipScoreConfig
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic, cache_folder, sha256
from diffusion_rl.io.http import request
from diffusion_rl.models.source import loading
from diffusion_rl.models.vision import VisionModel, load_open_clip
from diffusion_rl.rewards.base import Reward

HEAD_URL = (
    "https://raw.githubusercontent.com/christophschuhmann/improved-aesthetic-predictor/main/"
    "sac%2Blogos%2Bava1-l14-linearMSE.pth"
)
HEAD_SHA256 = "21dd590f3ccdc646f0d53120778b296013b096a035a2718c9cb0d511bff0f1e0"


def _load_clip(config: ClipReward) -> VisionModel:
    if ":" in config.model and config.changed("pretrained"):
        raise InputError(f"pretrained has no effect, because {config.model} has its own weights")
    return load_open_clip(config.model, config.pretrained)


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
        x = F.normalize(embeddings.cpu())
        for weight, bias in self.layers:
            x = F.linear(x, weight.float(), bias.float())
        return x.squeeze(1)


class Aesthetic(Reward):
    def __init__(self, config: AestheticConfig) -> None:
        self.head = AestheticHead(Path(config.head) if config.head else cached_head())
        self.clip = _load_clip(config)

    def __call__(self, images: Tensor, prompts: list[str]) -> Tensor:
        return self.head(self.clip.features(images))

    def to(self, device: torch.device) -> None:
        self.clip.to(device)


class ClipScore(Reward):
    def __init__(self, config: ClipScoreConfig) -> None:
        import open_clip  # slow to import

        self.clip = _load_clip(config)
        with loading(f"the tokenizer of {config.model}"):
            self.tokenize = open_clip.get_tokenizer(config.model)

    def __call__(self, images: Tensor, prompts: list[str]) -> Tensor:
        texts = self.clip.network.encode_text(self.tokenize(prompts).to(self.clip.device))
        return F.cosine_similarity(self.clip.features(images), texts)

    def to(self, device: torch.device) -> None:
        self.clip.to(device)
