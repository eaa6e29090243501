"""Between a batch's inputs and what the denoiser reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Generator

from diffusion_rl.models.inputs import Condition, Inputs

if TYPE_CHECKING:
    from diffusion_rl.models.text.clip import ClipEncoder
    from diffusion_rl.models.text.language import LanguageEncoder


@dataclass(frozen=True)
class Augmentation:
    """Random changes to a training batch's conditioning, drawn from one generator a row."""

    generators: Sequence[Generator]
    vector_dropout: float = 0.0
    """The chance that each vector of a placeholder is left out."""
    vector_shuffle: bool = False


class Conditioner:
    """The base class conditions on nothing."""

    supports_guidance = False
    embedding_dim: int | None = None
    """The length of the image embedding that it reads, if it reads one."""

    def __init__(
        self, text: "dict[str, ClipEncoder] | None" = None, language: "dict[str, LanguageEncoder] | None" = None
    ) -> None:
        self.text = text or {}
        self.language = language or {}

    def __call__(self, inputs: Inputs, augmentation: Augmentation | None, cache: bool) -> Condition:
        """Encode `inputs`, which have a size and whose tensors are on the device."""
        return {}

    def with_embeddings(self, inputs: Inputs, device: torch.device) -> Inputs:
        """`inputs` with whatever it derives from their images."""
        return inputs

    def networks(self) -> dict[str, Any]:
        return {name: encoder.network for name, encoder in self._encoders().items()}

    def tokenizers(self) -> dict[str, Any]:
        encoders = self._encoders().items()
        return {name.replace("text_encoder", "tokenizer"): encoder.tokenizer for name, encoder in encoders}

    def _encoders(self) -> dict[str, Any]:
        return {**self.text, **self.language}

    def forget_prompts(self) -> None:
        """Empty its own cache of encodings."""
