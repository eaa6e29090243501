"""Tensors of which each process may hold only a part."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def own_part(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


@torch.no_grad()
def copy_into(target: Tensor, whole: Tensor) -> Tensor:
    """Each process takes its own part of `whole`, with no exchange."""
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
    return target.copy_(whole)


class OtherWeights:
    """Other values for some sharded parameters. All processes make these in one order, and so number them alike.

    A pass gathers every process's shards, so a process cannot change its own alone. It says which weights it wants,
    and all processes swap those in for each of its passes.
    """

    wanted_number: ClassVar[int] = 0
    """Which of them this process wants. The model's own weights are number 0."""
    _numbers: ClassVar[Iterator[int]] = count(1)
    _by_number: ClassVar["WeakValueDictionary[int, OtherWeights]"] = WeakValueDictionary()

    def __init__(self, parameters: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        self.pairs = list(zip(parameters, values, strict=True))
        self.number = next(self._numbers) if self.pairs else 0
        self._by_number[self.number] = self

    @contextmanager
    def wanted(self) -> Iterator[None]:
        before = OtherWeights.wanted_number
        OtherWeights.wanted_number = self.number or before
        try:
            yield
        finally:
            OtherWeights.wanted_number = before

    @classmethod
    @contextmanager
    def swapped_in(cls, number: int) -> Iterator[None]:
        pairs = cls._by_number[number].pairs if number else []
        _swap(pairs)
        yield
        _swap(pairs)


@torch.no_grad()
def _swap(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """In place, because FSDP keeps its own views of the parameters."""
    for parameter, value in pairs:
        first, second = own_part(parameter), own_part(value)
        kept = first.clone()
        first.copy_(second)
        second.copy_(kept)
