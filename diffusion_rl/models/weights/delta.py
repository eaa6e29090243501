"""The weight delta: everything in which a model differs from its checkpoint, as one flat dict of tensors.

Names are `NETWORK.PARAMETER` for whole weights and adapters (`....lora_A.weight`), `tokens.ENCODER.PLACEHOLDER`
for added words, and `lora_alpha`. Checkpoints, stages and exports all hand this dict on.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffusion_rl.errors import InputError
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.lora import add_lora, lora_layers

Weights = dict[str, Tensor]
LORA_ALPHA = "lora_alpha"


class LoraFactors(NamedTuple):
    down: Tensor  # A: [rank, inputs]
    up: Tensor  # B: [outputs, rank]


def is_lora(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def is_token(name: str) -> bool:
    return name.startswith("tokens.")


def is_whole(name: str) -> bool:
    return not (is_lora(name) or is_token(name) or name == LORA_ALPHA)


def token_name(encoder: str, placeholder: str) -> str:
    return f"tokens.{encoder}.{placeholder}"


def named_weights(model: DiffusionModel) -> dict[str, nn.Parameter]:
    """Every parameter, under a name that does not depend on whether its layer has an adapter."""
    named = {}
    for network_name, network in model.networks.items():
        for name, parameter in network.named_parameters():
            plain = f"{network_name}.{name}".replace(".base_layer.", ".").replace(".default.", ".")
            named[plain] = parameter
    for encoder_name, encoder in model.text.items():
        for placeholder, vectors in zip(encoder.placeholders, encoder.vectors, strict=True):
            named[token_name(encoder_name, placeholder)] = vectors
    return named


def trained_weights(model: DiffusionModel) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in named_weights(model).items() if parameter.requires_grad}


def copy_delta(model: DiffusionModel, changed: Container[str]) -> Weights:
    """A copy of the model's adapters and added words, and of the whole weights that are named in `changed`."""
    named = named_weights(model)
    delta = {name: weight.detach().clone() for name, weight in named.items() if name in changed or not is_whole(name)}
    for network in model.networks.values():
        for layer in lora_layers(network).values():
            delta[LORA_ALPHA] = torch.tensor(float(layer.lora_alpha["default"]), dtype=torch.float64)
    return delta


def lora_factors(delta: Mapping[str, Tensor]) -> dict[str, dict[str, LoraFactors]]:
    """The adapters' factors, by network and layer."""
    factors: dict[str, dict[str, LoraFactors]] = {}
    for name, down in delta.items():
        if name.endswith(".lora_A.weight"):
            stem = name.removesuffix(".lora_A.weight")
            network, _, layer = stem.partition(".")
            factors.setdefault(network, {})[layer] = LoraFactors(down, delta[f"{stem}.lora_B.weight"])
    return factors


def lora_rank(layers: Mapping[str, LoraFactors]) -> int:
    return len(next(iter(layers.values())).down)


@torch.no_grad()
def apply_delta(model: DiffusionModel, delta: Mapping[str, Tensor]) -> None:
    """Give a freshly loaded model these weights, with the adapters and placeholders that they need."""
    _add_adapters(model, delta)
    _add_placeholders(model, delta)
    named = named_weights(model)
    for name in delta.keys() - {LORA_ALPHA}:
        if name not in named or named[name].shape != delta[name].shape:
            raise InputError(f"the loaded weights were made for another model: {name} does not fit")
        named[name].copy_(delta[name])


def _add_adapters(model: DiffusionModel, delta: Mapping[str, Tensor]) -> None:
    for name, layers in lora_factors(delta).items():
        network = model.networks.get(name)
        if network is None or not layers.keys() <= dict(network.named_modules()).keys():
            raise InputError(f"the loaded LoRA was made for another model: this one's {name} lacks its layers")
        add_lora(network, list(layers), lora_rank(layers), float(delta[LORA_ALPHA]))


def _add_placeholders(model: DiffusionModel, delta: Mapping[str, Tensor]) -> None:
    for name in sorted(filter(is_token, delta)):
        _, encoder, placeholder = name.split(".", 2)
        if encoder not in model.text or not model.family.loads_tokens:
            raise InputError(f"this model cannot take the vectors of {placeholder} for a {encoder}")
        model.text[encoder].add(placeholder, delta[name])
    vocabularies = {tuple(encoder.placeholders) for encoder in model.text.values()}
    if len(vocabularies) > 1:
        raise InputError("this model has two text encoders, so each loaded placeholder needs vectors for both")
