"""Textual inversion (Gal et al. 2022): the supervised loss over a few new word vectors."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Generator, Tensor, nn

from diffusion_rl.config.trainer import TextualInversionConfig, TokenConfig
from diffusion_rl.data.examples import Example
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import randint
from diffusion_rl.functional.rates import decay_norms, norm_decay_fraction
from diffusion_rl.models.text import TextEncoder
from diffusion_rl.models.weights import named_weights
from diffusion_rl.trainers.supervised import SupervisedTrainer

TEMPLATES = {
    "object": [
        f"{view} of {article} {{}}"
        for view in ("a photo", "a close-up photo", "a cropped photo", "a bright photo", "a good photo", "a rendering")
        for article in ("a", "the", "my")
    ],
    "style": [
        f"{article} {work} in the style of {{}}"
        for work in ("painting", "picture", "rendering", "drawing")
        for article in ("a", "a small", "a large", "a close-up")
    ],
}
_CAPTIONS_SEARCHED = 1000


class TextualInversionTrainer(SupervisedTrainer):
    Settings = TextualInversionConfig
    settings: TextualInversionConfig

    def parameters(self) -> dict[str, nn.Parameter]:
        if not (self.model.text and self.model.takes_new_tokens):
            raise InputError(f"textual_inversion does not apply to a {self.model.pipeline_name()}")
        for encoder in self.model.text.values():
            encoder.shuffle_vectors, encoder.vector_dropout = self.settings.vector_shuffle, self.settings.vector_dropout
            for token in self.settings.tokens:
                _add_token(encoder, token)
        names = [f"tokens.{name}.{token.placeholder}" for name in self.model.text for token in self.settings.tokens]
        self.vectors = {name: named_weights(self.model)[name] for name in names}
        return self.vectors

    def needs_captions(self) -> str:
        return "ignored" if self.settings.templates else "optional"

    def prepare(self) -> None:
        super().prepare()
        templates, placeholders = self.settings.templates, [token.placeholder for token in self.settings.tokens]
        captions = self.data.captions
        if captions is None:
            captions = [x.caption for x in islice(self.data.read("train"), _CAPTIONS_SEARCHED) if x.caption]
        if templates is None and not any(captions) and len(placeholders) == 1:
            templates = "object"
        self.templates = TEMPLATES[templates] if isinstance(templates, str) else templates
        for placeholder in [] if self.templates else placeholders:
            if not any(placeholder in caption.lower() for caption in captions):
                raise InputError(f'no caption has the placeholder "{placeholder}"; add it, or set trainer.templates')

    def captioned(self, examples: Sequence[Example], generators: Sequence[Generator]) -> Sequence[Example]:
        if not (templates := self.templates):
            return examples
        captions = (templates[randint(len(templates), source)] for source in generators)
        placeholder = self.settings.tokens[0].placeholder
        return [replace(x, caption=text.replace("{}", placeholder)) for x, text in zip(examples, captions, strict=True)]

    @torch.no_grad()
    def after_step(self, lr: float) -> None:
        super().after_step(lr)
        if decay := self.settings.norm_decay:
            fraction = norm_decay_fraction(lr, self.config.train.lr, decay.start, decay.factor)
            for vectors in self.vectors.values():
                vectors.copy_(decay_norms(vectors, decay.target, fraction))


def _add_token(encoder: TextEncoder, token: TokenConfig) -> None:
    if token.placeholder not in encoder.placeholders:
        encoder.add(token.placeholder, _initial_vectors(encoder, token))
    elif unused := token.changed("initializer", "vectors"):
        # A resumed run loads the very vectors that these settings once gave.
        loaded = encoder.vectors[encoder.placeholders.index(token.placeholder)]
        initial = _initial_vectors(encoder, token) if token.initializer else None
        if initial is None or initial.shape != loaded.shape or not torch.allclose(initial, loaded, atol=1e-6):
            raise InputError(f"trainer.tokens: {token.placeholder} is already loaded, so its {unused[0]} has no effect")


def _initial_vectors(encoder: TextEncoder, token: TokenConfig) -> Tensor:
    """With more vectors than words the words repeat; with fewer, neighbours are averaged."""
    if token.initializer is None:
        raise InputError(f"trainer.tokens: {token.placeholder} is new, so it needs an initializer")
    words = encoder.word_vectors(token.initializer)
    count = token.vectors or len(words)
    if count > encoder.tokenizer.model_max_length - 2:
        raise InputError(f"trainer.tokens: the {count} vectors of {token.placeholder} do not fit in a prompt")
    if count < len(words):
        return torch.stack([part.mean(0) for part in words.tensor_split(count)])
    return words[torch.arange(count) % len(words)]
