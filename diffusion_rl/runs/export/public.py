"""What other tools and people are told of an export: text that is safe to show, and a LoRA's metadata."""

import html
import re

from diffusion_rl.config.public import shareable
from diffusion_rl.config.stage import RunConfig, as_json
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import LORA_ALPHA, Weights, is_token, lora_factors, lora_rank
from diffusion_rl.models.weights.files import OUR_MARK
from diffusion_rl.models.weights.kinds import base_names
from diffusion_rl.redaction import redact
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.lineage import Training, earlier_trainings, training_of, trigger_words
from diffusion_rl.version import __version__

_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]()#|~!$:]")


def public(text: str) -> str:
    """One line that may be shown to anyone."""
    return " ".join(redact(shareable(text)).split())


def markdown(text: str) -> str:
    return html.escape(_MARKDOWN_SIGNS.sub(r"\\\g<0>", text), quote=False)


def python(text: str) -> str:
    """A string literal with no backtick, which could end the block of code around it."""
    return repr(text).replace("`", r"\x60")


def published_trainings(run: RunFolder, config: RunConfig, delta: Weights) -> list[Training]:
    """All that went into `delta`. Added words that none of them trained, such as loaded ones, go with the last."""
    trainings = [*earlier_trainings(run), training_of(as_json(config))]
    known = " ".join(trigger_words(trainings))
    placeholders = sorted({name.split(".", 2)[2] for name in delta if is_token(name)})
    trainings[-1].words.extend(placeholder for placeholder in placeholders if placeholder not in known)
    return [
        Training(public(kind), [*map(public, rewards)], [*map(public, words)]) for kind, rewards, words in trainings
    ]


def title_of(run: RunFolder) -> str:
    return public(run.whole_run.path.resolve().name)


def model_metadata(config: RunConfig, model: DiffusionModel) -> dict[str, str]:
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
