"""A T5 text encoder with its tokenizer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, T5EncoderModel

from diffusion_rl.models.source import Source


@dataclass(frozen=True)
class T5Encoder:
    network: Any
    tokenizer: Any

    @classmethod
    def load(cls, source: Source, suffix: str) -> "T5Encoder":
        """It is loaded in the checkpoint's own dtype, because it is large and never trains."""
        network = source.component(T5EncoderModel, f"text_encoder{suffix}", dtype="auto")
        return cls(network, source.tokenizer(AutoTokenizer, f"tokenizer{suffix}"))

    def __call__(self, prompts: list[str], length: int) -> Tensor:
        """The last hidden states [B, length, D]."""
        device = self.network.device
        ids = self.tokenizer(prompts, padding="max_length", max_length=length, truncation=True).input_ids
        with torch.autocast(device.type, enabled=False):
            return self.network(torch.tensor(ids).to(device)).last_hidden_state

    def set_precision(self, dtype: torch.dtype) -> None:
        overflows = dtype == torch.float16
        self.network.to(torch.float32 if overflows else dtype)
