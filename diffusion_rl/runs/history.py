"""A run as its files tell it: what it measured, which step it exported, and the figures and alarms in sentences."""

import math
import re
from typing import Any, NamedTuple

from PIL import ImageChops, ImageStat

from diffusion_rl.config.base import EXPORT_MANIFEST
from diffusion_rl.config.parsing import read_json
from diffusion_rl.evaluation.best import (
    DRIFT_OF_A_NEW_SEED,
    KID_LIMIT,
    NORMALIZED_SUM,
    SOURCES,
    Gain,
    Row,
    describe_choice,
    gain_in,
    gain_of,
    is_over_kid_limit,
    looks_by_step,
    with_kid_limit,
)
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.lineage import training_of
from diffusion_rl.runs.previews import read_samples

_FURTHEST_PROMPTS = 3
_INVISIBLE_DRIFT = 0.08
_INVISIBLE_LEVELS = 2  # of 255, on average
_TRENDS = {"validation/loss": "Validation loss", "eval/fid": "FID", "eval/kid_mean": "KID"}


class Drift(NamedTuple):
    drift: float
    variety: float


def named_gains(look: Row) -> dict[str, Gain]:
    """The gain of each reward, trained or only scored, by name. A lone reward has none besides the sum's."""
    names = [match[1] for key in look if (match := re.fullmatch(r"(?:watch|eval)/reward_gain/(.+)", key))]
    gains = {name: gain for name in names if name != NORMALIZED_SUM and (gain := gain_of(look, name))}
    return {} if list(gains.values()) == [gain_of(look)] else gains


def drift_of(look: Row) -> Drift | None:
    figures: list[list[Any]] = [[look.get(f"{source}/{name}") for name in Drift._fields] for source in SOURCES]
    return next((Drift(*values) for values in figures if None not in values), None)


class Summary(NamedTuple):
    facts: list[str]
    alarms: list[str]


