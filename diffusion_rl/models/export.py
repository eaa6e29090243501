"""The export folder: what users take away, in the stock libraries' formats."""

import json
from pathlib import Path
from typing import Any

from diffusion_rl.config.parsing import read_json
from diffusion_rl.config.root import as_json
from diffusion_rl.config.stage import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic
from diffusion_rl.models import adapter_files
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.schedulers import stock_scheduler
from diffusion_rl.models.weights import Weights, apply_weights, is_lora, is_whole, merge_adapters, named_weights

MANIFEST = "diffusion_rl.json"
FORMAT_VERSION = 1


def write_export(
    folder: Path, config: Sections, model: DiffusionModel, weights: Weights, step: int, raw: Weights | None = None
) -> None:
    """Write `weights`, all that differs from the checkpoint. `raw` holds them as they were before averaging."""
    has_lora = any(map(is_lora, weights))
    merged = has_lora and not model.stock_loads_lora
    with atomic(folder) as partial:
        partial.mkdir()
        if merged or any(map(is_whole, weights)):
            # The model in training has adapters in it and rounded frozen weights, so a clean one is saved.
            clean = load_model(config)
            apply_weights(clean, weights if merged else {name: x for name, x in weights.items() if is_whole(name)})
            merge_adapters(clean)
            clean.export(partial)
        elif config.scheduler.model_dump(exclude_none=True):
            stock_scheduler(model.scheduler).save_pretrained(partial / "scheduler")
        _write_adapters(weights, partial)
        if raw and not all(map(is_whole, raw)):
            (partial / "raw").mkdir()
            _write_adapters(weights | raw, partial / "raw")
        if config.unet.lora and config.unet.lora.kohya_export and has_lora:
            adapter_files.write_kohya(weights, model.kohya_prefixes, partial / "kohya" / "lora.safetensors")
        manifest = {"format_version": FORMAT_VERSION, "step": step, "lora_is_merged": merged, "config": as_json(config)}
        (partial / MANIFEST).write_text(json.dumps(manifest, indent=2))


def _write_adapters(weights: Weights, folder: Path) -> None:
    adapter_files.write_lora(weights, folder)
    adapter_files.write_embeddings(weights, folder)


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{folder} has export format {manifest['format_version']}; upgrade diffusion_rl to read it")
    return manifest


def read_adapters(folder: Path, model: DiffusionModel) -> Weights:
    """The LoRA and placeholders of an export that are not already part of its pipeline."""
    weights: Weights = {}
    if (folder / adapter_files.LORA_FILE).exists() and not read_manifest(folder)["lora_is_merged"]:
        weights |= adapter_files.read_lora(folder / adapter_files.LORA_FILE, set(named_weights(model)))
    for path in sorted(folder.glob("learned_embeds*.safetensors")):
        weights |= adapter_files.read_embedding(path)
    return weights
