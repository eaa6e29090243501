"""Which weights the `unet` section trains."""

from torch import nn

from diffusion_rl.config.model import LoraConfig, UNetConfig
from diffusion_rl.errors import InputError
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import is_lora, named_weights
from diffusion_rl.models.weights.lora import (
    TEXT_TARGETS,
    LoraShape,
    add_lora,
    change_alpha,
    lora_shapes,
    matching_layers,
    merge_lora,
)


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
        layers = matching_layers(network, TEXT_TARGETS if name in model.text else targets)
        add_lora(network, dict.fromkeys(layers, LoraShape(config.rank, config.alpha or config.rank)))
        return
    ranks = sorted({shape.rank for shape in loaded.values()})
    given = config.model_fields_set if name not in model.text else set()
    has_another_rank = "rank" in given and config.rank not in ranks
    has_other_targets = "targets" in given and matching_layers(network, config.targets) != sorted(loaded)
    if has_another_rank or has_other_targets:
        raise InputError(
            f"unet.lora must match the loaded LoRA, which has rank {' and '.join(map(str, ranks))} on {len(loaded)} "
            f"layers; leave out unet.lora.{'rank' if has_another_rank else 'targets'} to keep its own"
        )
    if config.alpha:
        change_alpha(network, config.alpha)
