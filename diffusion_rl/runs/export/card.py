"""An export's README.md: a model card, with the YAML head that the Hugging Face Hub reads."""

import shlex
import shutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import jinja2
from huggingface_hub import ModelCardData

from diffusion_rl.config.base import is_safetensors
from diffusion_rl.config.data import PromptsConfig, ShapesConfig
from diffusion_rl.config.stage import RunConfig
from diffusion_rl.config.trainers import RewardedSettings
from diffusion_rl.data.prompts import BUILT_IN
from diffusion_rl.evaluation.best import Row, describe_choice, looks_by_step
from diffusion_rl.io.hub import Repository
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.schedulers import is_flow
from diffusion_rl.models.source import SingleFile
from diffusion_rl.models.weights import files
from diffusion_rl.models.weights.delta import Weights, is_lora, is_token
from diffusion_rl.runs import layout
from diffusion_rl.runs.export.files import has_pipeline, read_manifest
from diffusion_rl.runs.export.public import markdown, public, python, trigger_words
from diffusion_rl.runs.history import drift_of, gain_of, named_gains
from diffusion_rl.runs.previews import Sample

_DTYPE = "dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32"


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

    pictures = []
    for sample, file in zip(samples, layout.CARD_PICTURES, strict=False):
        sample.image.save(export / file)
        pictures.append(_Picture(public(sample.prompt) if _may_show_prompts(config) else "", file))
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
        no_prompt="not published" if model.reads_text else "none",
        choice=describe_choice(metrics, step, config.max_kid),
        gain=gain_of(look),
        gains={public(name): gain for name, gain in named_gains(look).items()},
        drift=drift_of(look),
        snippet=snippet(export, config, model, _example_prompt(config, words, pictures)),
    )
    (export / layout.CARD).write_text(text, encoding="utf-8", errors="replace")


def _may_show_prompts(config: RunConfig) -> bool:
    """Whether the previews' prompts were written in the config. Those from the user's data may be private."""
    data = config.data
    if config.sample.preview_prompts or (config.evaluate and config.evaluate.prompts) or isinstance(data, ShapesConfig):
        return True
    if isinstance(data, PromptsConfig):
        return data.source is None or (data.source in BUILT_IN and not data.changed("nouns", "activities"))
    return bool(getattr(data, "caption", None) or getattr(config.trainer, "templates", None))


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


def _reward_names(config: RunConfig) -> list[str]:
    trainer = config.trainer_settings
    return [public(reward.label) for reward in trainer.rewards] if isinstance(trainer, RewardedSettings) else []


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
    if words:
        head["instance_prompt"] = ", ".join(words)
    if model.reads_text and pictures:
        head["widget"] = [{"text": picture.prompt or "-", "output": {"url": picture.file}} for picture in pictures]
    return ModelCardData(**head).to_yaml()


def _example_prompt(config: RunConfig, words: list[str], pictures: list[_Picture]) -> str:
    """A prompt that the run knows, and with a trigger word if there is any."""
    known = [picture.prompt for picture in pictures if picture.prompt]
    if isinstance(config.data, PromptsConfig):
        known += [public(prompt) for prompt in config.data.prompts or []]
    if not words:
        return known[0] if known else "a photo"
    triggered = [prompt for prompt in known if any(word in prompt for word in words)]
    return triggered[0] if triggered else ", ".join(words)


class Snippet(NamedTuple):
    language: str
    code: str


def snippet(export: Path, config: RunConfig, model: DiffusionModel, prompt: str) -> Snippet:
    """Stock diffusers where it has a pipeline for the model, and otherwise this package's command."""
    if not hasattr(diffusers, model.family.pipeline):
        return Snippet("sh", _command(model, prompt))
    imports = ["import diffusers", "import torch"]
    if len(model.text) > 1 and files.embedding_files(export):
        imports.append("from safetensors.torch import load_file")
    lines = [
        *imports,
        "",
        'export = "."  # the folder that holds this file',
        *([_DTYPE] if model.family.needs_bf16 else []),
        *_pipeline(export, config, model),
        *_scheduler(export, model),
        *_frozen_loras(export, config),
        *_adapters(export, model),
        'pipeline.to("cuda" if torch.cuda.is_available() else "cpu")',
        "",
        f"image = pipeline({', '.join(_arguments(config, model, prompt))}).images[0]",
        'image.save("image.png")',
    ]
    return Snippet("python", "\n".join(lines))


def _command(model: DiffusionModel, prompt: str) -> str:
    words = ["diffusion-rl", "sample", "."]
    if model.embedding_dim:
        words += ["--image", "picture.png" if model.family.settings.get("image_encoder") else "embeddings.npy"]
    elif model.reads_text:
        words.append(f"--prompt={prompt}")
    return shlex.join(words)


