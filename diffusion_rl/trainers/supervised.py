"""The supervised loss on images, which `sft` and `textual_inversion` share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice, repeat
from typing import Any

import torch
from torch import Generator, Tensor

from diffusion_rl.config.data import FolderConfig, ImagesConfig
from diffusion_rl.config.trainer import DenoisingConfig
from diffusion_rl.data.examples import Example
from diffusion_rl.data.latents import LatentCache
from diffusion_rl.data.loading import open_images, to_inputs
from diffusion_rl.errors import InputError
from diffusion_rl.functional import timesteps
from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.functional.losses import denoising_loss, loss_weights
from diffusion_rl.functional.randomness import normal, uniform
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.parallel.processes import chunks
from diffusion_rl.sampling import seeds
from diffusion_rl.trainers.base import Trainer, Update
from diffusion_rl.trainers.prior import class_images


@dataclass(frozen=True)
class ImageBatch:
    """A micro-batch, with a generator for each example. Validation fixes its noise `levels`."""

    examples: Sequence[Example]
    generators: list[Generator]
    priors: Sequence[Example] = ()
    levels: Tensor | None = None


class SupervisedTrainer(Trainer):
    settings: DenoisingConfig
    caption_dropout = 0.0

    def needs_captions(self) -> Any:
        """True if the data must have captions, None to read those that exist, False to ignore them."""
        return "required" if self.model.text else "ignored"

    def captioned(self, examples: Sequence[Example], generators: Sequence[Generator]) -> Sequence[Example]:
        return examples

    def prepare(self) -> None:
        data, model, settings, schedule = self.config.data, self.model, self.settings, self.model.schedule
        if not isinstance(data, ImagesConfig):
            raise InputError("data: this trainer needs folder, webdataset or shapes data")
        if settings.scale_v_loss and schedule.prediction_type != "v_prediction":
            raise InputError(f"trainer.scale_v_loss needs a v-prediction model, not {schedule.prediction_type}")
        if settings.prior and not model.text:
            raise InputError("trainer.prior needs a model that reads text")
        self.data = open_images(data, model, self.config.seed, self.processes, self.needs_captions())
        self.validation_examples = list(islice(self.data.read("val"), data.validation_samples))
        model.complete(to_inputs([next(self.data.read("train"))]))  # data that cannot work fails now
        for encoder in model.text.values():
            for caption in self.data.captions or []:
                encoder.expand(caption)
        text_is_frozen = not any(
            x.requires_grad for e in model.text.values() for x in (*e.network.parameters(), *e.vectors)
        )
        model.cache_prompts = text_is_frozen and self.data.captions is not None
        self.cache = self._latent_cache(data)

        gamma = schedule.usual_min_snr_gamma if settings.min_snr_gamma == "auto" else settings.min_snr_gamma
        self.weights = loss_weights(schedule, gamma or None, settings.scale_v_loss)
        self.timesteps = schedule.training_timesteps()
        self.sampling = settings.timestep_sampling.replace("auto", schedule.usual_timestep_sampling)
        self.loss_history = torch.full((len(self.timesteps), timesteps.LOSS_HISTORY), torch.nan)
        self.recent: list[tuple[Tensor, Tensor]] = []

    def _latent_cache(self, data: ImagesConfig) -> LatentCache | None:
        folder = data.cache_dir if isinstance(data, FolderConfig) else None
        if self.model.has_latents and all(step.type in ("Resize", "CenterCrop") for step in data.preprocessing):
            return LatentCache(self.model, repr(data.preprocessing), folder)
        if folder:
            raise InputError("data.cache_dir has no effect, because the model has no VAE or preprocessing is random")
        return None

    def updates_per_epoch(self) -> float:
        return self.data.epoch_samples / self.config.train.batch_size

    def updates(self, step: int) -> Iterator[Update]:
        size, seed = self.config.train.batch_size, self.config.seed
        batches, priors = self.data.batches(step, size, self.cache or ()), None
        if self.settings.prior:
            priors = class_images(self.settings.prior, self.config, self.model, self.processes).batches(step, size)
        for current in count(step):
            generators = seeds(self.processes.shard(range(size)), seed, "train", current)
            examples, extra = self.captioned(next(batches), generators), next(priors) if priors else []
            self.probabilities, self.recent = self._level_probabilities(), []
            parts = [
                slice(rows[0], rows[-1] + 1)
                for rows in chunks(range(len(examples)), self.config.train.micro_batch_size)
            ]
            yield Update([ImageBatch(examples[part], generators[part], extra[part]) for part in parts], size)

    def _level_probabilities(self) -> Tensor:
        if self.sampling == "logit_normal":
            return timesteps.logit_normal_probabilities(len(self.timesteps))
        return timesteps.loss_aware_probabilities(self.loss_history)  # uniform while the history is empty

    def validation(self) -> Update | None:
        if not (total := len(self.validation_examples)):
            return None
        batches = []
        for rows in chunks(self.processes.shard(range(total)), self.config.train.micro_batch_size):
            generators = seeds(rows, self.config.seed, "validation")
            examples = self.captioned([self.validation_examples[row] for row in rows], generators)
            levels = (2 * torch.tensor(rows) + 1) * len(self.timesteps) // (2 * total)
            batches.append(ImageBatch(examples, generators, levels=levels))
        return Update(batches, total)

    def loss(self, batch: ImageBatch) -> dict[str, Tensor]:
        if batch.levels is not None:
            return {"loss": self._denoise(batch.examples, batch.generators, batch.levels, training=False)}
        levels = timesteps.draw_levels(self.probabilities, uniform(batch.generators))
        loss = self._denoise(batch.examples, batch.generators, levels, training=True)
        terms = {}
        if self.settings.prior:
            terms["prior_loss"] = self._denoise(batch.priors, batch.generators, levels, training=True)
            loss = loss + self.settings.prior.weight * terms["prior_loss"]
        if self.sampling == "loss_aware":
            self.recent.append((levels, loss.detach()))
            loss = loss / (len(self.timesteps) * self.probabilities[levels]).float().to(loss.device)
        return {"loss": loss, **terms}

    def _denoise(
        self, examples: Sequence[Example], generators: list[Generator], levels: Tensor, training: bool
    ) -> Tensor:
        """[B]: the loss, summed over the model's levels. Validation has no weights and no augmentation."""
        cached = None
        if self.cache and training and all(example.digest for example in examples):
            inputs, cached = self.cache(examples)
        else:
            inputs = self.model.complete(to_inputs(examples))
        if training and self.caption_dropout:
            inputs = inputs.dropped((uniform(generators) < self.caption_dropout).tolist())
        weights = self.weights[levels] if training else torch.ones(len(levels))
        t, weights = self.timesteps[levels].to(self.model.device), weights.to(self.model.device)
        losses = []
        for level, trains in zip(self.model.levels, self.config.unet.train_mask or repeat(True), strict=False):
            if trains:
                x0, noise, x = self._noised(level, cached or _encode(level, inputs), t, generators, training)
                output = level.forward(x, t, level.condition(inputs, generators if training else None))
                losses.append(denoising_loss(level.schedule, output, x0, noise, x, t, weights, self.settings.loss))
        return torch.stack(losses).sum(0)

    def _noised(
        self, level: DiffusionModel, posterior: Gaussian, t: Tensor, generators: list[Generator], training: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """x0, the noise of the target, and x_t."""

        def draw(shape: Sequence[int] = level.latent_shape) -> Tensor:
            return normal(generators, shape).to(level.device)

        x0, noise = posterior.sample(draw()) if level.has_latents else posterior.mean, draw()
        if training and self.settings.offset_noise:
            noise = noise + self.settings.offset_noise * draw((level.channels, 1, 1))
        mixed = noise
        if training and self.settings.input_perturbation:  # Ning et al. 2023
            mixed = noise + self.settings.input_perturbation * draw()
        return x0, noise, level.schedule.add_noise(x0, mixed, t)

    def after_step(self, lr: float) -> None:
        if self.recent:
            levels, losses = (self.processes.gather(torch.cat(part)) for part in zip(*self.recent, strict=True))
            self.loss_history = timesteps.record_losses(self.loss_history, levels, losses)

    def held_out(self, count: int) -> Iterator[Inputs]:
        examples = self.data.read("test", "val", "train")
        for rows in chunks(range(count), self.config.sample.batch_size * self.processes.count):
            if batch := list(islice(examples, len(rows))):
                yield to_inputs(self.captioned(batch, seeds(rows[: len(batch)], self.config.seed, "held out")))

    def state_dict(self) -> dict[str, Any]:
        history = {"loss_history": self.loss_history} if self.sampling == "loss_aware" else {}
        return {"data": self.data.state_dict(), **history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.data.load_state_dict(state["data"])
        self.loss_history = state.get("loss_history", self.loss_history)


@torch.no_grad()
def _encode(level: DiffusionModel, inputs: Inputs) -> Gaussian:
    assert inputs.images is not None
    return level.encode(inputs.images)
