"""A second set of the trained weights: an EMA, or the starting model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from diffusion_rl.models.weights.delta import Weights
from diffusion_rl.parallel.shards import OtherWeights, copy_into, is_sharded, own_part


class WeightCopy:
    """Starts equal to `parameters`. With `offload` it waits in CPU memory, which suits a copy that is seldom used."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], offload: bool = False) -> None:
        self.parameters = dict(parameters)
        self.values: Weights = {name: _copy(parameter, offload) for name, parameter in parameters.items()}
        sharded = [name for name, parameter in parameters.items() if is_sharded(parameter)]
        self._shards = OtherWeights([parameters[name] for name in sharded], [self.values[name] for name in sharded])
        self._whole = {name: parameter for name, parameter in parameters.items() if not is_sharded(parameter)}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Let the model compute with this copy. No backward pass may run meanwhile."""
        own = {name: parameter.data for name, parameter in self._whole.items()}
        try:
            for name, parameter in self._whole.items():
                parameter.data = self.values[name].to(parameter.device)
            with self._shards.wanted():
                yield
        finally:
            for name, parameter in self._whole.items():
                parameter.data = own[name]

    @torch.no_grad()
    def follow(self, decay: float) -> None:
        """copy = decay copy + (1 - decay) parameters."""
        torch._foreach_lerp_(_own_parts(self.values), _own_parts(self.parameters), 1 - decay)

    @torch.no_grad()
    def attract(self, share: float) -> None:
        """parameters = copy + share (parameters - copy)."""
        torch._foreach_lerp_(_own_parts(self.parameters), _own_parts(self.values), 1 - share)

    def load(self, weights: Weights) -> None:
        for name, value in self.values.items():
            copy_into(value, weights[name])


def _copy(parameter: Tensor, offload: bool) -> Tensor:
    if offload and not is_sharded(parameter):
        return parameter.detach().to("cpu", copy=True)
    return parameter.detach().clone()


def _own_parts(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return [own_part(tensor) for tensor in tensors.values()]
