"""Batches: splitting work into them, and giving each row its own number."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

Item = TypeVar("Item")


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    """`items` in runs of `size`; the last may be shorter."""
    return [items[start : start + size] for start in range(0, len(items), size)]


def per_row(values: Tensor, like: Tensor) -> Tensor:
    """`values` [B], shaped to multiply the rows of `like` [B, ...]."""
    return values.view(-1, *[1] * (like.ndim - 1))
