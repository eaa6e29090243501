"""Which step of a run to hand over. These are pure functions of the rows of its metrics."""

import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from diffusion_rl.config.stage import RunConfig

Row = dict[str, Any]

CLEAR_STANDARD_ERRORS = 3
DRIFT_OF_A_NEW_SEED = 1.0
SOURCES = ("watch", "eval")
"""A step is ranked by, and reported with, the figures of the first of these that has any."""
NORMALIZED_SUM = "normalized_sum"
"""With `normalize_rewards`, the sum that is trained is logged as a reward of this name."""
KID_LIMIT = "max_drift"
"""The name under which a row holds `evaluate.max_drift`."""
_LEAST_VARIETY = 0.5
_LOOKS = ("validation/", "watch/", "eval/", "wide/")


class Gain(NamedTuple):
    """A reward's mean on held-out seeds, and its rise over the starting model's on the same seeds."""

    reward: float
    gain: float
    stderr: float

    @property
    def is_clear(self) -> bool:
        return abs(self.gain) > CLEAR_STANDARD_ERRORS * self.stderr

    @property
    def is_falling(self) -> bool:
        return self.is_clear and self.gain < 0


def gain_in(look: Row, source: str, reward: str | None = None) -> Gain | None:
    """What the watch or the evaluation found of one reward, or else of the sum that was trained."""
    if reward is None and f"{source}/reward_gain/{NORMALIZED_SUM}" in look:
        reward = NORMALIZED_SUM
    ending = f"/{reward}" if reward else ""
    values: list[Any] = [look.get(f"{source}/reward{part}{ending}") for part in ("", "_gain", "_gain_stderr")]
    return None if None in values else Gain(*values)


def gain_of(look: Row, reward: str | None = None) -> Gain | None:
    return next(filter(None, (gain_in(look, source, reward) for source in SOURCES)), None)


class Verdict(NamedTuple):
    """What the looks at one step found. A step with no `fault` is sound."""

    score: float
    """Higher is better."""
    stderr: float
    fault: str | None
    """It completes a sentence that starts with the step."""


def looks_by_step(rows: Iterable[Row]) -> dict[int, Row]:
    """All that was measured of each step that was looked at, in the order of the steps."""
    looks: dict[int, Row] = {}
    for row in rows:
        if "loss" not in row and any(name.startswith(_LOOKS) for name in row):
            looks.setdefault(row["step"], {}).update(row)
    return dict(sorted(looks.items()))


def with_kid_limit(rows: Iterable[Row], limit: float | None) -> list[Row]:
    """The rows as they are judged. The limit is not stored with them, because a resumed run may change it."""
    return [row | {KID_LIMIT: limit} for row in rows]


def judge(rows: Iterable[Row]) -> dict[int, Verdict]:
    """A verdict on each step that has the run's score, which is the first of these that its latest look has.

    They are the validation loss, the watch's gain in reward, and the evaluation's. Where the watch may not ask for
    a reward, because a person gives it, a later step scores higher.
    """
    looks = looks_by_step(rows)
    gains = [f"{source}/reward_gain{ending}" for source in SOURCES for ending in (f"/{NORMALIZED_SUM}", "")]
    rankings = ("validation/loss", *gains, "watch/drift")
    ranking = next((name for look in reversed(looks.values()) for name in rankings if name in look), None)
    verdicts = {}
    for step, look in looks.items():
        if ranking is None or ranking not in look:
            continue
        if not _is_finite(look[ranking]):
            verdicts[step] = Verdict(0.0, 0.0, "has a score that is not a number")
            continue
        score = step if ranking == "watch/drift" else look[ranking]
        if ranking == "validation/loss":
            score = -score
        # The watch draws few images, so its gains are uncertain.
        watched = gain_in(look, "watch")
        stderr = watched.stderr if watched else 0.0
        verdicts[step] = Verdict(score, stderr, (harm_in(look) or _kid_fault(look)) if step else None)
    return verdicts


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def is_over_kid_limit(look: Row) -> bool:
    if not look.get(KID_LIMIT) or "eval/kid_mean" not in look:
        return False
    return not _is_finite(look["eval/kid_mean"]) or look["eval/kid_mean"] > look[KID_LIMIT]


def _kid_fault(look: Row) -> str | None:
    if is_over_kid_limit(look):
        return f"has a KID from the start of over {look[KID_LIMIT]:g}, which is evaluate.max_drift"
    if look.get(KID_LIMIT) and "eval/kid_mean" not in look:
        return "was not evaluated, so evaluate.max_drift may not hold"
    return None


def harm_in(look: Row) -> str | None:
    """What makes a step worse than the start, whatever its score."""
    if collapsed := look.get("wide/collapsed_prompts") or look.get("watch/collapsed_prompts"):
        return f"has {collapsed} collapsed prompt" + ("s" if collapsed > 1 else "")
    variety = look.get("eval/variety")
    if "watch/drift" not in look and "eval/reward_gain" in look and variety is not None and variety < _LEAST_VARIETY:
        return f"has collapsed to {variety:.0%} of the starting variety"
    if any(gain and gain.is_falling for gain in (gain_in(look, source) for source in SOURCES)):
        return "has a clearly lower reward than the start"
    return None


def choose_best(rows: Iterable[Row], kept: Collection[int]) -> int | None:
    """The best sound step of those `kept`. It is 0 if none beats the start, and None if there is none to choose.

    Of the steps within their own standard error of the highest score, the one that trained longest wins.
    """
    sound = {step: verdict for step, verdict in judge(rows).items() if verdict.fault is None}
    start = sound[0].score if 0 in sound else -math.inf
    better = {step: verdict for step, verdict in sound.items() if step in kept and verdict.score > start}
    if not better:
        return 0 if 0 in sound and 0 in kept else None
    highest = max(verdict.score for verdict in sound.values())
    ties = [step for step, verdict in better.items() if verdict.score + verdict.stderr >= highest]
    return max(ties) if ties else max(better, key=lambda step: better[step].score)


def choose_export(rows: list[Row], kept: Collection[int], config: RunConfig) -> int | None:
    """The step that a run exports, or None if it has none that is fit.

    By default, a run with rewards exports its last step if that is sound, and else the best that beats the start.
    """
    best = choose_best(rows, kept)
    if config.exports_best:
        return best
    last = max(kept, default=None)
    if last is None or not config.exports_only_sound_steps:
        return last
    verdict = judge(rows).get(last)
    if verdict and verdict.fault is None and last > 0:
        return last
    return best or None


def describe_choice(rows: list[Row], step: int) -> str | None:
    """A sentence for whoever gets the model of `step`, if it has a fault or was chosen because the last step has."""
    verdicts = judge(rows)
    if step not in verdicts:
        is_watched = any("watch/drift" in row for row in rows)
        return f"Step {step} was not checked for collapse." if is_watched else None
    if fault := verdicts[step].fault:
        return f"Step {step} {fault}, and was exported only because it was asked for."
    last = max(verdicts)
    if step == 0 < last:
        return "No later step was both sound and better, so the export is the starting model."
    if fault := verdicts[last].fault:
        return f"The last step, {last}, {fault}, so the export is the model of step {step}."
    return None
