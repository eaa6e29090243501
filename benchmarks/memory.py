"""Peak memory as runs and data grow, each run in a process of its own. Linux only.

python -m benchmarks.memory MODEL [rollout] [shards] [updates] [evaluation] [buckets]
"""

import json
import os
import re
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub.constants import HF_HOME
from PIL import Image

from scripts.fashion_shards import read_fashion, write_shards

TINY = {"unet": {"architecture": {"image_size": 8, "widths": [8], "heads": 2}}, "trainer": {"type": "sft"}}


def measure(*arguments, watch=lambda process: None):
    """Seconds and peak MiB of one command."""
    with TemporaryDirectory() as cache:
        command, started = [sys.executable, "-m", "diffusion_rl", *arguments], time.perf_counter()
        cold = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
        process = subprocess.Popen(command, stdout=sys.stderr, env=cold)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            watch(process)
            time.sleep(0.1)
    if ended[1]:
        raise SystemExit(f"{command} failed")
    return {"seconds": round(time.perf_counter() - started, 1), "MiB": round(ended[2].ru_maxrss / 1024)}


def train(folder, config, **options):
    (path := folder / "config.json").write_text(json.dumps({"output_dir": str(folder / "run"), **config}))
    return measure("train", "--config", path, "--overwrite", **options)["MiB"]


def ddpo(model, samples, **train):
    return {
        "model": {"pretrained": model},
        "unet": {"lora": {}},
        "sample": {"steps": 2, "previews": 0},
        "data": {"type": "prompts", "source": "simple_animals"},
        "trainer": {"type": "ddpo", "rewards": [{"type": "jpeg_compressibility"}], "samples_per_epoch": samples},
        "train": train,
        "watch": False,
    }


def rollout(folder, model):
    return {f"{count} samples": train(folder, ddpo(model, count, max_steps=1)) for count in (128, 1280)}


def shards(folder, _model):
    write_shards(folder, read_fashion()[0][:20_000], [""] * 20_000, 50)
    peaks = {}
    for count in (5, 50):
        data = {"type": "webdataset", "urls": f"{folder}/{{00000..{count - 1:05}}}.tar"}
        train_section = {"epochs": 1, "batch_size": 100, "micro_batch_size": 100}
        peaks[f"{count} shards"] = train(folder, TINY | {"data": data, "train": train_section})
    return peaks


def updates(folder, model):
    """Resident MiB every 250 updates of a 2,000-update DDPO run, with its checkpoints and reports."""
    resident, metrics = {}, folder / "run/metrics.jsonl"

    def watch(process):
        step = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        if found := re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            resident.setdefault(step // 250 * 250, round(int(found[1]) / 1024))

    config = ddpo(model, 2, max_steps=2000, lr=1e-5)
    config["sample"] |= {"guidance_scale": 1, "previews": 2}
    train(folder, config, watch=watch)
    return {step: size for step, size in resident.items() if step}


def evaluation(folder, _model):
    results = {}
    for count in (100, 1000):
        write_shards(path := folder / str(count), read_fashion()[0][:count], [""] * count, 1)
        arguments = ["--real", folder / "100", "--fake", path, "--features", "timm/resnet18.a1_in1k"]
        results[f"{count} images"] = measure("evaluate", *arguments)
    return results


def buckets(folder, _model):
    """A run of one update on small pictures of a hundred shapes."""
    pictures = [Image.new("RGB", (16 + 4 * (shape % 10), 16 + 4 * (shape // 10))) for shape in range(100)]
    data = {"type": "folder", "path": str(folder / "pictures"), "buckets": True}
    config = TINY | {"output_dir": str(folder / "run"), "data": data, "sample": {"previews": 0, "size": 32}}
    (folder / "config.json").write_text(json.dumps(config | {"train": {"max_steps": 1}}))
    (folder / "pictures").mkdir()
    results = {}
    for written, count in pairwise((0, 100, 10_000, 100_000)):
        for number in range(written, count):
            pictures[number % 100].save(folder / f"pictures/{number}.jpg")
        results[f"{count} pictures"] = measure("train", "--config", folder / "config.json", "--overwrite")
    return results


if __name__ == "__main__":
    checks = {check.__name__: check for check in (rollout, shards, updates, evaluation, buckets)}
    for name in sys.argv[2:] or checks:
        with TemporaryDirectory() as scratch:
            print(name, checks[name](Path(scratch), sys.argv[1]), flush=True)
