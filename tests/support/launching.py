"""Starting several CPU processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

from diffusion_rl.config.stage import merge
from tests.support.helpers import write_config

DRIVER = """
import atexit, json, os, sys
from pathlib import Path

@atexit.register
def note_threads():  # registered first, so that it runs last
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    Path(f"threads-{os.environ['RANK']}.txt").write_text("".join(names))

import torch
from diffusion_rl.cli import main
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.parallel.strategy import own_part

def counted(model, x, *rest, forward=DiffusionModel.forward):
    rows[-1] += len(x) * torch.is_grad_enabled()
    weights = list(model.denoiser.network.parameters())
    held[-1] = sum(own_part(x).numel() for x in weights) / sum(x.numel() for x in weights)
    return forward(model, x, *rest)

DiffusionModel.forward, rows, held = counted, [], []
for command in json.loads(sys.argv[1]):
    rows.append(0)
    held.append(0)
    if code := main(command):
        sys.exit(code)
Path(f"rows-{os.environ['RANK']}.json").write_text(json.dumps(rows))
Path(f"held-{os.environ['RANK']}.json").write_text(json.dumps(held))
"""


def launch_command(commands, options, **environment):
    Path("driver.py").write_text(DRIVER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1", *options]
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    inherited = {name: value for name, value in os.environ.items() if name != "ACCELERATE_USE_CPU"}
    return {"args": [*torchrun, "driver.py", json.dumps(commands)], "env": inherited | environment}


def launch(*commands, processes=2, **environment):
    command = launch_command(commands, ["--standalone", "--nproc-per-node", str(processes)], **environment)
    return subprocess.run(**command, capture_output=True, text=True, timeout=280)


def training(name, raw, *flags):
    return ["train", "--config", write_config(merge(raw, {"output_dir": name}), f"{name}.json"), *flags]
