"""The four tasks and their goals."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import classifiers
from benchmarks.race import rewards

# A gain counts only while every prompt keeps this share of its variety...
LEAST_VARIETY = 0.8
# ...and the pictures are at most this many times as far from real ones as they were.
GREATEST_DISTANCE = 1.1


class Task(NamedTuple):
    """A task has the name of its reward in `rewards`."""

    measure: Callable
    goal: Callable[[float], float]
    """The mean of `measure` to reach, given the starting model's."""
    guidance_scale: float = 1.0


def is_recognised(images, prompts):
    """Whether the classifier that gives no reward sees the prompted item."""
    seen = classifiers.log_probabilities(classifiers.dense, images).argmax(1)
    return (seen == classifiers.prompted_items(prompts)).float()


TASKS = {
    "jpeg": Task(rewards.jpeg, lambda start: start + 0.04, guidance_scale=5.0),
    "following": Task(is_recognised, lambda start: start + 0.4 * (1 - start)),
    "size": Task(rewards.size, lambda start: start + 0.3),
    "lighting": Task(rewards.lighting, lambda start: start + 0.1),
}
# No setting is chosen on this one.
HELD_OUT = "lighting"
WITH_GRADIENT = ("following", "lighting")
