"""From a config to a model."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from diffusion_rl.config.base import ELSEWHERE, is_safetensors, locations
from diffusion_rl.config.model import CascadeArchitecture, ModelConfig, UNetArchitecture
from diffusion_rl.config.sections import Sections
from diffusion_rl.config.stage import Staged
from diffusion_rl.errors import ChangedError, InputError
from diffusion_rl.functional.randomness import seeded
from diffusion_rl.io.files import hash_texts, sha256
from diffusion_rl.io.hub import checksum
from diffusion_rl.io.images import Size
from diffusion_rl.models.families import cascade, flux, klein, pixel, qwen_image, sd, sd3, sdxl, z_image
from diffusion_rl.models.few_steps import as_few_step, describe_sampler, with_distillation, with_own_steps
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.placement import check_can_quantize
from diffusion_rl.models.schedulers import ending_clean, with_sampler
from diffusion_rl.models.source import INDEX, SingleFile, Source, check_checkpoint, guess_configs
from diffusion_rl.models.weights.delta import merge_into
from diffusion_rl.models.weights.files import lora_files, read_lora

# By the `_class_name` in model_index.json. The last three have no stock pipeline, and name our own exports.
_FAMILIES: dict[str, Callable[[Source, Sections], DiffusionModel]] = {
    "StableDiffusionPipeline": sd.load,
    "LatentConsistencyModelPipeline": sd.load,
    "StableDiffusionXLPipeline": sdxl.load,
    "StableDiffusion3Pipeline": sd3.load,
    "FluxPipeline": flux.load,
    "FluxKontextPipeline": flux.load_kontext,
    "Flux2KleinPipeline": klein.load,
    "ZImagePipeline": z_image.load,
    "QwenImagePipeline": qwen_image.load,
    "QwenImageEditPipeline": qwen_image.load,
    "QwenImageEditPlusPipeline": qwen_image.load,
    "DDPMPipeline": pixel.load,
    "DDIMPipeline": pixel.load,
    "PixelModel": pixel.load,
    "TextPixelModel": pixel.load_with_text,
    "Cascade": cascade.load,
}


def load_model(config: Sections) -> DiffusionModel:
    """The checkpoint or a new network: frozen, on the CPU, with no adapters.

    Denoisers and large text encoders have the dtype of their files until the model is placed. The rest is fp32.
    """
    check_can_quantize(config.model.quantize)
    if config.unet.architecture:
        model = _build(config)
    else:
        source = open_source(config.model)
        pipeline = supported_pipeline(source)
        config = with_distillation(config, source)
        model = _load_pretrained(config, source, pipeline)
    _check_keys_apply(config, model)
    if not config.unet.architecture:
        model.fingerprints = _fingerprints(config.model, model)
    if model.source and (model.codec.has_latents or config.model.few_steps):
        scheduler = ending_clean(model.scheduler_config) if config.model.ends_clean else model.scheduler_config
        model = replace(model, scheduler_config=with_sampler(scheduler, config.sample, bool(config.model.few_steps)))
    if model.source and config.model.few_steps:
        model = as_few_step(model, config.model.few_steps)
        describe_sampler(model, config)
    if config.model.tile_vae:
        model.networks["vae"].enable_tiling()
    for lora in config.model.loras:
        merge_into(model, read_lora(Path(lora.path), model), lora.scale)
    if config.unet.gradient_checkpointing:
        for part in model.cascade:
            part.denoiser.network.enable_gradient_checkpointing()
    if config.sample.size:
        return _resized(model, config.sample.size)
    return model


def fitted_to_model(stage: Staged) -> Staged:
    """The stage with the defaults that depend on its checkpoint. No weights are read."""
    if stage.unet.architecture:
        stage.model.refuse("few_steps", because="the model is new")
        return stage
    source = open_source(stage.model)
    supported_pipeline(source)
    return with_own_steps(with_distillation(stage, source))


def will_read_text(config: Sections) -> bool:
    """The model's `reads_text`, before any weights have been read."""
    architecture = config.unet.architecture
    if architecture:
        return isinstance(architecture, UNetArchitecture) and architecture.text_encoder is not None
    return open_source(config.model).reads_text


def _fingerprints(config: ModelConfig, model: DiffusionModel) -> dict[str, str]:
    """They are taken before any LoRA is merged, which rounds differently on another machine."""
    ending = " without its LoRAs" if config.loras else ""
    fingerprints = {f"the base model's {name}{ending}": checksum(network) for name, network in model.networks.items()}
    scheduler = {name: value for name, value in model.scheduler_config.items() if not name.startswith("_")}
    loras = [sha256(file) for lora in config.loras for file in lora_files(Path(lora.path))]
    fingerprints["the base model's scheduler"] = hash_texts([json.dumps(scheduler, sort_keys=True)])
    fingerprints["the base model's LoRAs"] = hash_texts(loras)
    return fingerprints


