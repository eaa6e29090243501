"""Where the time of a DDPO run goes."""

import time
from collections import Counter
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import CLIPTextModel

import diffusion_rl
from benchmarks.contenders import our_config
from diffusion_rl.rewards.collection import Scoring
from diffusion_rl.run_folder import RunFolder

# Rewards run beside sampling, so what counts is the time spent waiting for them.
PARTS = {
    "UNet forward": (UNet2DConditionModel, "forward"),
    "backward": (torch.Tensor, "backward"),
    "VAE": (AutoencoderKL, "decode"),
    "text encoder": (CLIPTextModel, "forward"),
    "reward": (Scoring, "gather"),
}


def time_shares(judge, changes):
    spent = Counter()

    def timed(part, function):
        def call(*arguments, **options):
            started = time.perf_counter()
            result = function(*arguments, **options)
            spent[part] += time.perf_counter() - started
            return result

        return call

    with TemporaryDirectory() as scratch, ExitStack() as patches:
        for part, (owner, name) in PARTS.items():
            patches.enter_context(patch.object(owner, name, timed(part, getattr(owner, name))))
        diffusion_rl.train(diffusion_rl.Config.model_validate(our_config(judge, scratch, 0, changes)))
        total = RunFolder(scratch).read_metrics()[-1]["seconds"]
    return {part: seconds / total for part, seconds in spent.items()} | {"the rest": 1 - spent.total() / total}
