"""Two Fashion-MNIST classifiers of different builds: one gives a reward, and the other only judges."""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

import diffusion_rl
from benchmarks.race.rewards import convolutional
from scripts.fashion_shards import ITEMS, read_fashion

FOLDER = Path("runs/bench")
STEPS = 1500


def dense():
    return nn.Sequential(nn.Flatten(), nn.Linear(1024, 256), nn.GELU(), nn.Linear(256, len(ITEMS)))


@cache
def trained(build):
    """The two learn from different halves of the training set, blurred a little as the miniatures' VAE blurs."""
    path = FOLDER / f"{build.__name__}.safetensors"
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        network = build()
        if not path.exists():
            half = slice(int(build is dense), None, 2)
            images, labels = (torch.tensor(part[half]) for part in read_fashion())
            optimizer = torch.optim.AdamW(network.parameters())
            rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, STEPS)
            for rows in torch.randint(len(images), (STEPS, 64)):
                sharp = images[rows, None] / 255
                blurred = torch.lerp(sharp, F.avg_pool2d(sharp, 3, 1, 1), torch.rand(len(rows), 1, 1, 1))
                optimizer.zero_grad()
                F.cross_entropy(network(blurred), labels[rows].long()).backward()
                optimizer.step()
                rates.step()
            FOLDER.mkdir(parents=True, exist_ok=True)
            save_file(network.state_dict(), path)
    network.load_state_dict(load_file(path))
    return network.eval().requires_grad_(False)


def log_probabilities(build, images):
    """Every tint has one channel at full strength, so the brightest channel is the grey picture."""
    return trained(build)(images.amax(1, keepdim=True)).log_softmax(1)


def prompted_items(prompts):
    return torch.tensor([ITEMS.index(prompt.split()[-1]) for prompt in prompts])


@diffusion_rl.reward(differentiable=True)
def follows_prompt(images, prompts):
    """The convolutional classifier's log-probability of the prompted item."""
    return -F.nll_loss(log_probabilities(convolutional, images), prompted_items(prompts), reduction="none")
