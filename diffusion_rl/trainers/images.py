"""What the trainers on real images share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Generator

from diffusion_rl.config.data import ImagesConfig
from diffusion_rl.data.base import Captions
from diffusion_rl.data.buckets import Buckets
from diffusion_rl.data.examples import Example, by_size
from diffusion_rl.data.loading import open_images, to_inputs
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import randint, seeds
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.weights.trainable import trained_parts
from diffusion_rl.objectives.encoding import ImageEncoder
from diffusion_rl.trainers.base import Trainer, Update


class ImageTrainer(Trainer):
    """Opens the data, and holds some of it out."""

    def captions(self) -> Captions:
        return "required" if self.model.reads_text else "ignored"

    def captioned(self, examples: Sequence[Example], generators: Sequence[Generator]) -> Sequence[Example]:
        """The examples, each with the caption that it has this time."""
        return [_with_drawn_caption(example, source) for example, source in zip(examples, generators, strict=True)]

    def prepare(self) -> None:
        data = self.config.data
        if not isinstance(data, ImagesConfig):
            raise InputError("data: this trainer needs folder, webdataset or shapes data")
        self.data = open_images(data, self.model, self.config.seed, self.processes, self.captions())
        self.model.expect_prompts(self.data.captions or [])
        self.validation_examples = list(islice(self.data.read("val"), data.validation_samples))
        self.encoder = ImageEncoder(self.model, trained_parts(self.model, self.config.unet), data)

    def updates_per_epoch(self) -> float:
        return self.data.epoch_samples / self.config.train.batch_size

    def validation(self) -> Update | None:
        total = len(self.validation_examples)
        if total == 0:
            return None
        own_rows = self.processes.shard(range(total))
        micro_batches = by_size(self.validation_examples, own_rows, self.config.train.micro_batch_size)
        return Update(map(self.validation_batch, micro_batches), total)

    @abstractmethod
    def validation_batch(self, rows: Sequence[int]) -> Any:
        """The micro-batch of these rows of `validation_examples`."""

    def held_out(self, count: int) -> Iterator[Inputs]:
        examples = self.data.read("test", "val", "train", buckets=Buckets.only(self.model.default_size))
        for rows in chunks(range(count), self.config.sample.batch_size * self.processes.count):
            if batch := list(islice(examples, len(rows))):
                yield to_inputs(self.captioned(batch, seeds(rows[: len(batch)], self.config.seed, "held out")))

    def fingerprints(self) -> dict[str, str]:
        return self.data.fingerprints()

    def state_dict(self) -> dict[str, Any]:
        return {"data": self.data.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.data.load_state_dict(state["data"])


def _with_drawn_caption(example: Example, source: Generator) -> Example:
    if not example.alternatives:
        return example
    return replace(example, caption=example.alternatives[randint(len(example.alternatives), source)])
