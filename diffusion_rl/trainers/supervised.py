"""The denoising loss on real images, which `sft` and `textual_inversion` share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, repeat
from typing import Any

import torch
from torch import Generator, Tensor

from diffusion_rl.config.trainers.supervised import SupervisedSettings
from diffusion_rl.data.examples import Example, by_size
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import seeds
from diffusion_rl.models.conditioner import Augmentation
from diffusion_rl.objectives.denoising import DenoisingLoss
from diffusion_rl.objectives.encoding import EncodedImages
from diffusion_rl.objectives.prior import class_images
from diffusion_rl.objectives.timesteps import timestep_sampler
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.images import ImageTrainer


@dataclass(frozen=True)
class ImageBatch:
    """A micro-batch, with a noise level and a generator for each image."""

    images: EncodedImages
    timestep_indices: Tensor
    generators: Sequence[Generator]
    class_images: EncodedImages | None = None
    is_validation: bool = False


class SupervisedTrainer(ImageTrainer):
    settings: SupervisedSettings

    def caption_dropout(self) -> float:
        return 0.0

    def augmentation(self, generators: Sequence[Generator]) -> Augmentation:
        return Augmentation(generators)

    def prepare(self) -> None:
        model, settings = self.model, self.settings
        if settings.prior and not model.reads_text:
            raise InputError("trainer.prior needs a model that reads text")
        super().prepare()
        self.timesteps = timestep_sampler(settings.timestep_sampling, model.schedule, self.processes)
        text_trains = any(encoder.is_trained for encoder in model.text.values())
        cache_prompts = self.data.captions is not None and not text_trains
        self.training_loss = DenoisingLoss.for_training(settings, model.schedule, cache_prompts, self.caption_dropout())
        self.validation_loss = DenoisingLoss(settings.loss, cache_prompts)

    def updates(self, step: int) -> Iterator[Update]:
        size = self.config.train.batch_size
        batches = self.data.batches(step, size, self.encoder.cache or ())
        priors: Iterator[list[Example]] = repeat([])
        if self.settings.prior:
            priors = class_images(self.settings.prior, self.config, self.model, self.processes).batches(step, size)
        for current in count(step):
            generators = seeds(self.processes.shard(range(size)), self.config.seed, "train", current)
            self.timesteps.begin_update()
            yield Update(self._micro_batches(self.captioned(next(batches), generators), next(priors), generators), size)

    def _micro_batches(
        self, examples: Sequence[Example], priors: Sequence[Example], generators: Sequence[Generator]
    ) -> Iterator[ImageBatch]:
        for rows in by_size(examples, range(len(examples)), self.config.train.micro_batch_size):
            images = self.encoder.encode_cached([examples[row] for row in rows])
            prior_images = self.encoder.encode_cached([priors[row] for row in rows]) if priors else None
            own_generators = [generators[row] for row in rows]
            yield ImageBatch(images, self.timesteps.draw(own_generators), own_generators, prior_images)

    def validation_batch(self, rows: Sequence[int]) -> ImageBatch:
        generators = seeds(rows, self.config.seed, "validation")
        examples = self.captioned([self.validation_examples[row] for row in rows], generators)
        # Each image sits in the middle of its own equal share of the noise levels.
        indices = (
            (2 * torch.tensor(rows) + 1) * len(self.timesteps.probabilities) // (2 * len(self.validation_examples))
        )
        return ImageBatch(self.encoder.encode(examples), indices, generators, is_validation=True)

    def loss(self, batch: ImageBatch) -> dict[str, Tensor]:
        indices = batch.timestep_indices
        generators = [source.clone_state() for source in batch.generators]
        if batch.is_validation:
            return {"loss": self.validation_loss(batch.images, indices, generators)}
        augmentation = self.augmentation(generators)
        terms = {"loss": self.training_loss(batch.images, indices, generators, augmentation)}
        if self.settings.prior and batch.class_images:
            terms["prior_loss"] = self.training_loss(batch.class_images, indices, generators, augmentation)
            terms["loss"] = terms["loss"] + self.settings.prior.weight * terms["prior_loss"]
        self.timesteps.record(indices, terms["loss"])
        terms["loss"] = terms["loss"] * self.timesteps.importance(indices).to(self.model.device)
        return terms

    def after_step(self, lr: float) -> None:
        self.timesteps.end_update()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.timesteps.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.timesteps.load_state_dict(state)
