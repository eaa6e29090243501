"""What the trainers on real images share: the data, its encoding, and the noise levels that they visit."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from diffusion_rl import redaction
from diffusion_rl.config.data import FolderConfig, ImagesConfig, StoredImagesConfig
from diffusion_rl.data.examples import Captions, Example, by_size
from diffusion_rl.data.images import Buckets
from diffusion_rl.data.latents import LatentCache
from diffusion_rl.data.listed.folder import check_layout
from diffusion_rl.data.loading import open_images, to_inputs, to_masks
from diffusion_rl.data.sources import sources_for
from diffusion_rl.errors import InputError
from diffusion_rl.functional import losses
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import generators_for, randint, uniform
from diffusion_rl.functional.schedules import FlowSchedule, Gaussian, Schedule
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.trainable import trained_parts
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.trainers.base import Trainer, Update

log = redaction.logger(__name__)


_UNDOES_DISTILLATION = (
    "%s trains on noised pictures, which wears away a distilled model: its pictures in %d steps will blur. Train on "
    "the model that it was distilled from, and load that LoRA into this one"
)


class EncodedImages(NamedTuple):
    inputs: Inputs
    posteriors: dict[DiffusionModel, Gaussian]
    """Over clean samples, for each trained model of the cascade."""
    weights: Tensor | None = None
    """[B, 1, H, W], at any scale: how much each place counts in the loss."""


class ImageEncoder:
    """Encodes for the trained `parts` of `model`. Latents are cached unless preprocessing is random."""

    def __init__(self, model: DiffusionModel, parts: list[DiffusionModel], config: ImagesConfig) -> None:
        self.model = model
        self.parts = parts
        self.cache = None
        self.unmasked_weight = config.unmasked_weight if isinstance(config, StoredImagesConfig) else 1.0
        folder = config.cache_dir if isinstance(config, FolderConfig) else None
        is_repeatable = all(step.type in ("Resize", "CenterCrop") for step in config.preprocessing)
        if model.codec.has_latents and is_repeatable:
            settings = repr(config.preprocessing) + (" in buckets" if config.buckets else "")
            self.cache = LatentCache(model, settings, folder)
        elif folder:
            raise InputError("data.cache_dir has no effect, because the model has no VAE or preprocessing is random")

    @torch.no_grad()
    def encode(self, examples: Sequence[Example]) -> EncodedImages:
        inputs = self.model.with_embeddings(to_inputs(examples))
        assert inputs.images is not None
        posteriors = {part: part.encode(inputs.images) for part in self.parts}
        return EncodedImages(inputs, posteriors, self._weights(to_masks(examples)))

    def encode_cached(self, examples: Sequence[Example]) -> EncodedImages:
        if self.cache is None or not all(example.digest for example in examples):
            return self.encode(examples)
        inputs, posterior, masks = self.cache(examples)
        return EncodedImages(inputs, {self.model: posterior}, self._weights(masks))

    def _weights(self, masks: Tensor | None) -> Tensor | None:
        if masks is None:
            return None
        return (self.unmasked_weight + (1 - self.unmasked_weight) * masks).to(self.model.device)


class FixedTimesteps:
    """Draws from `probabilities` [T], which stay as they are."""

    def __init__(self, probabilities: Tensor) -> None:
        self.probabilities = probabilities

    def draw(self, generators: Sequence[Generator]) -> Tensor:
        return losses.draw_indices(self.probabilities, uniform(generators))

    def importance(self, indices: Tensor) -> Tensor:
        """[B]: the factor of each draw's loss."""
        return torch.ones(len(indices))

    def begin_update(self) -> None:
        """Forget the losses of an update that was not applied."""

    def record(self, indices: Tensor, losses: Tensor) -> None:
        """Note a micro-batch's losses."""

    def end_update(self) -> None:
        """Learn from the losses of an update that was applied."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` gave."""


class LossAwareTimesteps(FixedTimesteps):
    """Draws more often where the loss is high, and corrects for it (Nichol and Dhariwal 2021)."""

    def __init__(self, count: int, processes: Processes) -> None:
        self.processes = processes
        self.indices: list[Tensor] = []
        self.losses: list[Tensor] = []
        self._set_history(torch.full((count, losses.LOSS_HISTORY), torch.nan))

    def _set_history(self, history: Tensor) -> None:
        self.history = history
        self.probabilities = losses.loss_aware_probabilities(history)

    def importance(self, indices: Tensor) -> Tensor:
        return 1 / (len(self.probabilities) * self.probabilities[indices]).float()

    def begin_update(self) -> None:
        self.indices.clear()
        self.losses.clear()

    def record(self, indices: Tensor, losses: Tensor) -> None:
        self.indices.append(indices)
        self.losses.append(losses.detach())

    def end_update(self) -> None:
        indices = self.processes.gather(torch.cat(self.indices))
        recorded = self.processes.gather(torch.cat(self.losses))
        self._set_history(losses.record_losses(self.history, indices, recorded))

    def state_dict(self) -> dict[str, Any]:
        return {"loss_history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_history(state["loss_history"])


def timestep_sampler(kind: str, schedule: Schedule, processes: Processes, shift: float | None = None) -> FixedTimesteps:
    count = len(schedule.training_timesteps())
    if kind == "auto":
        kind = schedule.usual_timestep_sampling
    if shift:
        if not (isinstance(schedule, FlowSchedule) and kind == "logit_normal"):
            raise InputError("trainer.timestep_shift applies to a flow with logit-normal timesteps alone")
        # A shift adds its logarithm to a level's logit.
        return FixedTimesteps(losses.logit_normal_probabilities(count, mean=math.log(shift / schedule.shift)))
    if kind == "loss_aware":
        return LossAwareTimesteps(count, processes)
    if kind == "logit_normal":
        return FixedTimesteps(losses.logit_normal_probabilities(count))
    return FixedTimesteps(losses.uniform_probabilities(count))


class ImageTrainer(Trainer):
    """Opens the data, and holds some of it out."""

    def check_new_run(self) -> None:
        if isinstance(self.config.data, ImagesConfig) and sources_for(self.model) == "ignored":
            self.config.data.refuse("crop_sources", because="the model does not edit pictures")
        if isinstance(self.config.data, FolderConfig):
            check_layout(self.config.data, sources_for(self.model))

    def captions(self) -> Captions:
        return "required" if self.model.reads_text else "ignored"

    def captioned(self, examples: Sequence[Example], generators: Sequence[Generator]) -> Sequence[Example]:
        """The examples, each with the caption that it has this time."""
        return [_with_drawn_caption(example, rng) for example, rng in zip(examples, generators, strict=True)]

    def prepare(self) -> None:
        if self.model.few_steps:
            log.warning(_UNDOES_DISTILLATION, self.config.trainer_settings.type, self.model.few_steps)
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

    def held_out(self, count: int, *splits: str) -> Iterator[Inputs]:
        examples = self.data.read(*(splits or ("test", "val", "train")), buckets=Buckets.only(self.model.default_size))
        for rows in chunks(range(count), self.config.sample.batch_size * self.processes.count):
            if batch := list(islice(examples, len(rows))):
                yield to_inputs(self.captioned(batch, generators_for(rows[: len(batch)], self.config.seed, "held out")))

    def fingerprints(self) -> dict[str, str]:
        return self.data.fingerprints()

    def state_dict(self) -> dict[str, Any]:
        return {"data": self.data.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.data.load_state_dict(state["data"])


def _with_drawn_caption(example: Example, rng: Generator) -> Example:
    if not example.alternatives:
        return example
    return replace(example, caption=example.alternatives[randint(len(example.alternatives), rng)])
