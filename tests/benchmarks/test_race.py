"""The arithmetic behind the race's table, on curves whose answers are known."""

import math
from types import SimpleNamespace

import pytest

from benchmarks.race import course
from benchmarks.race.course import COUNTS, START, Looks, arrival
from benchmarks.race.judge import Verdict
from benchmarks.race.standings import Standing


def curve(*looks):
    names = ("epochs", "progress", "variety", "distance")
    return [START, *(START | dict(zip(names, look, strict=True)) for look in looks)]


def test_arrival_lies_between_the_looks():
    assert arrival(curve((10, 0.5, 1, 1), (20, 1.5, 0.9, 1)))["epochs"] == pytest.approx(15)


@pytest.mark.parametrize("look", [(10, 2, 0.58, 1), (10, 2, 1, 1.22), (10, 0.99, 1, 1)])
def test_a_gain_counts_only_if_it_is_whole_and_keeps_the_quality(look):
    assert arrival(curve(look)) is None


def test_a_run_that_arrives_and_is_spoilt_between_two_looks_is_looked_at_more_closely(monkeypatch):
    def ask(epochs, job=None):
        return {"lora": epochs, "seconds": epochs, **dict.fromkeys(COUNTS, 0)}

    def verdict(task, epochs, start):
        return Verdict(progress=epochs / 4, variety=1.0 if epochs <= 4 else 0.1, distance=1.0)

    judge = SimpleNamespace(task=None, start=None, draw=lambda epochs: epochs)
    monkeypatch.setattr(course, "_judge", lambda *_: judge)
    monkeypatch.setattr(course, "_worker", lambda _: SimpleNamespace(ask=ask))
    monkeypatch.setattr(course, "verdict", verdict)
    entry = SimpleNamespace(contender="TRL DDPO", model=None, task=None, job=str)

    looks, _, _ = course.run_course(entry, Looks(seed=0, first=8, growth=2), patience=100)

    assert arrival(looks)["epochs"] == pytest.approx(4)


ARRIVES_AT_5, ARRIVES_AT_20 = curve((10, 2, 1, 1)), curve((20, 1, 1, 1))
GIVEN_UP_AT_8, SPOILT = curve((8, 0.5, 1, 1)), curve((4, 0.5, 0.5, 1))


@pytest.mark.parametrize(
    ("curves", "has_arrived", "least_epochs"),
    [
        ([ARRIVES_AT_20, SPOILT, ARRIVES_AT_5], True, 20),
        ([ARRIVES_AT_5, GIVEN_UP_AT_8, SPOILT], False, 8),
        ([ARRIVES_AT_5, SPOILT, SPOILT], False, math.inf),
    ],
)
def test_a_standing_is_the_median_seed_or_a_bound_on_it(curves, has_arrived, least_epochs):
    standing = Standing([], curves)
    assert standing.has_arrived == has_arrived
    assert standing.least_epochs == pytest.approx(least_epochs)
