"""What a run folder says about its run, and a summary of it in sentences."""

from typing import NamedTuple

from diffusion_rl.config.parsing import read_json
from diffusion_rl.evaluation.charts import Point
from diffusion_rl.io.measures import EVALUATION, Measure, Row, columns, drifts, gains
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.models.export import MANIFEST

_COLLAPSED_VARIETY = 0.5


class History:
    """A run's config, its metrics and the step that it exported."""

    def __init__(self, folder: RunFolder) -> None:
        self.config = read_json(folder.config)
        self.rows = folder.read_metrics()
        manifest = folder.export / MANIFEST
        self.exported_step: int | None = read_json(manifest)["step"] if manifest.exists() else None

    def drift_limit(self, measure: Measure) -> float | None:
        """The limit that the config sets on this measure's drift."""
        evaluate = self.config.get("evaluate") or {}
        return evaluate.get("max_drift") if measure == EVALUATION else None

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
    return Summary(_facts(history), _alarms(history))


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
    measured_drifts = drifts(rows)
    if measured_drifts:
        step, drift, variety, measure = measured_drifts[-1]
        amount = f"KID {drift:.4g}" if measure == EVALUATION else f"{drift:.3g} (0 is none)"
        facts.append(f"Drift from the starting model at step {step}: {amount}, with {variety:.0%} of its diversity.")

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


def _alarms(history: History) -> list[str]:
    measured = drifts(history.rows)
    if not measured:
        return []
    alarms = []
    last = measured[-1]
    if last.variety < _COLLAPSED_VARIETY:
        alarms.append(
            f"The images are collapsing: at step {last.step} only {last.variety:.0%} of the "
            "starting model's diversity is left."
        )
    limit = history.drift_limit(last.measure)
    over_limit = [found for found in measured if limit and found.drift > limit]
    if over_limit:
        alarm = f"The drift passed its limit of {limit:g} at step {over_limit[0].step}."
        if history.exported_step is not None:
            alarm += f" The export is the model of step {history.exported_step}."
        alarms.append(alarm)
    return alarms
