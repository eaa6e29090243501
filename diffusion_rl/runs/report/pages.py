"""A run's report, and the comparison of several. Each is one HTML file, made from run folders alone."""

import base64
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from diffusion_rl import redaction
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic
from diffusion_rl.io.images import encode
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.history import (
    EVALUATION,
    MEASURES,
    WATCH,
    Drift,
    Gain,
    History,
    Measure,
    Row,
    Summary,
    drifts,
    gains,
    summarize_history,
)
from diffusion_rl.runs.report.charts import Chart, Curve, Overlay

log = redaction.logger(__name__)


_MARK = b'<meta name="generator" content="diffusion_rl">'
_HEAD_BYTES = 512
_COLORS = ("#2563c9", "#d9730d", "#15803d", "#9333b8", "#0e8f9e", "#8a5a2b", "#d6338a", "#566070")
_MAX_PICTURE_WIDTH = 2048
_MAX_PNG_WIDTH = 1200  # wider pictures are stored as JPEG

_HELD_OUT_METRICS = [name for measure in MEASURES for name in (measure.drift, measure.variety, measure.reward)]
_LEADING_METRICS = (*_HELD_OUT_METRICS, "reward/mean", "validation/loss", "loss")
_COUNTERS = ("step", "seconds", "epoch")
_UNCHARTED = re.compile(r"(std|stderr|gain)$|_(stderr|gain)/")

_LONGEST_VALUE = 300
# Keys of a reward that change none of its scores.
_NOT_OF_THE_SCORE = ("name", "offload", "timeout", "retries")

_COMPARISON = Path("comparison.html")


class Picture(NamedTuple):
    title: str
    data_url: str


def render(page: str, **values: Any) -> str:
    return _environment().get_template(f"{page}.html.jinja").render(values)


def is_page(path: Path) -> bool:
    """Whether `render` made this file."""
    with path.open("rb") as file:
        return _MARK in file.read(_HEAD_BYTES)


def data_url(path: Path) -> str | None:
    """The picture as a page holds it, or None if it is damaged."""
    try:
        with Image.open(path) as image:
            image.thumbnail((_MAX_PICTURE_WIDTH, 4 * _MAX_PICTURE_WIDTH))
            kind = "png" if image.width < _MAX_PNG_WIDTH else "jpeg"
            content = encode(image, kind, quality=90)
    except (OSError, SyntaxError, ValueError):  # Pillow raises all three on a damaged PNG
        log.warning("%s is damaged, so the report leaves it out", path)
        return None
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["colors"] = _COLORS
    return environment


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
        charts=_compared_drift_charts(runs, measures) + _progress_charts(runs, measures),
        pictures=_compared_pictures(runs),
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


def _compared_drift_charts(runs: list[_Run], measures: Sequence[Measure]) -> list[Overlay]:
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


def _compared_pictures(runs: list[_Run]) -> list[Picture]:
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


def report(runs: Sequence[Path], output: Path | None) -> Path:
    """Write the page and return its path. It may replace an earlier page, and no other file."""
    folders = [RunFolder(run) for run in runs]
    if len(folders) == 1 and output is None:
        return write_report(folders[0])

    output = output or _COMPARISON
    page = comparison_page(folders) if len(folders) > 1 else report_page(folders[0])
    try:
        if output.exists() and not is_page(output):
            raise InputError(f"{output} is not a report, so it is not replaced; choose another --output")
        with atomic(output, durable=False) as partial:
            partial.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"--output {output}: cannot write this file: {error.strerror}") from None
    return output
