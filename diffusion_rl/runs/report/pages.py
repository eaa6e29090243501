"""The report: one HTML file that compares some runs, made from their folders alone.

A run's own report is the comparison of that one run, or of each of its stages in turn.
"""

import base64
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from diffusion_rl.config.public import publishable
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.best import Row, gain_of, judge
from diffusion_rl.io.files import atomic
from diffusion_rl.io.images import encode
from diffusion_rl.runs.answers import Answer, answers, answers_of_stage, comparison, reward_gains
from diffusion_rl.runs.checkpoints import Checkpoints
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.history import History, drift_of
from diffusion_rl.runs.layout import is_page
from diffusion_rl.runs.previews import Sample, read_samples, read_whole
from diffusion_rl.runs.report.charts import Chart, charts
from diffusion_rl.trees import dotted, leaves, without_nulls

_COLORS = ("#2563c9", "#d9730d", "#15803d", "#9333b8", "#0e8f9e", "#8a5a2b", "#d6338a", "#566070")
_MAX_PICTURE_SIDE = 512
_MAX_PNG_SIDE = 256  # larger pictures are stored as JPEG
_MOST_PREVIEWED_STEPS = 6
_LONGEST_VALUE = 300
# Keys of a reward that change none of its scores.
_NOT_OF_THE_SCORE = {"name", "weight", "offload", "timeout", "retries"}

_COMPARISON = Path("comparison.html")


class Strip(NamedTuple):
    """One row of pictures."""

    title: str
    remark: str
    samples: list[Sample]


@dataclass(frozen=True)
class Part:
    """What the template shows of the runs that are compared, by name."""

    title: str
    runs: dict[str, History]
    caveats: list[str]
    strips: list[Strip]
    scored: list[Strip]
    charts: list[Chart]
    differences: dict[str, list[str]]


def report(runs: Sequence[Path], output: Path | None = None) -> Path:
    """Write the page and return its path. It may replace an earlier page, and no other file."""
    folders = [RunFolder(run) for run in runs]
    page = _comparison_page(folders) if len(folders) > 1 else _run_page(folders[0])
    output = output or (_COMPARISON if len(folders) > 1 else folders[0].report)
    try:
        if output.exists() and not (is_page(output) or output in folders[0].ledger.owned() & {folders[0].report}):
            raise InputError(f"{output} is not a report, so it is not replaced; choose another --output")
        _write(page, output)
    except OSError as error:
        raise InputError(f"{output}: cannot write this file: {error.strerror}") from None
    return output


def write_report(folder: RunFolder) -> Path:
    """Rewrite the report of a run that is going on, and so owns that name."""
    _write(_run_page(folder), folder.report)
    return folder.report


def _write(page: str, path: Path) -> None:
    with atomic(path, durable=False) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")


def _run_page(folder: RunFolder) -> str:
    stages = [History(stage) for stage in started_stages(folder)]
    name = folder.path.resolve().name
    if not folder.stages():
        return _render(name, answers(stages), [_part("", {name: stages[0]})], folder)
    sections = [_part(f"Stage {stage.folder.path.name}", {stage.folder.path.name: stage}) for stage in stages]
    return _render(name, answers(stages), sections, folder)


def _comparison_page(folders: Sequence[RunFolder]) -> str:
    runs = {}
    for name, folder in zip(_names([folder.path for folder in folders]), folders, strict=True):
        stages = started_stages(folder)
        if not stages:
            raise InputError(f"no stage of {folder.path} has started")
        runs[f"{name}/{stages[-1].path.name}" if folder.stages() else name] = History(stages[-1])
    return _render("Comparison of " + ", ".join(runs), comparison(runs), [_part("", runs)])


def _render(name: str, opening: list[Answer], sections: list[Part], run: RunFolder | None = None) -> str:
    whole_run = []
    if run and run.stages() and (after := read_samples(run.comparison)):
        whole_run = [Strip("Before", "", read_samples(run.comparison, "before")), Strip("After", "", after)]
        if sources := read_samples(run.comparison, "source"):
            whole_run.insert(0, Strip("Source", "", sources))
    evaluation = run.read_notes().get("evaluated") if run else None
    template = _environment().get_template("report.html.jinja")
    is_running = any(own.folder.status() == "running" for section in sections for own in section.runs.values())
    parts = {"opening": opening, "sections": sections, "whole_run": whole_run, "whole_evaluation": evaluation}
    return template.render(name=name, is_running=is_running, **parts)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(colors=_COLORS, gain_of=gain_of, reward_gains=reward_gains, drift_of=drift_of)
    environment.globals.update(answers_of_stage=answers_of_stage)
    environment.filters.update(data_url=_data_url, published=_published, evaluations=_evaluations)
    return environment


def _data_url(image: Image.Image) -> str:
    shown = image.copy()
    shown.thumbnail((8 * _MAX_PICTURE_SIDE, _MAX_PICTURE_SIDE))
    kind = "png" if shown.height <= _MAX_PNG_SIDE else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(encode(shown, kind, quality=90)).decode()}"


def _published(config: dict[str, Any]) -> str:
    return json.dumps(without_nulls(publishable(config)), indent=2, ensure_ascii=False)


def _evaluations(run: History) -> tuple[list[str], list[Row]]:
    """The columns and the rows of the table of evaluations."""
    rows = [row for row in run.looks.values() if any(name.startswith("eval/") for name in row)]
    return list(dict.fromkeys(name for row in rows for name in row if name.startswith("eval/"))), rows


