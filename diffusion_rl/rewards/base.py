"""The reward interface, and users' own rewards."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from diffusion_rl import plugins
from diffusion_rl.config.rewards import CustomRewardConfig
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import to_uint8
from diffusion_rl.models.editing import fields_of, source_images, source_picture
from diffusion_rl.models.vision import VisionModel

Scorer = TypeVar("Scorer")
_MARK = "__diffusion_rl_reward__"
_DIFFERENTIABLE = "__diffusion_rl_differentiable__"


class Reward(ABC):
    differentiable = False
    """Whether it has `with_gradient`."""
    fingerprint = ""
    """A hash of the user's pictures, if it has any."""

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


@overload
def reward(scorer: Scorer, *, differentiable: bool = False) -> Scorer: ...
@overload
def reward(*, differentiable: bool = False) -> Callable[[Scorer], Scorer]: ...
def reward(scorer: Any = None, *, differentiable: bool = False) -> Any:
    """Declare a function of (images, prompts), or a class whose instances are one, to be a reward.

    `@reward` gets images [B, 3, H, W] in [0, 1] on the CPU, and returns one number for each.
    `@reward(differentiable=True)` gets them on the device with their graph, and returns a tensor.
    A parameter named `fields` gets a list with a dict of each prompt's fields.
    One named `sources` gets the pictures that were edited, like the images.
    """
    if scorer is None:
        return partial(reward, differentiable=differentiable)
    setattr(scorer, _MARK, True)
    setattr(scorer, _DIFFERENTIABLE, differentiable)
    return scorer


def _call_parameters(found: Any) -> list[str]:
    """The parameters of the function or method that gets the images."""
    kind: Any = found if isinstance(found, type) else type(found)
    if issubclass(kind, torch.nn.Module) and kind.__call__ is torch.nn.Module.__call__:
        function = found.forward
    elif isinstance(found, type):
        function = found.__call__
    else:
        function = found
    return list(inspect.signature(function).parameters)


def _is_differentiable(found: Any) -> bool:
    if isinstance(found, partial) and not hasattr(found, _DIFFERENTIABLE):
        return _is_differentiable(found.func)
    return getattr(found, _DIFFERENTIABLE, False)


class CustomReward(Reward):
    def __init__(self, config: CustomRewardConfig) -> None:
        found: Any = plugins.find(config.type)
        # The mark keeps a config file from calling just anything. Whoever passes an object has chosen it.
        needs_mark = not config.type.startswith(plugins.IN_MEMORY)
        if needs_mark and inspect.getattr_static(found, _MARK, None) is not True:
            raise InputError(f"{config.type} is not a reward; mark it with @diffusion_rl.reward")
        is_class = isinstance(found, type)
        self.extras = {"fields", "sources"}.intersection(_call_parameters(found)) - config.options.keys()
        positional = [] if is_class else ["images", "prompts"]
        named = {} if is_class else dict.fromkeys(self.extras)
        try:
            inspect.signature(found).bind(*positional, **named, **config.options)
        except TypeError as error:
            advice = "" if is_class else "; a reward is called with (images, prompts, **options)"
            raise InputError(f"{config.type} does not fit its options: {error}{advice}") from None
        try:
            self.scorer = found(**config.options) if is_class else partial(found, **config.options)
        except Exception as error:
            raise InputError(f"{config.type} could not be made: {type(error).__name__}: {error}") from error
        self.differentiable = _is_differentiable(found)
        self.device = torch.device("cpu")
        self.move = getattr(self.scorer if is_class else found, "to", None)
        if config.offload and self.move is None:
            raise InputError(f"offload has no effect, because {config.type} has no method to(device)")

    def __call__(self, images: Tensor, prompts: list[str]) -> Tensor | Sequence[float]:
        if self.differentiable:
            images = images.to(self.device)
        return self.with_gradient(images, prompts)

    def with_gradient(self, images: Tensor, prompts: list[str]) -> Tensor:
        # Copies, so that a reward which changes its arguments does not affect the next.
        named: dict[str, Any] = {}
        if "fields" in self.extras:
            named["fields"] = [deepcopy(fields_of(prompt)) for prompt in prompts]
        if "sources" in self.extras:
            named["sources"] = source_images(prompts).to(images.device)
        return self.scorer(images.clone(), list(map(str, prompts)), **named)

    def check_prompt(self, prompt: str) -> None:
        if "sources" in self.extras:
            source_picture(prompt)

    def to(self, device: torch.device) -> None:
        self.device = device
        if self.move:
            self.move(device)
