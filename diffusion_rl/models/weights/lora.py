"""Low-rank adapters, through peft."""

import re
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import nn

from diffusion_rl.errors import InputError

TEXT_TARGETS = ["q_proj", "k_proj", "v_proj", "out_proj"]


def lora_layers(network: Any) -> dict[str, Any]:
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, LoraLayer)}


def _adaptable_layers(network: Any) -> list[str]:
    """A layer that has an adapter counts as itself, and not as its parts."""
    adapted = lora_layers(network)
    parts = tuple(f"{name}." for name in adapted)
    plain = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return sorted([*adapted, *(name for name in plain if not name.startswith(parts))])


def matching_layers(network: Any, targets: Sequence[str]) -> list[str]:
    if targets == "all":
        return _adaptable_layers(network)
    layers = set()
    for target in targets:
        matches = [name for name, _ in network.named_modules() if f".{name}".endswith(f".{target}")]
        if not matches:
            raise InputError(f'unet.lora.targets: the model has no layer whose name ends in "{target}"')
        # One name may mean a layer in some blocks, and a list of layers in others.
        layers.update(
            [name for name in matches if not isinstance(network.get_submodule(name), nn.ModuleList)] or matches
        )
    return sorted(layers)


class LoraShape(NamedTuple):
    rank: int
    alpha: float


def lora_shapes(network: Any) -> dict[str, LoraShape]:
    return {
        name: LoraShape(layer.r["default"], layer.lora_alpha["default"]) for name, layer in lora_layers(network).items()
    }


def add_lora(network: Any, shapes: Mapping[str, LoraShape]) -> None:
    """Give the named layers frozen adapters that change nothing yet."""
    usual = statistics.mode(shapes.values())
    others = {f"^{re.escape(name)}": shape for name, shape in shapes.items() if shape != usual}
    config = peft.LoraConfig(
        r=usual.rank,
        lora_alpha=usual.alpha,
        target_modules="|".join(map(re.escape, shapes)),  # a list would match every name that ends alike
        rank_pattern={pattern: shape.rank for pattern, shape in others.items()},
        alpha_pattern={pattern: shape.alpha for pattern, shape in others.items()},
        init_lora_weights="gaussian",
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(config, network)
    except ValueError as error:
        raise InputError(f"unet.lora.targets: {str(error)[:200]}") from None
    for layer in lora_layers(network).values():
        layer.lora_A.float()  # peft gives them their layer's dtype
        layer.lora_B.float()
        layer.cast_input_dtype_enabled = False  # or half-precision inputs go to fp32 only for autocast to undo it
    network.eval().requires_grad_(False)


@torch.no_grad()
def change_alpha(network: Any, alpha: float) -> None:
    """Give every adapter this alpha, and scale its B so that it computes what it did."""
    for layer in lora_layers(network).values():
        layer.lora_B["default"].weight.mul_(layer.lora_alpha["default"] / alpha)
        layer.lora_alpha["default"] = alpha
        layer.set_scale("default", 1.0)


def merge_lora(network: Any) -> None:
    """Fold the adapters into the layers that they adapt, and remove them."""
    for name, layer in lora_layers(network).items():
        layer.float().merge()
        network.set_submodule(name, layer.get_base_layer())
    vars(network).pop("peft_config", None)
