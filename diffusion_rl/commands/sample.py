"""`diffusion-rl sample`: images from a run, a checkpoint or an export."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from diffusion_rl.config.base import ELSEWHERE, locations
from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.loading import overridden
from diffusion_rl.config.stage import Config
from diffusion_rl.data.examples import Example, ExampleLoader
from diffusion_rl.data.images import Buckets
from diffusion_rl.data.loading import to_inputs
from diffusion_rl.data.prompts import load_prompts
from diffusion_rl.data.shards.embeddings import load_array
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.io.images import grid, save_png, to_pil
from diffusion_rl.io.text import clean_line
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import check_base, load_model
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import check_settings, generate
from diffusion_rl.models.vision import load_vision
from diffusion_rl.models.weights.delta import apply_delta
from diffusion_rl.runs.results import open_result
from diffusion_rl.training.build import place_model
from diffusion_rl.training.environment import explained_failures, launched

_OTHER_BASE = ("model.pretrained", "model.config", "model.vae", "model.loras")
_USUAL_IMAGES = 8
_GRID_IMAGES = 64


@dataclass(frozen=True)
class SampleRequest:
    source: Path
    output: Path
    prompts: Sequence[str]
    images: Sequence[Path]
    encoder: str | None
    count: int | None
    seed: int
    overrides: Sequence[str]


def sample(request: SampleRequest) -> Path:
    """Write `count` images for each prompt or source image, never over earlier ones, and return their grid's path."""
    if request.encoder and not request.images:
        raise InputError("--encoder needs --image")
    if request.prompts and request.images:
        raise InputError("give --prompt or --image, not both")
    if request.output.is_file():
        raise InputError(f"--output {request.output}: this is a file, not a folder")
    with launched() as parallel, explained_failures():
        result = open_result(request.source)
        config = _overridden(result.config, request.overrides)
        model = load_model(config)
        if not any(assignment.startswith(_OTHER_BASE) for assignment in request.overrides):
            check_base(result.fingerprints, model, str(request.source))
        check_settings(model, config.sample)
        apply_delta(model, result.delta(model))
        place_model(model, config, parallel)
        if request.images:
            sources = _image_inputs(model, request.images, request.encoder)
        else:
            sources = _prompt_inputs(model, config, request.prompts)
        return _write_images(model, config, sources, request)


def _write_images(model: DiffusionModel, config: Config, sources: Inputs, request: SampleRequest) -> Path:
    count = request.count or max(1, _USUAL_IMAGES // len(sources))
    inputs = sources[[row for row in range(len(sources)) for _ in range(count)]]
    number = _next_number(request.output)
    shown: list[Tensor] = []
    for rows in chunks(range(len(inputs)), config.sample.batch_size):
        drawn = generate(model, config.sample, inputs[rows], generators_for(rows, request.seed, "preview"))
        for row, image in zip(rows, to_pil(drawn), strict=True):
            save_png(image, request.output / f"{number:04}-{row:03}.png")
        shown += drawn[: _GRID_IMAGES - len(shown)]

    columns = min(8, len(shown))
    if sources.images is not None and len(shown) == len(inputs):  # each row starts with its source
        rows_of_variations = zip(sources.images, chunks(shown, count), strict=True)
        shown = [image for source, variations in rows_of_variations for image in (source, *variations)]
        columns = count + 1
    path = request.output / f"{number:04}-grid.png"
    save_png(grid(torch.stack(shown), columns), path)
    return path


def _next_number(folder: Path) -> int:
    matches = [re.match(r"\d+", file.name) for file in folder.glob("*.png")]
    return 1 + max((int(match[0]) for match in matches if match), default=0)


def _overridden(config: Config, overrides: Sequence[str]) -> Config:
    """`config` with its evaluation's sampler as the `sample` section, and `overrides` over that."""
    for assignment in overrides:
        key = assignment.partition("=")[0]
        if not re.fullmatch(
            r"sample\.\w+|model\.(pretrained|config|vae|quantize|tile_vae|loras\b.*)|train\.precision", key
        ):
            raise InputError(f"--set {key}: only sample.*, the model's files and train.precision apply to sampling")
    return overridden(config.model_copy(update={"sample": config.evaluation_sample}), overrides)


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
        return Inputs(load_prompts(config.data)[:_USUAL_IMAGES])
    raise InputError("this model reads text; give --prompt")


def _image_inputs(model: DiffusionModel, files: Sequence[Path], encoder: str | None) -> Inputs:
    """A file is a picture, or a .npy array of embeddings."""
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
