"""Where a model's weights live, and how the processes' gradients become one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from diffusion_rl.parallel.processes import Processes


@dataclass(frozen=True)
class Parallel(ABC):
    """A way to spread training over the processes. Trainers know nothing of it."""

    device: torch.device
    processes: Processes

    @abstractmethod
    def place(self, network: nn.Module) -> None:
        """Put a network on the device. This may replace its parameters, so look them up by name afterwards."""

    @abstractmethod
    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Turn each process's gradients into their sum over all processes."""

    @abstractmethod
    def gradient_norm(self, parameters: Sequence[nn.Parameter]) -> Tensor:
        """The norm of the whole summed gradient, which is the same in every process."""

    @abstractmethod
    def whole_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The weights as plain, whole tensors, for saving. Every process calls it."""


class Replicated(Parallel):
    """Every process holds the whole model.

    Gradients are exchanged once an update, with no wrapper around the networks, so processes may make unequal
    numbers of forward passes.
    """

    def place(self, network: nn.Module) -> None:
        network.to(self.device)
        if self.device.type == "cpu":
            # The layout that CPU convolutions work in. transformers' own `to` does not take it.
            nn.Module.to(network, memory_format=torch.channels_last)

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        if self.processes.count == 1:
            return
        exchanges: list[Any] = [dist.all_reduce(gradient, async_op=True) for gradient in _gradients(parameters)]
        for exchange in exchanges:
            exchange.wait()

    def gradient_norm(self, parameters: Sequence[nn.Parameter]) -> Tensor:
        return nn.utils.get_total_norm(_gradients(parameters))

    def whole_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.detach() for name, tensor in weights.items()}


def _gradients(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
