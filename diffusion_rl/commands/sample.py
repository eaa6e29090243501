"""`diffusion-rl sample`: images from a run, a checkpoint, an export or a base model."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.commands.preflight import check_sampling
from diffusion_rl.config.base import ELSEWHERE, locations
from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.loading import overridden, validate
from diffusion_rl.config.sections import SampleConfig
from diffusion_rl.config.stage import Config
from diffusion_rl.data.examples import Example, ExampleLoader
from diffusion_rl.data.images import Buckets
from diffusion_rl.data.loading import buckets_for, to_inputs
from diffusion_rl.data.prompts import load_prompts
from diffusion_rl.data.shards.embeddings import load_array
from diffusion_rl.data.sources import read_source
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.io.images import Size, decode_image, grid, headed, labelled, save_png, to_pil
from diffusion_rl.io.messages import Counter
from diffusion_rl.io.text import clean_line
from diffusion_rl.models.editing import source_images, source_of, with_source
from diffusion_rl.models.few_steps import with_distillation
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import check_base, load_model, open_source
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.presets import quantization_for
from diffusion_rl.models.sampler import check_settings, generate
from diffusion_rl.models.source import INDEX
from diffusion_rl.models.vision import load_vision
from diffusion_rl.models.weights.delta import DeltaSource, Weights, apply_delta, is_alpha, is_lora, named_weights
from diffusion_rl.parallel.strategy import Parallel
from diffusion_rl.runs.export.files import has_pipeline
from diffusion_rl.runs.results import Result, chosen_checkpoint, delta_at, is_export, open_result, result_checkpoint
from diffusion_rl.training.build import place_model
from diffusion_rl.training.environment import explained_failures, launched

_OTHER_BASE = ("model.pretrained", "model.config", "model.vae", "model.loras")
_SETTABLE = (
    "sample",
    *_OTHER_BASE,
    "model.few_steps",
    "model.quantize",
    "model.tile_vae",
    "scheduler.shift",
    "train.precision",
)
_USUAL_IMAGES = 8
_GRID_IMAGES, _COMPARED_IMAGES = 64, 12

log = redaction.logger(__name__)


@dataclass(frozen=True)
class SampleRequest:
    source: str
    prompts: Sequence[str]
    images: Sequence[Path]
    encoder: str | None
    count: int | None
    seed: int
    steps: Sequence[int | Literal["best"]]
    scales: Sequence[float]
    overrides: Sequence[str]


class _Variant(NamedTuple):
    notes: dict[str, str]
    delta: DeltaSource


def sample(request: SampleRequest, output: Path | None) -> tuple[list[Image], Path | None]:
    """Draw `count` images of each input for each step and scale. In `output` they go beside earlier ones, with a grid.

    Returns the images, unless they were written, and the grid's path.
    """
    check_sampling(request.prompts, request.count, len(request.images))
    if request.encoder and not request.images:
        raise InputError("--encoder needs --image")
    if output and output.is_file():
        raise InputError(f"--output {output}: this is a file, not a folder")
    with launched() as parallel, explained_failures():
        result, variants = _open(request)
        config = _sampling_config(result, request, parallel)
        log.info("loading %s", config.model.pretrained or request.source)
        model = load_model(config)
        if not any(assignment.startswith((*_OTHER_BASE, "scheduler.")) for assignment in request.overrides):
            check_base(result.fingerprints, model, request.source)
        check_settings(model, config.sample)
        deltas = [variant.delta(model) for variant in variants]

        number = _next_number(output) if output else 0
        images: list[Image] = []
        rows: dict[str, list[Tensor]] = {}
        for variant, ready in zip(variants, _with_each(deltas, model, config, parallel), strict=True):
            sources = _inputs(ready, config, request)
            count = request.count or max(1, _USUAL_IMAGES // len(sources))
            most_shown = _GRID_IMAGES if len(variants) == 1 else _COMPARED_IMAGES
            shown_of_each = min(count, max(1, most_shown // len(sources)))
            drawn = _draw(ready, config, sources[[row for row in range(len(sources)) for _ in range(count)]], request)
            shown = []
            for row, (pixels, image) in enumerate(drawn):
                image.info.update(variant.notes.items())
                if row % count < shown_of_each:
                    shown.append(pixels)
                if output:
                    _write(image, output / f"{number:04}-{len(rows) * count * len(sources) + row:03}.png")
                else:
                    images.append(image)
            rows[", ".join(f"{name} {value}" for name, value in variant.notes.items())] = shown
    if output is None:
        return images, None
    if shown_of_each < count:
        log.info("the grid shows the first %d of each prompt's %d pictures", shown_of_each, count)
    path = output / f"{number:04}-grid.png"
    save_png(_grid(rows, sources, shown_of_each), path)
    return [], path


def _open(request: SampleRequest) -> tuple[Result, list[_Variant]]:
    path = Path(request.source)
    is_trained = is_export(path) or (path.is_dir() and not (path / INDEX).exists())
    if request.steps and (is_export(path) or not is_trained):
        raise InputError(f"--step needs a run's folder, and {path} has no checkpoints")
    if not is_trained:
        if request.scales:
            raise InputError(f"--scale has no effect, because {path} is a base model")
        raw = {"model": {"pretrained": request.source}, "trainer": {"type": "sft"}, "data": {"type": "shapes"}}
        config = validate(Config, raw, request.source)
        return Result(config, lambda _model: {}, {}), [_Variant({}, lambda _model: {})]

    result = open_result(path)
    variants = []
    steps: list[Any] = list(dict.fromkeys(request.steps)) or [None]
    scales: list[Any] = list(dict.fromkeys(request.scales)) or [None]
    for step, scale in product(steps, scales):
        notes = {} if step is None else {"step": str(step)}
        notes |= {} if scale is None else {"scale": f"{scale:g}"}
        strength = 1.0 if scale is None else scale
        if is_export(path):
            variants.append(_Variant(notes, partial(_scaled_export, path, result.delta, strength)))
        else:
            checkpoint = result_checkpoint(path) if step is None else chosen_checkpoint(path, step)
            variants.append(_Variant(notes, partial(delta_at, checkpoint, strength)))
    return result, variants


def _sampling_config(result: Result, request: SampleRequest, parallel: Parallel) -> Config:
    """The evaluation's sampler, with the overrides. Another base model gets its own sampler and steps."""
    config, overrides = result.config, request.overrides
    sample = config.evaluation_sample
    if any(assignment.startswith("sample.timesteps") for assignment in overrides):
        sample = SampleConfig(**sample.model_dump(exclude={"steps", "timesteps"}, exclude_unset=True))
    config = overridden(config.model_copy(update={"sample": sample}), overrides, _SETTABLE, "sampling")
    if not config.model.pretrained:
        return config
    source = open_source(config.model)
    is_settled = any(assignment.startswith("model.few_steps") for assignment in overrides)
    if not (is_settled or result.config.model.few_steps) and any(own.startswith(_OTHER_BASE) for own in overrides):
        config = config.with_value("model.few_steps", None)
    config = with_distillation(config, source)
    if config.model.few_steps and not result.config.model.few_steps and not config.sample.timesteps:
        own = config.sample.model_copy(update={"steps": config.model.few_steps, "guidance_scale": None})
        config = overridden(config.model_copy(update={"sample": own}), overrides, _SETTABLE, "sampling")
    if result.config.model.few_steps is None and not any(own.startswith("model.quantize") for own in overrides):
        config = config.with_value("model.quantize", quantization_for(source, parallel.device))
    return config


