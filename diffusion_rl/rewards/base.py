"""The reward interface, and users' own rewards."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from diffusion_rl import plugins
from diffusion_rl.config.rewards import CustomRewardConfig
from diffusion_rl.errors import InputError

Scorer = TypeVar("Scorer")
_MARK = "__diffusion_rl_reward__"


class Reward(ABC):
    @abstractmethod
    def __call__(self, images: Tensor, prompts: list[str]) -> Tensor | Sequence[float]:
        """One score for each of `images` [B, 3, H, W], which are in [0, 1] and on the CPU."""

    def to(self, device: torch.device) -> None:
        """Move any networks."""
        return None


def reward(scorer: Scorer) -> Scorer:
    """Declare a function of (images, prompts), or a class whose instances are one, to be a reward."""
    setattr(scorer, _MARK, True)
    return scorer


class CustomReward(Reward):
    def __init__(self, config: CustomRewardConfig) -> None:
        found: Any = plugins.find(config.type)
        if inspect.getattr_static(found, _MARK, None) is not True:
            raise InputError(f"{config.type} is not a reward; mark it with @diffusion_rl.reward")
        is_class = isinstance(found, type)
        try:
            inspect.signature(found).bind(*([] if is_class else ["images", "prompts"]), **config.options)
        except TypeError as error:
            raise InputError(f"{config.type} does not fit its options: {error}") from None
        self.scorer = found(**config.options) if is_class else partial(found, **config.options)
        if config.offload and not hasattr(self.scorer, "to"):
            raise InputError(f"offload has no effect, because {config.type} has no method to(device)")

    def __call__(self, images: Tensor, prompts: list[str]) -> Tensor | Sequence[float]:
        return self.scorer(images.clone(), list(prompts))

    def to(self, device: torch.device) -> None:
        if hasattr(self.scorer, "to"):
            self.scorer.to(device)
