"""What a config will do, as far as it can be told without opening anything."""

import math

from diffusion_rl.config.stage import Stage
from diffusion_rl.errors import InputError


def check_process_count(stage: Stage, processes: int) -> None:
    if stage.train.batch_size < processes:
        raise InputError(
            f"train.batch_size ({stage.train.batch_size}) is less than the {processes} processes, over all of which it "
            f"counts; use --set train.batch_size={processes} or more, or fewer processes"
        )


def describe_plan(stage: Stage, processes: int) -> str:
    check_process_count(stage, processes)
    train = stage.train
    samples, passes = stage.trainer_settings.epoch(stage)
    per_process = math.ceil(train.batch_size / processes)
    micro_batch = min(per_process, train.micro_batch_size)
    rows = {
        "trainer": stage.trainer_settings.type,
        "base model": stage.model.pretrained or "new",
        "samples per epoch": samples or "counted when the data is opened",
        "updates per epoch": f"{samples * passes / train.batch_size:g}" if samples else f"samples / {train.batch_size}",
        "batch per process": f"{per_process} of {train.batch_size}, in micro-batches of {micro_batch}",
        "length": f"{train.max_steps} updates" if train.max_steps else f"{train.epochs} epochs",
        "output": stage.output_dir,
    }
    lines = [f"{name + ':':<19}{value}" for name, value in rows.items()]
    if stage.name:
        lines.insert(0, f"stage {stage.name}")
    return "\n".join(lines)
