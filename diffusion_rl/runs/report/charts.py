"""The layout of the report's line charts. The report's template draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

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


class Overlay:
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


class Chart(Overlay):
    """One curve."""

    def __init__(
        self,
        title: str,
        points: Sequence[Point],
        x_label: str = "step",
        x_limit: float | None = None,
        y_limit: float | None = None,
        marked: Point | None = None,
    ) -> None:
        super().__init__(title, [Curve(points, marked)], x_label, x_limit, y_limit)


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
