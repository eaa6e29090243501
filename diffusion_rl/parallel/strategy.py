"""Where a model's weights live, and how the processes' gradients become one."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors
from torch.distributed.tensor import DTensor, distribute_tensor

from diffusion_rl.parallel.processes import Processes

_BUCKET_BYTES = 2**27

PassInputs = tuple[Tensor, Tensor, dict[str, Tensor]]
Pass = Callable[[Tensor, Tensor, dict[str, Tensor]], Tensor]
"""A denoiser's forward pass, from x, t and a condition."""


@dataclass(frozen=True)
class Parallel(ABC):
    """A way to spread training over the processes. Trainers know nothing of it."""

    is_sharded: ClassVar[bool] = False

    device: torch.device
    processes: Processes

    def place(self, network: nn.Module) -> None:
        """Put a whole network on the device. This may replace its parameters, so look them up by name afterwards."""
        network.to(self.device)
        if self.device.type != "cpu":
            return
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)  # which is faster here
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.clone()  # or it could be a view of a file, or of the starting weights

    def place_block(self, block: nn.Module, dtype: torch.dtype) -> None:
        """Place a block of a denoiser that computes in `dtype`, or, after all of its blocks, the denoiser itself."""
        self.place(block)

    def in_step(self, forward: Pass, made_up: Callable[[], PassInputs]) -> Pass:
        """`forward`, in a form that a process may call whenever it likes."""
        return forward

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @property
    def is_broken(self) -> bool:
        """Whether this process has left the others in the middle of a pass, after which they cannot save together."""
        return False

    def updating(self) -> AbstractContextManager[Any]:
        """The block in which an optimiser works on the parameters."""
        return nullcontext()

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Turn each process's gradients into their sum over all processes."""
        if self.processes.count == 1:
            return
        for bucket in _take_tensors(gradients(parameters), _BUCKET_BYTES):
            flat = _flatten_dense_tensors(bucket)
            dist.all_reduce(flat)
            torch._foreach_copy_(bucket, list(_unflatten_dense_tensors(flat, bucket)))

    @abstractmethod
    def total_norm(self, tensors: Sequence[Tensor], order: float = 2.0) -> Tensor:
        """The norm of some weights or summed gradients, taken together. Every process calls it, and gets the same."""

    @abstractmethod
    def save(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        """Write the tensors, whole, as one safetensors file. Every process calls it."""

    @abstractmethod
    def whole_weights(self, weights: Mapping[str, Tensor], spare_file: Path) -> dict[str, Tensor]:
        """The weights as plain tensors on the CPU. Every process calls it, and the first one gets them."""


class Replicated(Parallel):
    """Every process holds the whole model.

    Gradients are exchanged once an update, with no wrapper around the networks, so processes may make unequal
    numbers of forward passes.
    """

    def total_norm(self, tensors: Sequence[Tensor], order: float = 2.0) -> Tensor:
        return nn.utils.get_total_norm(tensors, order)

    def save(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        if self.processes.is_main:
            save_tensors(tensors, path)

    def whole_weights(self, weights: Mapping[str, Tensor], spare_file: Path) -> dict[str, Tensor]:
        return {name: tensor.detach().cpu() for name, tensor in weights.items() if self.processes.is_main}


def gradients(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # safetensors refuses a tensor that it is given twice, as 8-bit Adam's tables are.
    uses = Counter(tensor.data_ptr() for tensor in plain.values())
    save_file({name: tensor.clone() if uses[tensor.data_ptr()] > 1 else tensor for name, tensor in plain.items()}, path)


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
