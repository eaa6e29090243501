"""The race as tables, charts and sheets of pictures."""

from itertools import groupby

from matplotlib.figure import Figure
from PIL import Image

from benchmarks.race import goals
from benchmarks.race.contenders import CONTENDERS
from benchmarks.race.course import arrival
from benchmarks.race.limit import limit
from benchmarks.race.results import path_of
from benchmarks.race.tasks import LEAST_VARIETY, TASKS
from diffusion_rl.io.images import labelled

MODELS = {"sd": "SD 1.x", "sd3": "SD3"}
HEADINGS = ["Model", "Task", "Trainer", "Arrive", "Scores", "Passes", "Recognised"]


def _markdown(headings, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows])


def _cost(standing, name):
    if standing.is_spoilt:
        return ""
    cost = f"{float(f'{standing.cost(name):.2g}'):,g}"
    return cost if standing.has_arrived else f"over {cost}"


def _by_heat(standings):
    def place(standing):
        return standing.entry.model, list(TASKS).index(standing.entry.task)

    return [list(group) for _, group in groupby(sorted(standings, key=place), place)]


def _rows(standings):
    for heat in _by_heat(standings):
        for standing in heat:
            entry = standing.entry
            place = [MODELS[entry.model], entry.task] if standing is heat[0] else ["", ""]
            counts = [_cost(standing, name) for name in ("queries", "passes")]
            recognised = "{:.0%} to {:.0%}".format(*standing.recognised)
            yield [*place, entry.contender, standing.outcome(), *counts, recognised]


def tables(standings):
    arrivals = [[name, f"{arrived} of {runs}"] for name, (arrived, runs) in goals.arrivals(standings).items()]
    parts = [
        _markdown(["Trainer", "Runs that arrive"], arrivals),
        _markdown(goals.HEADINGS, goals.comparisons(standings)),
        _markdown(HEADINGS, _rows(standings)),
    ]
    return "\n\n".join(parts)


def chart(standings):
    """For each model, a row of gain against scores, and one of gain against variety with the limit."""
    figure = Figure(figsize=(12, 11), layout="constrained")
    panels = figure.subplots(2 * len(MODELS), len(TASKS), sharey=True)
    lines = {}
    for heat in _by_heat(standings):
        model, task = heat[0].heat
        row = 2 * list(MODELS).index(model)
        by_scores, by_variety = panels[row : row + 2, list(TASKS).index(task)]
        for standing in heat:
            name, curve = standing.entry.contender, standing.curves[standing.middle]
            colour = f"C{list(CONTENDERS).index(name)}"
            scores, variety, gain = ([look[key] for look in curve] for key in ("queries", "variety", "progress"))
            (lines[name],) = by_scores.plot(scores[1:], gain[1:], ".-", color=colour)
            by_variety.plot(variety, gain, ".-", color=colour)
            if point := arrival(curve):
                by_scores.plot(point["queries"], 1, "*", color=colour, markersize=14)
        gain, variety = zip(*limit(model, task), strict=True)
        (lines["the limit"],) = by_variety.plot(variety, gain, color="black", linewidth=2)
        by_variety.axvline(LEAST_VARIETY, color="grey", linestyle="--", linewidth=1)
        by_variety.set(xlabel="Variety kept", xlim=(1.2, 0.5))
        by_scores.set(title=f"{MODELS[model]}: {task}", xlabel="Scores", xscale="log", xlim=(30, 3e4), ylim=(-0.2, 2.6))
    for axes in panels.flat:
        axes.axhline(1, color="grey", linestyle="--", linewidth=1)
    figure.supxlabel("A star marks when the gain was reached with enough quality.", fontsize="medium")
    figure.supylabel("Gain, as a share of the goal", fontsize="medium")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=5, frameon=False)
    return figure


def sheets(standings):
    """For each heat, its name, and the start above each contender's last look at its median seed."""
    for heat in _by_heat(standings):
        first = heat[0].entry
        files = {"start": path_of(first, "-start.png")}
        files |= {own.entry.contender: path_of(own.entries[own.middle], "-end.png") for own in heat}
        if rows := {name: Image.open(file) for name, file in files.items() if file.exists()}:  # of runs made here
            yield f"{first.model}-{first.task}", labelled(rows)
