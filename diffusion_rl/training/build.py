"""From a stage's config to a trainer that is ready to run."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from pydantic import BaseModel
from torch import nn

from diffusion_rl import redaction
from diffusion_rl.config.base import EXPORT_MANIFEST
from diffusion_rl.config.data import WebDatasetConfig
from diffusion_rl.config.stage import RunConfig, Stage
from diffusion_rl.config.trainers import RewardedSettings
from diffusion_rl.data.shards.dataset import check_pipes
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import seeded
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.placement import place
from diffusion_rl.models.sampler import check_settings
from diffusion_rl.models.weights.delta import (
    DeltaSource,
    Weights,
    apply_delta,
    is_lora,
    is_whole,
    named_weights,
    present_delta,
    trained_weights,
)
from diffusion_rl.models.weights.files import read_embedding
from diffusion_rl.parallel.precision import choose_dtype
from diffusion_rl.parallel.strategy import Parallel
from diffusion_rl.runs.export.files import read_adapters
from diffusion_rl.trainers.base import Trainer, find_trainer

log = redaction.logger(__name__)


Settings = TypeVar("Settings", bound=BaseModel)


@dataclass(frozen=True)
class PreparedTrainer:
    trainer: Trainer
    model: DiffusionModel
    parameters: dict[str, nn.Parameter]
    start: Weights
    """The weight delta before the first update."""

    def again(self, config: Stage) -> "PreparedTrainer":
        """A new trainer of the same model, which must have its starting weights again."""
        kind, settings = find_trainer(config.trainer_settings)
        trainer = kind(settings, config, self.model, self.trainer.processes)
        trainer.prepare()
        return PreparedTrainer(trainer, self.model, self.parameters, dict(self.start))


def check_commands(config: RunConfig, allow_pipe: bool) -> None:
    if isinstance(config.data, WebDatasetConfig):
        check_pipes(config.data.patterns, allow_pipe)


def configured_delta(config: RunConfig, model: DiffusionModel) -> Weights:
    """What the `model` section adds to the checkpoint: an export's own adapters, and `embeddings`."""
    delta: Weights = {}
    if config.model.pretrained and Path(config.model.pretrained, EXPORT_MANIFEST).exists():
        delta = read_adapters(Path(config.model.pretrained), model)
    for path in config.model.embeddings:
        embedding = read_embedding(Path(path), lambda name: any(clip.is_word(name) for clip in model.text.values()))
        if embedding.keys() & delta.keys():
            raise InputError(f"model.embeddings: the placeholder in {path} is loaded twice")
        delta |= embedding
    return delta


def place_model(model: DiffusionModel, config: RunConfig, parallel: Parallel) -> None:
    torch.backends.cuda.matmul.allow_tf32 = config.train.tf32
    torch.backends.cudnn.allow_tf32 = config.train.tf32
    needs_digits = config.trainer_settings.avoids_bf16(config, has_fp16=not model.family.needs_bf16)
    dtype = choose_dtype(config.train.precision, parallel.device, model.family.needs_bf16, needs_digits)
    place(model, config, parallel, dtype)


def without_rewards(settings: Settings) -> Settings:
    return settings.model_copy(update={"rewards": []}) if isinstance(settings, RewardedSettings) else settings


def prepare_trainer(
    config: Stage, source: DeltaSource, parallel: Parallel, is_new_run: bool, loads_rewards: bool = True
) -> PreparedTrainer:
    """A trainer whose rewards are not loaded cannot train, but it still gives its held-out inputs."""
    kind, settings = find_trainer(config.trainer_settings)
    if not loads_rewards:
        settings = without_rewards(settings)
    model = load_model(config)
    check_settings(model, config.training_sample)
    check_settings(model, config.evaluation_sample)
    loaded = source(model)
    with seeded(config.seed, "adapters"):
        apply_delta(model, loaded)

    trainer = kind(settings, config, model, parallel.processes)
    if is_new_run:
        trainer.check_new_run()
    with seeded(config.seed, "adapters"):
        parameters = trainer.parameters()
    named = named_weights(model)
    if not parameters or any(named.get(name) is not parameter for name, parameter in parameters.items()):
        raise InputError(
            f"{config.trainer_settings.type}: parameters() must return some of the model's, by their own names"
        )
    for parameter in parameters.values():
        parameter.requires_grad_(True)

    changed = _changed_names(loaded, named)
    if config.unet.architecture and not changed:
        _check_may_start_from_scratch(config, parameters)
        changed = set(named)  # the random weights are saved, rather than trusted to come out of the seed again
    start = present_delta(model, changed)

    place_model(model, config, parallel)
    trainer.prepare()
    return PreparedTrainer(trainer, model, trained_weights(model), start)


def _changed_names(loaded: Weights, named: dict[str, nn.Parameter]) -> set[str]:
    """The whole weights that differ from the checkpoint's: they were loaded, or a loaded LoRA was merged into them."""
    merged = {name.replace(".lora_A.", ".") for name in loaded if is_lora(name) and name not in named}
    return set(filter(is_whole, loaded)) | (merged & named.keys())


def _check_may_start_from_scratch(config: Stage, parameters: dict[str, nn.Parameter]) -> None:
    if config.trainer_settings.needs_trained_model or not any(map(is_whole, parameters)):
        what = "unet.lora" if any(map(is_lora, parameters)) else f"the {config.trainer_settings.type} trainer"
        raise InputError(
            f"{what} needs a trained model, and unet.architecture is new; put an sft stage first, or set load"
        )
    if config.unet.train_mask and not all(config.unet.train_mask):
        log.warning("the UNets that unet.train_mask leaves out are untrained, so samples will be noise until they are")


def base_model(config: RunConfig, parallel: Parallel) -> DiffusionModel:
    """The model before any stage has trained it, on its device."""
    alone = config.with_value("model.embeddings", [])
    model = load_model(alone)
    apply_delta(model, configured_delta(alone, model))
    place_model(model, alone, parallel)
    return model
