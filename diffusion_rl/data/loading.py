"""From the `data` section to images for a model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.data import (
    FolderConfig,
    ImagesConfig,
    PairsConfig,
    ShapesConfig,
    WebDatasetConfig,
    sets_the_shape,
)
from diffusion_rl.data.examples import Captions, Example, ImageData
from diffusion_rl.data.images import Buckets
from diffusion_rl.data.listed.dataset import ListedData, indexed_once
from diffusion_rl.data.listed.folder import scan_folder
from diffusion_rl.data.listed.pairs import read_pairs
from diffusion_rl.data.listed.shapes import draw_shapes
from diffusion_rl.data.shards.dataset import StreamedData
from diffusion_rl.data.sources import sources_for
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import Size
from diffusion_rl.models.editing import SourcePicture, with_source
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.parallel.processes import Processes

log = redaction.logger(__name__)

_FIRST_PICTURES = 32


def open_images(
    config: ImagesConfig, model: DiffusionModel, seed: int, processes: Processes, captions: Captions
) -> ImageData:
    """The data, at the model's size. Data that cannot drive the model is refused now rather than in training."""
    for name in ("caption", "caption_column", "caption_lines"):
        if captions == "ignored" and getattr(config, name, None) is not None:
            raise InputError(f"data.{name} has no effect, because the data's captions are not used")
    if config.buckets and model.family.has_fixed_size:
        raise InputError("data.buckets does not apply to a cascade, whose sizes are part of its architecture")
    if getattr(config, "source_path", None):
        model.start_editing()
    buckets = buckets_for(model) if config.buckets else Buckets.only(model.default_size)
    data = _open(config, model, buckets, seed, processes, captions)
    if sources_for(model) == "required" and not data.has_sources:
        raise InputError('data: this model edits, so give a "source" column in a metadata.jsonl, or data.source_path')
    if data.has_sources:
        model.start_editing()

    if isinstance(config, FolderConfig) and isinstance(data, ListedData):  # whose pictures have all been looked at
        _report_sizes(config, buckets, data.parts["train"], "pictures")
        first = [next(data.read("train"))] if model.embedding_dim or config.preprocessing else []
    else:
        first = list(islice(data.read("train"), _FIRST_PICTURES))
        _report_sizes(config, buckets, first, "first pictures")
        _check_masks(config, first)
    if first:
        model.with_embeddings(to_inputs(first[:1]))
    for encoder in model.text.values():
        for caption in dict.fromkeys(data.captions or []):
            encoder.expand(caption)
    return data


def buckets_for(model: DiffusionModel) -> Buckets:
    """An editing model that is left at its own size gets the sizes that its stock pipeline gives a source."""
    buckets = Buckets.around(model.default_size, model.side_multiple)
    if sources_for(model) != "required" or model.configured_size:
        return buckets
    sizes = dict.fromkeys(map(model.source_size, buckets.sizes))
    return Buckets(tuple(size for size in sizes if model.source_size(size) == size))


def _open(
    config: ImagesConfig, model: DiffusionModel, buckets: Buckets, seed: int, processes: Processes, captions: Captions
) -> ImageData:
    sources = sources_for(model)
    if isinstance(config, WebDatasetConfig):
        if config.embeddings and not model.embedding_dim:
            raise InputError("data.embeddings has no effect, because the model reads no image embedding")
        return StreamedData(config, buckets, seed, processes, captions, model.embedding_dim, sources)
    if isinstance(config, ShapesConfig):
        return ListedData(draw_shapes(config, seed), config, buckets, seed, processes)
    if isinstance(config, PairsConfig):
        pairs = indexed_once(config.path, partial(read_pairs, config, captions == "required", sources), processes)
        return ListedData(pairs, config, buckets, seed, processes)
    assert isinstance(config, FolderConfig)
    examples = indexed_once(config.path, partial(scan_folder, config, captions != "ignored", sources), processes)
    data = ListedData(examples, config, buckets, seed, processes)
    if captions == "required" and config.caption is None and not any(data.captions or []):
        raise InputError(
            f"{config.path}: no image has a caption; looked for NAME.txt beside each, metadata.jsonl and "
            "metadata.csv. data.caption gives them all one, and data.caption_column names a table's column"
        )
    uncaptioned = [example.name for example in examples if not example.caption]
    if captions in ("required", "optional") and 0 < len(uncaptioned) < len(examples) and processes.is_main:
        names = ", ".join(uncaptioned[:5])
        log.warning("%d images have no caption and train with an empty one: %s", len(uncaptioned), names)
    return data


def _report_sizes(config: ImagesConfig, buckets: Buckets, examples: Sequence[Example], counted: str) -> None:
    if not any(sets_the_shape(transform) for transform in config.preprocessing):
        originals = [Size(example.geometry.height, example.geometry.width) for example in examples if example.geometry]
        buckets.report("data", originals, counted)


def _check_masks(config: ImagesConfig, first: Sequence[Example]) -> None:
    if getattr(config, "masks", False) and all(example.mask is None for example in first):
        log.warning("data.masks is set, but none of the first %d samples has a KEY.mask.png", len(first))


def to_masks(examples: Sequence[Example]) -> Tensor | None:
    """[B, 1, H, W] in [0, 1], which is 1 all over for a picture with no mask. None if no picture has one."""
    present = [example.mask for example in examples if example.mask is not None]
    if not present:
        return None
    masks = [np.full_like(present[0], 255) if example.mask is None else example.mask for example in examples]
    return torch.from_numpy(np.stack(masks))[:, None] / 255


def to_inputs(examples: Sequence[Example]) -> Inputs:
    """One batch. It has images only if all of the examples were decoded."""
    sources = [SourcePicture.of(example.source) if example.source else None for example in examples]
    inputs = Inputs(list(map(with_source, [example.caption or "" for example in examples], sources)))
    embeddings = [example.embedding for example in examples if example.embedding is not None]
    if embeddings:
        inputs = replace(inputs, embeddings=torch.from_numpy(np.stack(embeddings)))
    pixels = [example.pixels for example in examples if example.pixels is not None]
    if len(pixels) == len(examples):
        images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous() / 255
        geometry = torch.tensor([example.geometry for example in examples], dtype=torch.float32)
        inputs = replace(inputs, images=images, geometry=geometry, size=Size(*images.shape[-2:]))
    return inputs
