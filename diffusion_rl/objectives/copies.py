"""A second set of the trained weights: an EMA, or the starting model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from diffusion_rl.models.weights.delta import Weights


class WeightCopy:
    """Starts equal to `parameters`. With `offload` it waits in CPU memory, which suits a copy that is seldom used."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], offload: bool = False) -> None:
        self.parameters = dict(parameters)
        self.values: Weights = {
            name: parameter.detach().to("cpu" if offload else parameter.device, copy=True)
            for name, parameter in parameters.items()
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let the model compute with this copy. No backward pass may run meanwhile."""
        own = {name: parameter.data for name, parameter in self.parameters.items()}
        try:
            for name, parameter in self.parameters.items():
                parameter.data = self.values[name].to(parameter.device)
            yield
        finally:
            for name, parameter in self.parameters.items():
                parameter.data = own[name]

    @torch.no_grad()
    def follow(self, decay: float) -> None:
        """copy = decay copy + (1 - decay) parameters."""
        torch._foreach_lerp_(list(self.values.values()), list(self.parameters.values()), 1 - decay)

    @torch.no_grad()
    def attract(self, share: float) -> None:
        """parameters = copy + share (parameters - copy)."""
        torch._foreach_lerp_(list(self.parameters.values()), list(self.values.values()), 1 - share)

    def load(self, weights: Weights) -> None:
        for name, value in self.values.items():
            value.copy_(weights[name])
