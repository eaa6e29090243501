"""Whether a person likes more of the pictures than they did at first, and how hard to steer the next round."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from diffusion_rl.critic.store import Round

ROUND_STRENGTH = 3.0
"""At this strength about half of a round is usually liked, so its answers say the most."""
_MOST_ROUND_STRENGTH = 8.0
_FEW_LIKED, _MANY_LIKED = 1 / 8, 3 / 4
_COMPARED_ROUNDS = 2
_CLEAR_STANDARD_ERRORS = 2


class Trend(NamedTuple):
    """The liked share in the first rounds and in the latest ones."""

    first: float
    latest: float
    stderr: float
    """Of their difference."""

    @property
    def is_rising(self) -> bool:
        return self.latest - self.first > _CLEAR_STANDARD_ERRORS * self.stderr

    def __str__(self) -> str:
        return f"{self.first:.0%} at first and {self.latest:.0%} lately, give or take {100 * self.stderr:.0f} points"


def clicked(rounds: Sequence[Round]) -> list[Round]:
    """Those that a person rated, and did not skip."""
    return [saved for saved in rounds if saved.index.source == "clicks" and saved.ratings]


def trend(rounds: Sequence[Round]) -> Trend | None:
    """None before two rounds have been rated."""
    rated = clicked(rounds)
    if len(rated) < 2:
        return None
    unguided = [saved for saved in rated[:_COMPARED_ROUNDS] if not saved.index.strength] or rated[:1]
    early = unguided[: len(rated) - 1]
    late = rated[len(early) :][-_COMPARED_ROUNDS:]
    first, latest = ([bool(rating.liked) for saved in part for rating in saved.ratings] for part in (early, late))
    pooled = (sum(first) + sum(latest)) / (len(first) + len(latest))
    stderr = math.sqrt(pooled * (1 - pooled) * (1 / len(first) + 1 / len(latest)))
    return Trend(sum(first) / len(first), sum(latest) / len(latest), stderr)


def round_strength(rounds: Sequence[Round]) -> float:
    """What the model hardly ever draws needs a harder push. So it doubles while hardly a guided picture is liked."""
    guided = [saved for saved in clicked(rounds) if saved.index.strength]
    if not guided:
        return ROUND_STRENGTH
    last = guided[-1]
    liked_share = fmean(bool(rating.liked) for rating in last.ratings)
    if liked_share < _FEW_LIKED:
        return min(2 * last.index.strength, _MOST_ROUND_STRENGTH)
    if liked_share > _MANY_LIKED:
        return max(last.index.strength / 2, ROUND_STRENGTH)
    return last.index.strength
