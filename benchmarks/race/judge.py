"""Judges any contender's LoRA with a stock pipeline, on seeds that none trained on."""

from functools import cache
from typing import NamedTuple

import diffusers
import torch
import torch.nn.functional as F
import transformers

from benchmarks import mini_sd
from benchmarks.miniatures import Miniature
from benchmarks.race.rewards import PROMPTS
from benchmarks.race.tasks import GREATEST_DISTANCE, LEAST_VARIETY, TASKS, is_recognised
from diffusion_rl.functional.pictures import seed_variance
from scripts.fashion_shards import read_fashion

ASKED = list(PROMPTS) * 32
STEPS = 10


class Verdict(NamedTuple):
    progress: float
    """The gain, as a share of the goal's."""
    variety: float
    """The share of its variety that the worst prompt keeps."""
    distance: float
    """From real pictures, as a multiple of the starting model's."""
    recognised: float
    """The share of pictures in which a classifier sees the prompted item."""

    @property
    def has_quality(self):
        return self.variety >= LEAST_VARIETY and self.distance <= GREATEST_DISTANCE


@cache
def _real_pictures():
    grey, _ = read_fashion("t10k")
    return F.normalize(torch.tensor(grey).flatten(1).float())


def distance_from_real(images):
    """[B]: the sine of the angle to the nearest Fashion-MNIST test picture in any tint. Brightness is ignored."""
    tints = F.normalize(torch.tensor(list(mini_sd.TINTS.values())))
    channels = F.normalize(images.flatten(1)).unflatten(1, (3, -1))
    cosines = (tints @ channels @ _real_pictures().T).amax((1, 2))
    return (1 - cosines.square()).clamp(min=0).sqrt()


def _variety(images):
    by_prompt = images.unflatten(0, (-1, len(PROMPTS))).transpose(0, 1)
    return seed_variance(by_prompt).sqrt()


def verdict(task, images, start):
    """Both sets are drawn from the same seeds, for the prompts of `ASKED`."""
    after, before = (float(task.measure(drawn, ASKED).mean()) for drawn in (images, start))
    return Verdict(
        progress=(after - before) / (task.goal(before) - before),
        variety=float((_variety(images) / _variety(start)).min()),
        distance=float(distance_from_real(images).mean() / distance_from_real(start).mean()),
        recognised=float(is_recognised(images, ASKED).mean()),
    )


class Judge:
    def __init__(self, model, task, seed):
        for library in (diffusers, transformers):
            library.utils.logging.set_verbosity_error()
            library.utils.logging.disable_progress_bar()
        self.miniature, self.task, self.seed = Miniature(model), TASKS[task], seed
        self.start = self.draw(None)

    def draw(self, lora):
        return self.miniature.draw(ASKED, lora, self.task.guidance_scale, self.seed, STEPS).nan_to_num()
