"""report.html: one page, with no script and no network, made from the run folder alone."""

import base64
import json
from html import escape
from pathlib import Path
from typing import Any

from PIL import Image

from diffusion_rl.config.parsing import read_json
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.charts import chart
from diffusion_rl.io.files import atomic
from diffusion_rl.io.images import encode
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.models.export import MANIFEST

Row = dict[str, Any]

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1180px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.8em } h3 { margin: 1.6em 0 .5em }
p.summary, p.alarm { padding: .6em 1em; margin: .5em 0; background: #eef3fb; border-left: 4px solid #2563c9 }
p.alarm { background: #fdeeee; border-color: #c92525; font-weight: 600 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)); gap: 1em }
figure { margin: 0 0 .6em } figcaption { font-weight: 600; font-size: 14px } img { max-width: 100% }
svg text { font-size: 11px; fill: #566070; text-anchor: middle } svg text.y { text-anchor: end }
polyline { fill: none; stroke: #2563c9; stroke-width: 1.6 } circle { fill: #2563c9 }
.grid { stroke: #e4e8ee } .limit { stroke: #c92525; stroke-dasharray: 5 4 }
.marked { fill: none; stroke: #15803d; stroke-width: 2.5 }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-size: 13px; white-space: nowrap }
td, th { padding: .2em .7em; text-align: right; border-bottom: 1px solid #e4e8ee }
pre { background: #f5f6f8; padding: 1em; white-space: pre-wrap } small { color: #566070 }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_COLLAPSED_DIVERSITY = 0.5
_PICTURE_WIDTH = 2048


def write_report(folder: RunFolder) -> Path:
    if not folder.config.is_file():
        raise InputError(f"{folder.path} is not a run folder: it has no config.json")
    name, stages = escape(folder.path.resolve().name), [stage for stage in folder.stages() if stage.config.is_file()]
    body = (
        "".join(f"<h2>Stage {escape(x.path.name)}</h2>{_run(x)}" for x in stages) if folder.stages() else _run(folder)
    )
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{name}</title><style>{_STYLE}</style><h1>{name}</h1>{body}</html>"
    )
    with atomic(folder.report, durable=False) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
    return folder.report


def _exported_step(folder: RunFolder) -> int | None:
    return read_json(folder.export / MANIFEST)["step"] if (folder.export / MANIFEST).exists() else None


def _drift_limit(folder: RunFolder) -> float | None:
    return (read_json(folder.config).get("evaluate") or {}).get("max_drift")


def summarize(folder: RunFolder) -> tuple[list[str], list[str]]:
    """Sentences on what the exported model (or else the latest) gained and cost, and warnings of collapse."""
    rows, step, limit = folder.read_metrics(), _exported_step(folder), _drift_limit(folder)
    facts, alarms = [], []

    def ends(name: str) -> tuple[Row, Row] | None:
        having = [row for row in rows if row.get(name) is not None and (step is None or row["step"] <= step)]
        return (having[0], having[-1]) if having else None

    if pair := ends("eval/reward"):
        before, after = pair
        facts.append(
            f"Reward on held-out seeds: {before['eval/reward']:.4f} before, {after['eval/reward']:.4f} after step "
            f"{after['step']} (gain {after['eval/reward_gain']:+.4f}, "
            f"standard error {after['eval/reward_gain_stderr']:.4f})."
        )
    if pair := ends("eval/drift"):
        facts.append(
            f"Drift from the starting model at step {pair[1]['step']}: KID {pair[1]['eval/drift']:.4g}, "
            f"with {pair[1]['eval/diversity']:.0%} of its diversity."
        )
    trends = {"validation/loss": "Validation loss"} | ({} if pair else {"eval/fid": "FID", "eval/kid_mean": "KID"})
    for name, label in (trends | ({} if ends("eval/reward") else {"reward/mean": "Reward in rollouts"})).items():
        if pair := ends(name):
            facts.append(f"{label}: {pair[0][name]:.4g} at first, {pair[1][name]:.4g} at step {pair[1]['step']}.")
    drifts = [row for row in rows if row.get("eval/drift") is not None]
    if drifts and drifts[-1]["eval/diversity"] < _COLLAPSED_DIVERSITY:
        alarms.append(
            f"The images are collapsing: at step {drifts[-1]['step']} only {drifts[-1]['eval/diversity']:.0%} of the "
            "starting model's diversity is left."
        )
    if over := next((row for row in drifts if limit and row["eval/drift"] > limit), None):
        kept = "" if step is None else f" The export is the model of step {step}."
        alarms.append(f"The drift passed its limit of {limit:g} at step {over['step']}.{kept}")
    return facts, alarms


def _run(folder: RunFolder) -> str:
    rows, (facts, alarms) = folder.read_metrics(), summarize(folder)
    parts = [f"<p>{rows[-1]['step']} updates in {rows[-1]['seconds']:.0f} s of training.</p>"] if rows else []
    parts += [f'<p class="alarm">{escape(text)}</p>' for text in alarms]
    parts += [f'<p class="summary">{escape(text)}</p>' for text in facts]
    sections = {
        "The same seeds, before and after": _pictures(folder),
        "Curves": _curves(rows, _drift_limit(folder), _exported_step(folder)),
        "Evaluation": _table(folder, [row for row in rows if any(name.startswith("eval/") for name in row)]),
        "Config": f"<pre>{escape(json.dumps(read_json(folder.config), indent=2, ensure_ascii=False))}</pre>",
    }
    return "".join([*parts, *(f"<h3>{title}</h3>{html}" for title, html in sections.items() if html)])


def _pictures(folder: RunFolder) -> str:
    previews, exported, figures = folder.previews(), _exported_step(folder), []
    steps = sorted(previews)
    for step in sorted({*steps[:1], *steps[len(steps) // 2 :][:1], *steps[-1:], *(x for x in steps if x == exported)}):
        with Image.open(previews[step]) as image:
            image.thumbnail((_PICTURE_WIDTH, 4 * _PICTURE_WIDTH))
            kind = "PNG" if image.width < 1200 else "JPEG"
            source = f"data:image/{kind.lower()};base64,{base64.b64encode(encode(image, kind, quality=90)).decode()}"
        title = f"Step {step}{' (exported)' * (step == exported)}"
        figures.append(f'<figure><figcaption>{title}</figcaption><img alt="{title}" src="{source}"></figure>')
    notes = folder.read_notes()
    if figures and notes.get("preview_has_real_images"):
        figures.append("<p><small>Each row of real images stands above the row drawn from their inputs.</small></p>")
    if figures and any(prompts := notes.get("preview_prompts", [])):
        figures.append(f"<p><small>Prompts, in order: {escape(' | '.join(prompts))}</small></p>")
    return "".join(figures)


def _curves(rows: list[Row], limit: float | None, exported: int | None) -> str:
    def points(x: str, y: str, step: int | None = None) -> list[tuple[float, float]]:
        chosen = (row for row in rows if step in (None, row["step"]))
        return [(row[x], row[y]) for row in chosen if row.get(x) is not None and row.get(y) is not None]

    def at_export(x: str, y: str) -> tuple[float, float] | None:
        return next(iter(points(x, y, exported)), None) if exported is not None and y.startswith("eval/") else None

    charts = []
    if trade := points("eval/drift", "eval/reward"):
        marked = at_export("eval/drift", "eval/reward")
        charts.append(chart("Held-out reward against drift", trade, "drift (KID from the start)", limit, marked=marked))
    names = dict.fromkeys(name for row in rows for name in row if not name.endswith(("std", "stderr", "gain")))
    first = ["eval/drift", "eval/diversity", "eval/reward", "reward/mean", "validation/loss", "loss"]
    drawn: list[list[tuple[float, float]]] = []
    for name in dict.fromkeys([*first, *names]):
        if name not in ("step", "seconds", "epoch") and (curve := points("step", name)) and curve not in drawn:
            drawn.append(curve)
            y_limit = limit if name == "eval/drift" else None
            charts.append(chart(name, curve, y_limit=y_limit, marked=at_export("step", name)))
    legend = "<p><small>A green ring marks the exported model, and a red line the drift limit.</small></p>" * bool(
        trade
    )
    return f'{legend}<div class="charts">{"".join(charts)}</div>' if charts else ""


def _table(folder: RunFolder, rows: list[Row]) -> str:
    if not rows:
        return ""
    names = list(dict.fromkeys(name for row in rows for name in row))
    head = "".join(f"<th>{escape(name.removeprefix('eval/'))}</th>" for name in names)
    cells = (
        ("" if row.get(name) is None else f"{row[name]:.{9 if name == 'step' else 4}g}" for name in names)
        for row in rows
    )
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in cells)
    method = "; ".join(
        f"{name.replace('_', ' ')}: {x}" for name, x in folder.read_notes().get("evaluation", {}).items()
    )
    return f'<div class="scroll"><table><tr>{head}</tr>{body}</table></div><p><small>{escape(method)}</small></p>'
