"""Runs that have been made. They are kept on disk, so a race that is broken off goes on where it was."""

import hashlib
import json
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from unittest.mock import patch

from benchmarks import classifiers
from benchmarks.miniatures import FOLDER, Miniature
from benchmarks.race.course import arrival, best_progress, run_course
from benchmarks.race.rewards import PROMPTS
from diffusion_rl.io.images import grid, save_png

RESULTS = FOLDER / "race"
SHOWN_SEEDS = 4


def train_shared_networks():
    """Call this before any run starts, because runs go side by side and expect these files to exist."""
    for model in ("sd", "sd3"):
        Miniature(model)
    for build in (classifiers.convolutional, classifiers.dense):
        classifiers.trained(build)


def path_of(entry, suffix):
    """A run is known by all that it is given, so a changed starter is run again."""
    digest = hashlib.sha256(json.dumps(entry.job(""), sort_keys=True).encode()).hexdigest()[:10]
    return RESULTS / f"{entry.contender}-{entry.model}-{entry.task}-{digest}{suffix}".replace(" ", "-")


def _by_prompt(images):
    shown = images.unflatten(0, (-1, len(PROMPTS)))[:SHOWN_SEEDS].transpose(0, 1).flatten(0, 1)
    return grid(shown, len(shown))


def _curve(entry, patience, looks):
    path = path_of(entry, ".json")
    if not path.exists():
        curve, start, end = run_course(entry, looks, patience)
        RESULTS.mkdir(parents=True, exist_ok=True)
        save_png(_by_prompt(start), path_of(entry, "-start.png"))
        save_png(_by_prompt(end), path_of(entry, "-end.png"))
        path.write_text(json.dumps({"entry": entry._asdict(), "curve": curve}))
    return json.loads(path.read_text())["curve"]


def curves(entries, patience, looks, cores):
    """Each entry's looks. Runs go side by side on a core each, as their seconds are not reported."""
    with patch.dict(os.environ, OMP_NUM_THREADS="1"), ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        return list(pool.map(partial(_curve, looks=looks), entries, map(patience, entries)))


def expected_seconds(curve, patience):
    """For ranking settings. A run that has not arrived is taken to go on at its rate, and none at under 1%."""
    if point := arrival(curve):
        return point["seconds"]
    return max(curve[-1]["seconds"], patience) / max(best_progress(curve), 0.01)
