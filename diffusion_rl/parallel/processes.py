"""How the processes of a run share work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from diffusion_rl.errors import RunError
from diffusion_rl.parallel.signals import uninterrupted

Item = TypeVar("Item")


class PeerError(RunError):
    """Another process failed or was stopped."""


@dataclass(frozen=True)
class _Failure:
    reason: str


@dataclass(frozen=True)
class Processes:
    """This process's place among those of the run. Every method but `shard` must be called by all of them."""

    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's contiguous part of `items`; parts differ in length by one at most."""
        first = len(items) * self.rank // self.count
        end = len(items) * (self.rank + 1) // self.count
        return items[first:end]

    def gather(self, tensor: Tensor) -> Tensor:
        """Every process's rows, in rank order, on the CPU."""
        return torch.cat(self.gather_objects(tensor.detach().cpu()))

    def gather_objects(self, item: Item) -> list[Item]:
        """Every process's item. Raises PeerError if one of them announces a failure instead."""
        if self.count == 1:
            return [item]
        with uninterrupted():
            items = self._exchange(item)
            for found in items:
                if isinstance(found, _Failure):
                    raise PeerError(found.reason)
        return items

    def announce_failure(self, reason: str) -> None:
        """Meet the other processes at whichever exchange they come to next, so that all can save together."""
        if self.count > 1:
            self._exchange(_Failure(reason))

    def _exchange(self, item: object) -> list[Any]:
        items: list[Any] = [None] * self.count
        dist.all_gather_object(items, item)
        return items

    def sum(self, values: Mapping[str, float]) -> dict[str, float]:
        """The total of each name over the processes that have it."""
        totals: dict[str, float] = {}
        for part in self.gather_objects(dict(values)):
            for name, value in part.items():
                totals[name] = totals.get(name, 0.0) + value
        return totals

    def first(self, item: Item | None) -> Item | None:
        """The item of the lowest rank that has one."""
        return next((found for found in self.gather_objects(item) if found is not None), None)

    def wait(self) -> None:
        self.gather_objects(None)
