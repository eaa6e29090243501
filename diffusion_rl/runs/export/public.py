"""What other tools and people are told of an export: text that is safe to show, and kohya's metadata."""

import html
import re
from pathlib import Path

from diffusion_rl.config.data import ImagesConfig
from diffusion_rl.config.public import shareable
from diffusion_rl.config.stage import RunConfig
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import LORA_ALPHA, Weights, is_token, lora_factors, lora_rank
from diffusion_rl.redaction import redact

_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]()#|~!$:]")

_SD2_TEXT_WIDTH = 1024


def public(text: str) -> str:
    """One line that may be shown to anyone."""
    return " ".join(redact(shareable(text)).split())


def markdown(text: str) -> str:
    return html.escape(_MARKDOWN_SIGNS.sub(r"\\\g<0>", text), quote=False)


def python(text: str) -> str:
    """A string literal with no backtick, which could end the block of code around it."""
    return repr(text).replace("`", r"\x60")


def trigger_words(config: RunConfig, delta: Weights) -> list[str]:
    """The caption that all training pictures shared, and the placeholders that it does not hold."""
    caption = (config.data.caption or "") if isinstance(config.data, ImagesConfig) else ""
    placeholders = sorted({name.split(".", 2)[2] for name in delta if is_token(name)})
    words = [caption, *(placeholder for placeholder in placeholders if placeholder not in caption)]
    return [public(word) for word in words if word]


def kohya_metadata(config: RunConfig, model: DiffusionModel, delta: Weights, step: int) -> dict[str, str]:
    predicts_v = model.scheduler_config.get("prediction_type") == "v_prediction"
    version, architecture = _base_names(model, predicts_v)
    layers = next(iter(lora_factors(delta).values()))
    title = public(Path(config.output_dir).resolve().name)
    height, width = model.default_size
    metadata = {
        "ss_network_module": "networks.lora",
        "ss_network_dim": lora_rank(layers),
        "ss_network_alpha": float(delta[LORA_ALPHA]),
        "ss_base_model_version": version,
        "ss_v2": version.startswith("sd_v2"),
        "ss_sd_model_name": public(config.model.pretrained or ""),
        "ss_output_name": title,
        "ss_steps": step,
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{architecture}/lora",
        "modelspec.implementation": "diffusers",
        "modelspec.title": title,
        "modelspec.resolution": f"{width}x{height}",
        "modelspec.prediction_type": "v" if predicts_v else "epsilon",
    }
    if words := trigger_words(config, delta):
        metadata["modelspec.trigger_phrase"] = ", ".join(words)
    return {name: str(value) for name, value in metadata.items()}


def _base_names(model: DiffusionModel, predicts_v: bool) -> tuple[str, str]:
    """What kohya and ModelSpec call the base model."""
    if model.family.pipeline == "StableDiffusionXLPipeline":
        return "sdxl_base_v1-0", "stable-diffusion-xl-v1-base"
    suffix = "_v" if predicts_v else ""
    if model.denoiser.network.config.cross_attention_dim == _SD2_TEXT_WIDTH:
        return f"sd_v2{suffix}", "stable-diffusion-v2-768-v" if predicts_v else "stable-diffusion-v2-512"
    return f"sd_v1{suffix}", "stable-diffusion-v1"
