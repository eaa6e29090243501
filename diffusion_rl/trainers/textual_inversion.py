"""Textual inversion (Gal et al. 2022): the supervised loss over a few new word vectors."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Generator, Tensor, nn

from diffusion_rl.config.trainers import TextualInversionConfig, TokenConfig
from diffusion_rl.data.examples import Captions, Example
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import randint
from diffusion_rl.functional.rates import decay_norms, norm_decay_fraction
from diffusion_rl.models.conditioners import Augmentation
from diffusion_rl.models.text import ClipEncoder
from diffusion_rl.models.weights.delta import named_weights, token_name, trained_weights
from diffusion_rl.trainers.sft import SupervisedTrainer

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

    templates: list[str] | None

    def check_new_run(self) -> None:
        super().check_new_run()
        loaded = {placeholder for encoder in self.model.text.values() for placeholder in encoder.placeholders}
        for token in self.settings.tokens:
            unused = token.changed("initializer", "vectors")
            if token.placeholder in loaded and unused:
                raise InputError(
                    f"trainer.tokens: {token.placeholder} is already loaded, so its {unused[0]} has no effect"
                )
        prior = self.settings.prior
        if prior and not any(placeholder in prior.prompt.lower() for placeholder in self.settings.placeholders):
            raise InputError("trainer.prior has no effect, because only the new words train and its prompt has none")

    def parameters(self) -> dict[str, nn.Parameter]:
        if not (self.model.text and self.model.family.loads_tokens):
            raise InputError(f"textual_inversion does not apply to a {self.model.family.pipeline}")
        names = []
        for encoder_name, encoder in self.model.text.items():
            for token in self.settings.tokens:
                if token.placeholder not in encoder.placeholders:
                    encoder.add(token.placeholder, _initial_vectors(encoder, token))
                names.append(token_name(encoder_name, token.placeholder))
        named = named_weights(self.model)
        return {name: named[name] for name in names}

    def captions(self) -> Captions:
        return "ignored" if self.settings.templates else "optional"

    def prepare(self) -> None:
        super().prepare()
        self.vectors = list(trained_weights(self.model).values())
        templates = self.settings.templates or self._default_templates()
        self.templates = TEMPLATES[templates] if isinstance(templates, str) else templates

    def subject_prompts(self) -> tuple[str, str | None] | None:
        if len(self.settings.tokens) > 1:
            return None
        template = self.templates[0] if self.templates else "{}"
        return template.replace("{}", self.settings.placeholders[0]), None

    def _default_templates(self) -> str | None:
        """None where the data's own captions serve, which must then use every placeholder."""
        captions = self.data.captions
        if captions is None:
            examples = islice(self.data.read("train"), _CAPTIONS_SEARCHED)
            captions = [example.caption for example in examples if example.caption]
        if not any(captions) and len(self.settings.tokens) == 1:
            return "object"
        for placeholder in self.settings.placeholders:
            if not any(placeholder in caption.lower() for caption in captions):
                raise InputError(f'no caption has the placeholder "{placeholder}"; add it, or set trainer.templates')
        return None

    def captioned(self, examples: Sequence[Example], generators: Sequence[Generator]) -> Sequence[Example]:
        if self.templates is None:
            return super().captioned(examples, generators)
        captioned = []
        for example, rng in zip(examples, generators, strict=True):
            template = self.templates[randint(len(self.templates), rng)]
            captioned.append(replace(example, caption=template.replace("{}", self.settings.placeholders[0])))
        return captioned

    def augmentation(self, generators: Sequence[Generator]) -> Augmentation:
        return Augmentation(generators, self.settings.vector_dropout, self.settings.vector_shuffle)

    @torch.no_grad()
    def after_step(self, lr: float) -> None:
        super().after_step(lr)
        if decay := self.settings.norm_decay:
            fraction = norm_decay_fraction(lr, self.config.train.lr, decay.start, decay.factor)
            for vectors in self.vectors:
                vectors.copy_(decay_norms(vectors, decay.target, fraction))


def _initial_vectors(encoder: ClipEncoder, token: TokenConfig) -> Tensor:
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
