"""From a config to a model."""

from collections.abc import Callable
from pathlib import Path

from diffusion_rl.config.model import CascadeArchitecture
from diffusion_rl.config.stage import Sections
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import seeded
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.cascade import Cascade
from diffusion_rl.models.pixel import PixelModel, TextPixelModel, build_pixel_model
from diffusion_rl.models.sd3 import StableDiffusion3
from diffusion_rl.models.sdxl import StableDiffusionXL
from diffusion_rl.models.source import Source
from diffusion_rl.models.stable_diffusion import StableDiffusion

# By the `_class_name` in model_index.json. The last three have no stock pipeline, and name our own exports.
_FAMILIES: dict[str, Callable[[Source, Sections], DiffusionModel]] = {
    "StableDiffusionPipeline": StableDiffusion.load,
    "StableDiffusionXLPipeline": StableDiffusionXL.load,
    "StableDiffusion3Pipeline": StableDiffusion3.load,
    "DDPMPipeline": PixelModel.load,
    "DDIMPipeline": PixelModel.load,
    "PixelModel": PixelModel.load,
    "TextPixelModel": TextPixelModel.load,
    "Cascade": Cascade.load,
}


def load_model(config: Sections) -> DiffusionModel:
    """The checkpoint or a new network: frozen, in fp32, on the CPU, with no adapters."""
    if architecture := config.unet.architecture:
        with seeded(config.seed, "new model"):
            if isinstance(architecture, CascadeArchitecture):
                model = Cascade.build(architecture, config)
            else:
                model = build_pixel_model(architecture, config)
    else:
        model = _load_pretrained(config)
    if not config.model.t5 and not isinstance(model, StableDiffusion3):
        raise InputError("model.t5 applies to Stable Diffusion 3 alone")
    if config.unet.lora and config.unet.lora.kohya_export and not model.kohya_prefixes:
        raise InputError("unet.lora.kohya_export applies to Stable Diffusion 1.x, 2.x and XL alone")
    if config.sample.size not in (None, model.size):
        model.resize(config.sample.size or model.size)
    if config.unet.gradient_checkpointing:
        for level in model.levels:
            level.denoiser.enable_gradient_checkpointing()
    return model


def _load_pretrained(config: Sections) -> DiffusionModel:
    assert config.model.pretrained
    source = Source(config.model.pretrained, config.model.revision)
    if source.revision and Path(source.name).is_dir():
        raise InputError(f"model.revision does not apply to the folder {source.name}")
    if not Path(source.name, "model_index.json").exists() and any(Path(source.name).glob("*.json")):
        raise InputError(
            f"model.pretrained: {source.name} has no model_index.json, so it is not a diffusers pipeline. "
            "To start from a run or an exported LoRA, name its base model here and the folder in load.path"
        )
    if (family := source.json("model_index.json").get("_class_name")) not in _FAMILIES:
        stock = ", ".join(name for name in _FAMILIES if name.endswith("Pipeline"))
        raise InputError(f"model.pretrained: {source.name} is a {family}, which is not supported; these are: {stock}")
    return _FAMILIES[family](source, config)
