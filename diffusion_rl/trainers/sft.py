"""Supervised fine-tuning and training from scratch. Textual inversion shares its loss."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, islice, repeat
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Generator, Tensor, nn

from diffusion_rl import redaction
from diffusion_rl.config.data import FolderConfig
from diffusion_rl.config.model import UNetArchitecture
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.trainers import PriorConfig, SFTConfig, SupervisedSettings
from diffusion_rl.data.examples import Captions, Example, ImageData, by_size
from diffusion_rl.data.loading import open_images
from diffusion_rl.data.subject import name_poor_pictures, sheet_of, with_word, without_word
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.losses import clean_picture_weights, denoising_loss, loss_weights, noised
from diffusion_rl.functional.randomness import generators_for, normal_like, uniform
from diffusion_rl.functional.schedules import Schedule
from diffusion_rl.io.files import hash_texts
from diffusion_rl.io.images import images_among, list_files, save_png, to_pil
from diffusion_rl.models.conditioners import Augmentation
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import generate
from diffusion_rl.models.weights.trainable import network_parameters
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.trainers.base import Update
from diffusion_rl.trainers.images import EncodedImages, ImageTrainer, timestep_sampler
from diffusion_rl.trainers.subject import Held, PromptAnchor, WrittenCaptions, guidance_scale

log = redaction.logger(__name__)


_DROPOUT_OF_NEW_MODELS = 0.1


@dataclass(frozen=True)
class DenoisingLoss:
    """The loss on real images, summed over the models of a cascade. By default it is plain, as validation needs."""

    distance: str
    cache_prompts: bool
    weights: Tensor | None = None  # [T]
    offset_noise: float = 0.0
    input_perturbation: float = 0.0
    caption_dropout: float = 0.0
    guidance_scale: float = 1.0

    @classmethod
    def for_training(
        cls, settings: SupervisedSettings, schedule: Schedule, cache_prompts: bool, caption_dropout: float
    ) -> "DenoisingLoss":
        if settings.scale_v_loss and schedule.prediction_type != "v_prediction":
            raise InputError(f"trainer.scale_v_loss needs a v-prediction model, not {schedule.prediction_type}")
        gamma = schedule.usual_min_snr_gamma if settings.min_snr_gamma == "auto" else settings.min_snr_gamma
        weights = loss_weights(schedule, gamma or None, settings.scale_v_loss)
        noise = settings.model_dump(include={"offset_noise", "input_perturbation"})
        return cls(settings.loss, cache_prompts, weights, caption_dropout=caption_dropout, **noise)

    def __call__(
        self,
        images: EncodedImages,
        timestep_indices: Tensor,
        generators: Sequence[Generator],
        augmentation: Augmentation | None = None,
    ) -> Tensor:
        """[B] losses."""
        inputs = images.inputs
        if self.caption_dropout:
            inputs = inputs.dropped((uniform(generators) < self.caption_dropout).tolist())
        weights = torch.ones(len(inputs)) if self.weights is None else self.weights[timestep_indices]

        losses = []
        for model, posterior in images.posteriors.items():
            x0 = (
                posterior.sample(normal_like(posterior.mean, generators)) if model.codec.has_latents else posterior.mean
            )
            t = model.schedule.training_timesteps()[timestep_indices].to(model.device)
            sample = noised(model.schedule, x0, t, generators, self.offset_noise, self.input_perturbation)
            output = model.forward(sample.x, t, model.condition(inputs, augmentation, self.cache_prompts))
            if self.guidance_scale > 1:
                with torch.no_grad():
                    empty = model.condition(inputs.dropped([True] * len(inputs)), cache=self.cache_prompts)
                    unconditional = model.forward(sample.x, t, empty)
                output = unconditional + self.guidance_scale * (output - unconditional)
            on_device = weights.to(model.device)
            losses.append(denoising_loss(model.schedule, output, sample, on_device, self.distance, images.weights))
        return torch.stack(losses).sum(0)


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
    class_data: ImageData | None = None

    def caption_dropout(self) -> float:
        return 0.0

    def augmentation(self, generators: Sequence[Generator]) -> Augmentation:
        return Augmentation(generators)

    def subject_prompts(self) -> tuple[str, str | None] | None:
        """If one prompt calls up what is taught: that, and its kind's if that is known."""
        caption = getattr(self.config.data, "caption", None)
        return (caption, self.settings.prior.prompt if self.settings.prior else None) if caption else None

    def prepare(self) -> None:
        model, settings = self.model, self.settings
        if settings.prior and not model.reads_text:
            raise InputError("trainer.prior needs a model that reads text")
        if settings.prior:
            _check_prompt(settings.prior)
        super().prepare()
        self.timesteps = timestep_sampler(
            settings.timestep_sampling, model.schedule, self.processes, settings.timestep_shift
        )
        text_trains = any(encoder.is_trained for encoder in model.text.values())
        cache_prompts = self.data.captions is not None and not text_trains
        self.training_loss = DenoisingLoss.for_training(settings, model.schedule, cache_prompts, self.caption_dropout())
        self.validation_loss = DenoisingLoss(settings.loss, cache_prompts)

    def begin(self) -> None:
        if self.settings.prior:
            self.class_data = class_images(self.settings.prior, self.config, self.model, self.processes)

    def updates(self, step: int) -> Iterator[Update]:
        size = self.config.train.batch_size
        batches = self.data.batches(step, size, self.encoder.cache or ())
        priors = self.class_data.batches(step, size) if self.class_data else repeat([])
        for current in count(step):
            generators = generators_for(self.processes.shard(range(size)), self.config.seed, "train", current)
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
        generators = generators_for(rows, self.config.seed, "validation")
        examples = self.captioned([self.validation_examples[row] for row in rows], generators)
        # Each image sits in the middle of its own equal share of the noise levels.
        indices = (
            (2 * torch.tensor(rows) + 1) * len(self.timesteps.probabilities) // (2 * len(self.validation_examples))
        )
        return ImageBatch(self.encoder.encode(examples), indices, generators, is_validation=True)

    def loss(self, batch: ImageBatch) -> dict[str, Tensor]:
        indices = batch.timestep_indices
        generators = [rng.clone_state() for rng in batch.generators]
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


