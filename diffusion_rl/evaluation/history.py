"""What a run folder says about its run, and a summary of it in sentences."""

from typing import Any, NamedTuple

from diffusion_rl.config.parsing import read_json
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.models.export import MANIFEST

Row = dict[str, Any]

_COLLAPSED_DIVERSITY = 0.5


class History:
    """A run's config, its metrics and the step that it exported."""

    def __init__(self, folder: RunFolder) -> None:
        self.config = read_json(folder.config)
        self.rows = folder.read_metrics()
        evaluate = self.config.get("evaluate") or {}
        self.drift_limit: float | None = evaluate.get("max_drift")
        manifest = folder.export / MANIFEST
        self.exported_step: int | None = read_json(manifest)["step"] if manifest.exists() else None

    def having(self, metric: str) -> list[Row]:
        return [row for row in self.rows if row.get(metric) is not None]

    def until_export(self, metric: str) -> list[Row]:
        """Return the rows that have `metric`, up to the exported step if there is one."""
        if self.exported_step is None:
            return self.having(metric)
        return [row for row in self.having(metric) if row["step"] <= self.exported_step]


class Summary(NamedTuple):
    facts: list[str]
    alarms: list[str]


def summarize_history(history: History) -> Summary:
    return Summary(_facts(history), _alarms(history))


def _facts(history: History) -> list[str]:
    facts = []
    rewards = history.until_export("eval/reward")
    if rewards:
        first, last = rewards[0], rewards[-1]
        facts.append(
            f"Reward on held-out seeds: {first['eval/reward']:.4f} before, {last['eval/reward']:.4f} after step "
            f"{last['step']} (gain {last['eval/reward_gain']:+.4f}, "
            f"standard error {last['eval/reward_gain_stderr']:.4f})."
        )
    drifts = history.until_export("eval/drift")
    if drifts:
        last = drifts[-1]
        facts.append(
            f"Drift from the starting model at step {last['step']}: KID {last['eval/drift']:.4g}, "
            f"with {last['eval/diversity']:.0%} of its diversity."
        )

    trends = {"validation/loss": "Validation loss"}
    if not drifts:
        trends |= {"eval/fid": "FID", "eval/kid_mean": "KID"}
    if not rewards:
        trends |= {"reward/mean": "Reward in rollouts"}
    for metric, label in trends.items():
        rows = history.until_export(metric)
        if rows:
            first, last = rows[0], rows[-1]
            facts.append(f"{label}: {first[metric]:.4g} at first, {last[metric]:.4g} at step {last['step']}.")
    return facts


def _alarms(history: History) -> list[str]:
    alarms = []
    drifts = history.having("eval/drift")
    if drifts and drifts[-1]["eval/diversity"] < _COLLAPSED_DIVERSITY:
        alarms.append(
            f"The images are collapsing: at step {drifts[-1]['step']} only {drifts[-1]['eval/diversity']:.0%} of the "
            "starting model's diversity is left."
        )
    limit = history.drift_limit
    over_limit = [row for row in drifts if limit and row["eval/drift"] > limit]
    if over_limit:
        alarm = f"The drift passed its limit of {limit:g} at step {over_limit[0]['step']}."
        if history.exported_step is not None:
            alarm += f" The export is the model of step {history.exported_step}."
        alarms.append(alarm)
    return alarms
