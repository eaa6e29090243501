"""A CLIP text encoder with its tokenizer and any placeholders added to them."""

import re
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Generator, Tensor, nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from diffusion_rl import redaction
from diffusion_rl.config.model import TextEncoderConfig
from diffusion_rl.errors import InputError
from diffusion_rl.io.hub import Repository
from diffusion_rl.models.source import Source

log = redaction.logger(__name__)


class ClipEncoder:
    """New vectors live in a table of their own, so the vocabulary's rows are never touched."""

    def __init__(self, network: Any, tokenizer: Any) -> None:
        self.network = network
        self.tokenizer = tokenizer
        self.placeholders: list[str] = []
        self.vectors = nn.ParameterList()
        self._first_new_id = len(tokenizer)
        self._warned_of_length = False
        self._embed = network.get_input_embeddings().forward
        for module in network.modules():
            # Old configs pool at the largest id, which a placeholder would be, instead of at the end of the text.
            if getattr(module, "eos_token_id", None) == 2:
                module.eos_token_id = tokenizer.eos_token_id

    @classmethod
    def load(cls, source: Source, suffix: str = "", kind: Any = CLIPTextModel) -> "ClipEncoder":
        network = source.component(kind, f"text_encoder{suffix}")
        if getattr(network.config, "use_attention_mask", False):
            raise InputError(f"the text encoder of {source.name} sets use_attention_mask, which is not supported")
        return cls(network, source.tokenizer(CLIPTokenizer, f"tokenizer{suffix}"))

    @classmethod
    def build(cls, config: TextEncoderConfig) -> "ClipEncoder":
        if config.pretrained:
            repository = Repository(config.pretrained)
            return cls(repository.network(CLIPTextModel), repository.tokenizer(CLIPTokenizer))
        tokenizer = clip_tokenizer(config.max_tokens)
        shape = CLIPTextConfig(
            hidden_size=config.width,
            intermediate_size=2 * config.width,
            num_hidden_layers=config.layers,
            num_attention_heads=4 if config.width >= 64 else 2,
            max_position_embeddings=config.max_tokens,
        )
        return cls(CLIPTextModel(shape).eval().requires_grad_(False), tokenizer)

    @property
    def is_trained(self) -> bool:
        return any(weight.requires_grad for weight in (*self.network.parameters(), *self.vectors))

    def __call__(self, prompts: list[str], **options: Any) -> Any:
        """Run the network on prompts whose placeholders are already expanded."""
        length = min(self.tokenizer.model_max_length, self.network.config.max_position_embeddings)
        tokens = self.tokenizer(prompts, padding="max_length", max_length=length, truncation=True)
        for prompt, mask in zip(prompts, tokens.attention_mask, strict=True):
            if mask[-1] and not self._warned_of_length:
                self._warned_of_length = True
                log.warning("CLIP reads only the first %d tokens of texts such as %r", length, prompt[:100])
        return self.network(torch.tensor(tokens.input_ids).to(self.network.device), **options)

    def word_vectors(self, words: str) -> Tensor:
        """[tokens, D]: the vocabulary's vectors for `words`."""
        ids = self.tokenizer(words, add_special_tokens=False).input_ids
        if not ids or max(ids) >= self._first_new_id:
            raise InputError(f'the initializer "{words}" must be made of ordinary words')
        return self._embed(torch.tensor(ids)).detach()

    def is_word(self, text: str) -> bool:
        return len(self.tokenizer.tokenize(text)) == 1 or text in self.tokenizer.get_vocab()

    def add(self, placeholder: str, vectors: Tensor) -> None:
        """Add a word of `vectors` [n, D], as the tokens `word`, `word_1`... that diffusers makes of it."""
        width = self.network.config.hidden_size
        if vectors.shape[1] != width:
            raise InputError(f"the vectors of {placeholder} have {vectors.shape[1]} numbers, and this model's {width}")
        if self.is_word(placeholder):
            raise InputError(f'the placeholder "{placeholder}" is already a word; use one like "<{placeholder}>"')
        for other in self.placeholders:
            if other in placeholder or placeholder in other:
                raise InputError(f'the placeholders "{placeholder}" and "{other}" clash: one contains the other')
        self.tokenizer.add_tokens(_token_names(placeholder, len(vectors)))
        self.placeholders.append(placeholder)
        self.vectors.append(nn.Parameter(vectors.float().clone(), requires_grad=False))
        self.network.get_input_embeddings().forward = self._embed_with_new_tokens

    def _embed_with_new_tokens(self, ids: Tensor) -> Tensor:
        is_new = ids >= self._first_new_id
        ordinary = self._embed(ids.masked_fill(is_new, 0)) * ~is_new[..., None]
        # A product, not a look-up, whose gradient would be summed in no fixed order.
        table = torch.cat(list(self.vectors))
        one_hot = (ids - self._first_new_id)[..., None] == torch.arange(len(table), device=ids.device)
        return ordinary + (one_hot[..., None] * table).sum(-2)

    def expand(self, prompt: str, source: Generator | None = None, dropout: float = 0.0, shuffle: bool = False) -> str:
        """Spell each placeholder as its tokens, which in training may be dropped or shuffled by draws from `source`."""
        for placeholder, vectors in zip(self.placeholders, self.vectors, strict=True):
            names = _token_names(placeholder, len(vectors))
            if dropout:
                draws = torch.rand(len(names), generator=source)
                kept = (draws >= dropout) | (draws == draws.max())
                names = [name for name, keep in zip(names, kept, strict=True) if keep]
            if shuffle:
                names = [names[index] for index in torch.randperm(len(names), generator=source)]
            prompt = " ".join(names).join(_text_around(placeholder, prompt))
        return prompt


def _text_around(placeholder: str, prompt: str) -> list[str]:
    """The pieces of `prompt` between the occurrences of `placeholder`, none of which may lie inside a word."""
    name = re.escape(placeholder)
    pieces = re.split(f"<{name}>|{name}", prompt, flags=re.IGNORECASE)  # a file's name may be put in brackets
    for before, after in pairwise(pieces):
        joins_left = before[-1:].isalpha() and placeholder[0].isalpha()
        joins_right = placeholder[-1].isalpha() and after[:1].isalpha()
        if joins_left or joins_right:
            raise InputError(f'the placeholder "{placeholder}" is inside a word of "{prompt}"; put it in <>')
    return pieces


def _token_names(placeholder: str, count: int) -> list[str]:
    return [placeholder, *(f"{placeholder}_{index}" for index in range(1, count))]


def clip_tokenizer(max_tokens: int) -> Any:
    """CLIP's real tokenizer."""
    vocabulary, merges = _clip_vocabulary()
    return CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=max_tokens)


@cache
def _clip_vocabulary() -> tuple[dict[str, int], list[Any]]:
    """The one that ships with open_clip, and its merges."""
    from open_clip.tokenizer import SimpleTokenizer  # slow to import, and seldom needed

    source = SimpleTokenizer()
    renamed = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    return {renamed.get(token, token): index for token, index in source.encoder.items()}, list(source.bpe_ranks)
