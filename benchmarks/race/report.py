"""The race as a table, a chart and a sheet of pictures."""

import math
from itertools import groupby

from matplotlib.figure import Figure
from PIL import Image

from benchmarks.race.contenders import CONTENDERS
from benchmarks.race.course import COUNTS, arrival
from benchmarks.race.results import path_of
from benchmarks.race.tasks import TASKS
from diffusion_rl.io.images import labelled

MODELS = {"sd": "SD 1.x", "sd3": "SD3"}
HEADINGS = ["Model", "Task", "Trainer", "Seconds", "Times ours", "Queries", "Forward", "Backward", "MiB"]


def _is_ours(standing):
    return CONTENDERS[standing.entry.contender].environment == "ours"


def _times(standing, ours):
    if ours is None or standing is ours or not ours.has_arrived or math.isinf(standing.least_epochs):
        return ""
    ratio = standing.cost("seconds") / ours.cost("seconds")
    return f"{ratio:.1f}" if standing.has_arrived else f"over {ratio:.1f}"


def _count(standing, name):
    if math.isinf(standing.least_epochs):
        return ""
    count = f"{float(f'{standing.cost(name):.2g}'):,.0f}"
    return count if standing.has_arrived else f"over {count}"


def _by_heat(standings):
    def heat(standing):
        return standing.entry.model, list(TASKS).index(standing.entry.task)

    return [list(group) for _, group in groupby(sorted(standings, key=heat), heat)]


def table(standings):
    """In each heat a peer comes after the starter of ours that it is compared with."""
    rows = [HEADINGS, ["---"] * len(HEADINGS)]
    for heat in _by_heat(standings):
        ours = None
        for standing in heat:
            if _is_ours(standing):
                ours = standing
            entry = standing.entry
            place = [MODELS[entry.model], entry.task] if standing is heat[0] else ["", ""]
            counts = [_count(standing, name) for name in COUNTS]
            seconds = [standing.seconds_text(), _times(standing, ours)]
            rows.append([*place, entry.contender, *seconds, *counts, f"{standing.pace['memory']:.0f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(standings):
    figure = Figure(figsize=(12, 6), layout="constrained")
    panels = figure.subplots(len(MODELS), len(TASKS), sharey=True)
    lines = {}
    for standing in standings:
        entry, curve = standing.entry, standing.curves[standing.middle][1:]
        axes = panels[list(MODELS).index(entry.model), list(TASKS).index(entry.task)]
        colour = f"C{list(CONTENDERS).index(entry.contender)}"
        seconds = [look["epochs"] * standing.pace["seconds"] for look in curve]
        (lines[entry.contender],) = axes.plot(seconds, [look["progress"] for look in curve], ".-", color=colour)
        if point := arrival(standing.curves[standing.middle]):
            axes.plot(point["epochs"] * standing.pace["seconds"], 1, "*", color=colour, markersize=14)
        axes.set(title=f"{MODELS[entry.model]}: {entry.task}", xscale="log", xlim=(0.3, 1500), ylim=(-0.2, 1.6))
    for axes in panels.flat:
        axes.axhline(1, color="grey", linestyle="--", linewidth=1)
    caption = "Seconds of training. A star marks when the gain was reached with enough quality."
    figure.supxlabel(caption, fontsize="medium")
    figure.supylabel("Gain, as a share of the goal", fontsize="medium")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines), frameon=False)
    return figure


def sheets(standings):
    """For each heat, its name, and the start above each contender's last look at its median seed."""
    for heat in _by_heat(standings):
        first = heat[0].entry
        rows = {"start": Image.open(path_of(first, "-start.png"))}
        for standing in heat:
            rows[standing.entry.contender] = Image.open(path_of(standing.entries[standing.middle], "-end.png"))
        yield f"{first.model}-{first.task}", labelled(rows)
