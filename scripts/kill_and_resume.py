"""Kill a three-stage run at random moments, resume it, and compare with an unbroken run's weights. Unix only.

python -m scripts.kill_and_resume [KILLS [PROCESSES]]

Several processes are sharded. One of them is killed, and the others a moment later, as a launcher would do it.
"""

import logging
import multiprocessing
import os
import random
import shutil
import socket
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.numpy import load_file

from diffusion_rl import Config, train
from tests.support import tiny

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


def work(config, environment):
    os.environ.update(environment)
    train(Config.model_validate(config), resume=True)


def environments(count):
    if count == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(count)}
    shared |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"} for rank in range(count)]


def start(folder, count):
    config = {
        "output_dir": str(folder),
        "model": {"pretrained": str(folder.with_name("model"))},
        "sample": {"steps": 3, "previews": 0},
        "data": {"type": "shapes", "count": 10},
        "train": {"max_steps": 4, "batch_size": 4, "ema": True, "save_every_steps": 1, "keep_checkpoints": 1},
        "stages": STAGES,
    }
    config["train"]["sharding"] = "fsdp" if count > 1 else None
    forking = multiprocessing.get_context("fork")
    processes = [forking.Process(target=work, args=(config, environment)) for environment in environments(count)]
    for process in processes:
        process.start()
    while processes[0].is_alive() and not (folder / "config.json").exists():
        time.sleep(0.005)
    return processes


def finish(folder, count):
    """The bytes of every exported and last-saved tensor."""
    for process in start(folder, count):
        process.join()
        assert process.exitcode == 0, f"{folder} could not be finished"
    files = [*folder.glob("export/**/*.safetensors"), *folder.glob("*/checkpoints/step-00000004/*.safetensors")]
    return {(x.relative_to(folder), name): array.tobytes() for x in files for name, array in load_file(x).items()}


def kill(processes, chance):
    for process in chance.sample(processes, len(processes)):
        process.kill()
        process.join()
        time.sleep(chance.uniform(0, 0.3))


def main(kills=50, count=1):
    torch.set_num_threads(1)
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    chance, killed, in_a_save = random.Random(0), 0, 0
    with TemporaryDirectory() as scratch:
        tiny.sd(Path(scratch, "model"))
        processes, started = start(unbroken := Path(scratch, "unbroken"), count), time.monotonic()
        for process in processes:
            process.join()
        seconds, expected = time.monotonic() - started, finish(unbroken, count)
        while killed < kills:
            processes = start(folder := Path(scratch, str(killed)), count)
            processes[0].join(chance.uniform(0, seconds))
            was_running = processes[0].is_alive()
            kill(processes, chance)
            if was_running:
                killed, in_a_save = killed + 1, in_a_save + any(folder.glob("**/.partial-*"))
                assert expected and finish(folder, count) == expected, f"kill {killed} changed the result"
            shutil.rmtree(folder)
    print(f"{killed} kills, {in_a_save} of them in the middle of a write: all resumed to the same weights")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
