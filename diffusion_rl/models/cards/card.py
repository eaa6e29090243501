"""An export's README.md: a model card, with the YAML head that the Hugging Face Hub reads."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import jinja2
from huggingface_hub import ModelCardData

from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.stage import Sections
from diffusion_rl.config.trainers.rewarded import RewardedSettings
from diffusion_rl.io import layout
from diffusion_rl.io.measures import Row, drifts, gains
from diffusion_rl.io.previews import Sample
from diffusion_rl.models.cards.snippet import snippet
from diffusion_rl.models.cards.text import markdown, public, trigger_words
from diffusion_rl.models.export import has_pipeline, read_manifest
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import Weights, is_lora, is_token


class _Picture(NamedTuple):
    prompt: str
    file: str


def write_card(
    export: Path, config: Sections, model: DiffusionModel, delta: Weights, metrics: list[Row], samples: Sequence[Sample]
) -> None:
    """Add the card to a written export. `metrics` are the run's rows, and `samples` were drawn by this very model."""
    manifest = read_manifest(export)
    step = manifest["step"]
    scale = manifest["scale"]
    # The run measured its own steps, and never a blend.
    measured = [row for row in metrics if row["step"] == step and scale == 1]

    pictures = []
    for sample, file in zip(samples, layout.CARD_PICTURES, strict=False):
        sample.image.save(export / file)
        pictures.append(_Picture(public(sample.prompt), file))
    words = trigger_words(config, delta)
    kinds = _kinds(export, model, delta)
    text = _template().render(
        head=_head(config, model, kinds, words, pictures),
        kinds=kinds,
        base=public(config.model.pretrained or ""),
        trainer=public(config.trainer_settings.type),
        rewards=_reward_names(config),
        step=step,
        scale=scale,
        words=words,
        pictures=pictures,
        gain=next(iter(gains(measured)), None),
        drift=next(iter(drifts(measured)), None),
        snippet=snippet(export, config, model, _example_prompt(config, words, pictures)),
    )
    (export / layout.CARD).write_text(text, encoding="utf-8", errors="replace")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["markdown"] = markdown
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


def _reward_names(config: Sections) -> list[str]:
    trainer = config.trainer_settings
    return [public(reward.label) for reward in trainer.rewards] if isinstance(trainer, RewardedSettings) else []


def _head(
    config: Sections, model: DiffusionModel, kinds: dict[str, str], words: list[str], pictures: list[_Picture]
) -> str:
    head: dict[str, Any] = {"tags": ["diffusion_rl", *kinds]}
    if base := config.model.pretrained:
        # The hub refuses a card whose `base_model` is not one of its ids.
        head["base_model_folder" if Path(base).exists() else "base_model"] = public(base)
    if hasattr(diffusers, model.family.pipeline):
        head["library_name"] = "diffusers"
        head["pipeline_tag"] = "text-to-image" if model.reads_text else "unconditional-image-generation"
    if words:
        head["instance_prompt"] = ", ".join(words)
    if model.reads_text and pictures:
        head["widget"] = [{"text": picture.prompt, "output": {"url": picture.file}} for picture in pictures]
    return ModelCardData(**head).to_yaml()


def _example_prompt(config: Sections, words: list[str], pictures: list[_Picture]) -> str:
    """A prompt that the run knows, and with a trigger word if there is any."""
    known = [picture.prompt for picture in pictures]
    if isinstance(config.data, PromptsConfig):
        known += [public(prompt) for prompt in config.data.prompts or []]
    if not words:
        return known[0] if known else "a photo"
    triggered = [prompt for prompt in known if any(word in prompt for word in words)]
    return triggered[0] if triggered else ", ".join(words)
