"""The text encoders: CLIP, which can train and take new words, and the large frozen ones."""

import re
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import accelerate
import torch
from torch import Generator, Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoTokenizer,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTokenizer,
    Qwen3ForCausalLM,
    Qwen3Model,
    T5EncoderModel,
)

from diffusion_rl import redaction
from diffusion_rl.config.model import TextEncoderConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.io.hub import Repository
from diffusion_rl.io.messages import Counter
from diffusion_rl.models.source import Source
from diffusion_rl.parallel.precision import WidenedLinear, has_bf16, widen_when_used

log = redaction.logger(__name__)


_CACHE_BYTES = 8 * 2**30
_PROMPTS_A_PASS = 8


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


class EncodedText(NamedTuple):
    states: Tensor  # [B, longest, D], padded with zeros
    lengths: Tensor  # [B], on the CPU


class LanguageEncoder(ABC):
    kinds: ClassVar[tuple[Any, ...]]
    """The classes that a checkpoint may list for it."""

    def __init__(self, network: Any, tokenizer: Any, length: int) -> None:
        self.network = network
        self.tokenizer = tokenizer
        self.length = length
        self.device = torch.device("cpu")
        self._cache: OrderedDict[str, Tensor] = OrderedDict()
        self._cached_bytes = 0
        self._warned_of_length = False

    @classmethod
    def load(cls, source: Source, suffix: str = "", length: int = 512) -> Self:
        name = f"text_encoder{suffix}"
        kind = next((kind for kind in cls.kinds if kind.__name__ == source.listed(name)), cls.kinds[0])
        network = source.component(kind, name, dtype="auto")
        return cls(network, source.tokenizer(AutoTokenizer, f"tokenizer{suffix}"), length)

    @abstractmethod
    def encode(self, prompts: list[str]) -> list[Tensor]:
        """[tokens, D] for each prompt."""

    def tokenize(self, texts: list[str], length: int, padding: str = "max_length") -> Any:
        tokens = self.tokenizer(texts, padding=padding, max_length=length, truncation=True, return_tensors="pt")
        if tokens.attention_mask.sum(1).max() == length and not self._warned_of_length:
            self._warned_of_length = True
            log.warning("%s reads only the first %d tokens of a text", type(self.network).__name__, self.length)
        return tokens

    def hidden_states(self, tokens: Any, **pictures: Tensor) -> tuple[Tensor, ...]:
        """Those of every layer of a language model, without its head."""
        ids, mask = tokens.input_ids.to(self.device), tokens.attention_mask.to(self.device)
        options = {"output_hidden_states": True, "use_cache": False}
        output = self.network.base_model(input_ids=ids, attention_mask=mask, **pictures, **options)
        return output.hidden_states

    def place(self, device: torch.device, dtype: torch.dtype, offload: bool) -> None:
        """With `offload` the weights stay in CPU memory, and each layer visits the device only while it runs."""
        if dtype == torch.float16:  # which overflows
            dtype = torch.bfloat16 if has_bf16(device) else torch.float32
        if dtype == torch.float32 and device.type != "cpu":
            widen_when_used(self.network)
        for layer in self.network.modules():
            if not isinstance(layer, WidenedLinear):
                for parameter in layer.parameters(recurse=False):  # not the buffers, whose positions need fp32
                    parameter.data = parameter.data.to(dtype)
        if offload and device.type != "cpu":
            accelerate.cpu_offload(self.network, device)
        else:
            self.network.to(device)
        self.device = device
        self._cache.clear()
        self._cached_bytes = 0

    def as_read(self, prompts: Iterable[str]) -> list[str]:
        """What of the prompts decides their encodings: here their words, and not their sources."""
        return list(map(str, prompts))

    def __call__(self, prompts: list[str]) -> EncodedText:
        prompts = self.as_read(prompts)
        for batch in self._batches(prompts):
            self._remember(batch)
        states = [self._cache[prompt] for prompt in prompts]
        self._forget_the_oldest(prompts)
        lengths = torch.tensor([len(own) for own in states])
        return EncodedText(pad_sequence([own.to(self.device) for own in states], batch_first=True), lengths)

    def prefetch(self, prompts: Iterable[str]) -> None:
        """Encode as many as the cache holds. On a GPU, several prompts cost hardly more than one."""
        batches = self._batches(self.as_read(prompts))
        counter = Counter("encoding prompts", sum(map(len, batches)))
        for batch in batches:
            if self._cached_bytes >= _CACHE_BYTES:
                break
            self._remember(batch)
            counter.add(len(batch))

    def _batches(self, prompts: Iterable[str]) -> list[list[str]]:
        """The prompts that are not cached. A CPU takes each alone, so that no other affects its rounding."""
        missing = [prompt for prompt in dict.fromkeys(prompts) if prompt not in self._cache]
        return [list(batch) for batch in chunks(missing, 1 if self.device.type == "cpu" else _PROMPTS_A_PASS)]

    @torch.no_grad()
    def _remember(self, prompts: list[str]) -> None:
        with torch.autocast(self.device.type, enabled=False):
            for prompt, states in zip(prompts, self.encode(prompts), strict=True):
                self._cache[prompt] = states.to("cpu", copy=True)
                self._cached_bytes += states.nbytes

    def _forget_the_oldest(self, just_used: list[str]) -> None:
        for prompt in just_used:
            self._cache.move_to_end(prompt)
        while self._cached_bytes > _CACHE_BYTES:
            _, states = self._cache.popitem(last=False)
            self._cached_bytes -= states.nbytes


def without_padding(states: Tensor, mask: Tensor) -> list[Tensor]:
    """Each row of `states` [B, L, D] at the places that `mask` [B, L] keeps."""
    return [row[kept.nonzero().flatten().to(row.device)] for row, kept in zip(states, mask, strict=True)]


class T5Encoder(LanguageEncoder):
    kinds = (T5EncoderModel,)

    def encode(self, prompts: list[str]) -> list[Tensor]:
        ids = self.tokenize(prompts, self.length).input_ids
        return list(self.network(ids.to(self.device)).last_hidden_state)


class Qwen3Encoder(LanguageEncoder):
    kinds = (Qwen3ForCausalLM, Qwen3Model)

    def chat_tokens(self, prompts: list[str], thinking: bool) -> Any:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": thinking}
        return self.tokenize(self.tokenizer.apply_chat_template(chats, **options), self.length)