def _pipeline(export: Path, config: RunConfig, model: DiffusionModel) -> list[str]:
    arguments = ["dtype=dtype"] if model.family.needs_bf16 else []
    if has_pipeline(export):
        kind = "DiffusionPipeline" if model.reads_text else "DDIMPipeline"
        return [f"pipeline = diffusers.{kind}.from_pretrained({', '.join(['export', *arguments])})"]

    lines = [_location("base", config.model.pretrained or "")]
    if config.model.revision:
        arguments.append(f"revision={python(config.model.revision)}")
    if config.model.variant:
        arguments.append(f"variant={python(config.model.variant)}")
    if not config.model.t5:
        arguments += ["text_encoder_3=None", "tokenizer_3=None"]
    source = model.source
    configs = "base"
    if isinstance(source, SingleFile):
        configs = "configs"
        lines.append(_location(configs, source.name))
    if config.model.vae:
        lines += _replacement_vae(config.model.vae, configs, model)
        arguments.append("vae=vae")

    loader = "DiffusionPipeline.from_pretrained(base"
    if isinstance(source, SingleFile) and source.holds(type(model.codec), "vae"):
        loader = f"{model.family.pipeline}.from_single_file(base, config=configs"
    elif isinstance(source, SingleFile):
        name, kind = model.denoiser.name, type(model.denoiser.network).__name__.removeprefix("FSDP")
        options = f'config=configs, subfolder="{name}"' + (", dtype=dtype" if model.family.needs_bf16 else "")
        lines.append(f"{name} = diffusers.{kind}.from_single_file(base, {options})")
        loader = f"DiffusionPipeline.from_pretrained(configs, {name}={name}"
    return [*lines, f"pipeline = diffusers.{', '.join([loader, *arguments])})"]


def _location(variable: str, location: str) -> str:
    kind = "file" if Path(location).is_file() else "folder"
    remark = f"  # a local {kind}: put its path here" if Path(location).exists() else ""
    return f"{variable} = {python(public(location))}{remark}"


def _replacement_vae(location: str, configs: str, model: DiffusionModel) -> list[str]:
    kind = f"diffusers.{type(model.networks['vae']).__name__}"
    if is_safetensors(location):
        loader = f'from_single_file(vae, config={configs}, subfolder="vae")'
    elif Repository(location).local_path("config.json"):
        loader = "from_pretrained(vae)"
    else:
        loader = 'from_pretrained(vae, subfolder="vae")'
    return [_location("vae", location), f"vae = {kind}.{loader}"]


def _frozen_loras(export: Path, config: RunConfig) -> list[str]:
    lines = []
    for lora in [] if has_pipeline(export) else config.model.loras:
        lines += [
            _location("lora", lora.path),
            "pipeline.load_lora_weights(lora)",
            f"pipeline.fuse_lora(lora_scale={lora.scale})",
            "pipeline.unload_lora_weights()",
        ]
    return lines


def _scheduler(export: Path, model: DiffusionModel) -> list[str]:
    if is_flow(model.scheduler_config):
        kind = "diffusers.FlowMatchEulerDiscreteScheduler"
        clipping = ""
    else:
        kind = "diffusers.DDIMScheduler"
        clipping = f", clip_sample={model.scheduler_config.get('clip_sample', True)}"
    if (export / "scheduler").exists():
        return [f'pipeline.scheduler = {kind}.from_pretrained(export, subfolder="scheduler"{clipping})']
    return [f"pipeline.scheduler = {kind}.from_config(pipeline.scheduler.config{clipping})"]


def _adapters(export: Path, model: DiffusionModel) -> list[str]:
    lines = []
    if model.family.loads_lora and (export / files.LORA_FILE).exists():
        lines.append(f'pipeline.load_lora_weights(export, weight_name="{files.LORA_FILE}")')
    for path in files.embedding_files(export):
        if len(model.text) == 1:
            lines.append(f'pipeline.load_textual_inversion(export, weight_name="{path.name}")')
            continue
        placeholder = python(next(iter(files.read_embedding(path))).split(".", 2)[2])
        lines.append(f'vectors = load_file(f"{{export}}/{path.name}")')
        for key, suffix in (("clip_l", ""), ("clip_g", "_2")):
            encoder = f"pipeline.tokenizer{suffix}, pipeline.text_encoder{suffix}"
            lines.append(f'pipeline.load_textual_inversion(vectors["{key}"], {placeholder}, {encoder})')
    return lines


def _arguments(config: RunConfig, model: DiffusionModel, prompt: str) -> list[str]:
    sample = config.evaluation_sample
    steps = f"num_inference_steps={sample.steps}"
    if not model.reads_text:
        return [steps, "use_clipped_model_output=True"]

    guidance = model.family.guidance
    negative_prompt = python(public(sample.negative_prompt)) if sample.negative_prompt else ""
    arguments = [f"prompt={python(prompt)}", steps, *guidance.stock_arguments(guidance.scale(sample), negative_prompt)]
    if sample.eta and not is_flow(model.scheduler_config):
        arguments.append(f"eta={sample.eta}")
    if size := model.configured_size:
        arguments += [f"height={size.height}", f"width={size.width}"]
    if config.model.changed("t5_tokens"):
        arguments.append(f"max_sequence_length={config.model.t5_tokens}")
    return arguments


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
