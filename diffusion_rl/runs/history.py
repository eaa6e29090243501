"""The two sets of metrics that say what a reward run gained, and how far its pictures moved for it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from diffusion_rl.config.parsing import read_json
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.layout import EXPORT_MANIFEST
from diffusion_rl.runs.report.charts import Point

Row = dict[str, Any]

_COLLAPSED_VARIETY = 0.5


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


class History:
    """A run's config, its metrics and the step that it exported."""

    def __init__(self, folder: RunFolder) -> None:
        self.config = read_json(folder.config)
        self.rows = folder.read_metrics()
        self.looks = folder.read_looks()
        manifest = folder.export / EXPORT_MANIFEST
        self.exported_step: int | None = read_json(manifest)["step"] if manifest.exists() else None

    def drift_limit(self, measure: Measure) -> float | None:
        """The limit that the config sets on this measure's drift."""
        section, key = ("evaluate", "max_drift") if measure == EVALUATION else ("trainer", "drift_budget")
        return (self.config.get(section) or {}).get(key)

    def chosen_looks(self) -> list[Row]:
        """What the watch saw of each prompt at the exported step and at its latest."""
        steps = {self.exported_step, max(self.looks, default=None)}
        return [look for step, look in self.looks.items() if step in steps]

    def until_export(self) -> list[Row]:
        """Return the rows up to the exported step, if there is one."""
        return [row for row in self.rows if self.exported_step is None or row["step"] <= self.exported_step]

    def points(self, x: str, y: str) -> list[Point]:
        return [Point(*values) for values in columns(self.rows, x, y)]

    def exported_point(self, x: str, y: str) -> Point | None:
        found = columns([row for row in self.rows if row["step"] == self.exported_step], x, y)
        return Point(*found[0]) if found else None


class Summary(NamedTuple):
    facts: list[str]
    alarms: list[str]


def summarize_history(history: History) -> Summary:
    return Summary(_facts(history), _watch_alarms(history) + _overall_alarms(history))


def _facts(history: History) -> list[str]:
    facts = []
    rows = history.until_export()
    measured_gains = gains(rows)
    if measured_gains:
        step, reward, gain, stderr = measured_gains[-1]
        facts.append(
            f"Reward on held-out seeds: {reward - gain:.4f} before, {reward:.4f} after step {step} "
            f"(gain {gain:+.4f}, standard error {stderr:.4f})."
        )
    facts += _watched_rewards(rows)
    measured_drifts = drifts(rows)
    if measured_drifts:
        step, drift, variety, measure = measured_drifts[-1]
        amount = f"KID {drift:.4g}" if measure == EVALUATION else f"{drift:.2f} (a new seed is 1)"
        facts.append(f"Drift from the starting model at step {step}: {amount}, with {variety:.0%} of its variety.")

    trends = {"validation/loss": "Validation loss"}
    if not drifts(rows, [EVALUATION]):
        trends |= {"eval/fid": "FID", "eval/kid_mean": "KID"}
    if not measured_gains:
        trends |= {"reward/mean": "Reward in rollouts"}
    for metric, label in trends.items():
        if found := columns(rows, "step", metric):
            _, first = found[0]
            step, last = found[-1]
            facts.append(f"{label}: {first:.4g} at first, {last:.4g} at step {step}.")
    return facts


def _watched_rewards(rows: list[Row]) -> list[str]:
    latest = next((row for row in reversed(rows) if WATCH.gain in row), {})
    names = [key.removeprefix(f"{WATCH.gain}/") for key in latest if key.startswith(f"{WATCH.gain}/")]
    facts = []
    for name in names:
        for gain, stderr in columns([latest], f"{WATCH.gain}/{name}", f"{WATCH.gain_stderr}/{name}"):
            facts.append(f"Watched reward {name}: gain {gain:+.4f}, standard error {stderr:.4f}.")
    return facts


def _watch_alarms(history: History) -> list[str]:
    alarms = []
    for look in history.chosen_looks():
        alarms += [f"At step {look['step']} {warning}." for warning in look["warnings"]]
    if history.exported_step == 0 and len(history.looks) > 1:
        alarms.append("No later step was both better and healthy, so the export is the starting model.")
    elif alarms and history.exported_step is not None:
        alarms.append(_about_the_export(history, history.exported_step))
    return alarms


def _about_the_export(history: History, step: int) -> str:
    sentence = f"The export is the model of step {step}."
    if step == max(history.looks) and history.config["train"]["keep_best"]:
        sentence += " To get the best checkpoint instead, run: diffusion-rl export RUN --step best --output DIR"
    return sentence


def _overall_alarms(history: History) -> list[str]:
    measured = drifts(history.rows)
    if not measured:
        return []
    alarms = []
    last = measured[-1]
    if last.variety < _COLLAPSED_VARIETY:
        alarms.append(
            f"The images are collapsing: at step {last.step} only {last.variety:.0%} of the "
            "starting model's variety is left."
        )
    # A budget is held on seeds of its own, so the watch's may pass it a little.
    limit = history.drift_limit(EVALUATION) if last.measure == EVALUATION else None
    over_limit = [found for found in measured if limit and found.drift > limit]
    if over_limit:
        alarm = f"The drift passed its limit of {limit:g} at step {over_limit[0].step}."
        if history.exported_step is not None:
            alarm += f" The export is the model of step {history.exported_step}."
        alarms.append(alarm)
    return alarms
