"""Keeping the passes of sharded processes in step.

Every pass through a sharded network gathers weights from all processes, so all must make the same passes. But each
process follows its own path: it has other numbers of samples, windows and previews. So before each pass or exchange
the processes tell each other what they want to do next. One wish is chosen, and those that wanted something else go
through the same motions on a made-up input, whose weight in the loss is zero.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from diffusion_rl.parallel import wire
from diffusion_rl.parallel.shards import OtherWeights
from diffusion_rl.parallel.signals import uninterrupted
from diffusion_rl.parallel.strategy import Pass, PassInputs


class Action(IntEnum):
    """The highest goes first, so that graphs are built late and none is half built at a backward pass."""

    EXCHANGE = 0
    BACKWARD = 1
    FORWARD_WITH_GRADIENT = 2
    FORWARD = 3


class Wish(NamedTuple):
    action: int
    network: int = 0
    weights: int = 0


class _Network(NamedTuple):
    forward: Pass
    made_up: Callable[[], PassInputs]


class Lockstep:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_in_a_pass = False
        self._networks: list[_Network] = []
        self._outputs: list[Tensor] = []
        """Those with a graph, since the last backward pass."""

    def add(self, forward: Pass, made_up: Callable[[], PassInputs]) -> Pass:
        self._networks.append(_Network(forward, cache(torch.no_grad()(made_up))))
        return partial(self._wish_forward, len(self._networks) - 1)

    def _wish_forward(self, network: int, x: Tensor, t: Tensor, condition: dict[str, Tensor]) -> Tensor:
        action = Action.FORWARD_WITH_GRADIENT if torch.is_grad_enabled() else Action.FORWARD
        wish = Wish(action, network, OtherWeights.wanted_number)
        with self._turn(wish):
            return self._forward(wish, (x, t, condition))

    def backward(self, loss: Tensor) -> None:
        with self._turn(Wish(Action.BACKWARD)):
            self._backward(loss)

    def before_exchange(self) -> None:
        with self._turn(Wish(Action.EXCHANGE)):
            pass

    @contextmanager
    def _turn(self, own: Wish) -> Iterator[None]:
        """Take part in the others' passes until all agree on this process's wish."""
        with uninterrupted():
            self.is_in_a_pass = True
            while (chosen := self._highest_wish(own)) != own:
                if chosen.action == Action.BACKWARD:
                    self._backward(0.0)
                else:
                    self._forward(chosen, self._networks[chosen.network].made_up())
            yield
            self.is_in_a_pass = False

    def _highest_wish(self, own: Wish) -> Wish:
        wishes = wire.all_gather_numbers(list(own), self.device)
        return Wish(*max(wishes))

    def _forward(self, wish: Wish, inputs: PassInputs) -> Tensor:
        x, t, condition = inputs
        has_gradient = wish.action == Action.FORWARD_WITH_GRADIENT
        if has_gradient:  # FSDP's backward pass depends on which inputs need a gradient, so here all of them do
            x = _needing_a_gradient(x)
            condition = {name: _needing_a_gradient(value) for name, value in condition.items()}
        with torch.set_grad_enabled(has_gradient), OtherWeights.swapped_in(wish.weights):
            output = self._networks[wish.network].forward(x, t, condition)
        if has_gradient:
            self._outputs.append(output)
        return output

    def _backward(self, loss: Tensor | float) -> None:
        """On one thread, autograd takes the graphs strictly from the last to the first, alike in every process."""
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            for output in self._outputs:
                loss = loss + 0 * output.sum()
            self._outputs.clear()
            if isinstance(loss, Tensor):
                loss.backward()


def _needing_a_gradient(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or not tensor.is_floating_point():
        return tensor
    return tensor.detach().requires_grad_()
