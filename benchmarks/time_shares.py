"""Where the time of a training run goes."""

import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import CLIPTextModel

from diffusion_rl.rewards.collection import Scoring

# Rewards run beside sampling, so what counts is the time spent waiting for them.
PARTS = {
    "UNet forward": (UNet2DConditionModel, "forward"),
    "backward": (torch.Tensor, "backward"),
    "VAE encoder": (AutoencoderKL, "encode"),
    "VAE decoder": (AutoencoderKL, "decode"),
    "text encoder": (CLIPTextModel, "forward"),
    "reward": (Scoring, "gather"),
}


def time_shares(run):
    """`run` trains, and returns its seconds of training."""
    spent = Counter()

    def timed(part, function):
        def call(*arguments, **options):
            started = time.perf_counter()
            result = function(*arguments, **options)
            spent[part] += time.perf_counter() - started
            return result

        return call

    with ExitStack() as patches:
        for part, (owner, name) in PARTS.items():
            patches.enter_context(patch.object(owner, name, timed(part, getattr(owner, name))))
        total = run()
    return {part: seconds / total for part, seconds in spent.items()} | {"the rest": 1 - spent.total() / total}
