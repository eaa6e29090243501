"""The arithmetic behind the race's table, on curves whose answers are known."""

import math
from types import SimpleNamespace

import pytest
import torch

from benchmarks.race import course
from benchmarks.race.contenders import Entry
from benchmarks.race.course import COUNTS, NO_COSTS, Looks, arrival
from benchmarks.race.goals import arrivals, comparisons
from benchmarks.race.judge import Verdict
from benchmarks.race.limit import STRENGTHS, reweighted
from benchmarks.race.standings import Standing

START = NO_COSTS | Verdict(progress=0.0, variety=1.0, distance=1.0, recognised=0.8)._asdict()
PACE = {"queries": 10, "forward": 3, "backward": 1}


def curve(*looks):
    names = ("epochs", "progress", "variety", "distance")
    looks = [dict(zip(names, look, strict=True)) for look in looks]
    return [START, *(START | look | {name: PACE[name] * look["epochs"] for name in PACE} for look in looks)]


def test_arrival_lies_between_the_looks():
    assert arrival(curve((10, 0.5, 1, 1), (20, 1.5, 0.9, 1)))["epochs"] == pytest.approx(15)


@pytest.mark.parametrize("look", [(10, 2, 0.58, 1), (10, 2, 1, 1.22), (10, 0.99, 1, 1)])
def test_a_gain_counts_only_if_it_is_whole_and_keeps_the_quality(look):
    assert arrival(curve(look)) is None


def test_a_run_that_arrives_and_is_spoilt_between_two_looks_is_looked_at_more_closely(monkeypatch):
    def ask(epochs, job=None):
        return {"lora": epochs, "seconds": epochs, **dict.fromkeys(COUNTS, 0)}

    def verdict(task, epochs, start):
        return Verdict(progress=epochs / 4, variety=1.0 if epochs <= 4 else 0.1, distance=1.0, recognised=0.8)

    judge = SimpleNamespace(task=None, start=0, draw=lambda epochs: epochs)
    monkeypatch.setattr(course, "_judge", lambda *_: judge)
    monkeypatch.setattr(course, "_worker", lambda _: SimpleNamespace(ask=ask))
    monkeypatch.setattr(course, "verdict", verdict)
    entry = SimpleNamespace(contender="TRL DDPO", model=None, task=None, job=str)

    looks, _, _ = course.run_course(entry, Looks(seed=0, first=8, growth=2), patience=100)

    assert arrival(looks)["epochs"] == pytest.approx(4)


ARRIVES_AT_5, ARRIVES_AT_20 = curve((10, 2, 1, 1)), curve((20, 1, 1, 1))
GIVEN_UP_AT_8, SPOILT = curve((8, 0.5, 1, 1)), curve((4, 0.5, 0.5, 1))


@pytest.mark.parametrize(
    ("curves", "has_arrived", "scores"),
    [
        ([ARRIVES_AT_20, SPOILT, ARRIVES_AT_5], True, 200),
        ([curve((5, 2, 1, 1))], True, 30),
        ([ARRIVES_AT_5, GIVEN_UP_AT_8, SPOILT], False, 80),
        ([ARRIVES_AT_5, SPOILT, SPOILT], False, math.inf),
    ],
)
def test_a_standing_is_the_median_seed_or_a_bound_on_it(monkeypatch, curves, has_arrived, scores):
    monkeypatch.setattr(Standing, "pace", PACE)
    standing = Standing([], curves)
    assert standing.has_arrived == has_arrived
    assert standing.cost("queries") == pytest.approx(scores)


def test_the_limit_of_a_gaussian_under_a_linear_reward_is_a_shift_that_keeps_its_variety():
    pictures = torch.randn(1, 200_000, 2, generator=torch.Generator().manual_seed(0))
    points = reweighted(pictures, 5 * pictures[..., 0], pictures[..., 0])
    for strength, (mean, variety) in zip(STRENGTHS[:9].tolist(), points, strict=False):
        assert (mean, variety) == pytest.approx((strength, 1), abs=0.03)


def test_rivals_are_compared_where_the_critic_arrives_and_one_that_ran_out_of_time_gives_a_bound(monkeypatch):
    def standing(contender, task, curve):
        return Standing([Entry(contender, "sd", task, {}, 0)], [curve])

    monkeypatch.setattr(Standing, "pace", PACE)
    standings = [
        *(standing("critic_small", task, ARRIVES_AT_5) for task in ("size", "following")),
        standing("critic_small", "jpeg", SPOILT),
        *(standing("rl_small", task, ARRIVES_AT_20) for task in ("size", "jpeg")),
        standing("rl_small", "following", SPOILT),
        standing("TRL DDPO", "size", GIVEN_UP_AT_8),
    ]
    assert list(comparisons(standings)) == [["rl_small", "1", "4", "4"], ["TRL DDPO", "1", "over 1.6", "over 1.6"]]
    assert arrivals(standings) == {"critic_small": (2, 3), "rl_small": (2, 3), "TRL DDPO": (0, 1)}
