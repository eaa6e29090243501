"""`diffusion-rl steer`: writes an ordinary config for the critic, with the model family's own settings."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from diffusion_rl.config.loading import validate
from diffusion_rl.config.model import ModelConfig
from diffusion_rl.config.parsing import apply_override, read_json
from diffusion_rl.config.stage import Config, merge
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic
from diffusion_rl.models.few_steps import few_steps_of
from diffusion_rl.models.loading import open_source, supported_pipeline
from diffusion_rl.runs.folder import RunFolder

_SENTENCE_MODEL = "google/siglip-base-patch16-224"
_LARGE = {
    "unet": {"lora": {"rank": 8}, "gradient_checkpointing": True},
    "sample": {"size": 512, "steps": 20, "batch_size": 4},
    "trainer": {"sample": {"steps": 10}},
    "train": {"lr": 1e-3, "batch_size": 8, "micro_batch_size": 1},
}
_STABLE_DIFFUSION = {
    "unet": {"lora": {"rank": 4, "targets": "all"}},
    "sample": {"steps": 20, "batch_size": 8},
    "trainer": {"sample": {"steps": 10}},
    "train": {"lr": 1e-3, "micro_batch_size": 4},
}
_SMALL = {
    "unet": {"lora": {"rank": 4, "targets": "all"}},
    "sample": {"steps": 20, "batch_size": 16},
    "trainer": {"sample": {"steps": 5}},
    "train": {"micro_batch_size": 16},
}
_PIXELS = merge(_SMALL, {"unet": {"lora": {"targets": None}}, "sample": {"steps": 10}, "train": {"batch_size": 8}})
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


@dataclass(frozen=True)
class SteerRequest:
    model: str
    prompts: Sequence[str]
    towards: str | None
    liked: Path | None
    disliked: Path | None
    ratings: Path | None
    output: Path | None
    overrides: Sequence[str]


def write_steering_config(request: SteerRequest) -> Path:
    """Write the config into the new run's folder, and return its path."""
    output = request.output or _free_folder(request.model)
    file = output / "steer.json"
    if RunFolder(output).is_a_run:
        raise InputError(f"--output {output} already holds a run; go on with `diffusion-rl resume {output}`")
    trainer: dict[str, Any] = {"type": "critic", "rewards": [_reward(request)]}
    own: dict[str, Any] = {"output_dir": str(output), "model": {"pretrained": request.model}, "trainer": trainer}
    if request.prompts:
        own["data"] = {"type": "prompts", "prompts": list(request.prompts)}
    if trainer["rewards"][0]["type"] == "ratings":
        trainer["first_scores"] = 48
        own |= {"sample": {"previews": 4}, "train": {"preview_every_epochs": 1}}
    validate(Config, own, "steer")  # before the model is looked at

    raw = merge(_family_settings(request), own)
    for assignment in request.overrides:
        apply_override(raw, assignment)
    validate(Config, raw, "steer")
    if file.exists() and read_json(file).get("trainer", {}).get("type") != "critic":
        raise InputError(f"{file} is not replaced; choose another --output")
    with atomic(file) as partial:
        partial.write_text(json.dumps(raw, indent=2) + "\n")
    return file


def _free_folder(model: str) -> Path:
    name = re.sub(r"\W+", "-", Path(model).stem).strip("-") or "model"
    folders = (Path("runs", f"{name}-steered" + (f"-{number}" if number > 1 else "")) for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def _reward(request: SteerRequest) -> dict[str, Any]:
    if request.disliked and not request.liked:
        raise InputError("--disliked needs --liked")
    for flag, folder in (("--liked", request.liked), ("--disliked", request.disliked), ("--ratings", request.ratings)):
        if folder and not folder.is_dir():
            raise InputError(f"{flag} {folder}: this is not a folder")
    if request.towards is not None:
        return {"type": "clip_score", "model": _SENTENCE_MODEL, "text": request.towards}
    if request.liked:
        disliked = {"disliked": str(request.disliked)} if request.disliked else {}
        return {"type": "similarity", "liked": str(request.liked), **disliked}
    return {"type": "ratings", **({"source": str(request.ratings)} if request.ratings else {})}


def _family_settings(request: SteerRequest) -> dict[str, Any]:
    """Guidance is left out, so it is the family's own."""
    raw: dict[str, Any] = {"model": {"pretrained": request.model}}
    for assignment in request.overrides:
        if assignment.startswith("model."):
            apply_override(raw, assignment)
    model = validate(ModelConfig, raw["model"], "steer", "model")
    source = open_source(model)
    pipeline = supported_pipeline(source)
    if "Kontext" in pipeline or "Edit" in pipeline:
        raise InputError(f"{request.model} edits pictures, which needs a config; start from critic_klein_edit")
    if pipeline not in _BY_PIPELINE:
        return _PIXELS
    if not request.prompts:
        raise InputError(f'{request.model} draws from text, so give --prompt, such as --prompt "a bag"')
    is_small = Path(request.model).is_dir() and _denoiser_bytes(Path(request.model)) < _SMALL_DENOISER_BYTES
    settings = _BY_PIPELINE[pipeline]
    if is_small:
        settings = _SMALL if pipeline.startswith("StableDiffusion") else merge(_SMALL, {"sample": {"size": 64}})
    if few_steps_of(model, source):
        return merge(settings, {"sample": {"steps": None}, "trainer": {"sample": None}})
    return settings


def _denoiser_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for name in ("unet", "transformer") for file in folder.glob(f"{name}/*"))
