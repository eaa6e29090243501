"""One interface to the vision models of timm, transformers and open_clip."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from diffusion_rl.io.images import to_uint8


class VisionOutput(NamedTuple):
    features: Tensor  # [B, D]
    logits: Tensor | None = None  # [B, K], from a classifier


@dataclass
class VisionModel:
    """A frozen network with its preprocessing. `run` takes images that are already preprocessed."""

    name: str
    network: Any
    preprocess: Callable[[Tensor], Tensor]
    run: Callable[[Tensor], VisionOutput]
    labels: list[str] = field(default_factory=list)
    embed_texts: Callable[[list[str]], Tensor] | None = None
    """For CLIP and its like: embeddings [B, D] in the space of the images' features."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def __post_init__(self) -> None:
        self.network.eval().requires_grad_(False)

    def to(self, device: torch.device) -> Self:
        self.network.to(device)
        self.device = device
        return self

    def forward(self, images: Tensor) -> VisionOutput:
        """The output for 8-bit images, or with a gradient for floats in [0, 1]."""
        return self.run(self.preprocess(images.to(self.device)))

    @torch.no_grad()
    def __call__(self, images: Tensor) -> VisionOutput:
        """The fp32 output for the images as they would be saved, in 8 bits."""
        features, logits = self.forward(to_uint8(images))
        return VisionOutput(features.float(), None if logits is None else logits.float())

    def features(self, images: Tensor) -> Tensor:
        return self(images).features
