"""How the processes of a run share work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Item = TypeVar("Item")


@dataclass(frozen=True)
class Processes:
    """This process's place among those of the run. Every process must make the same `gather` calls."""

    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def shard(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's contiguous part of `items`; parts differ in length by one at most."""
        return items[len(items) * self.rank // self.count : len(items) * (self.rank + 1) // self.count]

    def gather(self, tensor: Tensor) -> Tensor:
        """Every process's rows, in rank order, on the CPU."""
        return torch.cat(self.gather_objects(tensor.detach().cpu()))

    def gather_objects(self, item: Item) -> list[Item]:
        items: list[Any] = [item] * self.count
        if self.count > 1:
            dist.all_gather_object(items, item)
        return items

    def wait(self) -> None:
        self.gather_objects(None)


def chunks(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
