"""Writing report.html. It is one page, with no script and no network, made from the run folder alone."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.charts import Chart
from diffusion_rl.evaluation.history import History, Summary, summarize_history
from diffusion_rl.evaluation.pages import Picture, data_url, render
from diffusion_rl.io.measures import MEASURES, Row
from diffusion_rl.io.run_folder import RunFolder

_HELD_OUT_METRICS = [name for measure in MEASURES for name in (measure.drift, measure.variety, measure.reward)]
_LEADING_METRICS = (*_HELD_OUT_METRICS, "reward/mean", "validation/loss", "loss")
_COUNTERS = ("step", "seconds", "epoch")
_UNCHARTED = re.compile(r"(std|stderr|gain)$|_(stderr|gain)/")


@dataclass(frozen=True)
class _Section:
    """What the template shows of one run or stage."""

    name: str
    last_row: Row | None
    summary: Summary
    pictures: list[Picture]
    looks: list[Row]
    charts: list[Chart]
    has_drift_chart: bool
    evaluations: list[Row]
    evaluation_columns: list[str]
    notes: dict[str, Any]
    config: str


def write_report(folder: RunFolder) -> Path:
    page = report_page(folder)
    with folder.ledger.writing(folder.report, durable=False) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
    return folder.report


def report_page(folder: RunFolder) -> str:
    sections = [_section(run) for run in started_stages(folder)]
    return render("report", name=folder.path.resolve().name, sections=sections, has_stages=bool(folder.stages()))


def started_stages(folder: RunFolder) -> list[RunFolder]:
    """The folders that hold a run's metrics: those of its stages, or else its own."""
    if not folder.config.is_file() or folder.config not in folder.ledger.owned():
        raise InputError(f"{folder.path} is not a run folder: it has no config.json that a run wrote")
    return [run for run in folder.stages() or [folder] if run.config.is_file()]


def summarize(folder: RunFolder) -> Summary:
    """Say what the exported model, or else the latest one, gained and cost, and warn of collapse."""
    return summarize_history(History(folder))


def _section(folder: RunFolder) -> _Section:
    history = History(folder)
    evaluations = [row for row in history.rows if any(name.startswith("eval/") for name in row)]
    drift_charts = _drift_charts(history)
    return _Section(
        name=folder.path.name,
        last_row=history.rows[-1] if history.rows else None,
        summary=summarize_history(history),
        pictures=_pictures(folder.previews(), history.exported_step),
        looks=history.chosen_looks(),
        charts=drift_charts + _metric_charts(history),
        has_drift_chart=bool(drift_charts),
        evaluations=evaluations,
        evaluation_columns=_metric_names(evaluations),
        notes=folder.read_notes(),
        config=json.dumps(history.config, indent=2, ensure_ascii=False),
    )


def _metric_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _pictures(previews: dict[int, Path], exported_step: int | None) -> list[Picture]:
    """Choose the first, middle and last previews, and that of the exported step. Damaged ones are left out."""
    if not previews:
        return []
    steps = sorted(previews)
    chosen = {steps[0], steps[len(steps) // 2], steps[-1]}
    if exported_step in previews:
        chosen.add(exported_step)

    pictures = []
    for step in sorted(chosen):
        content = data_url(previews[step])
        if content is None:
            others = {other: path for other, path in previews.items() if other != step}
            return _pictures(others, exported_step)
        pictures.append(Picture(f"Step {step} (exported)" if step == exported_step else f"Step {step}", content))
    return pictures


def _drift_charts(history: History) -> list[Chart]:
    """Chart the held-out reward against the drift, by the first measure that has both."""
    for measure in MEASURES:
        if points := history.points(measure.drift, measure.reward):
            marked = history.exported_point(measure.drift, measure.reward)
            x_label = f"drift ({measure.drift_unit})"
            limit = history.drift_limit(measure)
            return [Chart("Held-out reward against drift", points, x_label, x_limit=limit, marked=marked)]
    return []


def _metric_charts(history: History) -> list[Chart]:
    """Chart each metric against the step. A curve that repeats another, as a lone reward's does, is left out."""
    limits = {measure.drift: history.drift_limit(measure) for measure in MEASURES}
    charts = []
    drawn = []
    for name in dict.fromkeys([*_LEADING_METRICS, *_metric_names(history.rows)]):
        if name in _COUNTERS or _UNCHARTED.search(name):
            continue
        points = history.points("step", name)
        if not points or points in drawn:
            continue
        drawn.append(points)
        marked = history.exported_point("step", name) if name.startswith(("eval/", "watch/")) else None
        charts.append(Chart(name, points, y_limit=limits.get(name), marked=marked))
    return charts
