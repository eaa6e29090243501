"""How the processes of a run share work."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from diffusion_rl.errors import RunError
from diffusion_rl.parallel import wire
from diffusion_rl.parallel.signals import uninterrupted

Item = TypeVar("Item")

_CPU = torch.device("cpu")


class PeerError(RunError):
    """Another process failed or was stopped."""


@dataclass(frozen=True)
class Processes:
    """This process's place among those of the run. Every method but `shard` must be called by all of them."""

    rank: int = 0
    count: int = 1
    device: torch.device = _CPU
    """Where the tensors that they exchange must be."""
    before_exchange: Callable[[], None] | None = None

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
        """Every process's item, which is made of tensors and JSON values.

        Raises PeerError if one of them announces a failure instead.
        """
        if self.count == 1:
            return [item]
        with uninterrupted():
            messages = self._exchange({"item": item})
            for message in messages:
                if "failure" in message:
                    raise PeerError(message["failure"])
        return [message["item"] for message in messages]

    def from_main(self, item: Item) -> Item:
        """The first process's item."""
        return cast(Item, self.gather_objects(item if self.is_main else None)[0])

    def announce_failure(self, reason: str) -> None:
        """Meet the other processes at whichever exchange they come to next, so that all can save together."""
        if self.count > 1:
            self._exchange({"failure": reason})

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        if self.before_exchange:
            self.before_exchange()
        return wire.all_gather(message, self.device)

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
