"""Choosing each contender's settings, on seeds that the race does not use."""

from copy import deepcopy
from statistics import geometric_mean

from benchmarks.race.contenders import CONTENDERS, Entry
from benchmarks.race.course import Looks
from benchmarks.race.results import curves, expected_seconds
from benchmarks.race.tasks import HELD_OUT, TASKS

SEED = 100
LOOKS = Looks(seed=2 * 10**6, first=8, growth=2.5)


def _patience(entry):
    """Seconds of training for one trial. TRL's DDPO gets twice as many, or its gain would be lost in the noise."""
    if entry.contender == "TRL DDPO":
        return 90
    return {"sd": 45, "sd3": 20}[entry.model]


def _trials(entries, cores):
    found = curves(entries, _patience, LOOKS, cores)
    return [expected_seconds(curve, _patience(entry)) for entry, curve in zip(entries, found, strict=True)]


def _best(trials):
    _, entry = min(trials, key=lambda trial: trial[0])
    return entry


def _variants(entry):
    """A third of the learning rate, which may keep more quality. Where the task has guidance, both with that too."""
    settings = deepcopy(entry.settings)
    settings.get("train", settings)["lr"] /= 3
    slower = entry._replace(settings=settings)
    if TASKS[entry.task].guidance_scale == 1:
        return [slower]
    return [slower, entry._replace(guided=True), slower._replace(guided=True)]


def tune(name, model, cores):
    """An entry for each task. A peer takes its best setting there, and its best overall on the held-out task."""
    contender = CONTENDERS[name]
    if contender.environment == "ours":
        return [Entry(name, model, task, {}, SEED) for task in contender.tasks]
    tasks = [task for task in contender.tasks if task != HELD_OUT]
    entries = [Entry(name, model, task, settings, SEED) for task in tasks for settings in contender.settings]
    trials = list(zip(_trials(entries, cores), entries, strict=True))

    chosen = []
    for task in tasks:
        own = [trial for trial in trials if trial[1].task == task]
        variants = _variants(_best(own))
        chosen.append(_best([*own, *zip(_trials(variants, cores), variants, strict=True)]))

    def overall(settings):
        return geometric_mean(seconds for seconds, entry in trials if entry.settings == settings)

    if HELD_OUT not in contender.tasks:
        return chosen
    return [*chosen, Entry(name, model, HELD_OUT, min(contender.settings, key=overall), SEED)]