def _scaled_export(export: Path, source: DeltaSource, scale: float, model: DiffusionModel) -> Weights:
    delta = source(model)
    if scale != 1 and (has_pipeline(export) or not any(map(is_lora, delta))):
        raise InputError(f"--scale: {export} holds no LoRA to scale; give the run's folder")
    return {name: scale * weight if name.endswith(".lora_B.weight") else weight for name, weight in delta.items()}


def _with_each(
    deltas: list[Weights], model: DiffusionModel, config: Config, parallel: Parallel
) -> Iterator[DiffusionModel]:
    """The freshly loaded `model` with each delta in turn. It is loaded again only where a LoRA's shape changes."""
    previous = None
    for delta in deltas:
        if previous is not None and _layout(previous) == _layout(delta):
            for name, parameter in named_weights(model).items():
                if name in delta:
                    parameter.data = delta[name].to(parameter, copy=True)
            model.conditioner.forget_prompts()
        else:
            if previous is not None:
                for network in model.networks.values():
                    network.to("meta")  # which frees the device
                model = load_model(config)
            apply_delta(model, delta)
            place_model(model, config, parallel)
        previous = delta
        yield model


def _layout(delta: Weights) -> dict[str, object]:
    return {name: float(weight) if is_alpha(name) else weight.shape for name, weight in delta.items()}


def _inputs(model: DiffusionModel, config: Config, request: SampleRequest) -> Inputs:
    if request.images and model.family.editing:
        return _edit_inputs(model, request)
    if request.images:
        return _image_inputs(model, request)
    inputs = _prompt_inputs(model, config, request.prompts)
    if model.edits and not all(map(source_of, inputs.prompts)):
        raise InputError("this model edits a picture; give --image and --prompt")
    return inputs


