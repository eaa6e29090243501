"""What a batch of images is conditioned on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from diffusion_rl.io.images import Size
from diffusion_rl.models.editing import source_of, with_source

# A model's encoding of its inputs. Only the model reads it; every value is batch-first.
Condition = dict[str, Tensor]


@dataclass(frozen=True)
class Inputs:
    """One row an image, and one size for the batch. Each family reads the fields that it needs."""

    prompts: list[str]
    embeddings: Tensor | None = None
    images: Tensor | None = None
    geometry: Tensor | None = None
    """[B, 4]: the original picture's height and width, then its crop's top and left."""
    size: Size | None = None
    """Default: the model's `default_size`."""

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, rows: Sequence[int]) -> "Inputs":
        return Inputs(
            [self.prompts[row] for row in rows],
            _rows(self.embeddings, rows),
            _rows(self.images, rows),
            _rows(self.geometry, rows),
            self.size,
        )

    def to(self, device: torch.device) -> "Inputs":
        tensors = {"embeddings": self.embeddings, "images": self.images, "geometry": self.geometry}
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None}
        return replace(self, **moved)

    @staticmethod
    def joined(parts: Sequence["Inputs"]) -> "Inputs":
        return Inputs(
            [prompt for part in parts for prompt in part.prompts],
            _joined([part.embeddings for part in parts]),
            _joined([part.images for part in parts]),
            _joined([part.geometry for part in parts]),
            parts[0].size,
        )

    def dropped(self, which: Sequence[bool], prompt: str = "") -> "Inputs":
        """With those rows made unconditional, for caption dropout and for guidance alike. They keep their sources."""
        rows = zip(self.prompts, which, strict=True)
        prompts = [with_source(prompt, source_of(own)) if drop else own for own, drop in rows]
        if self.embeddings is None:
            return replace(self, prompts=prompts)
        kept = ~torch.tensor(which, device=self.embeddings.device)
        return replace(self, prompts=prompts, embeddings=self.embeddings * kept[:, None])


def _rows(tensor: Tensor | None, rows: Sequence[int]) -> Tensor | None:
    return None if tensor is None else tensor[list(rows)]


def _joined(tensors: Sequence[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.cat(present) if present else None


def select(condition: Condition, rows: Tensor) -> Condition:
    return {name: value[rows.to(value.device)] for name, value in condition.items()}


def concatenate(conditions: Sequence[Condition]) -> Condition:
    return {name: _padded_together([condition[name] for condition in conditions]) for name in conditions[0]}


def _padded_together(batches: Sequence[Tensor]) -> Tensor:
    """Texts of unequal lengths get zeros at their ends."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat(list(batches))
    return pad_sequence([row for batch in batches for row in batch], batch_first=True)
