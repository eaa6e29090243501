"""The weights that train: which ones the `unet` section chooses, and copies of them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from diffusion_rl.config.model import LoraConfig, UNetConfig
from diffusion_rl.errors import InputError
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import Weights, is_lora, named_weights
from diffusion_rl.models.weights.lora import (
    TEXT_TARGETS,
    LoraShape,
    add_lora,
    change_alpha,
    lora_shapes,
    matching_layers,
    merge_lora,
)
from diffusion_rl.parallel.strategy import OtherWeights, copy_into, is_sharded, own_part


def trained_parts(model: DiffusionModel, config: UNetConfig) -> list[DiffusionModel]:
    """The models of the cascade that `train_mask` leaves in."""
    parts = model.cascade
    if config.train_mask is None:
        return parts
    if len(config.train_mask) != len(parts):
        raise InputError(f"unet.train_mask has {len(config.train_mask)} entries, but the model has {len(parts)} UNets")
    return [part for part, trains in zip(parts, config.train_mask, strict=True) if trains]


def network_parameters(model: DiffusionModel, config: UNetConfig, text: bool = False) -> dict[str, nn.Parameter]:
    """Prepare the model as the `unet` section asks, and return what trains, with the text encoders' part if `text`.

    With `unet.lora`, adapters are added, or those that the model already has go on training. Without it, any
    adapters are merged into the weights, which then train whole.
    """
    networks = [part.denoiser.name for part in trained_parts(model, config)]
    if text:
        networks += model.text
    if config.lora:
        for name in networks:
            _ensure_lora(model, name, config.lora)
    else:
        for network in model.networks.values():
            merge_lora(network)
    return {
        name: parameter
        for name, parameter in named_weights(model).items()
        if name.partition(".")[0] in networks and is_lora(name) == bool(config.lora)
    }


def _ensure_lora(model: DiffusionModel, name: str, config: LoraConfig) -> None:
    network = model.networks[name]
    loaded = lora_shapes(network)
    if not loaded:
        targets = config.targets if "targets" in config.model_fields_set else model.family.lora_targets
        layers = _target_layers(model, name, TEXT_TARGETS if name in model.text else targets)
        add_lora(network, dict.fromkeys(layers, LoraShape(config.rank, config.alpha or config.rank)))
        return
    ranks = sorted({shape.rank for shape in loaded.values()})
    given = config.model_fields_set if name not in model.text else set()
    has_another_rank = "rank" in given and config.rank not in ranks
    has_other_targets = "targets" in given and not (
        set(_target_layers(model, name, config.targets))
        <= loaded.keys()
        <= set(matching_layers(network, config.targets))
    )
    if has_another_rank or has_other_targets:
        raise InputError(
            f"unet.lora must match the loaded LoRA, which has rank {' and '.join(map(str, ranks))} on {len(loaded)} "
            f"layers; leave out unet.lora.{'rank' if has_another_rank else 'targets'} to keep its own"
        )
    if config.alpha:
        change_alpha(network, config.alpha)


def _target_layers(model: DiffusionModel, name: str, targets: Sequence[str]) -> list[str]:
    left_out = tuple(model.family.unadapted) if targets == "all" else ()
    return [layer for layer in matching_layers(model.networks[name], targets) if not layer.startswith(left_out)]


class WeightCopy:
    """A second set of values for `parameters`, such as an EMA or the starting weights.

    It starts equal to `values`, or else to the parameters. With `offload` it waits in CPU memory.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], offload: bool = False, values: Mapping[str, Tensor] | None = None
    ) -> None:
        self.parameters = dict(parameters)
        self.values: Weights = {name: _copy((values or parameters)[name], offload) for name in parameters}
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

    def follow(self, decay: float) -> None:
        """copy = decay copy + (1 - decay) parameters."""
        self.shrink_towards(self.parameters, decay)

    @torch.no_grad()
    def shrink_towards(self, target: Mapping[str, Tensor], share: float) -> None:
        """copy = target + share (copy - target)."""
        targets = [own_part(target[name]) for name in self.values]
        torch._foreach_lerp_(_own_parts(self.values), targets, 1 - share)

    @torch.no_grad()
    def write_to_parameters(self) -> None:
        torch._foreach_copy_(_own_parts(self.parameters), _own_parts(self.values))

    def load(self, weights: Weights) -> None:
        for name, value in self.values.items():
            copy_into(value, weights[name])


def _copy(parameter: Tensor, offload: bool) -> Tensor:
    if offload and not is_sharded(parameter):
        return parameter.detach().to("cpu", copy=True)
    return parameter.detach().clone()


def _own_parts(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    return [own_part(tensor) for tensor in tensors.values()]
