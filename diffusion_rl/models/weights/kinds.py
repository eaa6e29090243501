"""Which family a LoRA is for: the names that other tools know, and the signs in a file that has no metadata."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from diffusion_rl.models.model import DiffusionModel

_SD2_TEXT_WIDTH = 1024


class Kind(NamedTuple):
    name: str
    pipeline: str
    version: str
    """kohya's name."""
    architecture: str
    """ModelSpec's name."""
    sign: str
    """A pattern in the keys of its LoRAs, in any layout, that those of the families below it lack."""


_KINDS = [
    Kind("FLUX.2 klein", "Flux2KleinPipeline", "flux_2_klein", "Flux.2-klein", r"to_qkv_mlp_proj|linear_in\b"),
    Kind("FLUX.1", "FluxPipeline", "flux1", "flux-1-dev", r"single_transformer_blocks|(double|single)_blocks"),
    Kind("Qwen-Image", "QwenImagePipeline", "qwen_image", "Qwen-Image", r"(img|txt)_(mlp|mod)"),
    Kind("Z-Image", "ZImagePipeline", "z_image", "Z-Image", r"layers[._]\d+[._](attention|feed_forward)"),
    Kind("Stable Diffusion 3", "StableDiffusion3Pipeline", "sd3", "stable-diffusion-3", r"joint_blocks|ff_context"),
    Kind(
        "SDXL",
        "StableDiffusionXLPipeline",
        "sdxl_base_v1-0",
        "stable-diffusion-xl-v1-base",
        r"^lora_te2|add_embedding|label_emb|unet.*transformer_blocks[._][1-9]",
    ),
    Kind("Stable Diffusion 1.x or 2.x", "StableDiffusionPipeline", "sd_v1", "stable-diffusion-v1", r"^lora_te_"),
]


def base_names(model: DiffusionModel) -> tuple[str, str]:
    """What kohya and ModelSpec call the base model."""
    pipeline = re.sub(r"Kontext|Edit(Plus)?", "", model.family.pipeline)
    kind = next((kind for kind in _KINDS if kind.pipeline == pipeline), None)
    if kind is None:
        return pipeline, pipeline
    if kind is not _KINDS[-1]:
        return kind.version, kind.architecture
    predicts_v = model.schedule.prediction_type == "v_prediction"
    suffix = "_v" if predicts_v else ""
    if model.denoiser.network.config.cross_attention_dim == _SD2_TEXT_WIDTH:
        return f"sd_v2{suffix}", "stable-diffusion-v2-768-v" if predicts_v else "stable-diffusion-v2-512"
    return f"sd_v1{suffix}", kind.architecture


def kind_of(keys: Iterable[str], metadata: Mapping[str, str]) -> Kind | None:
    """None for a LoRA whose layers several families have."""
    stated = metadata.get("modelspec.architecture", "").lower().replace("diffusion-v2", "diffusion-v1")
    for kind in _KINDS:
        if stated.startswith(kind.architecture.lower().removesuffix("-dev")):
            return kind
    text = "\n".join(keys)
    return next((kind for kind in _KINDS if re.search(kind.sign, text, re.MULTILINE)), None)
