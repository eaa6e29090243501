"""What a config will do, as far as it can be told without opening anything."""

import math

from diffusion_rl.config.data import ShapesConfig, WebDatasetConfig
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.trainer import DDPOConfig
from diffusion_rl.errors import InputError


def check_process_count(stage: Stage, processes: int) -> None:
    if stage.train.batch_size < processes:
        raise InputError(f"train.batch_size ({stage.train.batch_size}) is less than the {processes} processes")


def describe_plan(stage: Stage, processes: int) -> str:
    check_process_count(stage, processes)
    train, trainer, data = stage.train, stage.trainer, stage.data
    assert trainer is not None
    samples, passes = None, 1
    if isinstance(trainer, DDPOConfig):
        samples, passes = trainer.samples_per_epoch, trainer.inner_epochs
    elif isinstance(data, WebDatasetConfig):
        samples = data.epoch_samples
    elif isinstance(data, ShapesConfig) and not data.splits:
        samples = data.count
    local = math.ceil(train.batch_size / processes)
    micro = min(local, train.micro_batch_size)
    rows = {
        "trainer": trainer.type,
        "model": stage.model.pretrained or "new",
        "samples per epoch": samples or "counted when the data is opened",
        "updates per epoch": f"{samples * passes / train.batch_size:g}" if samples else f"samples / {train.batch_size}",
        "batch per process": f"{local} of {train.batch_size}, in micro-batches of {micro}",
        "length": f"{train.max_steps} updates" if train.max_steps else f"{train.epochs} epochs",
        "output": stage.output_dir,
    }
    heading = [f"stage {stage.name}"] if stage.name else []
    return "\n".join([*heading, *(f"{name + ':':<19}{value}" for name, value in rows.items())])
