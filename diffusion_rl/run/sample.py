"""`diffusion-rl sample`: images from a run, a checkpoint or an export."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count as count_from
from pathlib import Path

import torch

from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.loading import validate
from diffusion_rl.config.parsing import apply_override
from diffusion_rl.config.root import Config
from diffusion_rl.data.embeddings import load_array
from diffusion_rl.data.examples import Example, ExampleLoader
from diffusion_rl.data.loading import to_inputs
from diffusion_rl.data.prompts import load_prompts
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import Size, grid, save_png, to_pil
from diffusion_rl.io.text import clean_line
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.vision import load_vision
from diffusion_rl.models.weights import apply_weights
from diffusion_rl.parallel.processes import chunks
from diffusion_rl.run.build import begin, place
from diffusion_rl.run.failures import explained_failures
from diffusion_rl.run.results import open_result
from diffusion_rl.sampling import check_settings, generate, seeds

_GRID_IMAGES = 64


def sample(
    path: Path,
    output: Path,
    prompts: Sequence[str],
    images: Sequence[Path],
    encoder: str | None,
    count: int | None,
    seed: int,
    overrides: Sequence[str],
) -> Path:
    """Write `count` images for each prompt or source image, never over earlier ones, and return their grid's path."""
    runtime, (config, weights) = begin(), open_result(path)
    config = _overridden(config, overrides)
    model = load_model(config)
    check_settings(model, config.sample)
    apply_weights(model, weights(model))
    place(model, config, runtime)
    if encoder and not images:
        raise InputError("--encoder needs --image")
    sources = _image_inputs(model, images, encoder) if images else _prompt_inputs(model, config, prompts)
    if prompts and images:
        raise InputError("give --prompt or --image, not both")
    count = count or (max(1, 8 // len(sources)))
    inputs = sources[[row for row in range(len(sources)) for _ in range(count)]]
    taken = (re.match(r"\d+", file.name) for file in output.glob("*.png"))
    first = 1 + max((int(match[0]) for match in taken if match), default=0)
    shown = []
    with explained_failures():
        for rows in chunks(range(len(inputs)), config.sample.batch_size):
            drawn = generate(model, config.sample, inputs[rows], seeds(rows, seed, "preview"))
            for number, image in zip(count_from(rows[0]), to_pil(drawn)):
                save_png(image, output / f"{first:04}-{number:03}.png")
            shown += list(drawn[: max(0, _GRID_IMAGES - rows[0])])
    columns = min(8, len(shown))
    if sources.images is not None and len(shown) == len(inputs):  # each row starts with its source
        rows_of = zip(sources.images, chunks(shown, count), strict=True)
        shown, columns = [image for source, variations in rows_of for image in (source, *variations)], count + 1
    save_png(grid(torch.stack(shown), columns), path := output / f"{first:04}-grid.png")
    return path


def _overridden(config: Config, overrides: Sequence[str]) -> Config:
    raw = config.model_dump(mode="json", include={"sample": True, "model": {"pretrained"}, "train": {"precision"}})
    for assignment in overrides:
        if not re.match(r"(sample\.\w+|model\.pretrained|train\.precision)=", assignment):
            raise InputError(
                f"--set {assignment}: only sample.*, model.pretrained and train.precision apply to sampling"
            )
        apply_override(raw, assignment)
    sections = {
        name: validate(type(own := getattr(config, name)), own.model_dump(mode="json") | values, "--set", name)
        for name, values in raw.items()
    }
    return config.model_copy(update=sections)


def _prompt_inputs(model: DiffusionModel, config: Config, prompts: Sequence[str]) -> Inputs:
    if model.embedding_dim:
        raise InputError("this model draws variations of an image; give --image")
    if not model.text:
        if prompts:
            raise InputError("--prompt has no effect, because the model is unconditional")
        return Inputs([""])
    own = config.sample.preview_prompts
    if not (prompts or own) and isinstance(config.data, PromptsConfig):
        own = load_prompts(config.data)[:8]
    if not (prompts or own):
        raise InputError("this model reads text; give --prompt")
    return Inputs([clean_line(prompt, "--prompt") for prompt in prompts or own or []])


def _image_inputs(model: DiffusionModel, files: Sequence[Path], encoder: str | None) -> Inputs:
    """A file is a picture, or a .npy array of embeddings."""
    if not model.embedding_dim:
        raise InputError("--image has no effect, because the model reads no image embedding")
    if all(file.suffix == ".npy" for file in files):
        rows = [torch.atleast_2d(torch.from_numpy(load_array(file, str(file))).float()) for file in files]
        return Inputs.joined([model.complete(Inputs([""] * len(part), part)) for part in rows])
    examples = [ExampleLoader([], Size(model.size, model.size)).decode(Example(str(file), file)) for file in files]
    for example in examples:
        if example.error:
            raise InputError(example.error)
    inputs = to_inputs(examples)
    if encoder and inputs.images is not None:
        inputs = replace(inputs, embeddings=load_vision(encoder).to(model.device).features(inputs.images))
    return model.complete(inputs)
