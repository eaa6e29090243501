"""The two trainers behind one interface: each yields a Snapshot every few updates, and pauses meanwhile."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import diffusion_rl
from benchmarks import CORES
from diffusion_rl.config.root import as_json, merge
from diffusion_rl.io.run_folder import RunFolder

PEER_SAMPLES = 64


@dataclass(frozen=True)
class Snapshot:
    seconds: float
    """Of training so far: rollouts, rewards and updates."""
    queries: int
    lora: Path


def our_config(judge, folder, seed, changes):
    """configs/ddpo_fast_small.json on the judge's model, prompts and reward, in fp32 like the peer."""
    task = {
        "seed": seed,
        "output_dir": str(folder),
        "model": {"pretrained": judge.model},
        "data": {"prompts": judge.prompts},
        "trainer": {"rewards": [judge.reward]},
        "sample": {"previews": 0},
        "train": {"precision": "fp32"},
        "evaluate": None,
        "watch": False,
    }
    return merge(merge(as_json(diffusion_rl.load_config("ddpo_fast_small")), task), changes)


def ours(judge, seed, changes, every):
    """A run is extended by `every` updates at a time, which gives the same weights as an unbroken one."""
    with TemporaryDirectory() as scratch:
        for steps in count(every, every):
            raw = merge(our_config(judge, scratch, seed, changes), {"train": {"max_steps": steps}})
            export = diffusion_rl.train(config := diffusion_rl.Config.model_validate(raw), resume=True)
            rows = RunFolder(scratch).read_metrics()
            rollouts = sum("reward/mean" in row for row in rows)
            yield Snapshot(rows[-1]["seconds"], rollouts * config.trainer.samples_per_epoch, export)


def peer(judge, seed, python, lr, steps, every):
    """A snapshot every `every` epochs. Its images are scored here, so that both sides have one reward."""
    with TemporaryDirectory() as scratch, _started(python, scratch) as exchange:
        model = _in_the_old_layout(judge, Path(scratch, "model"))
        message = exchange({"model": model, "prompts": judge.prompts, "seed": seed, "lr": lr, "steps": steps})
        expected = judge.pipeline.encode_prompt(judge.prompts[0], "cpu", 1, False)[0].flatten()
        torch.testing.assert_close(torch.tensor(message["embedding"]), expected, atol=1e-4, rtol=0)
        seconds = 0.0
        for epoch in count(1):
            message = exchange(None)
            while "prompts" in message:
                images = torch.from_numpy(np.load(f"{scratch}/images.npy"))
                message = exchange(judge.score(images, message["prompts"]).tolist())
            seconds += message["seconds"]
            if epoch % every == 0:
                yield Snapshot(seconds, epoch * PEER_SAMPLES, Path(scratch, "lora"))


@contextmanager
def _started(python, folder):
    def exchange(message):
        print(json.dumps(message), file=process.stdin, flush=True)
        if not (reply := process.stdout.readline()):
            raise RuntimeError(f"the peer stopped:\n{errors.read_text()[-2000:]}")
        return json.loads(reply)

    command, errors = [Path(python).absolute(), Path(__file__).with_name("peer_worker.py")], Path(folder, "errors")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # OpenMP may have bound this thread to one core, which the peer must not inherit.
    unbound = {"preexec_fn": lambda: os.sched_setaffinity(0, CORES)}
    with errors.open("w") as log, subprocess.Popen(command, cwd=folder, stderr=log, **pipes, **unbound) as process:
        try:
            yield exchange
        finally:
            process.kill()


def _in_the_old_layout(judge, folder):
    """A copy of the checkpoint with the tokenizer files and CLIP weight names that transformers 4 reads."""
    judge.pipeline.save_pretrained(folder)
    shutil.rmtree(tokenizer := folder / "tokenizer")
    tokenizer.mkdir()
    judge.pipeline.tokenizer.backend_tokenizer.model.save(str(tokenizer))
    settings = {"model_max_length": 77, "pad_token": judge.pipeline.tokenizer.pad_token}
    (tokenizer / "tokenizer_config.json").write_text(json.dumps(settings))
    weights = load_file(path := folder / "text_encoder/model.safetensors")
    renamed = {f"text_model.{name.removeprefix('text_model.')}": x.clone() for name, x in weights.items()}
    save_file(renamed, path, {"format": "pt"})
    return str(folder)
