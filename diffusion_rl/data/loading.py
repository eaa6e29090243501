"""From the `data` section to images for a model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from diffusion_rl.config.data import FolderConfig, ImagesConfig, PairsConfig, ShapesConfig, WebDatasetConfig
from diffusion_rl.data.base import Captions, ImageData
from diffusion_rl.data.examples import Example
from diffusion_rl.data.folder import scan_folder
from diffusion_rl.data.listed import ListedData
from diffusion_rl.data.pairs import read_pairs
from diffusion_rl.data.shapes import draw_shapes
from diffusion_rl.data.streamed import StreamedData
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import Size
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.parallel.processes import Processes


def open_images(
    config: ImagesConfig, model: DiffusionModel, seed: int, processes: Processes, captions: Captions
) -> ImageData:
    """The data, at the model's size. Data that cannot drive the model is refused now rather than in training."""
    data = _open(config, model, seed, processes, captions)
    model.with_embeddings(to_inputs([next(data.read("train"))]))
    for encoder in model.text.values():
        for caption in data.captions or []:
            encoder.expand(caption)
    return data


def _open(
    config: ImagesConfig, model: DiffusionModel, seed: int, processes: Processes, captions: Captions
) -> ImageData:
    for name in ("caption", "caption_column"):
        if captions == "ignored" and getattr(config, name, None) is not None:
            raise InputError(f"data.{name} has no effect, because the data's captions are not used")
    size = model.default_size
    if isinstance(config, WebDatasetConfig):
        if config.embeddings and not model.embedding_dim:
            raise InputError("data.embeddings has no effect, because the model reads no image embedding")
        return StreamedData(config, size, seed, processes, captions, model.embedding_dim)
    if isinstance(config, ShapesConfig):
        return ListedData(draw_shapes(config, seed), config, size, seed, processes)
    if isinstance(config, PairsConfig):
        return ListedData(read_pairs(config, captions == "required"), config, size, seed, processes)
    assert isinstance(config, FolderConfig)
    data = ListedData(scan_folder(config, captions != "ignored", processes), config, size, seed, processes)
    if captions == "required" and config.caption is None and not any(data.captions or []):
        raise InputError(
            f"{config.path}: no image has a caption; looked for NAME.txt beside each, metadata.jsonl and "
            "metadata.csv. data.caption gives them all one"
        )
    return data


def to_inputs(examples: Sequence[Example]) -> Inputs:
    """One batch. It has images only if all of the examples were decoded."""
    inputs = Inputs([example.caption or "" for example in examples])
    embeddings = [example.embedding for example in examples if example.embedding is not None]
    if embeddings:
        inputs = replace(inputs, embeddings=torch.from_numpy(np.stack(embeddings)))
    pixels = [example.pixels for example in examples if example.pixels is not None]
    if len(pixels) == len(examples):
        images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous() / 255
        geometry = torch.tensor([example.geometry for example in examples], dtype=torch.float32)
        inputs = replace(inputs, images=images, geometry=geometry, size=Size(*images.shape[-2:]))
    return inputs