class History:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.config = folder.read_config()
        self.notes = folder.read_notes()
        self.rows = with_kid_limit(folder.read_metrics(), self.setting("evaluate", "max_drift"))
        self.looks = looks_by_step(self.rows)
        self.prompt_looks = folder.read_looks()
        self.last_row = max(reversed(self.rows), key=lambda row: row["step"], default={"step": 0, "seconds": 0})
        manifest = folder.export / EXPORT_MANIFEST
        self.exported_step: int | None = read_json(manifest)["step"] if manifest.exists() else None

    def setting(self, section: str, key: str) -> Any:
        return (self.config.get(section) or {}).get(key)

    def shown_step(self) -> int | None:
        """The step whose figures stand for the run: the exported one if the run has finished, or the latest look."""
        last = self.last_row["step"]
        if self.notes.get("status", "finished") == "finished" and self.exported_step is not None:
            last = self.exported_step
        return max((step for step in self.looks if step <= last), default=None)

    def shown_look(self) -> Row:
        step = self.shown_step()
        return {} if step is None else self.looks[step]

    def shown_prompt_looks(self) -> list[Row]:
        """What the watch saw of each prompt at the shown step and at its latest."""
        steps = {self.shown_step(), max(self.prompt_looks, default=None)}
        return [look for step, look in sorted(self.prompt_looks.items()) if step in steps]

    def reward_names(self) -> list[str]:
        return training_of(self.config).rewards if self.config.get("trainer") else []

    def summary(self, only_shown_step: bool = False) -> Summary:
        return Summary(self._look_facts() + self._trends() + self._critic_facts(), self._alarms(only_shown_step))

    def _critic_facts(self) -> list[str]:
        row = next((row for row in reversed(self.rows) if row.get("critic/r2") is not None), None)
        if row is None:
            return []
        facts = [
            f"The critic learned from {row['critic/scores']} scored pictures. On those that it has not seen it has an "
            f"R2 of {row['critic/r2']:.2f}, and puts {row['critic/agreement']:.0%} of pairs in order."
        ]
        if strength := row.get("critic/strength"):
            how = "as it was set" if self.setting("trainer", "strength") else "which was found by drawing"
            facts.append(f"It steered at a strength of {strength:g}, {how}.")
        return facts

    def _look_facts(self) -> list[str]:
        step, look = self.shown_step(), self.shown_look()
        if step == 0 and self.exported_step != 0:
            return []
        facts = []
        if gain_in(look, "watch") and (total := gain_in(look, "eval")):
            facts.append(
                f"In the evaluation: gain {total.gain:+.4f} at step {step}, standard error {total.stderr:.4f}."
            )
        for name, own in named_gains(look).items():
            facts.append(f"Reward {name}: gain {own.gain:+.4f} at step {step}, standard error {own.stderr:.4f}.")
        if moved := drift_of(look):
            facts.append(
                f"Drift from the starting model at step {step}: {moved.drift:.2f} (a new seed is 1), "
                f"with {moved.variety:.0%} of its variety."
            )
        return facts

    def _trends(self) -> list[str]:
        has_a_better_figure = gain_of(self.shown_look()) or "ratings" in self.reward_names()
        labels = _TRENDS if has_a_better_figure else _TRENDS | {"reward/mean": "Reward in rollouts"}
        end = self.shown_step() or math.inf
        facts = []
        for metric, label in labels.items():
            if rows := [row for row in self.rows if row.get(metric) is not None and row["step"] <= end]:
                first, last = rows[0], rows[-1]
                facts.append(f"{label}: {first[metric]:.4g} at first, {last[metric]:.4g} at step {last['step']}.")
        return facts

    def _alarms(self, only_shown_step: bool) -> list[str]:
        alarms = []
        for look in self.shown_prompt_looks():
            if look["step"] == self.shown_step() or not only_shown_step:
                alarms += [f"At step {look['step']} {warning}." for warning in look["warnings"]]
        alarms += self._far_prompts()
        if self._has_hardly_changed():
            more = "trainer.strength" if self.setting("trainer", "type") == "critic" else "train.lr"
            alarms.append(
                f"By step {self.exported_step} the pictures have hardly changed. Try three times the {more}, "
                'a longer run, or a LoRA with "targets": "all".'
            )
        if over := next(filter(is_over_kid_limit, self.looks.values()), None):
            alarms.append(f"The KID from the start passed its limit of {over[KID_LIMIT]:g} at step {over['step']}.")
        choice = None if self.exported_step is None else describe_choice(self.rows, self.exported_step)
        if choice and not (only_shown_step and choice.startswith("The last step")):
            alarms.append(choice)
        return alarms

    def _has_hardly_changed(self) -> bool:
        if not self.exported_step:
            return False
        if moved := drift_of(self.looks.get(self.exported_step, {})):
            return moved.drift < _INVISIBLE_DRIFT
        before, after = (read_samples(self.folder.preview(step)) for step in (0, self.exported_step))
        changes = [ImageChops.difference(old.image, new.image) for old, new in zip(before, after, strict=False)]
        return bool(changes) and all(max(ImageStat.Stat(change).mean) < _INVISIBLE_LEVELS for change in changes)

    def _far_prompts(self) -> list[str]:
        """The watch's tests find only collapse. Pictures that have moved far may have lost their subject too."""
        step = self.shown_step()
        is_of_rewards = step in self.prompt_looks and "watch/drift" in self.shown_look()
        rows = self.prompt_looks[step or 0]["prompts"] if is_of_rewards else []
        far = [row for row in rows if row["prompt"] and (row["drift"] or 0) > DRIFT_OF_A_NEW_SEED]
        far.sort(key=lambda row: -row["drift"])
        named = ", ".join(f'"{row["prompt"]}" ({row["drift"]:.1f})' for row in far[:_FURTHEST_PROMPTS])
        advice = "Look at whether they still follow their prompts"
        return [f"At step {step} these have drifted further than a new seed would: {named}. {advice}."] if far else []