def changed_inputs(saved: Mapping[str, str], present: Mapping[str, str]) -> str:
    """The names of the fingerprints that differ, as a phrase."""
    return " and ".join(name for name in present if saved.get(name, present[name]) != present[name])


def check_base(saved: Mapping[str, str], model: DiffusionModel, trained: str) -> None:
    """Refuse another base model than the one whose fingerprints were saved with the `trained` weights."""
    if changed := changed_inputs(saved, model.fingerprints):
        raise ChangedError(
            f"{changed} changed since {trained} was trained. Put the original back, or give its place with "
            "--set model.pretrained=PATH"
        )


def _check_keys_apply(config: Sections, model: DiffusionModel) -> None:
    t5_keys = config.model.changed("t5", "t5_tokens")
    if t5_keys and model.family.pipeline != sd3.PIPELINE:
        raise InputError(f"model.{t5_keys[0]} applies to Stable Diffusion 3 alone")
    if config.unet.lora and config.unet.lora.kohya_export and not model.family.kohya_prefixes:
        raise InputError("unet.lora.kohya_export applies to Stable Diffusion 1.x, 2.x and XL alone")
    if config.model.changed("offload_text_encoder") and not model.conditioner.language:
        raise InputError("model.offload_text_encoder has no effect, because the model has no large text encoder")
    if config.model.tile_vae and not model.codec.has_latents:
        raise InputError("model.tile_vae has no effect, because the model works on pixels")


def _build(config: Sections) -> DiffusionModel:
    architecture = config.unet.architecture
    assert architecture is not None
    with seeded(config.seed, "new model"):
        if isinstance(architecture, CascadeArchitecture):
            return cascade.build(architecture, config)
        return pixel.build(architecture, config)


def supported_pipeline(source: Source) -> str:
    pipeline = source.index().get("_class_name")
    if pipeline not in _FAMILIES:
        stock = ", ".join(name for name in _FAMILIES if name.endswith("Pipeline"))
        raise InputError(f"model.pretrained: {source.name} is a {pipeline}, which is not supported; these are: {stock}")
    return str(pipeline)


def _load_pretrained(config: Sections, source: Source, pipeline: str) -> DiffusionModel:
    if source.replacement_vae and not source.has("vae"):
        raise InputError("model.vae has no effect, because the model works on pixels")
    return replace(_FAMILIES[pipeline](source, config), source=source)


def open_source(config: ModelConfig) -> Source:
    assert config.pretrained
    for key, location in locations(config, "model"):
        if location.startswith(ELSEWHERE) and key != "model.embeddings":
            raise InputError(
                f"{key} is a local file or folder named {Path(location).name}, whose place the export does "
                f"not record; give it with --set {key}=PATH"
            )
    if config.is_single_file:
        check_checkpoint(config.pretrained)
        configs = config.config or guess_configs(config.pretrained)
        vae = _replacement_vae(config, configs)
        return SingleFile(configs, None, config.variant, vae, config.pretrained, is_guessed=not config.config)

    folder = Path(config.pretrained)
    if folder.is_file():
        raise InputError(f"model.pretrained: {folder} is a single file, but no .safetensors one; convert it first")
    if config.revision and folder.is_dir():
        raise InputError(f"model.revision does not apply to the folder {folder}")
    if not (folder / INDEX).exists() and any(folder.glob("*.json")):
        raise InputError(
            f"model.pretrained: {config.pretrained} has no {INDEX}, so it is not a diffusers pipeline. "
            "To start from a run of whole weights, name its export folder. For a LoRA, name its base model here and "
            "the folder in load.path"
        )
    return Source(config.pretrained, config.revision, config.variant, _replacement_vae(config, config.pretrained))


def _replacement_vae(config: ModelConfig, configs: str) -> Source | None:
    if config.vae is None:
        return None
    return SingleFile(configs, file=config.vae) if is_safetensors(config.vae) else Source(config.vae)


def _resized(model: DiffusionModel, sides: int | list[int]) -> DiffusionModel:
    size = Size.of(sides)
    if size == model.default_size:
        return model
    if model.family.has_fixed_size:
        raise InputError("sample.size does not apply to a cascade, whose sizes are part of its architecture")
    if any(side % model.side_multiple for side in size):
        raise InputError(f"sample.size = {sides}: this model needs a multiple of {model.side_multiple}")
    return replace(model, configured_size=size)
