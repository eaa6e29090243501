"""Race TRL's DDPOTrainer to a reward, and take the other measurements of docs/performance.md."""

import argparse
import json
import logging
import subprocess
import sys
from itertools import islice, pairwise, product
from pathlib import Path
from statistics import median

from benchmarks import contenders, mini_sd, supervised
from benchmarks.judge import Judge
from benchmarks.plot import plot
from benchmarks.time_shares import time_shares
from diffusion_rl.io.images import grid, labelled, save_png
from diffusion_rl.run.environment import keep_freed_memory

FOLDER = Path("runs/bench")
# Each reward with the gain to reach. Only the first is tuned on.
TASKS = {
    "JPEG compressibility": ({"type": "jpeg_compressibility"}, 0.03),
    "classifier": (
        {"type": "classifier", "model": "timm/resnet18.a1_in1k", "labels": ["jersey"], "image_size": 64},
        1.5,
    ),
}
PEER = {"lr": 1e-2, "steps": 4}
PEER_RATES, OUR_RATES, STEPS = (1e-2, 3e-2), (2.5e-3, 5e-3), (4, 10)
TUNING_GAIN = 0.05
PAPER = {
    "sample": {"steps": PEER["steps"]},
    "trainer": {"samples_per_epoch": 64, "group_size": None, "window": None, "per_prompt_stats": None, "kl_weight": 0},
    "train": {"batch_size": 32, "lr": PEER["lr"]},
}
# Each takes one more thing away from the recipe: (its changes, updates between snapshots).
ABLATIONS = {
    "no short tail": ({"trainer": {"window": {"tail_steps": None}}}, 4),
    "no window": ({"trainer": {"window": None}}, 4),
    "no groups: the paper's algorithm": (PAPER, 16),
}


class Benchmark:
    def __init__(self, arguments):
        self.model, self.seeds, self.patience = (
            str(arguments.model.resolve()),
            range(arguments.seeds),
            arguments.patience,
        )
        self.prompts = arguments.prompts.read_text().splitlines() if arguments.prompts else mini_sd.PROMPTS
        self.python = arguments.peer_python or _install_peer()
        (reward, self.target), *_ = TASKS.values()
        self.judge = Judge(self.model, self.prompts, reward)

    def _ours(self, judge, seed, changes=None, every=4):
        return contenders.ours(judge, seed, changes or {}, every)

    def _peer(self, judge, seed, every=8, **settings):
        return contenders.peer(judge, seed, self.python, every=every, **PEER | settings)

    def tune(self):
        """The same size of grid for both sides, on a seed that the race does not use."""
        runs = {
            f"TRL, lr {lr}, {n} steps": self._peer(self.judge, 100, 40 // n, lr=lr, steps=n)
            for lr, n in product(PEER_RATES, STEPS)
        }
        for lr, steps in product(OUR_RATES, STEPS):
            changes = {
                "train": {"lr": lr},
                "sample": {"steps": steps},
                "trainer": {"window": {"earliest": steps - 2, "latest": steps - 2}},
            }
            runs[f"ours, lr {lr}, {steps} steps"] = self._ours(self.judge, 100, changes)
        for name, snapshots in runs.items():
            yield name, [self.judge.race(snapshots, TUNING_GAIN, self.patience)[0]]

    def race(self):
        for task, (reward, target) in TASKS.items():
            judge = self.judge if reward == self.judge.reward else Judge(self.model, self.prompts, reward)
            shown = {"start": judge.start_images}
            # Ours is scored far more often for its time, so it is given up sooner.
            for side, run, patience in (("TRL", self._peer, self.patience), ("ours", self._ours, self.patience / 5)):
                results, images = zip(*(judge.race(run(judge, x), target, patience) for x in self.seeds), strict=True)
                shown[side] = images[0]
                yield f"{task}, {side}", results
            sheet = labelled({name: grid(x[::7], 9) for name, x in shown.items()})
            save_png(sheet, FOLDER / f"{task}.png")

    def ablation(self):
        for name, (changes, every) in ABLATIONS.items():
            yield name, [self.judge.race(self._ours(self.judge, 0, changes, every), self.target, self.patience)[0]]

    def epoch(self):
        """Seconds of each of three epochs of the paper's algorithm, after one to warm up."""
        auto = PAPER | {"train": PAPER["train"] | {"precision": "auto"}}
        ours = {"ours, fp32": self._ours(self.judge, 0, PAPER, 2), "ours, auto": self._ours(self.judge, 0, auto, 2)}
        for name, snapshots in {"TRL": self._peer(self.judge, 0, every=1), **ours}.items():
            ends = [snapshot.seconds for snapshot in islice(snapshots, 4)]
            snapshots.close()
            yield name, [{"seconds": later - earlier} for earlier, later in pairwise(ends)]

    def supervised(self):
        for name, rates in supervised.throughput(self.model, len(self.seeds)).items():
            yield name, [{"samples a second": rate} for rate in rates]

    def shares(self):
        learned = {"trainer": {"rewards": [TASKS["classifier"][0]]}}
        runs = {
            "fast path": lambda: next(self._ours(self.judge, 0, every=12)).seconds,
            "fast path, classifier": lambda: next(self._ours(self.judge, 0, learned, 12)).seconds,
            "paper's algorithm": lambda: next(self._ours(self.judge, 0, PAPER, 2)).seconds,
            "plain LoRA loop": lambda: supervised.plain(
                self.model, *mini_sd.tinted_fashion(supervised.PICTURES), False
            ),
        }
        for name, run in runs.items():
            yield name, [time_shares(run)]


def _install_peer():
    python, requirements = Path(".venv-trl/bin/python"), Path(__file__).with_name("peer-requirements.txt")
    subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--requirement", requirements], check=True)
    return python


def _summary(values):
    """The median, and the range of several."""
    return f"{median(values):.3g}" + (f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else "")


def main():
    parts = ["race", "ablation", "epoch", "supervised", "shares"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=FOLDER / "mini-sd", help="default: a miniature, trained once")
    parser.add_argument("--prompts", type=Path, help="a file of prompts for another model")
    parser.add_argument("--parts", nargs="+", choices=["tune", *parts], default=parts)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=100, help="seconds of training after which a run is given up")
    parser.add_argument("--peer-python", type=Path, help="default: .venv-trl, which is made if it is missing")
    arguments = parser.parse_args()
    logging.getLogger("diffusion_rl").addHandler(logging.NullHandler())
    keep_freed_memory()
    if arguments.model == parser.get_default("model") and not arguments.model.exists():
        mini_sd.make(arguments.model)
    FOLDER.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(arguments)
    for part in arguments.parts:
        results = {}
        for name, runs in getattr(benchmark, part)():
            results[name] = runs
            figures = (f"{key} {_summary([run[key] for run in runs])}" for key in runs[0] if key != "curve")
            print(f"{part}: {name}: {'; '.join(figures)}", flush=True)
            (FOLDER / f"{part}.json").write_text(json.dumps(results, indent=1))
        if part == "race":
            plot(results, {task: target for task, (_, target) in TASKS.items()}, FOLDER / "race.png")


if __name__ == "__main__":
    main()
