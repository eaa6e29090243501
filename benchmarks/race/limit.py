"""The most that any model can gain for its distance from the start.

That is the starting model with each picture's probability multiplied by exp(reward / beta), so it needs no training.
"""

import json
from functools import cache

import torch

from benchmarks.miniatures import Miniature
from benchmarks.race import rewards
from benchmarks.race.judge import STEPS
from benchmarks.race.results import RESULTS
from benchmarks.race.tasks import TASKS

PICTURES_A_PROMPT = 256
ASKED = [prompt for prompt in rewards.PROMPTS for _ in range(PICTURES_A_PROMPT)]
SEED = 3 * 10**6
# With the weight on fewer pictures than this, their variety cannot be told.
LEAST_EFFECTIVE_PICTURES = 8
STRENGTHS = torch.linspace(0, 6, 49)
"""1 / beta, in standard deviations of the reward."""


def spread(pictures, weights):
    """[prompts]: the weighted standard deviation between `pictures` [prompts, N, D], corrected for bias."""
    mean = (weights[..., None] * pictures).sum(1, keepdim=True)
    variance = (weights * (pictures - mean).square().mean(2)).sum(1)
    return (variance / (1 - weights.square().sum(1))).sqrt()


def reweighted(pictures, scores, measures):
    """For ever smaller beta, the mean of `measures` [prompts, N] and the variety that the worst prompt keeps."""
    start = spread(pictures, torch.ones_like(scores).softmax(1))
    unit = scores.var(1).mean().sqrt()
    for strength in STRENGTHS:
        weights = (strength * scores / unit).softmax(1)
        if (1 / weights.square().sum(1)).min() < LEAST_EFFECTIVE_PICTURES:
            return
        yield float((weights * measures).sum(1).mean()), float((spread(pictures, weights) / start).min())


@cache
def _starting_pictures(model, guidance_scale):
    return Miniature(model).draw(ASKED, None, guidance_scale, SEED, STEPS)


def limit(model, task_name):
    """Points of (progress, variety), as the judge measures them."""
    path = RESULTS / f"limit-{model}-{task_name}.json"
    if not path.exists():
        task = TASKS[task_name]
        images = _starting_pictures(model, task.guidance_scale)
        columns = images.flatten(1), getattr(rewards, task_name)(images, ASKED), task.measure(images, ASKED)
        points = list(reweighted(*(column.unflatten(0, (-1, PICTURES_A_PROMPT)) for column in columns)))
        start, _ = points[0]
        points = [((measure - start) / (task.goal(start) - start), variety) for measure, variety in points]
        path.write_text(json.dumps(points))
    return json.loads(path.read_text())
