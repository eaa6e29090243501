"""How the processes of a run share work. Values travel as JSON and safetensors, so nothing is pickled."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from diffusion_rl.errors import InputError, RunError
from diffusion_rl.parallel.signals import uninterrupted
from diffusion_rl.trees import KeyPath, map_leaves

Item = TypeVar("Item")

_LENGTH_BYTES = 8
_SHORT_MESSAGE_BYTES = 2**16


class PeerError(RunError):
    """Another process failed or was stopped."""


@dataclass(frozen=True)
class Processes:
    """This process's place among those of the run. Every method but `shard` must be called by all of them."""

    rank: int = 0
    count: int = 1
    group: Any = None
    """A gloo group, so that what they exchange stays off the GPUs."""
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

    def done_by_main(self, work: Callable[[], Item]) -> Item:
        """The result of work that the first process does for all. Its InputError is raised in all."""
        if self.count == 1:
            return work()
        outcome: dict[str, Any] = {}
        if self.is_main:
            try:
                outcome["result"] = work()
            except InputError as error:
                outcome["error"] = str(error)
        outcome = self.from_main(outcome)
        if "error" in outcome:
            raise InputError(outcome["error"])
        return outcome["result"]

    def announce_failure(self, reason: str) -> None:
        """Meet the other processes at whichever exchange they come to next, so that all can save together."""
        if self.count > 1:
            self._exchange({"failure": reason})

    def _exchange(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        if self.before_exchange:
            self.before_exchange()
        return all_gather(message, self.group)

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


def all_gather(item: object, group: Any) -> list[Any]:
    """Every process's item. Short ones travel together, and long ones are broadcast, so that nothing long is padded."""
    own = torch.frombuffer(_encode(item), dtype=torch.uint8)
    lengths = [length for (length,) in all_gather_numbers([len(own)], group)]
    longest_short = max((length for length in lengths if length <= _SHORT_MESSAGE_BYTES), default=1)
    parts = _all_gather(torch.nn.functional.pad(own, (0, longest_short - len(own))), group)
    for rank, length in enumerate(lengths):
        if length > _SHORT_MESSAGE_BYTES:
            parts[rank] = own if rank == dist.get_rank() else torch.empty(length, dtype=torch.uint8)
            dist.broadcast(parts[rank], rank, group)
    return [_decode(part[:length].numpy().tobytes()) for part, length in zip(parts, lengths, strict=True)]


def all_gather_numbers(numbers: list[int], group: Any) -> list[list[int]]:
    return [part.tolist() for part in _all_gather(torch.tensor(numbers), group)]


def _all_gather(own: Tensor, group: Any) -> list[Tensor]:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own, group)
    return parts


def _encode(item: object) -> bytearray:
    tensors: dict[str, Tensor] = {}
    text = json.dumps(split(item, tensors)).encode()
    copies = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}  # none may be shared
    return bytearray(len(text).to_bytes(_LENGTH_BYTES) + text + safetensors.torch.save(copies))


def _decode(message: bytes) -> Any:
    end = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES])
    return join(json.loads(message[_LENGTH_BYTES:end]), safetensors.torch.load(message[end:]))


def split(node: Any, tensors: dict[str, Tensor]) -> Any:
    """`node` as JSON, with each tensor moved to `tensors` and {"$tensor": its key} in its place."""

    def moved(_path: KeyPath, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        key = str(len(tensors))
        tensors[key] = value
        return {"$tensor": key}

    return map_leaves(moved, node)


def join(node: Any, tensors: dict[str, Tensor]) -> Any:
    """The inverse of `split`, with lists for tuples."""
    if isinstance(node, list):
        return [join(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    if "$tensor" in node:
        return tensors[node["$tensor"]]
    return {name: join(value, tensors) for name, value in node.items()}
