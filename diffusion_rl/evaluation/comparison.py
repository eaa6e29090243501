"""One page that compares runs, made from their folders alone. A run with stages is shown by its latest."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.charts import Curve, Overlay
from diffusion_rl.evaluation.history import History, summarize_history
from diffusion_rl.evaluation.pages import Picture, data_url, render
from diffusion_rl.evaluation.report import started_stages
from diffusion_rl.io.measures import EVALUATION, MEASURES, WATCH, Drift, Gain, Measure, drifts, gains
from diffusion_rl.io.run_folder import RunFolder

_LONGEST_VALUE = 300
# Keys of a reward that change none of its scores.
_NOT_OF_THE_SCORE = ("name", "offload", "timeout", "retries")


@dataclass(frozen=True)
class _Run:
    name: str
    color: int
    folder: RunFolder
    history: History
    notes: dict[str, Any]

    def curve(self, x: str, y: str) -> Curve:
        return Curve(self.history.points(x, y), self.history.exported_point(x, y), self.color)


class _Result(NamedTuple):
    """A run's row in the table at the top."""

    run: _Run
    gain: Gain | None
    drift: Drift | None
    alarms: list[str]


def comparison_page(folders: Sequence[RunFolder]) -> str:
    names = _names([folder.path for folder in folders])
    runs = [_open(folder, names[index], index) for index, folder in enumerate(folders)]
    measures = _measures(runs)
    return render(
        "comparison",
        name="Comparison of " + ", ".join(run.name for run in runs),
        results=[_result(run, measures) for run in runs],
        caveats=_caveats(runs),
        charts=_drift_charts(runs, measures) + _progress_charts(runs, measures),
        pictures=_pictures(runs),
        picture_caveats=_picture_caveats(runs),
        prompts=_prompts(runs),
        differences=_differences(runs),
    )


def _names(paths: list[Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    parts = [path.resolve().parts for path in paths]
    for length in range(1, max(map(len, parts)) + 1):
        names = [Path(*own[-length:]).as_posix() for own in parts]
        if len(set(names)) == len(names):
            return names
    raise InputError("a run is named twice")


def _open(folder: RunFolder, name: str, color: int) -> _Run:
    stages = started_stages(folder)
    if not stages:
        raise InputError(f"no stage of {folder.path} has started")
    latest = stages[-1]
    if folder.stages():
        name += f"/{latest.path.name}"
    return _Run(name, color, latest, History(latest), latest.read_notes())


def _measures(runs: list[_Run]) -> Sequence[Measure]:
    """One measure that all runs have, or else both. The watch comes first, because its unit is the same in all."""
    for measure in (WATCH, EVALUATION):
        if all(run.history.points(measure.drift, measure.reward) for run in runs):
            return [measure]
    return MEASURES


def _result(run: _Run, measures: Sequence[Measure]) -> _Result:
    rows = run.history.until_export()
    gain = next(reversed(gains(rows, measures)), None)
    drift = next(reversed(drifts(rows, measures)), None)
    return _Result(run, gain, drift, summarize_history(run.history).alarms)


def _caveats(runs: list[_Run]) -> list[str]:
    if _differ([_scoring(run) for run in runs]):
        return ["These runs have different rewards, so their rewards and gains may not be on one scale."]
    return []


def _scoring(run: _Run) -> list[dict[str, Any]]:
    rewards = (run.history.config.get("trainer") or {}).get("rewards", [])
    return [{key: value for key, value in reward.items() if key not in _NOT_OF_THE_SCORE} for reward in rewards]


def _differ(values: list[Any]) -> bool:
    return any(value != values[0] for value in values)


def _drift_charts(runs: list[_Run], measures: Sequence[Measure]) -> list[Overlay]:
    """One chart for each unit of drift. KID's unit depends on the features."""
    by_unit: dict[tuple[str, str], list[Curve]] = {}
    for measure in measures:
        for run in runs:
            curve = run.curve(measure.drift, measure.reward)
            features = run.notes.get("evaluation", {}).get("extractor", "") if measure == EVALUATION else ""
            if curve.points:
                by_unit.setdefault((measure.drift_unit, features), []).append(curve)

    charts = []
    for (unit, features), curves in by_unit.items():
        title = "Held-out reward against drift" + (f", in the features of {features}" if features else "")
        charts.append(Overlay(title, curves, f"drift ({unit})"))
    return charts


def _progress_charts(runs: list[_Run], measures: Sequence[Measure]) -> list[Overlay]:
    held_out = [name for measure in measures for name in (measure.reward, measure.variety)]
    axes = [("step", name) for name in (*held_out, "validation/loss", "reward/mean")]
    charts = []
    for x, y in [*axes, ("seconds", "reward/mean")]:
        curves = [run.curve(x, y) for run in runs]
        if drawn := [curve for curve in curves if curve.points]:
            charts.append(Overlay(y, drawn, x))
    return charts


def _pictures(runs: list[_Run]) -> list[Picture]:
    """The starting pictures, once for the runs that share them, and then each run's exported or latest ones."""
    starts: dict[str, list[str]] = {}
    results = []
    for run in runs:
        previews = run.folder.previews()
        if 0 in previews and (content := data_url(previews[0])):
            starts.setdefault(content, []).append(run.name)
        exported_step = run.history.exported_step
        step = exported_step if exported_step in previews else max(previews, default=None)
        if step is not None and (content := data_url(previews[step])):
            remark = " (exported)" if step == exported_step else ""
            results.append(Picture(f"{run.name}: step {step}{remark}", content))
    return [Picture(f"The start of {', '.join(names)}", content) for content, names in starts.items()] + results


def _prompts(runs: list[_Run]) -> dict[tuple[str, ...], list[str]]:
    """Each list of preview prompts, with the names of the runs that have it."""
    names: dict[tuple[str, ...], list[str]] = {}
    for run in runs:
        prompts = tuple(run.notes.get("preview_prompts", []))
        if any(prompts):
            names.setdefault(prompts, []).append(run.name)
    return names


def _picture_caveats(runs: list[_Run]) -> list[str]:
    shown = [run for run in runs if run.folder.previews()]
    caveats = [f"{run.name} has no previews." for run in runs if run not in shown]
    if _differ([run.history.config.get("seed") for run in shown]):
        caveats.append("The seeds differ, so pictures in one column did not start from the same noise.")
    if _differ([run.notes.get("preview_prompts") for run in shown]):
        caveats.append("The prompts differ, so pictures in one column may not be of the same prompt.")
    return caveats


def _differences(runs: list[_Run]) -> dict[str, list[str]]:
    """Each run's value, as JSON, of the keys on which the runs disagree. An absent key has an empty value."""
    configs = [dict(_leaves(run.history.config)) for run in runs]
    differences = {}
    for key in dict.fromkeys(key for config in configs for key in config):
        values = [config.get(key, "") for config in configs]
        if key != "output_dir" and _differ(values):
            differences[key] = [_shortened(value) for value in values]
    return differences


def _leaves(node: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """A list of sections, such as the rewards, is opened too. Null is the same as an absent key."""
    if isinstance(node, list) and any(isinstance(item, dict) for item in node):
        node = dict(enumerate(node))
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _leaves(value, f"{path}.{name}".lstrip("."))
    elif node is not None:
        yield path, json.dumps(node, ensure_ascii=False)


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "…"
