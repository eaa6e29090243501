"""What each part of `rl_small` is worth, on the SD3 miniature and on seeds that the race does not use.

python -m benchmarks.race.levers
"""

import math
import os
from statistics import median

from benchmarks.race.contenders import Entry
from benchmarks.race.course import COUNTS, Looks, arrival
from benchmarks.race.results import curves, train_shared_networks
from benchmarks.race.tasks import HELD_OUT, TASKS
from benchmarks.race.tuning import LOOKS, SEED
from diffusion_rl.functional.batching import chunks

PATIENCE = 15
# Another trainer replaces the whole section, so what they share with the starter is said again.
SHARED = {"drift_budget": 0.8, "drift_check_every": 5, "sample": {"steps": 5}, "samples_per_epoch": 32}
DDPO = SHARED | {"type": "ddpo", "flow_step": "auto", "group_size": 4, "advantage_scale": "rollout"}
NFT = SHARED | {"type": "nft", "group_size": 8, "advantage_scale": "group", "timestep_fraction": 0.4}
LEVERS = {
    "None": {},
    "A LoRA on attention alone, at lr 0.003": {"unet": {"lora": {"targets": None}}, "train": {"lr": 0.003}},
    "Rank 16": {"unet": {"lora": {"rank": 16}}},
    "Twice the learning rate": {"train": {"lr": 0.002}},
    "Groups of 8": {"trainer": {"group_size": 8}},
    "Advantages from rewards, not ranks": {"trainer": {"advantage_scale": "group"}},
    "Two updates from each rollout": {"train": {"batch_size": 16}},
    "Rollouts of 3 steps": {"trainer": {"sample": {"steps": 3}}},
    "Rollouts of 10 steps, with a tail of 2": {"trainer": {"sample": {"steps": 10}, "tail_steps": 2}},
    "No drift budget": {"trainer": {"drift_budget": None}},
    "`ddpo` with an early window": {
        "sample": {"eta": 0.8},
        "trainer": DDPO | {"window": {"size": 1, "earliest": 0, "latest": 2, "tail_steps": 1}},
        "train": {"batch_size": 32},
    },
    "`ddpo` with a window anywhere, and `normalize_ratio`": {
        "sample": {"eta": 0.8},
        "trainer": DDPO | {"window": {"size": 1, "tail_steps": 1}, "normalize_ratio": True},
        "train": {"batch_size": 32},
    },
    "`nft`": {"trainer": NFT, "train": {"batch_size": 32}},
}


def _to_goal(curve, name):
    point = arrival(curve)
    if point is None:
        return math.inf
    return point["epochs"] * curve[-1][name] / curve[-1]["epochs"]


def _row(lever, own_curves):
    arrived = sum(arrival(curve) is not None for curve in own_curves)
    medians = [median(_to_goal(curve, name) for curve in own_curves) for name in COUNTS]
    counts = [f"{round(count, -1):,.0f}" if math.isfinite(count) else "" for count in medians]
    return f"| {lever} | {arrived} of {len(own_curves)} | {' | '.join(counts)} |"


def main():
    train_shared_networks()
    heats = [(task, seed) for task in TASKS if task != HELD_OUT for seed in (SEED, SEED + 1)]
    entries = [Entry("rl_small", "sd3", task, changes, seed) for changes in LEVERS.values() for task, seed in heats]
    found = curves(entries, lambda _: PATIENCE, Looks(LOOKS.seed, first=12, growth=2), len(os.sched_getaffinity(0)))
    print("| Change | Arrived | Queries | Forward | Backward |\n|---|---|---|---|---|")
    for lever, own_curves in zip(LEVERS, chunks(found, len(heats)), strict=True):
        print(_row(lever, own_curves))


if __name__ == "__main__":
    main()
