"""From a stage's config to a trainer that is ready to run."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import diffusers
import torch
import transformers
from torch import nn

from diffusion_rl.config.data import WebDatasetConfig
from diffusion_rl.config.stage import Sections, Stage
from diffusion_rl.data.shards import check_pipes
from diffusion_rl.engine.runtime import Runtime, start_runtime
from diffusion_rl.errors import InputError
from diffusion_rl.functional.randomness import seeded
from diffusion_rl.models.adapter_files import read_embedding
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.export import MANIFEST, read_adapters
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.weights import Weights, apply_weights, changed_weights, is_lora, is_whole, named_weights
from diffusion_rl.parallel.precision import choose_dtype
from diffusion_rl.sampling import check_settings
from diffusion_rl.tracking.messages import show_messages
from diffusion_rl.trainers.base import Trainer
from diffusion_rl.trainers.loading import find_trainer

log = logging.getLogger(__name__)

# Gives the weights to start from, for a freshly loaded model.
Start = Callable[[DiffusionModel], Weights]


@dataclass(frozen=True)
class Built:
    trainer: Trainer
    parameters: dict[str, nn.Parameter]
    start: Weights
    """All that differs from the base model before the first update."""


def fixed(weights: Weights) -> Start:
    return lambda _: weights


def begin() -> Runtime:
    runtime = start_runtime()
    show_messages(runtime.processes.is_main)
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
        library.utils.logging.set_verbosity_error()  # missing weights, which they warn of, are errors here
    warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")  # which diffusers passes to the hub's client
    return runtime


def check_commands(config: Sections, allow_pipe: bool) -> None:
    if isinstance(config.data, WebDatasetConfig):
        check_pipes(config.data.patterns, allow_pipe)


def configured_weights(config: Sections, model: DiffusionModel) -> Weights:
    """What the `model` section adds to the checkpoint: an export's own adapters, and `embeddings`."""
    folder = Path(config.model.pretrained or "")
    weights = read_adapters(folder, model) if config.model.pretrained and (folder / MANIFEST).exists() else {}
    for path in config.model.embeddings:
        if (loaded := read_embedding(Path(path))).keys() & weights.keys():
            raise InputError(f"model.embeddings: the placeholder in {path} is loaded twice")
        weights |= loaded
    return weights


def place(model: DiffusionModel, config: Sections, runtime: Runtime) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.train.tf32
    model.place(runtime.device, choose_dtype(config.train.precision, runtime.device))


def build(config: Stage, start: Start, runtime: Runtime) -> Built:
    assert config.trainer is not None
    kind, settings = find_trainer(config.trainer)
    model = load_model(config)
    check_settings(model, config.sample)
    with seeded(config.seed, "adapters"):
        apply_weights(model, start(model))
    has_weights = bool(model.changed) or not config.unet.architecture
    trainer = kind(settings, config, model, runtime.processes)
    with seeded(config.seed, "adapters"):
        parameters = trainer.parameters()
    named = named_weights(model)
    if not parameters or any(named.get(name) is not parameter for name, parameter in parameters.items()):
        raise InputError(f"{config.trainer.type}: parameters() must return some of the model's, by their own names")
    if not has_weights:
        _adopt_random_weights(model, config, parameters)
    for parameter in parameters.values():
        parameter.requires_grad_(True)
    weights = changed_weights(model)
    place(model, config, runtime)
    trainer.prepare()
    # Placing a model may replace its parameters.
    return Built(trainer, {name: x for name, x in named_weights(model).items() if name in parameters}, weights)


def _adopt_random_weights(model: DiffusionModel, config: Stage, parameters: dict[str, nn.Parameter]) -> None:
    """A new network's weights are saved with the run, rather than trusted to come out of the seed again."""
    assert config.trainer is not None
    if not any(map(is_whole, parameters)) or config.trainer.type == "ddpo":
        what = "unet.lora" if any(map(is_lora, parameters)) else f"the {config.trainer.type} trainer"
        raise InputError(
            f"{what} needs a trained model, and unet.architecture is new; put an sft stage first, or set load"
        )
    if config.unet.train_mask and not all(config.unet.train_mask):
        log.warning("the UNets that unet.train_mask leaves out are untrained, so samples will be noise until they are")
    model.changed |= set(filter(is_whole, named_weights(model)))
