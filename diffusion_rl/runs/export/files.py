"""The export folder: what users take away, in the stock libraries' formats."""

import json
from pathlib import Path
from typing import Any

from diffusion_rl.config.base import EXPORT_MANIFEST
from diffusion_rl.config.parsing import read_json
from diffusion_rl.config.public import public, publishable, shareable_values
from diffusion_rl.config.stage import RunConfig, as_json
from diffusion_rl.errors import InputError
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.schedulers import stock_scheduler
from diffusion_rl.models.source import INDEX
from diffusion_rl.models.weights import files
from diffusion_rl.models.weights.delta import (
    LORA_ALPHA,
    Weights,
    apply_delta,
    is_lora,
    is_token,
    is_whole,
    lora_factors,
    lora_rank,
    with_alphas_folded_in,
)
from diffusion_rl.models.weights.files import OUR_MARK, read_lora
from diffusion_rl.models.weights.kinds import base_names
from diffusion_rl.models.weights.lora import merge_lora
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.lineage import Training, earlier_trainings, training_of, trigger_words
from diffusion_rl.version import __version__

FORMAT_VERSION = 1


def write_export(
    folder: Path,
    run: RunFolder,
    config: RunConfig,
    model: DiffusionModel,
    delta: Weights,
    step: int,
    raw: Weights | None = None,
    scale: float = 1.0,
) -> None:
    """Write the weight delta into a new folder.

    `raw` holds the trained weights as they were before averaging. `scale` is that at which both were blended.
    """
    has_lora = any(map(is_lora, delta))
    merges_lora = has_lora and not model.family.loads_lora
    whole = delta if merges_lora else {name: weight for name, weight in delta.items() if is_whole(name)}
    folder.mkdir()
    if whole:
        _write_pipeline(config, whole, folder)
    elif config.scheduler.model_dump(exclude_none=True) or config.model.is_single_file:
        stock_scheduler(model.scheduler_config).save_pretrained(folder / "scheduler")
    title = public(run.whole_run.path.resolve().name)
    trainings = published_trainings(run, config, delta)
    written = with_alphas_folded_in(delta) if model.family.exports_scaled_lora else delta
    metadata = _model_metadata(config, model) | {"ss_steps": str(step)}
    if has_lora:
        metadata |= lora_metadata(written, title, trigger_words(trainings))
    _write_adapters(model, delta, metadata, folder)
    if raw and not all(map(is_whole, raw)):
        (folder / "raw").mkdir()
        _write_adapters(model, delta | raw, metadata, folder / "raw")
    declines_kohya = config.unet.lora and config.unet.lora.kohya_export is False
    if has_lora and model.family.kohya_prefixes and not declines_kohya:
        files.write_kohya(delta, model.family.kohya_prefixes, metadata, folder / files.KOHYA_FILE)
    if has_lora and model.codec.has_latents and not (model.family.kohya_prefixes and declines_kohya):
        files.copy_for_comfyui(folder, title)
    manifest = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "scale": scale,
        "lora_is_merged": merges_lora,
        "fingerprints": {} if whole else model.fingerprints,
        "trainings": [training._asdict() for training in trainings],
        "config": publishable(as_json(config)),
    }
    (folder / EXPORT_MANIFEST).write_text(json.dumps(manifest, indent=2))


def _write_pipeline(config: RunConfig, delta: Weights, folder: Path) -> None:
    """The stock components with an index of them, which serves families with no stock pipeline too."""
    # The model in training has adapters in it and rounded frozen weights, so a clean one is saved.
    model = load_model(config)
    apply_delta(model, delta)
    for network in model.networks.values():
        merge_lora(network)
    if config.sample.size and "sample_size" in model.denoiser.network.config:  # where stock pipelines read it
        _, height, width = model.latent_shape
        if height == width or not model.codec.has_latents:  # the latent pipelines read one side
            model.denoiser.network.register_to_config(sample_size=height if height == width else [height, width])

    scheduler = stock_scheduler(model.scheduler_config)
    components = model.networks | model.conditioner.tokenizers() | {"scheduler": scheduler}
    index: dict[str, Any] = {"_class_name": model.family.pipeline}
    for name, component in components.items():
        component.save_pretrained(folder / name)
        _remove_local_paths(folder / name)
        library = type(component).__module__.partition(".")[0]
        index[name] = [library, type(component).__name__]
    (folder / INDEX).write_text(json.dumps(index | shareable_values(model.family.settings), indent=2))


def _remove_local_paths(component: Path) -> None:
    """The libraries note in a component's config where it was loaded from."""
    for path in component.glob("*config.json"):
        config = json.loads(path.read_text())
        origins = {name: config[name] for name in ("_name_or_path", "name_or_path") if name in config}
        path.write_text(json.dumps(config | shareable_values(origins), indent=2))


def _write_adapters(model: DiffusionModel, delta: Weights, metadata: dict[str, str], folder: Path) -> None:
    files.write_lora(with_alphas_folded_in(delta) if model.family.exports_scaled_lora else delta, metadata, folder)
    files.write_embeddings(delta, folder)


def published_trainings(run: RunFolder, config: RunConfig, delta: Weights) -> list[Training]:
    """All that went into `delta`. Added words that none of them trained, such as loaded ones, go with the last."""
    trainings = [*earlier_trainings(run), training_of(as_json(config))]
    known = " ".join(trigger_words(trainings))
    placeholders = sorted({name.split(".", 2)[2] for name in delta if is_token(name)})
    trainings[-1].words.extend(placeholder for placeholder in placeholders if placeholder not in known)
    return [
        Training(public(kind), [*map(public, rewards)], [*map(public, words)]) for kind, rewards, words in trainings
    ]


def _model_metadata(config: RunConfig, model: DiffusionModel) -> dict[str, str]:
    """What a LoRA was made for, as kohya's scripts and ModelSpec say it."""
    version, architecture = base_names(model)
    height, width = model.default_size
    metadata = {
        "ss_base_model_version": version,
        "ss_v2": str(version.startswith("sd_v2")),
        "ss_sd_model_name": public(config.model.pretrained or ""),
        "modelspec.architecture": f"{architecture}/lora",
        "modelspec.resolution": f"{width}x{height}",
    }
    if prediction := {"epsilon": "epsilon", "v_prediction": "v"}.get(model.schedule.prediction_type):
        metadata["modelspec.prediction_type"] = prediction
    return metadata


def lora_metadata(delta: Weights, title: str, words: list[str]) -> dict[str, str]:
    layers = next(iter(lora_factors(delta).values()))
    metadata = {
        "ss_network_module": "networks.lora",
        "ss_network_dim": str(lora_rank(layers)),
        "ss_network_alpha": str(float(delta[LORA_ALPHA])),
        "ss_output_name": title,
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.implementation": "diffusers",
        "modelspec.title": title,
        OUR_MARK: __version__,
    }
    return metadata | {"modelspec.trigger_phrase": ", ".join(words)} if words else metadata


def has_pipeline(export: Path) -> bool:
    return (export / INDEX).exists()


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / EXPORT_MANIFEST)
    if manifest.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{folder} has export format {manifest['format_version']}; upgrade diffusion_rl to read it")
    return manifest


def read_adapters(folder: Path, model: DiffusionModel) -> Weights:
    """The LoRA and placeholders of an export that are not already part of its pipeline."""
    delta: Weights = {}
    if (folder / files.LORA_FILE).exists() and not read_manifest(folder)["lora_is_merged"]:
        delta |= read_lora(folder / files.LORA_FILE, model)
    for path in files.embedding_files(folder):
        delta |= files.read_embedding(path)
    return delta
