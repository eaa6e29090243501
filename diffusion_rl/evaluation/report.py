"""Writing report.html. It is one page, with no script and no network, made from the run folder alone."""

import base64
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from diffusion_rl import redaction
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.charts import Chart, Point
from diffusion_rl.evaluation.history import History, Row, Summary, summarize_history
from diffusion_rl.io.images import encode
from diffusion_rl.io.run_folder import RunFolder

log = redaction.logger(__name__)

_LEADING_METRICS = ("eval/drift", "eval/diversity", "eval/reward", "reward/mean", "validation/loss", "loss")
_COUNTERS = ("step", "seconds", "epoch")
_UNCHARTED_ENDINGS = ("std", "stderr", "gain")
_MAX_PICTURE_WIDTH = 2048
_MAX_PNG_WIDTH = 1200  # wider pictures are stored as JPEG


class _Picture(NamedTuple):
    title: str
    data_url: str


@dataclass(frozen=True)
class _Section:
    """What the template shows of one run or stage."""

    name: str
    last_row: Row | None
    summary: Summary
    pictures: list[_Picture]
    charts: list[Chart]
    has_drift_chart: bool
    evaluations: list[Row]
    evaluation_columns: list[str]
    notes: dict[str, Any]
    config: str


def write_report(folder: RunFolder) -> Path:
    if not folder.config.is_file() or folder.config not in folder.ledger.owned():
        raise InputError(f"{folder.path} is not a run folder: it has no config.json that a run wrote")
    stages = folder.stages()
    sections = [_section(run) for run in stages or [folder] if run.config.is_file()]
    page = _template().render(name=folder.path.resolve().name, sections=sections, has_stages=bool(stages))
    with folder.ledger.writing(folder.report, durable=False) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
    return folder.report


def summarize(folder: RunFolder) -> Summary:
    """Say what the exported model, or else the latest one, gained and cost, and warn of collapse."""
    return summarize_history(History(folder))


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja")


def _section(folder: RunFolder) -> _Section:
    history = History(folder)
    evaluations = [row for row in history.rows if any(name.startswith("eval/") for name in row)]
    drift_charts = _drift_charts(history)
    return _Section(
        name=folder.path.name,
        last_row=history.rows[-1] if history.rows else None,
        summary=summarize_history(history),
        pictures=_pictures(folder.previews(), history.exported_step),
        charts=drift_charts + _metric_charts(history),
        has_drift_chart=bool(drift_charts),
        evaluations=evaluations,
        evaluation_columns=_metric_names(evaluations),
        notes=folder.read_notes(),
        config=json.dumps(history.config, indent=2, ensure_ascii=False),
    )


def _metric_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _pictures(previews: dict[int, Path], exported_step: int | None) -> list[_Picture]:
    """Choose the first, middle and last previews, and that of the exported step. Damaged ones are left out."""
    if not previews:
        return []
    steps = sorted(previews)
    chosen = {steps[0], steps[len(steps) // 2], steps[-1]}
    if exported_step in previews:
        chosen.add(exported_step)

    pictures = []
    for step in sorted(chosen):
        title = f"Step {step} (exported)" if step == exported_step else f"Step {step}"
        try:
            pictures.append(_Picture(title, _data_url(previews[step])))
        except (OSError, SyntaxError, ValueError):  # Pillow raises all three on a damaged PNG
            log.warning("%s is damaged, so the report leaves it out", previews[step])
            others = {other: path for other, path in previews.items() if other != step}
            return _pictures(others, exported_step)
    return pictures


def _data_url(path: Path) -> str:
    with Image.open(path) as image:
        image.thumbnail((_MAX_PICTURE_WIDTH, 4 * _MAX_PICTURE_WIDTH))
        kind = "png" if image.width < _MAX_PNG_WIDTH else "jpeg"
        content = encode(image, kind, quality=90)
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _drift_charts(history: History) -> list[Chart]:
    """Chart the held-out reward against the drift, if both were measured."""
    points = _points(history.rows, "eval/drift", "eval/reward")
    if not points:
        return []
    marked = _exported_point(history, "eval/drift", "eval/reward")
    x_label = "drift (KID from the start)"
    return [Chart("Held-out reward against drift", points, x_label, x_limit=history.drift_limit, marked=marked)]


def _metric_charts(history: History) -> list[Chart]:
    """Chart each metric against the step. A curve that repeats another, as a lone reward's does, is left out."""
    charts = []
    drawn = []
    for name in dict.fromkeys([*_LEADING_METRICS, *_metric_names(history.rows)]):
        if name in _COUNTERS or name.endswith(_UNCHARTED_ENDINGS):
            continue
        points = _points(history.rows, "step", name)
        if not points or points in drawn:
            continue
        drawn.append(points)
        limit = history.drift_limit if name == "eval/drift" else None
        marked = _exported_point(history, "step", name) if name.startswith("eval/") else None
        charts.append(Chart(name, points, y_limit=limit, marked=marked))
    return charts


def _points(rows: list[Row], x: str, y: str) -> list[Point]:
    return [Point(row[x], row[y]) for row in rows if row.get(x) is not None and row.get(y) is not None]


def _exported_point(history: History, x: str, y: str) -> Point | None:
    rows = [row for row in history.rows if row["step"] == history.exported_step]
    points = _points(rows, x, y)
    return points[0] if points else None
