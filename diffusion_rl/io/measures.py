"""The two sets of metrics that say what a reward run gained, and how far its pictures moved for it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

Row = dict[str, Any]


class Measure(NamedTuple):
    """The names of one set's metrics. The sets' drifts have different units, so they never share an axis."""

    reward: str
    gain: str
    gain_stderr: str
    drift: str
    variety: str
    drift_unit: str


EVALUATION = Measure(
    reward="eval/reward",
    gain="eval/reward_gain",
    gain_stderr="eval/reward_gain_stderr",
    drift="eval/drift",
    variety="eval/diversity",
    drift_unit="KID from the start",
)
WATCH = Measure(
    reward="watch/reward",
    gain="watch/reward_gain",
    gain_stderr="watch/reward_gain_stderr",
    drift="watch/drift",
    variety="watch/variety",
    drift_unit="0 is no change, and 1 as much as a new seed",
)
MEASURES = (EVALUATION, WATCH)
"""In the order in which one run's are preferred."""


class Gain(NamedTuple):
    step: int
    reward: float
    gain: float
    stderr: float


class Drift(NamedTuple):
    step: int
    drift: float
    variety: float
    measure: Measure


def gains(rows: list[Row], measures: Iterable[Measure] = MEASURES) -> list[Gain]:
    """The gains of the first of `measures` that these rows of metrics have."""
    for measure in measures:
        if found := columns(rows, "step", measure.reward, measure.gain, measure.gain_stderr):
            return [Gain(*values) for values in found]
    return []


def drifts(rows: list[Row], measures: Iterable[Measure] = MEASURES) -> list[Drift]:
    """The drifts of the first of `measures` that these rows of metrics have."""
    for measure in measures:
        if found := columns(rows, "step", measure.drift, measure.variety):
            return [Drift(step, drift, variety, measure) for step, drift, variety in found]
    return []


def columns(rows: list[Row], *names: str) -> list[list[Any]]:
    """The values of `names`, from each row that has them all."""
    values = [[row.get(name) for name in names] for row in rows]
    return [found for found in values if None not in found]
