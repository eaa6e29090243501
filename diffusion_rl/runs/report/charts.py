"""The report's line charts: which there are, and their layout. A template draws them as SVG."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from diffusion_rl.evaluation.best import KID_LIMIT, Row
from diffusion_rl.runs.history import History, named_gains

_HELD_OUT_METRICS = [f"{source}/{name}" for source in ("watch", "eval") for name in ("reward", "drift", "variety")]
_LEADING_METRICS = (*_HELD_OUT_METRICS, "reward/mean", "validation/loss", "loss")
_NOT_METRICS = ("step", "seconds", "epoch", KID_LIMIT)
_UNCHARTED = re.compile(r"(std|stderr|gain)$|_(stderr|gain)/|^wide/")

_MAX_POINTS = 300
_MAX_TICK_GAPS = 5.5


class Point(NamedTuple):
    x: float
    y: float


@dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: int
    end: int

    def pixel(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[float]:
        """Return a few round values, which are 1, 2 or 5 times a power of ten apart."""
        least_gap = (self.high - self.low) / _MAX_TICK_GAPS
        unit = 10 ** math.floor(math.log10(least_gap))
        gap = min(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least_gap)
        first = math.ceil(self.low / gap)
        last = math.floor(self.high / gap)
        return [index * gap for index in range(first, last + 1)]


class Curve(NamedTuple):
    points: Sequence[Point]
    marked: Point | None = None
    """It gets a ring."""
    color: int = 0
    """Its place in the page's list of colours."""


class Chart:
    """Curves on the same axes, with a dashed line at a limit."""

    width = 380
    height = 220

    def __init__(
        self,
        title: str,
        curves: Sequence[Curve],
        x_label: str = "step",
        x_limit: float | None = None,
        y_limit: float | None = None,
    ) -> None:
        self.title = title
        self.curves = [curve._replace(points=_averaged(curve.points)) for curve in curves]
        self.points = [point for curve in self.curves for point in curve.points]
        self.x_label = x_label
        self.x_limit = x_limit
        self.y_limit = y_limit
        self.x = _axis([point.x for point in self.points], x_limit, start=56, end=self.width - 14)
        self.y = _axis([point.y for point in self.points], y_limit, start=self.height - 40, end=10)


def _axis(values: list[float], limit: float | None, start: int, end: int) -> Axis:
    """Make an axis that holds the values and the limit, with a margin."""
    if limit:
        values = [*values, limit]
    low = min(values)
    high = max(values)
    if high > low:
        margin = max(0.05 * (high - low), 0.001 * abs(high))
    elif high != 0:
        margin = abs(high) / 2
    else:
        margin = 1
    return Axis(low - margin, high + margin, start, end)


def _averaged(points: Sequence[Point]) -> list[Point]:
    """Average a long curve over runs of equal length, which bounds the page's size."""
    run_length = math.ceil(len(points) / _MAX_POINTS)
    runs = [points[start : start + run_length] for start in range(0, len(points), run_length)]
    return [Point(fmean(point.x for point in run), fmean(point.y for point in run)) for run in runs]


def curve(rows: Iterable[Row], x: str, y: str, marked_step: int | None = None, color: int = 0) -> Curve:
    """The metric `y` against `x`, from each row that has both."""
    found = [(row["step"], Point(row[x], row[y])) for row in rows if None not in (row.get(x), row.get(y))]
    return Curve([point for _, point in found], dict(found).get(marked_step), color)


def charts(runs: Sequence[History]) -> list[Chart]:
    """The charts of some runs, with a curve for each. One run alone also gets a chart of every other metric."""
    found = _trade_offs(runs)
    names = list(_LEADING_METRICS)
    if len(runs) == 1:
        names += [name for row in runs[0].rows for name in row]
    drawn = []
    for name in dict.fromkeys(names):
        if name in _NOT_METRICS or _UNCHARTED.search(name):
            continue
        curves = _curves(runs, "step", name, is_marked=name.startswith(("eval/", "watch/")))
        points = [own.points for own in curves]
        if curves and points not in drawn:  # a lone reward repeats the sum
            drawn.append(points)
            found.append(Chart(name, curves, y_limit=_limit(runs, name)))
    if len(runs) > 1 and (curves := _curves(runs, "seconds", "reward/mean", is_marked=False)):
        found.append(Chart("reward/mean", curves, "seconds"))
    return found


def _curves(runs: Sequence[History], x: str, y: str, is_marked: bool) -> list[Curve]:
    curves = [curve(run.rows, x, y, run.exported_step if is_marked else None, color) for color, run in enumerate(runs)]
    return [own for own in curves if own.points]


def _limit(runs: Sequence[History], metric: str) -> float | None:
    """The limit that all the runs set on a metric."""
    if metric != "eval/kid_mean" and not metric.endswith("drift"):
        return None
    key = ("evaluate", "max_drift") if metric == "eval/kid_mean" else ("trainer", "drift_budget")
    limits = {run.setting(*key) for run in runs}
    return limits.pop() if len(limits) == 1 else None


def _trade_offs(runs: Sequence[History]) -> list[Chart]:
    """The held-out reward against the drift, and each reward's gain against the first one's."""
    names = list(dict.fromkeys(name for run in runs for name in named_gains(run.shown_look())))
    plans = [("Held-out reward against drift", "drift", "reward", "drift (0 is no change, and 1 a new seed)")]
    for name in names[1:]:
        axes = (f"reward_gain/{names[0]}", f"reward_gain/{name}")
        plans.append((f"Gain in {name} against gain in {names[0]}", *axes, f"gain in {names[0]}"))
    found = []
    for title, x, y, x_label in plans:
        curves = [_held_out_curve(run, x, y, color) for color, run in enumerate(runs)]
        if drawn := [own for own in curves if own.points]:
            found.append(Chart(title, drawn, x_label, x_limit=_limit(runs, x)))
    return found


def _held_out_curve(run: History, x: str, y: str, color: int) -> Curve:
    """From the watch or from the evaluation, whichever has more points."""
    curves = [
        curve(run.looks.values(), f"{own}/{x}", f"{own}/{y}", run.exported_step, color) for own in ("eval", "watch")
    ]
    return max(curves, key=lambda own: len(own.points))
