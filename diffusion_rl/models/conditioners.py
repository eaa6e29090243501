"""Between a batch's inputs and what the denoiser reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator

from diffusion_rl.models.inputs import Condition, Inputs, concatenate, select
from diffusion_rl.models.text import ClipEncoder, LanguageEncoder

_CACHE_BYTES = 2**30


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
        self, text: dict[str, ClipEncoder] | None = None, language: dict[str, LanguageEncoder] | None = None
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


class TextConditioner(Conditioner):
    """One CLIP encoder's last hidden states. Families with other encoders replace `encode_prompts`."""

    supports_guidance = True

    def __init__(self, text: dict[str, ClipEncoder], language: dict[str, LanguageEncoder] | None = None) -> None:
        super().__init__(text, language)
        self._cache: dict[str, Condition] = {}

    @property
    def first_encoder(self) -> ClipEncoder:
        return next(iter(self.text.values()))

    def encode_prompts(self, prompts: list[str]) -> Condition:
        return {"text": self.first_encoder(prompts).last_hidden_state}

    def __call__(self, inputs: Inputs, augmentation: Augmentation | None, cache: bool) -> Condition:
        prompts = self._expanded(list(map(str, inputs.prompts)), augmentation)
        distinct = list(dict.fromkeys(prompts))
        encoded = concatenate([self._cached(prompt) for prompt in distinct]) if cache else self.encode_prompts(distinct)
        return select(encoded, torch.tensor([distinct.index(prompt) for prompt in prompts]))

    def _expanded(self, prompts: list[str], augmentation: Augmentation | None) -> list[str]:
        expand = self.first_encoder.expand
        if augmentation is None:
            return [expand(prompt) for prompt in prompts]
        return [
            expand(prompt, source, augmentation.vector_dropout, augmentation.vector_shuffle)
            for prompt, source in zip(prompts, augmentation.generators, strict=True)
        ]

    @torch.no_grad()
    def _cached(self, prompt: str) -> Condition:
        """The cache is in CPU memory. Each prompt is encoded alone, so that no other affects its rounding."""
        if prompt in self._cache:
            device = self.first_encoder.network.device
            return {name: value.to(device) for name, value in self._cache[prompt].items()}
        encoded = self.encode_prompts([prompt])
        entry_bytes = sum(value.nbytes for value in encoded.values())
        if len(self._cache) * entry_bytes < _CACHE_BYTES:
            self._cache[prompt] = {name: value.cpu() for name, value in encoded.items()}
        return encoded

    def forget_prompts(self) -> None:
        self._cache.clear()


class LanguageConditioner(Conditioner):
    """One language model's states, as `text` [B, longest, D], with their `lengths` [B] on the CPU."""

    supports_guidance = True

    def __init__(self, encoder: LanguageEncoder) -> None:
        super().__init__(language={"text_encoder": encoder})

    def __call__(self, inputs: Inputs, augmentation: Augmentation | None, cache: bool) -> Condition:
        text = self.language["text_encoder"](inputs.prompts)
        return {"text": text.states, "lengths": text.lengths}
