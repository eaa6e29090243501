"""From a config to a model."""

from collections.abc import Callable
from dataclasses import replace

from diffusion_rl.config.model import CascadeArchitecture
from diffusion_rl.config.stage import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import seeded
from diffusion_rl.io.images import Size
from diffusion_rl.models.families import cascade, pixel, sd, sd3, sdxl
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.source import Source

# By the `_class_name` in model_index.json. The last three have no stock pipeline, and name our own exports.
_FAMILIES: dict[str, Callable[[Source, Sections], DiffusionModel]] = {
    "StableDiffusionPipeline": sd.load,
    "StableDiffusionXLPipeline": sdxl.load,
    "StableDiffusion3Pipeline": sd3.load,
    "DDPMPipeline": pixel.load,
    "DDIMPipeline": pixel.load,
    "PixelModel": pixel.load,
    "TextPixelModel": pixel.load_with_text,
    "Cascade": cascade.load,
}


def load_model(config: Sections) -> DiffusionModel:
    """The checkpoint or a new network: frozen, in fp32, on the CPU, with no adapters."""
    model = _build(config) if config.unet.architecture else _load_pretrained(config)
    t5_keys = config.model.changed("t5", "t5_tokens")
    if t5_keys and model.family.pipeline != sd3.PIPELINE:
        raise InputError(f"model.{t5_keys[0]} applies to Stable Diffusion 3 alone")
    if config.unet.lora and config.unet.lora.kohya_export and not model.family.kohya_prefixes:
        raise InputError("unet.lora.kohya_export applies to Stable Diffusion 1.x, 2.x and XL alone")
    if config.unet.gradient_checkpointing:
        for part in model.cascade:
            part.denoiser.network.enable_gradient_checkpointing()
    if config.sample.size:
        return _resized(model, config.sample.size)
    return model


def _build(config: Sections) -> DiffusionModel:
    architecture = config.unet.architecture
    assert architecture is not None
    with seeded(config.seed, "new model"):
        if isinstance(architecture, CascadeArchitecture):
            return cascade.build(architecture, config)
        return pixel.build(architecture, config)


def _load_pretrained(config: Sections) -> DiffusionModel:
    source = Source.open(config.model)
    pipeline = source.index().get("_class_name")
    if pipeline not in _FAMILIES:
        stock = ", ".join(name for name in _FAMILIES if name.endswith("Pipeline"))
        raise InputError(f"model.pretrained: {source.name} is a {pipeline}, which is not supported; these are: {stock}")
    return _FAMILIES[pipeline](source, config)


def _resized(model: DiffusionModel, side: int) -> DiffusionModel:
    size = Size(side, side)
    if size == model.default_size:
        return model
    if model.family.has_fixed_size:
        raise InputError("sample.size does not apply to a cascade, whose sizes are part of its architecture")
    multiple = model.codec.downscale * model.denoiser.side_multiple
    if side % multiple:
        raise InputError(f"sample.size = {side}: this model needs a multiple of {multiple}")
    return replace(model, configured_size=size)