class SFTTrainer(SupervisedTrainer):
    Settings = SFTConfig
    settings: SFTConfig

    anchor: PromptAnchor | None = None

    def parameters(self) -> dict[str, nn.Parameter]:
        return network_parameters(self.model, self.config.unet, text=self._trains_text())

    def captions(self) -> Captions:
        return "completed" if self.settings.subject else super().captions()

    def prepare(self) -> None:
        subject, data = self.settings.subject, self.config.data
        if subject and not self.model.reads_text:
            raise InputError("trainer.subject needs a model that reads text, or no word could call the subject up")
        super().prepare()
        if subject and isinstance(data, FolderConfig):
            if self.model.edits:
                raise InputError("trainer.subject does not apply to editing")
            if subject.as_drawn:
                self.training_loss = self._loss_as_drawn()
            self.examples = sorted(self.data.read("train"), key=lambda example: example.name)
            everything = [*self.examples, *self.validation_examples]
            self.written = WrittenCaptions(subject, everything, data.path, self.config.output_dir)
            self.written_captions = self.written.read()

    def _loss_as_drawn(self) -> DenoisingLoss:
        """With the anchor holding the empty prompt, guidance would multiply what a plain loss teaches, and burn it."""
        self.settings.refuse("min_snr_gamma", "scale_v_loss", because="trainer.subject.as_drawn has its own weights")
        scale = guidance_scale(self.model, self.config.evaluation_sample)
        return replace(self.training_loss, guidance_scale=scale, weights=clean_picture_weights(self.model.schedule))

    def begin(self) -> None:
        super().begin()
        subject = self.settings.subject
        if subject is None:
            return
        self.processes.done_by_main(lambda: self.written.write_missing(self.model.device))
        self.written_captions = self.written.read()
        examples = self.captioned(self.examples, generators_for(range(len(self.examples)), self.config.seed))
        if self.processes.is_main:
            name_poor_pictures(examples)
            sheet = Path(self.config.output_dir, "samples/pictures.png")
            with self.writing(sheet) as hidden:
                sheet_of(examples, self.model).save(hidden, "PNG")
            log.info("Your pictures, as the model will see them: %s", sheet)
        if subject.anchor_weight:
            captions = [example.caption or "" for example in examples]
            self.anchor = PromptAnchor(subject, captions, self, self.training_loss.cache_prompts)

    def captioned(self, examples: Sequence[Example], generators: Sequence[Generator]) -> Sequence[Example]:
        examples, subject = super().captioned(examples, generators), self.settings.subject
        if subject is None:
            return examples
        texts = [example.caption or self.written_captions.get(example.name, "") for example in examples]
        return [replace(own, caption=with_word(text, subject)) for own, text in zip(examples, texts, strict=True)]

    def fingerprints(self) -> dict[str, str]:
        if not (self.settings.subject and self.written_captions):
            return super().fingerprints()
        return super().fingerprints() | {"the written captions": hash_texts(self.written_captions.values())}

    def _micro_batches(
        self, examples: Sequence[Example], priors: Sequence[Example], generators: Sequence[Generator]
    ) -> Iterator[Any]:
        for batch in super()._micro_batches(examples, priors, generators):
            yield batch
            if self.anchor:
                yield self.anchor.held(batch.generators)

    def loss(self, batch: ImageBatch | Held) -> dict[str, Tensor]:
        if isinstance(batch, ImageBatch):
            return super().loss(batch)
        assert self.anchor
        return self.anchor.loss(batch)

    def subject_prompts(self) -> tuple[str, str | None] | None:
        subject = self.settings.subject
        return (subject.prompt, without_word(subject.prompt, subject)) if subject else super().subject_prompts()

    def _trains_text(self) -> bool:
        if self.settings.train_text_encoder and not self.model.text:
            raise InputError("trainer.train_text_encoder has no effect, because the model has no CLIP text encoder")
        if self.settings.train_text_encoder is not None:
            return self.settings.train_text_encoder
        architecture = self.config.unet.architecture
        encoder = architecture.text_encoder if isinstance(architecture, UNetArchitecture) else None
        is_new = encoder is not None and not encoder.pretrained
        return is_new and not self.config.unet.lora

    def caption_dropout(self) -> float:
        if self.settings.caption_dropout and not self.model.supports_guidance:
            raise InputError("trainer.caption_dropout has no effect, because the model is unconditional")
        if self.settings.caption_dropout is not None:
            return self.settings.caption_dropout
        is_our_own = self.config.unet.architecture or self.model.embedding_dim
        return _DROPOUT_OF_NEW_MODELS if is_our_own and self.model.supports_guidance else 0.0


