"""What the workers share. Each reads a request from a line of JSON, and answers with another."""

import json
import re
import sys
from collections import Counter
from pathlib import Path

import diffusers

from benchmarks.race import rewards

DENOISERS = (diffusers.UNet2DConditionModel, diffusers.SD3Transformer2DModel)
LORA_FILE = "pytorch_lora_weights.safetensors"
# Reward queries, and the denoiser's forward and backward passes, all in images.
costs = Counter()


def score(task, images, prompts):
    costs["queries"] += len(images)
    return getattr(rewards, task)(images.float(), list(prompts))


def _count_passes(denoiser):
    forward = denoiser.forward

    def counted(self, *arguments, **options):
        output = forward(self, *arguments, **options)
        prediction = output[0]
        costs["forward"] += len(prediction)
        if prediction.requires_grad:
            prediction.register_hook(lambda gradient: costs.update(backward=len(gradient)))
        return output

    denoiser.forward = counted


def _mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def serve(start):
    """`start(job)` makes a run. Its `train(epochs)` goes on to that many, and gives its seconds and LoRA's folder."""
    replies, sys.stdout = sys.stdout, sys.stderr
    for denoiser in DENOISERS:
        _count_passes(denoiser)
    imports = _mebibytes("VmRSS")  # which differ between builds of torch
    for request in map(json.loads, sys.stdin):
        if "job" in request:
            costs.clear()
            run = start(request["job"])
        seconds, lora = run.train(request["epochs"])
        memory = _mebibytes("VmHWM") - imports
        print(json.dumps({"seconds": seconds, "lora": str(lora), "memory": memory, **costs}), file=replies, flush=True)
