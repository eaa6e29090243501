"""Race other trainers to four goals on the two miniatures. benchmarks/README.md has the method and the results."""

import argparse
import json
import os
from functools import partial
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
RECORD = Path(__file__).with_name("results.jsonl")
SEEDS = 3
LOOKS = Looks(seed=10**6, first=8, growth=2)


def _patience(factor, entry):
    """Seconds of training on one core, after which a run is given up."""
    if entry.contender == "TRL DDPO":
        return factor * 400
    return factor * {"sd": 90, "sd3": 45}[entry.model]


def _chosen():
    return [Entry(**json.loads(line)) for line in CHOSEN.read_text().splitlines()]


def _name(entry):
    return f"{entry.contender}, {entry.model}, {entry.task}, seed {entry.seed}"


def _recorded():
    rows = map(json.loads, RECORD.read_text().splitlines()) if RECORD.exists() else []
    return {row["run"]: row["curve"] for row in rows}


def _retune(names, cores):
    kept = [entry for entry in _chosen() if entry.contender not in names]
    tuned = [entry for name in names for model in CONTENDERS[name].models for entry in tune(name, model, cores)]
    entries = sorted([*kept, *tuned], key=lambda entry: list(CONTENDERS).index(entry.contender))
    CHOSEN.write_text("".join(json.dumps(entry._asdict()) + "\n" for entry in entries))


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs="+", choices=CONTENDERS, default=[], help="default: only show what is recorded")
    parser.add_argument("--models", nargs="+", choices=report.MODELS, default=list(report.MODELS))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--cores", type=int, default=os.cpu_count(), help="runs to make side by side")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits, for a slow CPU")
    parser.add_argument("--tune", action="store_true", help=f"choose the peers' settings anew, into {CHOSEN.name}")
    parser.add_argument("--flow-factory", default=FLOW_FACTORY, metavar="SOURCE", help="what pip installs it from")
    return parser.parse_args()


def main():
    arguments = _arguments()
    train_shared_networks()
    for name in arguments.run:
        install(CONTENDERS[name].environment, arguments.flow_factory)
    if arguments.tune:
        _retune(arguments.run, arguments.cores)

    entries = [entry._replace(seed=seed) for entry in _chosen() for seed in range(SEEDS)]
    asked = [own for own in entries if own.contender in arguments.run and own.model in arguments.models]
    asked = [own for own in asked if own.task in arguments.tasks]
    recorded = _recorded()
    patience = partial(_patience, arguments.patience)
    for entry, curve in zip(asked, curves(asked, patience, LOOKS, arguments.cores), strict=True):
        recorded[_name(entry)] = [{name: round(value, 4) for name, value in look.items()} for look in curve]
    RECORD.write_text("".join(json.dumps({"run": name, "curve": curve}) + "\n" for name, curve in recorded.items()))

    heats = [heat for heat in chunks(entries, SEEDS) if all(_name(entry) in recorded for entry in heat)]
    standings = [Standing(heat, [recorded[_name(entry)] for entry in heat]) for heat in heats]
    RESULTS.mkdir(parents=True, exist_ok=True)
    print(report.tables(standings))
    report.chart(standings).savefig(RESULTS / "race.png", dpi=90)
    for name, sheet in report.sheets(standings):
        save_png(sheet, RESULTS / f"{name}.png")
    print(f"The chart and the pictures are in {RESULTS}")


if __name__ == "__main__":
    main()
