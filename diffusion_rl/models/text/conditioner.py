"""Conditioning on prompts."""

import torch

from diffusion_rl.models.conditioner import Augmentation, Conditioner
from diffusion_rl.models.inputs import Condition, Inputs, concatenate, select
from diffusion_rl.models.text.clip import ClipEncoder
from diffusion_rl.models.text.language import LanguageEncoder

_CACHE_BYTES = 2**30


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
        prompts = self._expanded(inputs.prompts, augmentation)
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
