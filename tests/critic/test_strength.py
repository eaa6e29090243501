"""The search for a strength, on made-up drawings."""

from types import SimpleNamespace

import pytest
import torch

from diffusion_rl.critic import strength

SMOOTH = torch.nn.functional.interpolate(torch.rand(12, 3, 2, 2, generator=torch.Generator().manual_seed(0)), 8)[None]
FAULTS = {
    "go blank": 0.5 + SMOOTH / 10,
    "burn": 3 * SMOOTH,
    "grow alike": SMOOTH[:, :1].lerp(SMOOTH, 0.6),
    "turn grainy": SMOOTH.flatten(3)[..., torch.randperm(64, generator=torch.Generator().manual_seed(0))].view_as(
        SMOOTH
    ),
}


@pytest.fixture
def choose(monkeypatch):
    def chosen(value, lead, pictures=lambda _: SMOOTH, variety=1.0):
        monkeypatch.setattr(strength, "_draw", lambda *given: strength._Drawing(value(given[-1]), pictures(given[-1])))
        return strength.choose_strength(None, SimpleNamespace(critic=None, lead=lead, variety=variety), [""])

    return chosen


def test_it_goes_until_the_pictures_are_near_the_liked_or_the_score_stops_rising(choose):
    assert choose(lambda at: 5 + at / 2, lead=2.5).strength == 3
    assert choose(lambda at: at / 2, lead=0.5).strength == 1
    assert choose(lambda at: min(at, 2), lead=9) == (2, "at 4 the critic's score rises no further")
    assert choose(lambda at: at, lead=99).strength == 8


@pytest.mark.parametrize("fault", FAULTS)
def test_it_stays_below_a_strength_that_spoils_the_pictures(choose, fault):
    assert choose(float, 99, lambda at: FAULTS[fault] if at >= 4 else SMOOTH) == (2, f"at 4 the pictures {fault}")


def test_a_taste_for_one_look_may_lower_the_variety(choose):
    assert choose(float, 99, lambda at: FAULTS["grow alike"] if at else SMOOTH, variety=0.5).strength == 8