def started_stages(folder: RunFolder) -> list[RunFolder]:
    """The folders that hold a run's metrics: those of its stages, or else its own."""
    if not folder.config.is_file() or folder.config not in folder.ledger.owned():
        raise InputError(f"{folder.path} is not a run folder: it has no config.json that a run wrote")
    return [run for run in folder.stages() or [folder] if run.config.is_file()]


def _names(paths: list[Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    parts = [path.resolve().parts for path in paths]
    for length in range(1, max(map(len, parts)) + 1):
        names = [Path(*own[-length:]).as_posix() for own in parts]
        if len(set(names)) == len(names):
            return names
    raise InputError("a run is named twice")


def _part(title: str, runs: dict[str, History]) -> Part:
    histories = list(runs.values())
    strips = _strips_over_time(histories[0]) if len(runs) == 1 else _strips_by_run(runs)
    samples = read_samples(histories[0].folder.scored) if len(runs) == 1 else []
    half = math.ceil(len(samples) / 2)
    scored = [Strip("Highest", "", samples[:half]), Strip("Lowest", "", samples[half:])] if half < len(samples) else []
    return Part(title, runs, _caveats(runs), strips, scored, charts(histories), _differences(histories))


def _previews(run: History) -> dict[int, list[Sample]]:
    """The first and the last intact previews, some between them, and that of the exported step."""
    paths = run.folder.previews()
    steps = sorted(paths)
    stride = max(1, math.ceil((len(steps) - 1) / (_MOST_PREVIEWED_STEPS - 1)))
    kept = Checkpoints(run.folder.checkpoints).steps()
    between = kept if _MOST_PREVIEWED_STEPS - 1 <= len(kept) <= 2 * _MOST_PREVIEWED_STEPS else steps[::stride]
    chosen = {*steps[:1], *between, *steps[-1:], run.exported_step}.intersection(steps)
    previews = {step: read_samples(paths[step]) or read_whole(paths[step]) for step in steps if step in chosen}
    return {step: samples for step, samples in previews.items() if samples}


def _strips_over_time(run: History) -> list[Strip]:
    previews = _previews(run)
    kept = Checkpoints(run.folder.checkpoints).steps()
    first = run.folder.preview(min(previews, default=0))
    given = [Strip("Source", "", read_samples(first, "source")), Strip("Real", "", read_samples(first, "real"))]
    strips = [strip for strip in given if strip.samples]
    verdicts = judge(run.rows)
    for step, samples in previews.items():
        fault = verdicts[step].fault if step in verdicts else None
        remark = fault or ("can be exported" if step in kept and step > 0 else "")
        strips.append(Strip(f"Step {step}", "exported" if step == run.exported_step else remark, samples))
    return strips


def _strips_by_run(runs: dict[str, History]) -> list[Strip]:
    """The starting pictures, once for the runs that share them, and then each run's exported or latest ones."""
    starts: dict[bytes, Strip] = {}
    results = []
    for name, run in runs.items():
        previews = _previews(run)
        if start := previews.get(0):
            pixels = b"".join(sample.image.tobytes() for sample in start)
            title = f"{starts[pixels].title}, {name}" if pixels in starts else f"The start of {name}"
            starts[pixels] = Strip(title, "", start)
        step = run.exported_step if run.exported_step in previews else max(previews, default=None)
        if step is not None:
            results.append(
                Strip(f"{name}: step {step}", "exported" if step == run.exported_step else "", previews[step])
            )
    strips = [*starts.values(), *results]
    shared = min((len(strip.samples) for strip in strips), default=0)
    return [strip._replace(samples=strip.samples[:shared]) for strip in strips]


def _caveats(runs: dict[str, History]) -> list[str]:
    """What makes these runs hard to compare."""
    shown = [run for run in runs.values() if run.folder.previews()]
    caveats = [f"{name} has no previews." for name, run in runs.items() if shown and run not in shown]
    scorings = [_scoring(run) for run in runs.values()]
    for reward in dict.fromkeys(name for scoring in scorings for name in scoring):
        if _differ([scoring[reward] for scoring in scorings if reward in scoring]):
            caveats.append(f"These runs have different rewards called {reward}, which may not be on one scale.")
    if _differ([run.config.get("seed") for run in shown]):
        caveats.append("The seeds differ, so pictures in one column did not start from the same noise.")
    columns = zip(*(run.notes.get("preview_prompts") or [] for run in shown), strict=False)
    if any(_differ(list(column)) for column in columns):
        caveats.append("The prompts differ, so pictures in one column may not be of the same prompt.")
    return caveats


def _scoring(run: History) -> dict[str, dict[str, Any]]:
    rewards = zip(run.reward_names(), run.setting("trainer", "rewards") or [], strict=False)
    return {name: {key: own[key] for key in own.keys() - _NOT_OF_THE_SCORE} for name, own in rewards}


def _differ(values: list[Any]) -> bool:
    return any(value != values[0] for value in values)


def _differences(runs: list[History]) -> dict[str, list[str]]:
    """Each run's value, as JSON, of the keys on which the runs disagree. Null is the same as an absent key."""
    configs = [dict(leaves(run.config)) for run in runs]
    shown = [dict(leaves(publishable(run.config))) for run in runs]
    differences = {}
    for path in dict.fromkeys(path for config in configs for path in config):
        if path != ("output_dir",) and _differ([config.get(path) for config in configs]):
            differences[dotted(path)] = [_as_text(config.get(path)) for config in shown]
    return differences


def _as_text(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "…"
