"""Kill a three-stage run at random moments, resume it, and compare with an unbroken run's weights. Unix only.

python -m scripts.kill_and_resume [KILLS]
"""

import logging
import multiprocessing
import random
import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.numpy import load_file

from diffusion_rl import Config, train
from tests import tiny

STAGES = [
    {"name": "sft", "trainer": {"type": "sft"}},
    {
        "name": "token",
        "trainer": {
            "type": "textual_inversion",
            "tokens": [{"placeholder": "<x>", "initializer": "red"}],
            "templates": ["a {}"],
        },
    },
    {
        "name": "ddpo",
        "unet": {"lora": {}},
        "data": {"type": "prompts", "prompts": ["a <x>"]},
        "trainer": {"type": "ddpo", "rewards": [{"type": "jpeg_compressibility"}], "samples_per_epoch": 8},
        "watch": {"seeds": 2, "every_steps": 2},
    },
]


def start(folder):
    config = {
        "output_dir": str(folder),
        "model": {"pretrained": str(folder.with_name("model"))},
        "sample": {"steps": 3, "previews": 0},
        "data": {"type": "shapes", "count": 10},
        "train": {"max_steps": 4, "batch_size": 4, "ema": True, "save_every_steps": 1, "keep_checkpoints": 1},
        "stages": STAGES,
    }
    arguments = {"config": Config.model_validate(config), "resume": True}
    (process := multiprocessing.get_context("fork").Process(target=train, kwargs=arguments)).start()
    while process.is_alive() and not (folder / "config.json").exists():
        time.sleep(0.005)
    return process


def finish(folder):
    """The bytes of every exported and last-saved tensor."""
    (process := start(folder)).join()
    assert process.exitcode == 0, f"{folder} could not be finished"
    files = [*folder.glob("export/**/*.safetensors"), *folder.glob("*/checkpoints/step-00000004/*.safetensors")]
    return {(x.relative_to(folder), name): array.tobytes() for x in files for name, array in load_file(x).items()}


def main(kills):
    torch.set_num_threads(1)
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    moments, killed, in_a_save = random.Random(0), 0, 0
    with TemporaryDirectory() as scratch:
        tiny.sd(Path(scratch, "model"))
        process, started = start(unbroken := Path(scratch, "unbroken")), time.monotonic()
        process.join()
        seconds, expected = time.monotonic() - started, finish(unbroken)
        while killed < kills:
            process = start(folder := Path(scratch, str(killed)))
            process.join(moments.uniform(0, seconds))
            was_running = process.is_alive()
            process.kill()
            process.join()
            if was_running:
                killed, in_a_save = killed + 1, in_a_save + any(folder.glob("**/.partial-*"))
                assert expected and finish(folder) == expected, f"kill {killed} changed the result"
            shutil.rmtree(folder)
    print(f"{killed} kills, {in_a_save} of them in the middle of a write: all resumed to the same weights")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50)
