"""The `data` section."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, Tag, field_validator, model_validator

from diffusion_rl.config.base import (
    REQUIRED,
    Count,
    Images,
    InputFile,
    Location,
    Movable,
    Name,
    Natural,
    NonNegative,
    Positive,
    Prompt,
    Prompts,
    Section,
    Share,
    Sides,
    TrainingPictures,
    by_type,
    key,
    located,
)

DataKind = Literal["prompts", "images", "pairs"]
Range = Annotated[list[Positive], Field(min_length=2, max_length=2)]
Shape = Literal["circle", "square", "triangle", "cross"]
Color = Literal["red", "green", "blue", "yellow"]


class DataSection(Section):
    """What every source of data declares."""

    kind: ClassVar[DataKind]

    @property
    def known_epoch_samples(self) -> int | None:
        """The samples in an epoch, if that can be told without opening the data."""
        return None


class PromptsConfig(DataSection):
    """Prompts alone, for the trainers with rewards."""

    kind = "prompts"

    type: Literal["prompts"] = key(REQUIRED, "Prompts with no images.")
    prompts: Prompts | None = key(None, "The prompts.")
    source: Movable | None = key(
        None,
        "A file with one prompt a line; a table (.csv, .tsv, .json, .jsonl, .parquet); a Hugging Face data set; or "
        "`simple_animals`, `imagenet_animals`, `imagenet_dogs`, `imagenet_all` or `nouns_activities`.",
    )
    column: Name | None = key(None, "A table's column of prompts. Default: `prompt`, `text` or `caption`.")
    nouns: InputFile | None = key(None, "File of nouns for `nouns_activities`. Default: the simple animals.")
    activities: InputFile | None = key(None, "File of activities for `nouns_activities`. Default: the paper's three.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        self.exactly_one("prompts", "source")
        if self.column and not self.source:
            raise ValueError("column needs a source")
        if self.source != "nouns_activities" and (unused := self.changed("nouns", "activities")):
            raise ValueError(f'{unused[0]} needs "source": "nouns_activities"')
        return self


class Resize(Section):
    """A fixed resize or crop."""

    type: Literal["Resize", "CenterCrop", "RandomCrop"] = key(REQUIRED, "The torchvision transform.")
    size: Sides = key(REQUIRED, "One side, or [height, width].")


class RandomResizedCrop(Section):
    """A crop of random area and shape, resized."""

    type: Literal["RandomResizedCrop"] = key(REQUIRED, "The torchvision transform.")
    size: Sides = key(REQUIRED, "One side, or [height, width].")
    scale: Range = key([0.08, 1.0], "Least and greatest share of the area.")
    ratio: Range = key([0.75, 4 / 3], "Least and greatest aspect ratio.")

    @field_validator("scale", "ratio")
    @classmethod
    def _rising(cls, bounds: list[float]) -> list[float]:
        if bounds[0] > bounds[1]:
            raise ValueError("the least value comes first")
        return bounds


class RandomChange(Section):
    """A flip or a loss of colour, applied by chance."""

    type: Literal["RandomHorizontalFlip", "RandomVerticalFlip", "RandomGrayscale"] = key(
        REQUIRED, "The torchvision transform."
    )
    p: Share = key(0.5, "Its probability.")


class ColorJitter(Section):
    """Random changes of colour."""

    type: Literal["ColorJitter"] = key(REQUIRED, "The torchvision transform.")
    brightness: NonNegative = key(0.0, "Greatest relative change of brightness.")
    contrast: NonNegative = key(0.0, "Greatest relative change of contrast.")
    saturation: NonNegative = key(0.0, "Greatest relative change of saturation.")
    hue: float = key(0.0, "Greatest change of hue, in turns.", ge=0, le=0.5)


Transform = Annotated[Resize | RandomResizedCrop | RandomChange | ColorJitter, Field(discriminator="type")]


def sets_the_shape(transform: Transform) -> bool:
    return "Crop" in transform.type or (isinstance(transform, Resize) and isinstance(transform.size, list))


class Splits(Section):
    """Shares of the data, by file for folders and by whole shard for shards."""

    train: Share = key(REQUIRED, "Share that is trained on.", gt=0)
    val: Share = key(0.0, "Share for the validation loss.")
    test: Share = key(0.0, "Share for the `evaluate` section.")
    by: Literal["content", "order"] = key(
        "content",
        "`content` places each picture or shard by itself, so adding one moves no other. `order` gives exact shares, "
        "by a shuffle of the whole list.",
    )

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if not math.isclose(total := self.train + self.val + self.test, 1, abs_tol=1e-6):
            raise ValueError(f"the shares add up to {total:g}, not 1")
        return self


class ImagesConfig(DataSection):
    """What all sources of images share."""

    kind: ClassVar[DataKind] = "images"

    caption: Prompt | None = key(None, "One caption for every image, in place of their own.")
    preprocessing: list[Transform] = key([], "Applied in order, before the fit to the model's size.")
    buckets: bool = key(False, "Keep each picture's aspect ratio, at about the area of the model's size.")
    crop_sources: bool = key(
        False, "For editing: crop a source to its result's shape. Default: stretch it by up to 7%, and refuse others."
    )
    splits: Splits | None = key(None, "Hold data out. Default: train on all of it.")
    validation_samples: Images = key(256, "Most samples that the validation loss uses.")
    shuffle: bool = key(True, "Give each epoch its own seeded order.")
    workers: Natural = key(0, "Processes that decode images. Changes speed only.", le=256, resumable=True)
    max_broken: Share = key(0.1, "Share of samples that may be unreadable before the run stops.", resumable=True)

    @model_validator(mode="after")
    def _buckets_decide_the_shape(self) -> Self:
        for transform in self.preprocessing:
            if self.buckets and sets_the_shape(transform):
                raise ValueError(f"buckets has no effect, because {transform.type} gives all pictures one shape")
        return self


class StoredImagesConfig(ImagesConfig):
    """What folders and shards share."""

    caption_column: Name | None = key(None, "The captions' column or JSON key. Default: `text`, `caption` or `prompt`.")
    caption_lines: Literal["join", "first", "random"] | None = key(
        None, "What to make of several lines, or a list, of captions. Default: join them, with a warning."
    )
    masks: bool = key(False, "Weight the loss by NAME-masklabel.png in a folder, or by KEY.mask.png in a shard.")
    unmasked_weight: Share = key(0.1, "The least weight, which the black parts of a mask get.")

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        if not self.masks and self.changed("unmasked_weight"):
            raise ValueError("unmasked_weight needs masks")
        if self.caption is not None and self.caption_lines:
            raise ValueError("caption_lines has no effect, because caption replaces the pictures' own")
        return self


class FolderConfig(StoredImagesConfig):
    """Image files."""

    type: Literal["folder"] = key(
        REQUIRED, "Images with caption files or a metadata table, or a Hugging Face data set."
    )
    path: TrainingPictures = key(REQUIRED, "The folder, whose subfolders are read too; or `hf://datasets/OWNER/NAME`.")
    layout: Literal["auto", "plain"] = key(
        "auto", "`auto` reads names as kohya's scripts and OneTrainer do. With `plain`, every image counts once."
    )
    source_path: Annotated[Name, located(may_move=True, must_exist=True, pictures="sources")] | None = key(
        None, "For editing: a folder that has each picture's source, under its name."
    )
    cache_dir: Annotated[Name, located(is_made=True)] | None = key(
        None, "Keep latents here between runs. Default: in memory only.", resumable=True
    )


class EmbeddingsConfig(Section):
    """Image embeddings that were computed beforehand."""

    path: Location | None = key(
        None, "Folder or fsspec URL of PREFIX_SHARD.npy files. Default: .npy members of the tar."
    )
    index_width: Count = key(4, "The last so many digits of a sample's key are its row.")


class WebDatasetConfig(StoredImagesConfig):
    """Tar shards."""

    type: Literal["webdataset"] = key(REQUIRED, "WebDataset shards, as img2dataset writes them.")
    urls: Location | Annotated[list[Location], Field(min_length=1)] = key(
        REQUIRED, "Paths or URLs, with brace patterns such as `{000..099}`; local paths may use `*`."
    )
    resample: bool = key(False, "Draw shards with replacement. Needs `epoch_samples`.")
    epoch_samples: Count | None = key(None, "Samples that count as an epoch. Default: local shards are counted.")
    shuffle_buffer: Images = key(1000, "Samples held back for shuffling.")
    embeddings: EmbeddingsConfig | None = key(None, "Read an image embedding with each sample.")

    @property
    def patterns(self) -> list[str]:
        return [self.urls] if isinstance(self.urls, str) else self.urls

    @property
    def known_epoch_samples(self) -> int | None:
        return self.epoch_samples

    @model_validator(mode="after")
    def _epoch_has_an_end(self) -> Self:
        if self.resample and not self.epoch_samples:
            raise ValueError("resample never ends, so it needs epoch_samples")
        if not self.shuffle and self.changed("shuffle_buffer"):
            raise ValueError("shuffle_buffer needs shuffle")
        return self


class ShapesConfig(ImagesConfig):
    """Pictures that the package draws, for trials with no download."""

    type: Literal["shapes"] = key(REQUIRED, 'Coloured shapes, captioned as "a red circle".')
    count: Count = key(1024, "Pictures to draw.", le=1_000_000)
    shapes: list[Shape] = key(["circle", "square", "triangle", "cross"], "The shapes.", min_length=1)
    colors: list[Color] = key(["red", "green", "blue", "yellow"], "The colours.", min_length=1)

    @property
    def known_epoch_samples(self) -> int | None:
        return None if self.splits else self.count

    @model_validator(mode="after")
    def _square(self) -> Self:
        if self.buckets:
            raise ValueError("buckets has no effect, because the shapes' pictures are square")
        return self


class PairsConfig(ImagesConfig):
    """Pairs of a chosen and a rejected picture, for `dpo`."""

    kind = "pairs"

    type: Literal["pairs"] = key(REQUIRED, "Preferences between two pictures of one prompt.")
    path: TrainingPictures = key(
        REQUIRED,
        "A folder whose metadata.jsonl has `prompt`, `chosen` and `rejected`; or a parquet file with Pick-a-Pic's "
        "columns, or a folder of them.",
    )


DataConfig = Annotated[
    Annotated[PromptsConfig, Tag("prompts")]
    | Annotated[FolderConfig, Tag("folder")]
    | Annotated[WebDatasetConfig, Tag("webdataset")]
    | Annotated[ShapesConfig, Tag("shapes")]
    | Annotated[PairsConfig, Tag("pairs")],
    by_type(),
]
