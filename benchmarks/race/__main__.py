"""Race other trainers to four goals on the two miniatures. docs/results.md has the method and the results."""

import argparse
import json
import os
from pathlib import Path

from benchmarks.race import report
from benchmarks.race.contenders import CONTENDERS, Entry
from benchmarks.race.course import Looks
from benchmarks.race.environments import FLOW_FACTORY, install
from benchmarks.race.results import RESULTS, curves, train_shared_networks
from benchmarks.race.standings import Standing
from benchmarks.race.tasks import TASKS
from benchmarks.race.tuning import tune
from diffusion_rl.functional.batching import chunks
from diffusion_rl.io.images import save_png

CHOSEN = Path(__file__).with_name("chosen.jsonl")
LOOKS = Looks(seed=10**6, first=8, growth=2)


def _patience(entry):
    """Seconds of training on one core, after which a run is given up."""
    if entry.contender == "TRL DDPO":
        return 400
    return {"sd": 90, "sd3": 45}[entry.model]


def _chosen():
    return [Entry(**json.loads(line)) for line in CHOSEN.read_text().splitlines()]


def _retune(names, cores):
    kept = [entry for entry in _chosen() if entry.contender not in names]
    tuned = [entry for name in names for model in CONTENDERS[name].models for entry in tune(name, model, cores)]
    entries = sorted([*kept, *tuned], key=lambda entry: list(CONTENDERS).index(entry.contender))
    CHOSEN.write_text("".join(json.dumps(entry._asdict()) + "\n" for entry in entries))


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--models", nargs="+", choices=report.MODELS, default=list(report.MODELS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=os.cpu_count(), help="runs to make side by side")
    parser.add_argument("--tune", action="store_true", help=f"choose the peers' settings anew, into {CHOSEN.name}")
    parser.add_argument("--untimed", action="store_true", help="stop before the part that needs an idle machine")
    parser.add_argument("--flow-factory", default=FLOW_FACTORY, metavar="SOURCE", help="what pip installs it from")
    return parser.parse_args()


def main():
    arguments = _arguments()
    train_shared_networks()
    for name in arguments.contenders:
        install(CONTENDERS[name].environment, arguments.flow_factory)
    if arguments.tune:
        _retune(arguments.contenders, arguments.cores)

    entries = [
        entry._replace(seed=seed)
        for entry in _chosen()
        if entry.contender in arguments.contenders and entry.model in arguments.models and entry.task in arguments.tasks
        for seed in range(arguments.seeds)
    ]
    found = curves(entries, _patience, LOOKS, arguments.cores)
    if arguments.untimed:
        return
    standings = list(map(Standing, chunks(entries, arguments.seeds), chunks(found, arguments.seeds)))
    print(report.tables(standings))
    report.chart(standings).savefig(RESULTS / "race.png", dpi=90)
    for name, sheet in report.sheets(standings):
        save_png(sheet, RESULTS / f"{name}.png")
    print(f"The chart and the pictures are in {RESULTS}")


if __name__ == "__main__":
    main()
