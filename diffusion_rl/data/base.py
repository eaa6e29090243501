"""What trainers see of a set of images."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from typing import Any, Literal, TypeVar

from diffusion_rl.config.data import Splits
from diffusion_rl.data.examples import Example
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import permutation

Item = TypeVar("Item")
Captions = Literal["required", "optional", "ignored"]


class ImageData(ABC):
    """An endless, seeded order of training examples, and fixed held-out ones."""

    captions: list[str] | None = None
    """Every training caption, where they are known beforehand."""

    @property
    @abstractmethod
    def epoch_samples(self) -> int: ...

    @abstractmethod
    def batches(self, step: int, batch_size: int, skip: Container[Any] = ()) -> Iterator[list[Example]]:
        """This process's part of each update's batch, from `step` on. Images with a digest in `skip` stay undecoded."""

    @abstractmethod
    def read(self, *splits: str) -> Iterator[Example]:
        """One pass over the first of `splits` that is not empty: alike on every process, with no random transform."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


def split(items: Sequence[Item], shares: Splits | None, seed: int, unit: str) -> dict[str, list[Item]]:
    """Seeded train, val and test parts, each in the original order. A part with a share is never empty."""
    counts = {name: share and max(1, round(share * len(items))) for name, share in shares or Splits(train=1.0)}
    val, test = int(counts["val"]), int(counts["test"])
    if val + test >= len(items):
        raise InputError(f"data.splits: {len(items)} {unit} are too few to give each split at least one")
    order = permutation(len(items), seed, "splits")
    parts = {"val": order[:val], "test": order[val : val + test], "train": order[val + test :]}
    return {name: [items[index] for index in sorted(part)] for name, part in parts.items()}
