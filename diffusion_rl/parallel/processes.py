"""How the processes of a run share work."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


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
        items: list[Any] = [item] * self.count
        if self.count > 1:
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

    @contextmanager
    def failing_together(self, kind: type[Exception]) -> Iterator[None]:
        """If the block raises `kind` in any process, raise it in all, so that they can save together."""
        own_error = None
        try:
            yield
        except kind as error:
            own_error = error
        message = self.first(None if own_error is None else str(own_error))
        if message is not None:
            raise own_error or kind(message)

    def wait(self) -> None:
        self.gather_objects(None)
