"""The weight delta: everything in which a model differs from its checkpoint, as one flat dict of tensors.

Names are `NETWORK.PARAMETER` for whole weights and adapters (`....lora_A.weight`), `tokens.ENCODER.PLACEHOLDER`
for added words, `lora_alpha`, and `NETWORK.LAYER.lora_alpha` for an adapter whose alpha is another. Checkpoints,
stages and exports all hand this dict on.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import filterfalse
from typing import NamedTuple

import torch
from torch import Tensor, nn

from diffusion_rl import limits
from diffusion_rl.errors import InputError
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.lora import LoraShape, add_lora, lora_shapes

Weights = dict[str, Tensor]
LORA_ALPHA = "lora_alpha"
DeltaSource = Callable[[DiffusionModel], Weights]
"""Gives a weight delta for a freshly loaded model, whose names an export's file needs in order to be read."""


class LoraFactors(NamedTuple):
    down: Tensor  # A: [rank, inputs]
    up: Tensor  # B: [outputs, rank]
    alpha: float

    @property
    def rank(self) -> int:
        return len(self.down)


def is_lora(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def is_token(name: str) -> bool:
    return name.startswith("tokens.")


def is_alpha(name: str) -> bool:
    return name.rpartition(".")[2] == LORA_ALPHA and not is_token(name)


def is_whole(name: str) -> bool:
    return not (is_lora(name) or is_token(name) or is_alpha(name))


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


def present_delta(model: DiffusionModel, changed: Container[str]) -> Weights:
    """The model's adapters and added words, and its whole weights that are in `changed`. Placing it leaves them be."""
    named = named_weights(model)
    delta = {name: weight.detach() for name, weight in named.items() if name in changed or not is_whole(name)}
    alphas = {
        f"{name}.{layer}": shape.alpha
        for name, network in model.networks.items()
        for layer, shape in lora_shapes(network).items()
    }
    return delta | alpha_entries(alphas)


def alpha_entries(alphas: Mapping[str, float]) -> Weights:
    """How a delta holds each `NETWORK.LAYER`'s alpha: the usual one once, and then the others."""
    if not alphas:
        return {}
    usual = statistics.mode(alphas.values())
    entries = {LORA_ALPHA: usual} | {f"{stem}.{LORA_ALPHA}": own for stem, own in alphas.items() if own != usual}
    return {name: torch.tensor(float(alpha), dtype=torch.float64) for name, alpha in entries.items()}


def lora_factors(delta: Mapping[str, Tensor]) -> dict[str, dict[str, LoraFactors]]:
    """The adapters' factors, by network and layer."""
    factors: dict[str, dict[str, LoraFactors]] = {}
    for name, down in delta.items():
        if name.endswith(".lora_A.weight"):
            stem = name.removesuffix(".lora_A.weight")
            network, _, layer = stem.partition(".")
            alpha = float(delta.get(f"{stem}.{LORA_ALPHA}", delta[LORA_ALPHA]))
            factors.setdefault(network, {})[layer] = LoraFactors(down, delta[f"{stem}.lora_B.weight"], alpha)
    return factors


def with_alphas_folded_in(delta: Weights) -> Weights:
    """The same delta with each B multiplied by its alpha / rank, and each alpha equal to its rank."""
    stems = {f"{name}.{layer}": own for name, layers in lora_factors(delta).items() for layer, own in layers.items()}
    ups = {f"{stem}.lora_B.weight": own.up * (own.alpha / own.rank) for stem, own in stems.items()}
    others = {name: weight for name, weight in delta.items() if not is_alpha(name)}
    return others | ups | alpha_entries({stem: own.rank for stem, own in stems.items()})


def lora_rank(layers: Mapping[str, LoraFactors]) -> int:
    """The rank that most of the layers have."""
    return statistics.mode(factors.rank for factors in layers.values())


def describe_lora(layers: Mapping[str, LoraFactors]) -> str:
    shapes = Counter((factors.rank, factors.alpha) for factors in layers.values())
    return "; ".join(f"{count} layers of rank {rank} and alpha {alpha:g}" for (rank, alpha), count in shapes.items())


@torch.no_grad()
def merge_into(model: DiffusionModel, lora: Mapping[str, Tensor], scale: float) -> None:
    """weight += scale (alpha / rank) B A, in each layer of a model that has no adapters."""
    for network, layers in lora_factors(lora).items():
        for layer, factors in layers.items():
            weight = model.networks[network].get_submodule(layer).weight
            product = factors.up.flatten(1) @ factors.down.flatten(1)
            merged = weight + scale * factors.alpha / factors.rank * product.view_as(weight)
            weight.data = merged.to(weight.dtype)


@torch.no_grad()
def apply_delta(model: DiffusionModel, delta: Mapping[str, Tensor]) -> None:
    """Give a freshly loaded model these weights, with the adapters and placeholders that they need.

    Whole weights are not copied, because they may be mapped from a file that is larger than memory.
    """
    _add_adapters(model, delta)
    _add_placeholders(model, delta)
    named = named_weights(model)
    for name in filterfalse(is_alpha, delta):
        if name not in named or named[name].shape != delta[name].shape:
            raise InputError(f"the loaded weights were made for another model: {name} does not fit")
        named[name].data = delta[name].to("cpu", torch.float32, copy=not is_whole(name))


def _add_adapters(model: DiffusionModel, delta: Mapping[str, Tensor]) -> None:
    for name, layers in lora_factors(delta).items():
        network = model.networks.get(name)
        if network is None or not layers.keys() <= dict(network.named_modules()).keys():
            raise InputError(f"the loaded LoRA was made for another model: this one's {name} lacks its layers")
        add_lora(network, {layer: LoraShape(factors.rank, factors.alpha) for layer, factors in layers.items()})


def _add_placeholders(model: DiffusionModel, delta: Mapping[str, Tensor]) -> None:
    for name in sorted(filter(is_token, delta)):
        _, encoder, placeholder = name.split(".", 2)
        if encoder not in model.text or not model.family.loads_tokens:
            raise InputError(f"this model cannot take the vectors of {placeholder} for a {encoder}")
        model.text[encoder].add(placeholder, delta[name])
    vocabularies = {tuple(encoder.placeholders) for encoder in model.text.values()}
    if len(vocabularies) > 1:
        raise InputError("this model has two text encoders, so each loaded placeholder needs vectors for both")


def blend(base: Mapping[str, Tensor], start: Weights, trained: Weights, scale: float) -> Weights:
    """What to put over `start` in place of `trained`, so that each weight is start + scale (trained - start).

    `base` holds the checkpoint's weights, which those that `start` lacks began with.
    """
    if not abs(scale) <= limits.SCALE:
        raise InputError(f"--scale {scale:g}: must be from -{limits.SCALE} to {limits.SCALE}")
    if scale == 1:
        return trained
    blended = {}
    for name, weight in trained.items():
        if not is_lora(name):
            first = start[name] if name in start else base[name].detach()
            blended[name] = torch.lerp(first.to(weight), weight, scale)
    if any(map(is_lora, trained)):
        blended |= _blend_lora(start, start | trained, scale)
    return blended


def _blend_lora(start: Weights, end: Weights, scale: float) -> Weights:
    """A LoRA adds (alpha / rank) B A, and it is these products that are blended, not their factors."""
    ups = [name for name in start if name.endswith(".lora_B.weight")]
    downs = [name for name in start if name.endswith(".lora_A.weight")]
    if scale == 0:
        return {name: start[name] for name in (*ups, *downs)}
    if not any(start[name].any() for name in ups):  # a new LoRA's product is zero
        return {name: end[name] for name in downs} | {name: scale * end[name] for name in ups}

    # (1 - s) B0 A0 + s B1 A1 = [(1 - s) B0, s B1] [A0; A1]. The rank doubles, so alpha must too.
    blended = {name: torch.cat([start[name], end[name]], dim=0) for name in downs}
    blended |= {name: torch.cat([(1 - scale) * start[name], scale * end[name]], dim=1) for name in ups}
    return blended | {name: 2 * alpha for name, alpha in start.items() if is_alpha(name)}


def summed_loras(loras: Sequence[Weights], scales: Sequence[float]) -> Weights:
    """sum s (alpha / rank) B A = [s1 (alpha1 / rank1) B1, ...] [A1; ...], whose alpha is its rank.

    Raises ValueError with the name of a layer whose shapes differ.
    """
    parts: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for lora, scale in zip(loras, scales, strict=True):
        for network, layers in lora_factors(lora).items():
            for layer, own in layers.items():
                up = scale * own.alpha / own.rank * own.up
                parts.setdefault(f"{network}.{layer}", []).append((own.down, up))
    summed = {}
    for stem, factors in parts.items():
        # Tools differ in whether a projection is a 1 x 1 convolution.
        if len({(down[0].numel(), len(up)) for down, up in factors}) > 1:
            raise ValueError(stem)
        first_down, first_up = factors[0]
        downs = torch.cat([down.flatten(1) for down, _ in factors])
        ups = torch.cat([up.flatten(1) for _, up in factors], dim=1)
        summed[f"{stem}.lora_A.weight"] = downs.view(-1, *first_down.shape[1:])
        summed[f"{stem}.lora_B.weight"] = ups.view(*ups.shape, *first_up.shape[2:])
    return summed | alpha_entries({stem: len(summed[f"{stem}.lora_A.weight"]) for stem in parts})
