"""What trainers see of a set of images."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from diffusion_rl.config.data import Splits
from diffusion_rl.data.buckets import Buckets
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
        """Yield this process's part of each batch from `step` on. Images with a digest in `skip` stay undecoded."""

    @abstractmethod
    def read(self, *splits: str, buckets: Buckets | None = None) -> Iterator[Example]:
        """Read the first of `splits` that is not empty, alike on every process and with no random transform.

        `buckets` replace those of training.
        """

    @abstractmethod
    def fingerprints(self) -> dict[str, str]:
        """Return a hash of each part of the data, by its name in a sentence."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


def split(items: Sequence[Item], shares: Splits | None, seed: int, unit: str) -> dict[str, list[Item]]:
    """Divide `items` into seeded train, val and test parts, each in the original order."""
    val_count = _part_size(shares.val, len(items)) if shares else 0
    test_count = _part_size(shares.test, len(items)) if shares else 0
    held_out = val_count + test_count
    if held_out >= len(items):
        raise InputError(f"data.splits: {len(items)} {unit} are too few to give each split at least one")
    order = permutation(len(items), seed, "splits")
    parts = {"val": order[:val_count], "test": order[val_count:held_out], "train": order[held_out:]}
    return {name: [items[index] for index in sorted(part)] for name, part in parts.items()}


def _part_size(share: float, total: int) -> int:
    """A part that has a share is never empty."""
    return max(1, round(share * total)) if share else 0


def first_filled(parts: Mapping[str, list[Item]], names: Sequence[str]) -> list[Item]:
    """Return the first of the named parts that is not empty."""
    return next((parts[name] for name in names if parts[name]), [])