def _edit_inputs(model: DiffusionModel, request: SampleRequest) -> Inputs:
    """Every prompt for every picture, in the bucket that the pictures share."""
    if not request.prompts:
        raise InputError("give --prompt, which says how to edit the picture")
    if request.encoder:
        raise InputError("--encoder has no effect, because the model reads no image embedding")
    pictures = (decode_image(file, str(file)) for file in request.images)
    size, *others = {buckets_for(model).nearest(Size(picture.height, picture.width)) for picture in pictures}
    if others:
        raise InputError("--image: the pictures differ in shape; edit each shape with a command of its own")
    sources = [read_source(file, size) for file in request.images]
    prompts = [clean_line(prompt, "--prompt") for prompt in request.prompts]
    return Inputs([with_source(prompt, source) for source in sources for prompt in prompts], size=size)


def _draw(
    model: DiffusionModel, config: Config, inputs: Inputs, request: SampleRequest
) -> Iterator[tuple[Tensor, Image]]:
    log.info("drawing %d pictures in %d steps", len(inputs), config.sample.steps)
    counter = Counter("pictures", len(inputs))
    for rows in chunks(range(len(inputs)), config.sample.batch_size):
        drawn = generate(model, config.sample, inputs[rows], generators_for(rows, request.seed, "preview"))
        counter.add(len(rows))
        for row, pixels, image in zip(rows, drawn, to_pil(drawn), strict=True):
            image.info |= {"prompt": str(inputs.prompts[row]), "seed": str(request.seed), "number": str(row)}
            yield pixels, image


def _write(image: Image, path: Path) -> None:
    """The prompt goes into a caption file too, so that the folder can be trained on."""
    save_png(image, path, **{str(name): value for name, value in image.info.items()})
    if prompt := image.info["prompt"]:
        path.with_suffix(".txt").write_text(prompt + "\n", encoding="utf-8")


def _grid(rows: dict[str, list[Tensor]], sources: Inputs, count: int) -> Image:
    """Steps and scales are rows, so that the pictures of one seed stand in one column, under their prompt."""
    given = source_images(sources.prompts) if source_of(sources.prompts[0]) else sources.images
    if "" in rows and given is None:
        return grid(torch.stack(rows[""]))
    if "" in rows and given is not None:  # each row starts with its source
        own_rows = zip(given, chunks(rows[""], count), strict=True)
        return grid(torch.stack([image for source, own in own_rows for image in (source, *own)]), count + 1)
    if given is not None:
        rows = {"source": list(given.repeat_interleave(count, 0))} | rows
    sheet = labelled({label: grid(torch.stack(row), len(row)) for label, row in rows.items()})
    return headed(sheet, sources.prompts)


def _next_number(folder: Path) -> int:
    matches = [re.match(r"\d+", file.name) for file in folder.glob("*")]
    return 1 + max((int(match[0]) for match in matches if match), default=0)


def _prompt_inputs(model: DiffusionModel, config: Config, prompts: Sequence[str]) -> Inputs:
    if model.embedding_dim:
        raise InputError("this model draws variations of an image; give --image")
    if not model.reads_text:
        if prompts:
            raise InputError("--prompt has no effect, because the model is unconditional")
        return Inputs([""])
    if prompts:
        return Inputs([clean_line(prompt, "--prompt") for prompt in prompts])
    if config.sample.preview_prompts:
        return Inputs(config.sample.preview_prompts)
    files_are_known = not any(location.startswith(ELSEWHERE) for _, location in locations(config.data))
    if isinstance(config.data, PromptsConfig) and files_are_known:
        return Inputs(load_prompts(config.data, model)[:_USUAL_IMAGES])
    raise InputError("this model reads text; give --prompt")


def _image_inputs(model: DiffusionModel, request: SampleRequest) -> Inputs:
    """A file is a picture, or a .npy array of embeddings."""
    files, encoder = request.images, request.encoder
    if request.prompts:
        raise InputError("give --prompt or --image, not both: this model does not edit pictures")
    if not model.embedding_dim:
        raise InputError("--image has no effect, because the model reads no image embedding")
    if all(file.suffix == ".npy" for file in files):
        tables = [torch.atleast_2d(torch.from_numpy(load_array(file, str(file))).float()) for file in files]
        return Inputs.joined([model.with_embeddings(Inputs([""] * len(table), table)) for table in tables])
    loader = ExampleLoader([], Buckets.only(model.default_size))
    examples = [loader.decode(Example(str(file), file)) for file in files]
    for example in examples:
        if example.error:
            raise InputError(example.error)
    inputs = to_inputs(examples)
    if encoder and inputs.images is not None:
        inputs = replace(inputs, embeddings=load_vision(encoder).to(model.device).features(inputs.images))
    return model.with_embeddings(inputs)
