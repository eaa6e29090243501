"""Prompts, and the source pictures that an editing model is told to change.

A source travels with its prompt. So whatever draws, groups or scores by prompt serves editing as it is.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import FrozenInstanceError, dataclass, field
from typing import Any, NamedTuple, Self

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl.errors import InputError
from diffusion_rl.io.images import Size


class Editing(NamedTuple):
    """How a family's stock pipeline takes a source picture."""

    resized: Callable[[Size], Size]
    """The size that it gives a source."""
    is_required: bool = True
    arguments_to_keep: Callable[[Size], list[str]] | None = None
    """The code that makes it keep a size, if any can."""


@dataclass(frozen=True)
class SourcePicture:
    digest: str
    read: Callable[[], Image] = field(compare=False)
    """Gives the picture, at the size of its result."""
    latents: Tensor | None = field(default=None, compare=False)
    """[1, C, H, W], if a cache had them."""

    @classmethod
    def of(cls, image: Image, latents: Tensor | None = None) -> "SourcePicture":
        return cls(f"{image.size} {hashlib.sha256(image.tobytes()).hexdigest()}", image.copy, latents)


class Prompt(str):
    """A prompt's text, with the other fields of its row and its source picture. It cannot be changed.

    It is a `str`, as users' trainers and rewards expect. The same words for another picture are another prompt.
    """

    fields: Mapping[str, Any]
    source: SourcePicture | None

    def __new__(cls, text: str, fields: Mapping[str, Any] | None = None, source: SourcePicture | None = None) -> Self:
        prompt = super().__new__(cls, text)
        vars(prompt).update(fields=fields or {}, source=source)
        return prompt

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and prompt_key(self) == prompt_key(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(prompt_key(self))


def with_source(prompt: str, source: SourcePicture | None) -> str:
    return Prompt(prompt, fields_of(prompt), source) if source else prompt


def source_of(prompt: str) -> SourcePicture | None:
    return prompt.source if isinstance(prompt, Prompt) else None


def fields_of(prompt: str) -> dict[str, Any]:
    """The other keys of a prompt's row. Only the prompts of a table have any."""
    return dict(prompt.fields) if isinstance(prompt, Prompt) else {}


def prompt_key(prompt: str) -> str:
    """Plain text that tells prompts apart, for a checkpoint."""
    source = source_of(prompt)
    return f"{prompt}\n{source.digest}" if source else str(prompt)


def source_picture(prompt: str) -> SourcePicture:
    source = source_of(prompt)
    if source is None:
        raise InputError(f'a source picture is needed, and the prompt "{prompt:.80}" has none; see docs/editing.md')
    return source


def source_images(prompts: Sequence[str]) -> Tensor:
    """[B, 3, H, W] in [0, 1]."""
    return torch.stack([pil_to_tensor(source_picture(prompt).read()) for prompt in prompts]) / 255
