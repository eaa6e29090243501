"""The settings that suit each family, for the commands that take no config."""

from pathlib import Path
from typing import Any, NamedTuple

from diffusion_rl.config.model import ModelConfig
from diffusion_rl.config.stage import merge
from diffusion_rl.errors import InputError
from diffusion_rl.models.few_steps import few_steps_of
from diffusion_rl.models.loading import supported_pipeline
from diffusion_rl.models.source import Source

_LARGE = {
    "unet": {"lora": {"rank": 8}, "gradient_checkpointing": True},
    "sample": {"size": 512, "steps": 20, "batch_size": 4, "previews": 4},
    "trainer": {"sample": {"steps": 15}},
    "train": {"lr": 1e-3, "batch_size": 8, "micro_batch_size": 1},
}
_STABLE_DIFFUSION = {
    "unet": {"lora": {"rank": 4, "targets": "all"}},
    "sample": {"steps": 20, "batch_size": 8},
    "trainer": {"sample": {"steps": 15}},
    "train": {"lr": 1e-3, "micro_batch_size": 4},
}
_SMALL = {
    "unet": {"lora": {"rank": 4, "targets": "all"}},
    "sample": {"steps": 20, "batch_size": 16},
    "trainer": {"sample": {"steps": 8}},
    "train": {"micro_batch_size": 32},
}
_PIXELS = {
    "unet": {"lora": {"rank": 4, "targets": "all"}},
    "sample": {"sampler": "dpm++2m", "steps": 8, "batch_size": 16},
    "watch": {"seeds": 8},
    "train": {"epochs": 12, "batch_size": 6, "micro_batch_size": 6, "lr": 3e-3},
}
_BY_PIPELINE = {
    "StableDiffusionPipeline": _STABLE_DIFFUSION,
    "LatentConsistencyModelPipeline": _STABLE_DIFFUSION,
    "StableDiffusionXLPipeline": merge(_LARGE, {"sample": {"size": None}}),
    "StableDiffusion3Pipeline": _LARGE,
    "FluxPipeline": merge(_LARGE, {"model": {"quantize": "fp8"}}),
    "Flux2KleinPipeline": _LARGE,
    "ZImagePipeline": _LARGE,
    "QwenImagePipeline": merge(_LARGE, {"model": {"quantize": "nf4"}}),
}
_SMALL_DENOISER_BYTES = 10**8


class Preset(NamedTuple):
    settings: dict[str, Any]
    reads_text: bool


def steering_preset(source: Source, model: ModelConfig) -> Preset:
    """Guidance is left out, so it is the family's own."""
    pipeline = supported_pipeline(source)
    if "Kontext" in pipeline or "Edit" in pipeline:
        raise InputError(f"{source.name} edits pictures, which needs a config; start from critic_klein_edit")
    if pipeline not in _BY_PIPELINE:
        return Preset(_PIXELS, source.has("text_encoder"))
    folder = Path(source.name)
    settings = _BY_PIPELINE[pipeline]
    if folder.is_dir() and not model.is_single_file and _denoiser_bytes(folder) < _SMALL_DENOISER_BYTES:
        settings = _SMALL if pipeline.startswith("StableDiffusion") else merge(_SMALL, {"sample": {"size": 64}})
    if few_steps_of(model, source):
        settings = merge(settings, {"sample": {"steps": None}, "trainer": {"sample": None}})
    return Preset(settings, True)


def _denoiser_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for name in ("unet", "transformer") for file in folder.glob(f"{name}/*"))
