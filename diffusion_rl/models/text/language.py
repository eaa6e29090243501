"""Large text encoders. They never train, so each prompt is encoded once, and they need not stay on the device."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self

import accelerate
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from diffusion_rl import redaction
from diffusion_rl.functional.batching import chunks
from diffusion_rl.io.progress import Counter
from diffusion_rl.models.conditioner import Augmentation, Conditioner
from diffusion_rl.models.inputs import Condition, Inputs
from diffusion_rl.models.source import Source
from diffusion_rl.parallel.precision import has_bf16

log = redaction.logger(__name__)

_CACHE_BYTES = 8 * 2**30
_PROMPTS_A_PASS = 8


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

    def hidden_states(self, tokens: Any) -> tuple[Tensor, ...]:
        """Those of every layer of a language model, without its head."""
        ids, mask = tokens.input_ids.to(self.device), tokens.attention_mask.to(self.device)
        output = self.network.base_model(input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False)
        return output.hidden_states

    def place(self, device: torch.device, dtype: torch.dtype, offload: bool) -> None:
        """With `offload` the weights stay in CPU memory, and each layer visits the device only while it runs."""
        if dtype == torch.float16:  # which overflows
            dtype = torch.bfloat16 if has_bf16(device) else torch.float32
        for parameter in self.network.parameters():  # not the buffers, whose positions need fp32
            parameter.data = parameter.data.to(dtype)
        if offload and device.type != "cpu":
            accelerate.cpu_offload(self.network, device)
        else:
            self.network.to(device)
        self.device = device
        self._cache.clear()
        self._cached_bytes = 0

    def __call__(self, prompts: list[str]) -> EncodedText:
        for batch in self._batches(prompts):
            self._remember(batch)
        states = [self._cache[prompt] for prompt in prompts]
        self._forget_the_oldest(prompts)
        lengths = torch.tensor([len(own) for own in states])
        return EncodedText(pad_sequence([own.to(self.device) for own in states], batch_first=True), lengths)

    def prefetch(self, prompts: Iterable[str]) -> None:
        """Encode as many as the cache holds. On a GPU, several prompts cost hardly more than one."""
        batches = self._batches(prompts)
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


class LanguageConditioner(Conditioner):
    """One language model's states, as `text` [B, longest, D], with their `lengths` [B] on the CPU."""

    supports_guidance = True

    def __init__(self, encoder: LanguageEncoder) -> None:
        super().__init__(language={"text_encoder": encoder})

    def __call__(self, inputs: Inputs, augmentation: Augmentation | None, cache: bool) -> Condition:
        text = self.language["text_encoder"](inputs.prompts)
        return {"text": text.states, "lengths": text.lengths}