def class_images(prior: PriorConfig, config: Stage, model: DiffusionModel, processes: Processes) -> ImageData:
    """The folder's images, after drawing those that it lacks."""
    # The first process's view of the folder counts, because another may already be writing into it.
    missing = set(processes.from_main(sorted(missing_numbers(prior))))
    if missing:
        log.info("drawing %d class images into %s", len(missing), prior.path)
        # Whole batches are drawn even if part of one exists, so that an interruption changes no image's rounding.
        batches = chunks(range(max(missing) + 1), config.sample.batch_size)
        for batch in processes.shard([batch for batch in batches if not missing.isdisjoint(batch)]):
            inputs = Inputs([prior.prompt] * len(batch))
            images = generate(model, config.training_sample, inputs, generators_for(batch, config.seed, "class"))
            for number, image in zip(batch, to_pil(images), strict=True):
                if number in missing:
                    save_png(image, Path(prior.path, _file_name(number)), prompt=prior.prompt)
    processes.wait()
    folder = FolderConfig(type="folder", path=prior.path, caption=prior.prompt, layout="plain")
    return open_images(folder, model, config.seed + 1, processes, "required")


def _check_prompt(prior: PriorConfig) -> None:
    """Drawn class images record their prompt. The folder may hold the user's own too."""
    for path in sorted(Path(prior.path).glob("class-*.png")):
        with suppress(OSError), Image.open(path) as image:
            if image.info.get("prompt", prior.prompt) != prior.prompt:
                raise InputError(
                    f'{path} was drawn for "{image.info["prompt"]}", and not for "{prior.prompt}"; '
                    "name another trainer.prior.path"
                )


def _file_name(number: int) -> str:
    return f"class-{number:05}.png"


def missing_numbers(prior: PriorConfig) -> set[int]:
    present = images_among(list_files(Path(prior.path)))
    free = (number for number in count() if _file_name(number) not in present)
    return set(islice(free, max(0, prior.images - len(present))))
