"""An export's README.md: a model card, with the YAML head that the Hugging Face Hub reads."""

import html
import re
import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import jinja2
import torch
from huggingface_hub import ModelCardData
from PIL.Image import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl.config.data import PromptsConfig, ShapesConfig
from diffusion_rl.config.public import public
from diffusion_rl.config.stage import RunConfig
from diffusion_rl.data.prompts import BUILT_IN
from diffusion_rl.evaluation.best import Row, describe_choice, gain_in, gain_of, looks_by_step
from diffusion_rl.io.images import grid
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import Weights, is_lora, is_token
from diffusion_rl.models.weights.files import comfyui_file
from diffusion_rl.runs import layout
from diffusion_rl.runs.answers import outcome_of, why_exported
from diffusion_rl.runs.export.files import has_pipeline, read_manifest
from diffusion_rl.runs.export.snippet import snippet
from diffusion_rl.runs.history import drift_of, named_gains
from diffusion_rl.runs.lineage import Training, trigger_words
from diffusion_rl.runs.previews import Sample

_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]()#|~!$:]")


class _Picture(NamedTuple):
    prompt: str
    file: str


def write_card(
    export: Path,
    config: RunConfig,
    model: DiffusionModel,
    delta: Weights,
    metrics: list[Row],
    samples: Sequence[Sample],
) -> None:
    """Add the card to a written export. `metrics` are the run's rows, and `samples` were drawn by this very model."""
    manifest = read_manifest(export)
    step = manifest["step"]
    scale = manifest["scale"]
    # The run measured its own steps, and never a blend.
    look = looks_by_step(metrics).get(step, {}) if scale == 1 else {}

    if model.edits and not config.sample.publish_sources:  # an edit shows most of its source
        samples = []
    pictures = []
    for sample, file in zip(samples, layout.CARD_PICTURES, strict=False):
        _beside_its_source(sample).save(export / file)
        pictures.append(_Picture(public(sample.prompt) if _may_show_prompts(config) else "", file))
    trainings = [Training(**own) for own in manifest["trainings"]]
    words = trigger_words(trainings)
    kinds = _kinds(export, model, delta)
    text = _template().render(
        head=_head(config, model, kinds, words, pictures),
        kinds=kinds,
        base=public(config.model.pretrained or ""),
        training=trainings[-1],
        earlier=trainings[:-1],
        outcome=outcome_of(looks_by_step(metrics), step, trainings[-1].rewards) if look else None,
        why=why_exported(metrics, step),
        stock_remark=model.family.stock_remark,
        step=step,
        scale=scale,
        words=words,
        pictures=pictures,
        comfy_file=comfyui_file(export),
        no_prompt="not published" if model.reads_text else "none",
        choice=describe_choice(metrics, step),
        gain=gain_of(look),
        evaluated=gain_in(look, "eval") if gain_in(look, "watch") else None,
        gains={public(name): gain for name, gain in named_gains(look).items()},
        drift=drift_of(look),
        snippet=snippet(export, config, model, _example_prompt(config, words, pictures, model.edits)),
    )
    (export / layout.CARD).write_text(text, encoding="utf-8", errors="replace")


def _markdown(text: str) -> str:
    return html.escape(_MARKDOWN_SIGNS.sub(r"\\\g<0>", text), quote=False)


def _beside_its_source(sample: Sample) -> Image:
    if sample.source is None:
        return sample.image
    return grid(torch.stack([pil_to_tensor(sample.source), pil_to_tensor(sample.image)]))


def _may_show_prompts(config: RunConfig) -> bool:
    """Whether the previews' prompts were written in the config. Those from the user's data may be private."""
    data = config.data
    if config.sample.preview_prompts or (config.evaluate and config.evaluate.prompts) or isinstance(data, ShapesConfig):
        return True
    if isinstance(data, PromptsConfig):
        return data.source is None or (data.source in BUILT_IN and not data.changed("nouns", "activities"))
    if getattr(config.trainer, "subject", None):
        return True
    return bool(getattr(data, "caption", None) or getattr(config.trainer, "templates", None))


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["markdown"] = _markdown
    return environment.get_template("card.md.jinja")


def _kinds(export: Path, model: DiffusionModel, delta: Weights) -> dict[str, str]:
    """What the export holds, by the hub's tag for it."""
    kinds = {}
    if has_pipeline(export):
        kinds["diffusion-model"] = "model weights"
    if model.family.loads_lora and any(map(is_lora, delta)):
        kinds["lora"] = "LoRA"
    if any(map(is_token, delta)):
        kinds["textual_inversion"] = "textual inversion"
    return kinds


def _head(
    config: RunConfig, model: DiffusionModel, kinds: dict[str, str], words: list[str], pictures: list[_Picture]
) -> str:
    head: dict[str, Any] = {"tags": ["diffusion_rl", *kinds]}
    if base := config.model.pretrained:
        # The hub refuses a card whose `base_model` is not one of its ids.
        head["base_model_folder" if Path(base).exists() else "base_model"] = public(base)
    if hasattr(diffusers, model.family.pipeline):
        head["library_name"] = "diffusers"
        head["pipeline_tag"] = "text-to-image" if model.reads_text else "unconditional-image-generation"
    if model.edits:
        head["pipeline_tag"] = "image-to-image"
    if words:
        head["instance_prompt"] = ", ".join(words)
    if model.reads_text and pictures:
        head["widget"] = [{"text": picture.prompt or "-", "output": {"url": picture.file}} for picture in pictures]
    return ModelCardData(**head).to_yaml()


def _example_prompt(config: RunConfig, words: list[str], pictures: list[_Picture], edits: bool) -> str:
    """A prompt that the run knows, and with a trigger word if there is any."""
    known = [picture.prompt for picture in pictures if picture.prompt]
    if isinstance(config.data, PromptsConfig):
        known += [public(prompt) for prompt in config.data.prompts or []]
    if not words:
        return next(iter(known), "say what to change" if edits else "a photo")
    triggered = [prompt for prompt in known if any(word in prompt for word in words)]
    return triggered[0] if triggered else ", ".join(words)


def open_card_with(export: Path, before_and_after: Path) -> None:
    """Put a picture of a whole run with stages under the card's title."""
    card = export / layout.CARD
    if not card.exists():
        return
    text = card.read_text("utf-8")
    shutil.copyfile(before_and_after, export / layout.CARD_COMPARISON)
    caption = "The base model is above, and this one below, on the same seeds."
    opening = f"![Before and after]({layout.CARD_COMPARISON})\n\n{caption}\n\n"
    card.unlink()  # which may be a link to the last stage's own
    card.write_text(text.replace("This is step ", f"{opening}This is step ", 1), encoding="utf-8")
