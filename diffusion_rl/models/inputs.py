"""What a batch of images is conditioned on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

# A model's encoding of its inputs. Only the model reads it; every value is batch-first.
Condition = dict[str, Tensor]


@dataclass(frozen=True)
class Inputs:
    """One row an image. Each family reads the fields that it needs."""

    prompts: list[str]
    embeddings: Tensor | None = None
    images: Tensor | None = None
    geometry: Tensor | None = None  # [B, 4]: the picture's height and width, then its crop's top and left

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, rows: Sequence[int]) -> "Inputs":
        tensors = (None if x is None else x[list(rows)] for x in (self.embeddings, self.images, self.geometry))
        return Inputs([self.prompts[row] for row in rows], *tensors)

    @staticmethod
    def joined(parts: Sequence["Inputs"]) -> "Inputs":
        columns: Any = zip(*((part.embeddings, part.images, part.geometry) for part in parts), strict=True)
        tensors = (None if column[0] is None else torch.cat(column) for column in columns)
        return Inputs([prompt for part in parts for prompt in part.prompts], *tensors)

    def dropped(self, which: Sequence[bool], prompt: str = "") -> "Inputs":
        """With those rows made unconditional, for caption dropout and for guidance alike."""
        prompts = [prompt if drop else own for own, drop in zip(self.prompts, which, strict=True)]
        if self.embeddings is None:
            return replace(self, prompts=prompts)
        kept = ~torch.tensor(which, device=self.embeddings.device)
        return replace(self, prompts=prompts, embeddings=self.embeddings * kept[:, None])


def select(condition: Condition, rows: Tensor) -> Condition:
    return {name: value[rows.to(value.device)] for name, value in condition.items()}


def concatenate(conditions: Sequence[Condition]) -> Condition:
    return {name: torch.cat([condition[name] for condition in conditions]) for name in conditions[0]}
