"""What sets a model apart from its checkpoint, as one flat dict of tensors.

Names are `NETWORK.PARAMETER` for whole weights and adapters (`....lora_A.weight`), `tokens.ENCODER.PLACEHOLDER`
for added words, and `lora_alpha`. Checkpoints, stages and exports all hand this dict on.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from diffusion_rl.config.model import LoraConfig, UNetConfig
from diffusion_rl.errors import InputError
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.lora import TEXT_TARGETS, add_lora, lora_layers, matching_layers, merge_lora

Weights = dict[str, Tensor]
LORA_ALPHA = "lora_alpha"


def is_lora(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def is_token(name: str) -> bool:
    return name.startswith("tokens.")


def is_whole(name: str) -> bool:
    return not (is_lora(name) or is_token(name) or name == LORA_ALPHA)


def named_weights(model: DiffusionModel) -> dict[str, nn.Parameter]:
    named = {
        f"{prefix}.{name}".replace(".base_layer.", ".").replace(".default.", "."): parameter
        for prefix, network in model.networks.items()
        for name, parameter in network.named_parameters()
    }
    for prefix, encoder in model.text.items():
        named |= {f"tokens.{prefix}.{word}": x for word, x in zip(encoder.placeholders, encoder.vectors, strict=True)}
    return named


def changed_weights(model: DiffusionModel) -> Weights:
    """A copy of all that `apply_weights` needs to make this model from its checkpoint."""
    named = named_weights(model)
    weights = {name: x.detach().clone() for name, x in named.items() if name in model.changed or not is_whole(name)}
    for network in model.networks.values():
        for layer in lora_layers(network).values():
            weights[LORA_ALPHA] = torch.tensor(float(layer.lora_alpha["default"]), dtype=torch.float64)
    return weights


def lora_factors(weights: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The A matrices, by network and layer."""
    factors: dict[str, dict[str, Tensor]] = {}
    for name, tensor in weights.items():
        if name.endswith(".lora_A.weight"):
            network, _, layer = name.removesuffix(".lora_A.weight").partition(".")
            factors.setdefault(network, {})[layer] = tensor
    return factors


@torch.no_grad()
def apply_weights(model: DiffusionModel, weights: Mapping[str, Tensor]) -> None:
    """Give a freshly loaded model these weights, with the adapters and placeholders that they need."""
    for network, layers in lora_factors(weights).items():
        if network not in model.networks or not layers.keys() <= dict(model.networks[network].named_modules()).keys():
            raise InputError(f"the loaded LoRA was made for another model: this one's {network} lacks its layers")
        add_lora(model.networks[network], list(layers), len(next(iter(layers.values()))), float(weights[LORA_ALPHA]))
    for name in sorted(filter(is_token, weights)):
        _, encoder, placeholder = name.split(".", 2)
        if encoder not in model.text or not model.takes_new_tokens:
            raise InputError(f"this model cannot take the vectors of {placeholder} for a {encoder}")
        model.text[encoder].add(placeholder, weights[name])
    if len({tuple(encoder.placeholders) for encoder in model.text.values()}) > 1:
        raise InputError("this model has two text encoders, so each loaded placeholder needs vectors for both")
    named = named_weights(model)
    for name in weights.keys() - {LORA_ALPHA}:
        if name not in named or named[name].shape != weights[name].shape:
            raise InputError(f"the loaded weights were made for another model: {name} does not fit")
        named[name].copy_(weights[name])
    model.changed |= set(filter(is_whole, weights))


def merge_adapters(model: DiffusionModel) -> None:
    for name, network in model.networks.items():
        model.changed |= {f"{name}.{layer}.weight" for layer in merge_lora(network)}


def network_parameters(model: DiffusionModel, config: UNetConfig, text: bool = False) -> dict[str, nn.Parameter]:
    """The parameters that the `unet` section asks to train, with the text encoders' if `text`.

    A LoRA that the model already has goes on training; when whole weights train, it is merged in first.
    """
    mask = config.train_mask or [True] * len(model.denoiser_names)
    if len(mask) != len(model.denoiser_names):
        raise InputError(
            f"unet.train_mask has {len(mask)} entries, but the model has {len(model.denoiser_names)} UNets"
        )
    names = [name for name, trains in zip(model.denoiser_names, mask, strict=True) if trains]
    names += list(model.text) if text else []
    if config.lora:
        for name in names:
            _ensure_lora(model, name, config.lora)
    else:
        merge_adapters(model)
    return {
        name: parameter
        for name, parameter in named_weights(model).items()
        if name.partition(".")[0] in names and is_lora(name) == bool(config.lora)
    }


def _ensure_lora(model: DiffusionModel, name: str, config: LoraConfig) -> None:
    network, alpha = model.networks[name], config.alpha or config.rank
    layers = matching_layers(network, TEXT_TARGETS if name in model.text else config.targets)
    if not (existing := lora_layers(network)):
        return add_lora(network, layers, config.rank, alpha)
    first = next(iter(existing.values()))
    if (first.r["default"], first.lora_alpha["default"], sorted(existing)) != (config.rank, alpha, layers):
        raise InputError(
            f"unet.lora must match the loaded LoRA, which has rank {first.r['default']}, "
            f"alpha {first.lora_alpha['default']:g} and {len(existing)} layers"
        )


@contextmanager
def swapped(parameters: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Let `parameters` point at other `values` for a while. Nothing is copied."""
    own = [parameter.data for parameter in parameters]
    try:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data = value
        yield
    finally:
        for parameter, value in zip(parameters, own, strict=True):
            parameter.data = value
