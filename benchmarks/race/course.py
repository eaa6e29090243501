"""Training one entry until it reaches its goal, spoils its pictures, or runs out of time."""

import atexit
import math
from functools import cache
from itertools import pairwise
from tempfile import TemporaryDirectory, mkdtemp
from typing import NamedTuple

from benchmarks.race.contenders import CONTENDERS
from benchmarks.race.environments import Worker
from benchmarks.race.judge import Judge, Verdict, verdict

LEAST_GROWTH = 1.25
# A look that finds this much of the goal's gain came too late to say when, or how well, the goal was reached.
OVERSHOOT = 1.5
COUNTS = ("queries", "forward", "backward")
NO_COSTS = dict.fromkeys(("epochs", "seconds", *COUNTS), 0)

_judge = cache(Judge)


class Looks(NamedTuple):
    """How a run is judged."""

    seed: int
    first: int
    """Epochs before the first look."""
    growth: float
    """Each later look comes after at most so many times the epochs of the one before."""


@cache
def _worker(environment):
    worker = Worker(environment)
    atexit.register(worker.close)
    return worker


def _good_points(curve):
    """The points with enough quality, on straight lines between the looks."""
    for before, after in pairwise(curve):
        for hundredths in range(1, 101):
            point = {name: before[name] + hundredths / 100 * (after[name] - before[name]) for name in before}
            if Verdict(*(point[name] for name in Verdict._fields)).has_quality:
                yield point


def arrival(curve):
    return next((point for point in _good_points(curve) if point["progress"] >= 1), None)


def best_progress(curve):
    return max((point["progress"] for point in _good_points(curve)), default=0.0)


def is_spoilt(look):
    """Far enough past the limits of quality that no run has come back."""
    return look["variety"] < 0.6 or look["distance"] > 1.4


def _next_look(look, greatest_growth, patience):
    """Judging costs more than a short run, so it looks where the gain so far suggests that the goal is."""
    growth = 1 / max(look["progress"], 1 / greatest_growth)
    if look["progress"] >= 1:
        growth = math.sqrt(LEAST_GROWTH * greatest_growth)
    growth = min(max(growth, LEAST_GROWTH), 1.1 * patience / look["seconds"])
    return math.ceil(look["epochs"] * growth)


def _has_overshot(before, after):
    return before["progress"] < 1 and after["progress"] > OVERSHOOT and after["epochs"] - before["epochs"] > 1


def run_course(entry, looks, patience):
    """Returns its looks, and the pictures of the first and the last. Their seconds are rough: other runs go on."""
    judge = _judge(entry.model, entry.task, looks.seed)
    worker = _worker(CONTENDERS[entry.contender].environment)
    curve, stride = [NO_COSTS | verdict(judge.task, judge.start, judge.start)._asdict()], math.inf
    with TemporaryDirectory() as folder:
        request = {"job": entry.job(folder), "epochs": looks.first}
        while True:
            reply = worker.ask(**request)
            images = judge.draw(reply["lora"])
            judged = verdict(judge.task, images, judge.start)
            costs = {name: reply[name] for name in ("seconds", *COUNTS)}
            look = {"epochs": request["epochs"], **costs, **judged._asdict()}
            if _has_overshot(curve[-1], look):  # so the same run is made again, with closer looks
                stride = math.ceil((look["epochs"] - curve[-1]["epochs"]) / 4)
                request = {"job": entry.job(mkdtemp(dir=folder)), "epochs": curve[-1]["epochs"] + stride}
                continue
            curve.append(look)
            if arrival(curve) or is_spoilt(look) or look["seconds"] >= patience:
                return curve, judge.start, images
            if look["progress"] >= 1:
                stride = math.inf
            request = {"epochs": min(_next_look(look, looks.growth, patience), look["epochs"] + stride)}
