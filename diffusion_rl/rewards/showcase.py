"""The best and the worst of the pictures that were scored lately, which is how a reward is debugged."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

_REMEMBERED = 32
_SHOWN_OF_EACH_END = 4
_LONGEST_SIDE = 256


class Scored(NamedTuple):
    score: float
    prompt: str
    image: Tensor


class Showcase:
    def __init__(self) -> None:
        self._latest: deque[Scored] = deque(maxlen=_REMEMBERED)

    def add(self, images: Tensor, prompts: Sequence[str], scores: Tensor) -> None:
        zoom = min(1.0, _LONGEST_SIDE / max(images.shape[-2:]))
        small = F.interpolate(images.detach().float(), scale_factor=zoom, mode="area").cpu()
        self._latest += [own for own in map(Scored, scores.tolist(), prompts, small) if math.isfinite(own.score)]

    def extremes(self) -> list[Scored]:
        """The best first, and the worst last."""
        ranked = sorted(self._latest, key=lambda own: -own.score)
        return ranked[:_SHOWN_OF_EACH_END] + ranked[_SHOWN_OF_EACH_END:][-_SHOWN_OF_EACH_END:]
