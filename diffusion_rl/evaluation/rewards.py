"""The means of a set's rewards, their gains over another set from the same seeds, and the standard errors."""

from torch import Tensor

from diffusion_rl.evaluation.measure import ImageSet

TOTAL = "reward"
"""The column of the trainer's weighted sum. Each single reward has the column `reward/NAME`."""


def total_reward(images: ImageSet, start: ImageSet) -> dict[str, float]:
    return _scores(images, start, TOTAL) if TOTAL in images.table else {}


def each_reward(images: ImageSet, start: ImageSet) -> dict[str, float]:
    scores: dict[str, float] = {}
    for column in images.table:
        if column.startswith(f"{TOTAL}/"):
            scores |= _scores(images, start, column)
    return scores


def _scores(images: ImageSet, start: ImageSet, column: str) -> dict[str, float]:
    name = column.removeprefix(TOTAL)
    rewards = images.table[column]
    scores = {f"reward{name}": float(rewards.mean()), f"reward_stderr{name}": _standard_error(rewards)}
    if column in start.table:
        gains = rewards - start.table[column]
        scores |= {f"reward_gain{name}": float(gains.mean()), f"reward_gain_stderr{name}": _standard_error(gains)}
    return scores


def _standard_error(values: Tensor) -> float:
    """One value has none."""
    return float(values.std() / len(values) ** 0.5) if len(values) > 1 else float("nan")
