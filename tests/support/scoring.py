"""Pictures to score, and ways to score them."""

import os

import torch
from pydantic import TypeAdapter
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.rewards.collection import Rewards
from tests.support.helpers import picture

PICTURES = [picture(seed, (48, 40)) for seed in range(2)]


IMAGES = torch.stack([pil_to_tensor(image) for image in PICTURES]) / 255


PROMPTS = ["a cat", "a dog"]


def score(kind, images=IMAGES, **options):
    config = TypeAdapter(RewardConfig).validate_python({"type": kind, **options})
    return Rewards([config], torch.device("cpu")).score(images, PROMPTS * (len(images) // 2))[:, 0].float()


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def load(kind, device="cpu", **options):
    return Rewards([TypeAdapter(RewardConfig).validate_python({"type": kind, **options})], torch.device(device))
