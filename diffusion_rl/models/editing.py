"""Source pictures, which an editing model is told to change.

A source travels with its prompt. So whatever draws, groups or scores by prompt serves editing as it is.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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


class Instruction(str):
    """A prompt with its source picture. The same words for another picture are another prompt."""

    source: SourcePicture
    fields: dict[str, Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and prompt_key(self) == prompt_key(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(prompt_key(self))


def with_source(text: str, source: SourcePicture | None) -> str:
    if source is None:
        return text
    instruction = Instruction(text)
    instruction.source = source
    instruction.fields = getattr(text, "fields", {})
    return instruction


def source_of(prompt: str) -> SourcePicture | None:
    return prompt.source if isinstance(prompt, Instruction) else None


def prompt_key(prompt: str) -> str:
    """Plain text that tells prompts apart, for a checkpoint."""
    return f"{prompt}\n{prompt.source.digest}" if isinstance(prompt, Instruction) else prompt


def source_picture(prompt: str) -> SourcePicture:
    source = source_of(prompt)
    if source is None:
        raise InputError(f'a source picture is needed, and the prompt "{prompt:.80}" has none; see docs/editing.md')
    return source


def source_images(prompts: Sequence[str]) -> Tensor:
    """[B, 3, H, W] in [0, 1]."""
    return torch.stack([pil_to_tensor(source_picture(prompt).read()) for prompt in prompts]) / 255
