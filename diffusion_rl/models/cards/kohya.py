"""The metadata by which other tools know a LoRA: kohya's `ss_` keys, and Stability AI's ModelSpec."""

from pathlib import Path

from diffusion_rl.config.stage import Sections
from diffusion_rl.models.cards.text import public, trigger_words
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import LORA_ALPHA, Weights, lora_factors, lora_rank

_SD2_TEXT_WIDTH = 1024


def kohya_metadata(config: Sections, model: DiffusionModel, delta: Weights, step: int) -> dict[str, str]:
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
