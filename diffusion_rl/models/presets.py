"""The settings that suit each family and card, for the commands that take no config. No weights are read."""

from typing import Any, Literal, NamedTuple

import accelerate
import diffusers
import torch

from diffusion_rl import redaction
from diffusion_rl.config.parsing import read_json
from diffusion_rl.config.stage import merge
from diffusion_rl.config.starters import starter_file
from diffusion_rl.errors import InputError
from diffusion_rl.models.loading import supported_pipeline
from diffusion_rl.models.placement import check_can_quantize
from diffusion_rl.models.source import Source
from diffusion_rl.parallel.launch import memory_of

log = redaction.logger(__name__)

Purpose = Literal["steer", "teach"]


class _Preset(NamedTuple):
    """The starters whose LoRA, batches and rate each command takes."""

    steer: str
    teach: str | None
    steered_size: int | None = None
    """A large flow draws at a quarter of its pixels while a person waits."""


_BY_PIPELINE = {
    "StableDiffusionPipeline": _Preset("critic_sd15", "sft_lora"),
    "LatentConsistencyModelPipeline": _Preset("critic_sd15", "sft_lora"),
    "StableDiffusionXLPipeline": _Preset("critic_sdxl", "sft_sdxl"),
    "StableDiffusion3Pipeline": _Preset("critic_klein", "sft_klein", 512),
    "FluxPipeline": _Preset("critic_klein", "sft_flux", 512),
    "Flux2KleinPipeline": _Preset("critic_klein", "sft_klein", 512),
    "ZImagePipeline": _Preset("critic_klein", "sft_z_image", 512),
    "QwenImagePipeline": _Preset("critic_klein", "sft_qwen_image", 512),
    **dict.fromkeys(["DDPMPipeline", "DDIMPipeline", "PixelModel", "TextPixelModel"], _Preset("demo_critic", None)),
}
_TAKEN = {
    "unet": ("lora", "gradient_checkpointing"),
    "sample": ("sampler", "steps", "batch_size", "previews"),
    "trainer": ("sample", "timestep_shift"),
    "watch": ("seeds",),
    "train": ("lr", "batch_size", "micro_batch_size"),
}
# A denoiser that a CPU can train.
_SMALL_WEIGHTS = 25_000_000
_SMALL = {
    "steer": {
        "unet": {"lora": {"rank": 4, "targets": "all"}},
        "sample": {"steps": 20, "batch_size": 16},
        "trainer": {"sample": {"steps": 8}},
        "train": {"micro_batch_size": 32},
    },
    "teach": {
        "unet": {"lora": {"rank": 16, "targets": "all"}},
        "sample": {"steps": 20, "batch_size": 16},
        "trainer": {"subject": {"as_drawn": True, "anchor_weight": 2.0}},
        "train": {"lr": 4e-3, "lr_schedule": "cosine"},
    },
}
_SMALL_FLOW_SIZE = 64

_BYTES_A_WEIGHT = {None: 2.0, "fp8": 1.0, "int8": 1.0, "nf4": 0.52}
# The driver takes 2 GiB. By benchmarks/gpu_memory.py, the VAE, the LoRA and the activations take up to 2.7 more.
_OTHER_BYTES = 4.7 * 2**30


def preset(source: Source, purpose: Purpose, device: torch.device) -> dict[str, Any]:
    """Sections of a config. Guidance is left out, so it is the family's own."""
    pipeline = supported_pipeline(source)
    if pipeline not in _BY_PIPELINE:
        starter = (
            "decoder" if pipeline == "Cascade" else {"steer": "critic_klein_edit", "teach": "sft_kontext"}[purpose]
        )
        raise InputError(f"{source.name} draws from pictures, which needs a config; start from {starter}")
    own = _BY_PIPELINE[pipeline]
    starter = getattr(own, purpose)
    if not starter or (source.has("vae") and is_small(source)):
        return merge(
            _SMALL[purpose], {"sample": {"size": _SMALL_FLOW_SIZE if _has_a_large_flows_size(source) else None}}
        )
    written = read_json(starter_file(starter))
    settings = {name: {key: written.get(name, {}).get(key) for key in keys} for name, keys in _TAKEN.items()}
    if purpose == "steer":
        settings["sample"]["size"] = own.steered_size
        settings["train"]["max_steps"] = written["train"].get("max_steps")
    return merge({"model": {"quantize": quantization_for(source, device)}}, settings)


def _has_a_large_flows_size(source: Source) -> bool:
    """Their configs state no size, so even a small one would draw at 1,024 pixels."""
    return source.has("transformer") and "sample_size" not in source.config_of("transformer")


def is_small(source: Source) -> bool:
    return not source.has("vae") or _count_weights(source) < _SMALL_WEIGHTS


def _count_weights(source: Source) -> int:
    name = "transformer" if source.has("transformer") else "unet"
    with accelerate.init_empty_weights():
        return getattr(diffusers, source.listed(name) or "").from_config(source.config_of(name)).num_parameters()


def quantization_for(source: Source, device: torch.device) -> str | None:
    """The widest storage in which the denoiser leaves room on the card, or else the narrowest.

    A UNet is left as it is: smaller batches save more there.
    """
    memory = memory_of(device)
    if memory is None or not source.has("transformer"):
        return None
    kinds = [None, "int8"] if device.type == "mps" else [None, "fp8", "nf4"]
    weights = _count_weights(source)
    kind = next((kind for kind in kinds if weights * _BYTES_A_WEIGHT[kind] + _OTHER_BYTES <= memory), kinds[-1])
    if kind:
        log.info("model.quantize is %s, for %.1f billion weights in %.0f GiB", kind, weights / 1e9, memory / 2**30)
    check_can_quantize(kind)
    return kind
