"""The reward interface."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from diffusion_rl.io.images import to_uint8
from diffusion_rl.vision.model import VisionModel


def fields_of(prompt: str) -> dict[str, Any]:
    """The other keys of a prompt's row. Only the prompts of a JSON file have any."""
    return getattr(prompt, "fields", {})


class Reward(ABC):
    differentiable = False
    """Whether it has `with_gradient`."""

    @abstractmethod
    def __call__(self, images: Tensor, prompts: list[str]) -> Tensor | Sequence[float]:
        """One score for each of `images` [B, 3, H, W], which are in [0, 1] and on the CPU."""

    def with_gradient(self, images: Tensor, prompts: list[str]) -> Tensor:
        """[B] scores on the images' graph. The images are on the device."""
        raise NotImplementedError

    def check_prompt(self, prompt: str) -> None:
        """Raise InputError if no image could be scored against this prompt."""

    def to(self, device: torch.device) -> None:
        """Move any networks."""


class VisionReward(Reward):
    """A differentiable function of a vision model's output."""

    differentiable = True
    model: VisionModel

    @abstractmethod
    def with_gradient(self, images: Tensor, prompts: list[str]) -> Tensor: ...

    def __call__(self, images: Tensor, prompts: list[str]) -> Tensor:
        """Scores the images as they would be saved, in 8 bits."""
        return self.with_gradient(to_uint8(images), prompts)

    def to(self, device: torch.device) -> None:
        self.model.to(device)
