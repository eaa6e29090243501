"""Low-rank adapters, through peft."""

import warnings
from typing import Any

import peft
from peft.tuners.lora import LoraLayer

from diffusion_rl.errors import InputError

TEXT_TARGETS = ["q_proj", "k_proj", "v_proj", "out_proj"]


def lora_layers(network: Any) -> dict[str, Any]:
    return {name: layer for name, layer in network.named_modules() if isinstance(layer, LoraLayer)}


def matching_layers(network: Any, targets: list[str]) -> list[str]:
    layers = set()
    for target in targets:
        matches = [name for name, _ in network.named_modules() if f".{name}".endswith(f".{target}")]
        if not matches:
            raise InputError(f'unet.lora.targets: the model has no layer whose name ends in "{target}"')
        layers.update(matches)
    return sorted(layers)


def add_lora(network: Any, layers: list[str], rank: int, alpha: float) -> None:
    """Give the named layers frozen adapters that change nothing yet."""
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=layers, init_lora_weights="gaussian")
    try:
        with warnings.catch_warnings(action="ignore"):
            peft.inject_adapter_in_model(config, network)
    except ValueError as error:
        raise InputError(f"unet.lora.targets: {str(error)[:200]}") from None
    for layer in lora_layers(network).values():
        layer.cast_input_dtype_enabled = False  # or half-precision inputs go to fp32 only for autocast to undo it
    network.eval().requires_grad_(False)


def merge_lora(network: Any) -> None:
    """Fold the adapters into the layers that they adapt, and remove them."""
    for name, layer in lora_layers(network).items():
        layer.merge()
        network.set_submodule(name, layer.get_base_layer())
    vars(network).pop("peft_config", None)
