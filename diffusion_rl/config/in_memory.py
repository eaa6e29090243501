"""Rewards that a config holds as Python objects. Each is given a reference, so that the config is JSON again."""

import re
from functools import partial
from typing import Any, NamedTuple

from diffusion_rl.plugins import IN_MEMORY


class Separated(NamedTuple):
    config: Any
    objects: dict[str, object]
    """By the references that stand in their place."""


def separate_rewards(raw: Any) -> Separated:
    """Take the functions and objects out of every list of rewards. `raw` is left as it is."""
    objects: dict[str, object] = {}
    # The trainers' come first, so that they keep their names when a resumed run changes the others.
    for section in ("trainer", "evaluate", "watch"):
        raw = _with_references(raw, section, objects)
    return Separated(raw, objects)


def _with_references(raw: Any, section: str, objects: dict[str, object]) -> Any:
    """A config or a stage, with references in one of its sections. What is malformed is left for validation."""
    if not isinstance(raw, dict):
        return raw
    settings = raw.get(section)
    if isinstance(settings, dict) and isinstance(settings.get("rewards"), list):
        rewards = [_entry(reward, objects) for reward in settings["rewards"]]
        raw = raw | {section: settings | {"rewards": rewards}}
    if isinstance(raw.get("stages"), list):
        raw = raw | {"stages": [_with_references(stage, section, objects) for stage in raw["stages"]]}
    return raw


def _entry(reward: Any, objects: dict[str, object]) -> Any:
    if callable(reward):
        return {"type": _reference(reward, objects)}
    if isinstance(reward, dict) and callable(reward.get("type")):
        return reward | {"type": _reference(reward["type"], objects)}
    return reward


def _reference(scorer: object, objects: dict[str, object]) -> str:
    """Different objects of one name, such as two lambdas, are numbered in order."""
    stem = IN_MEMORY + _name(scorer)
    reference = stem
    number = 1
    while objects.setdefault(reference, scorer) is not scorer:
        number += 1
        reference = f"{stem}_{number}"
    return reference


def _name(scorer: object) -> str:
    if isinstance(scorer, partial):
        return _name(scorer.func)
    own = getattr(scorer, "__name__", type(scorer).__name__)
    identifier = re.search(r"[A-Za-z_]\w*", own, re.ASCII)  # a lambda's name is in angle brackets
    return identifier[0] if identifier else "reward"
