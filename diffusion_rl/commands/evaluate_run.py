"""`diffusion-rl evaluate --run`: a run's result or an export, against its starting model or real pictures."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from diffusion_rl import plugins
from diffusion_rl.commands.evaluate_sets import real_set
from diffusion_rl.config.base import ELSEWHERE, EXPORT_MANIFEST, locations
from diffusion_rl.config.loading import validate
from diffusion_rl.config.parsing import apply_override
from diffusion_rl.config.rewards import RewardConfig
from diffusion_rl.config.sections import EvaluateConfig
from diffusion_rl.config.stage import Config, Stage
from diffusion_rl.config.trainers import RewardedSettings
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.best import NORMALIZED_SUM
from diffusion_rl.evaluation.evaluator import Evaluator
from diffusion_rl.evaluation.scores import ImageSet, reward_scores
from diffusion_rl.evaluation.sets import ImageSource, is_statistics
from diffusion_rl.io.files import atomic
from diffusion_rl.models.loading import check_base
from diffusion_rl.models.weights.delta import DeltaSource
from diffusion_rl.parallel.strategy import Parallel
from diffusion_rl.redaction import remember_secrets
from diffusion_rl.runs.export.files import has_pipeline, read_adapters, read_manifest
from diffusion_rl.runs.folder import RunFolder, recorded_plugin_folders
from diffusion_rl.runs.inputs import check_unredacted
from diffusion_rl.runs.report.pages import report
from diffusion_rl.runs.results import exported_config, is_export, recorded_config, result_checkpoint
from diffusion_rl.trainers.base import find_trainer
from diffusion_rl.training.build import (
    PreparedTrainer,
    base_model,
    check_commands,
    prepare_trainer,
    without_rewards,
)
from diffusion_rl.training.environment import launched


@dataclass(frozen=True)
class EvaluationRequest:
    path: Path
    real: str | None
    options: dict[str, Any]
    """Keys of the `evaluate` section, over the run's own."""
    overrides: Sequence[str]
    """KEY.PATH=VALUE for the saved config, to put back what was not saved or has moved."""
    allow_pipe: bool


class _Opened(NamedTuple):
    prepared: PreparedTrainer
    evaluator: Evaluator
    real: ImageSet | None
    """The pictures of `--real`, or else the held-out ones of a supervised run."""


def evaluate_run(request: EvaluationRequest) -> dict[str, Any]:
    """The scores, how they were made, and a `summary` of them in a sentence."""
    with launched() as parallel, plugins.searching(recorded_plugin_folders(request.path)):
        evaluate = _evaluate_export if is_export(request.path) else _evaluate_checkpoint
        scores = evaluate(request, parallel)
        if parallel.processes.is_main:
            _add_to_report(RunFolder(request.path), scores)
    return scores


def _add_to_report(run: RunFolder, scores: dict[str, Any]) -> None:
    """A run that is going on, or that may only be read, is left alone."""
    if run.is_a_run and run.notes in run.ledger.owned() and not run.is_locked():
        figures = {name: value for name, value in scores.items() if isinstance(value, float) and math.isfinite(value)}
        notes = run.read_notes() | {"evaluated": figures | {"summary": scores["summary"]}}
        with suppress(OSError, InputError):
            with atomic(run.notes) as partial:
                partial.write_text(json.dumps(notes, indent=2) + "\n")
            report([run.path])


def _change(difference: float, stderr: float) -> str:
    if not math.isfinite(difference + stderr):
        return "could not be measured"
    change = ("higher" if difference > 0 else "lower") if abs(difference) > 2 * stderr else "not clearly different"
    return f"is {change} ({difference:+.3g} ± {stderr:.2g})"


def _summary(scores: dict[str, Any], start_name: str) -> str:
    findings = []
    gains = {name: gain for name, gain in scores.items() if name.startswith("reward_gain/")}
    total = next((name for name in (f"reward_gain/{NORMALIZED_SUM}", "reward_gain") if name in scores), None)
    for name, gain in ({total: scores[total]} if total else gains).items():
        stderr = scores[name.replace("reward_gain", "reward_gain_stderr")]
        findings.append(f"{name.partition('/')[2] or 'the reward'} {_change(gain, stderr)}")
    if "start_against_real/kid_mean" in scores:  # FID has no error, so no change is claimed for it
        before, after = (scores[f"{side}_against_real/kid_mean"] for side in ("start", "result"))
        stderr = math.hypot(*(scores[f"{side}_against_real/kid_std"] for side in ("start", "result")))
        findings.append(f"the KID from real pictures {_change(after - before, stderr)}")
    if "drift" not in scores:
        return "There is no starting model here to compare with."
    findings.append(f"the pictures have drifted by {scores['drift']:.2f}, where a new seed is 1")
    return f"Against {start_name}, {', and '.join(findings)}."


def labelled_rows(scores: dict[str, Any]) -> dict[str, str]:
    """The main figures for a person to read."""

    def figure(name: str, error: str = "") -> str:
        if not math.isfinite(scores[name]):
            return "not measured"
        return f"{scores[name]:.4g}" + (f" ± {scores[error]:.2g}" if math.isfinite(scores.get(error, math.nan)) else "")

    rows = {"Pictures drawn": f"{scores['fake_samples']}, in {scores['sampler']}"}
    for name in (name for name in scores if name.partition("/")[0] == "reward"):
        start = f"{figure(f'start/{name}')} before, and " if f"start/{name}" in scores else ""
        rows[name.replace("reward", "Reward", 1).replace("/", " ", 1)] = start + figure(name) + (start and " after")
    comparisons = {"start_against_real/": "the start and real pictures", "result_against_real/": "it and real pictures"}
    if scores["against"] != "real images":
        comparisons[""] = "it and the start"
    for prefix, between in comparisons.items():
        for metric, label in (("fid", "FID"), ("kid_mean", "KID"), ("lpips", "LPIPS")):
            if prefix + metric in scores:
                error = f"{prefix}kid_std" if label == "KID" else ""
                rows[f"{label} between {between}" + ("" if prefix else f" ({metric})")] = figure(prefix + metric, error)
    others = {"drift": "Drift (a new seed is 1)", "variety": "Variety (the start's is 1)", "is_mean": "Inception Score"}
    rows |= {label: figure(name) for name, label in others.items() if name in scores}
    return rows | {name.capitalize(): scores[name] for name in ("extractor", "note") if name in scores}


def _evaluate_checkpoint(request: EvaluationRequest, parallel: Parallel) -> dict[str, Any]:
    checkpoint = result_checkpoint(request.path)
    config = validate(Config, _overridden(checkpoint.index["config"], request.overrides), str(checkpoint.path))
    opened = _open(config, lambda _model: checkpoint.start(), request, parallel)
    check_base(checkpoint.fingerprints, opened.prepared.model, str(checkpoint.path))
    is_whole_run = bool(RunFolder(request.path).stages())
    opened.evaluator.set_reference(base_model(config, parallel) if is_whole_run else None)
    trained = checkpoint.trained_weights().result
    with torch.no_grad():
        for name, parameter in opened.prepared.parameters.items():
            parameter.copy_(trained[name])
    start_name = "the base model" if is_whole_run else "the starting model"
    return {"checkpoint": str(checkpoint.path), **_scores(opened, request, start_name)}


def _evaluate_export(request: EvaluationRequest, parallel: Parallel) -> dict[str, Any]:
    """An export does not hold the weights that its stage started with, so its base model stands in for them."""
    export = request.path
    recorded = _overridden(recorded_config(export), request.overrides)
    base = recorded["model"]["pretrained"]
    has_base = bool(base) and not (has_pipeline(export) and base.startswith(ELSEWHERE))
    opened = _open(exported_config(export, recorded), partial(read_adapters, export), request, parallel, has_base)
    check_base(read_manifest(export).get("fingerprints", {}), opened.prepared.model, str(export))
    if has_base:
        opened.evaluator.set_reference(base_model(validate(Config, recorded, str(export / EXPORT_MANIFEST)), parallel))
    return {"export": str(export), **_scores(opened, request, "the base model")}


def _overridden(saved: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    raw = deepcopy(saved)
    for assignment in overrides:
        apply_override(raw, assignment)
    return raw


def _open(
    config: Config, delta: DeltaSource, request: EvaluationRequest, parallel: Parallel, has_start: bool = True
) -> _Opened:
    remember_secrets(config.model_dump(mode="json"))
    (stage,) = config.resolved_stages()
    settings, scores_training_rewards = requested(stage, request.options)
    stage = stage.model_copy(update={"evaluate": settings, "watch": False})
    trainer_in_use = stage.trainer_settings if scores_training_rewards else without_rewards(stage.trainer_settings)
    _check_is_complete(stage.model_copy(update={"trainer": trainer_in_use}))
    check_commands(stage, request.allow_pipe)
    source = _real_source(request, settings)

    prepared = prepare_trainer(stage, delta, parallel, is_new_run=False, loads_rewards=scores_training_rewards)
    trainer = prepared.trainer
    if not has_start:
        has_real_images = bool(request.real) or next(trainer.held_out(2)).images is not None
        stage = stage.model_copy(update={"evaluate": _without_a_start(settings, request, has_real_images)})
    rewards = trainer.rewards if scores_training_rewards else None
    evaluator = Evaluator(stage, prepared.model, trainer.held_out, rewards, parallel.processes, against_start=True)

    real = None
    if request.real:
        real = real_set(request.real, source, evaluator.measurer, parallel.processes)
    elif evaluator.has_real_images and evaluator.measurer.extractor:
        real = evaluator.real_images()
    return _Opened(prepared, evaluator, real)


def _check_is_complete(stage: Stage) -> None:
    """Refuse a saved config that lacks a secret or a path that the evaluation needs."""
    check_unredacted(stage, "train", "load")
    for key, location in locations(stage):
        if location.startswith(ELSEWHERE) and key.startswith(("data.", "trainer.", "evaluate.")):
            flag = "--features" if key == "evaluate.features" else "--set"
            raise InputError(
                f"{key} is a local path named {Path(location).name}, whose place the export does not record; "
                f"give it with {flag}"
            )


def _real_source(request: EvaluationRequest, settings: EvaluateConfig) -> ImageSource | None:
    """Opened before the model is loaded, so that a mistake in it is found at once."""
    if not request.real:
        return None
    if "lpips" in settings.metrics:
        raise InputError("lpips needs pairs, and the images of --run are not paired with those of --real")
    if not {"fid", "kid"} & set(settings.metrics):
        raise InputError("--real has no effect without fid or kid among the metrics")
    return None if is_statistics(request.real) else ImageSource(request.real, False, request.allow_pipe)


def _without_a_start(settings: EvaluateConfig, request: EvaluationRequest, has_real_images: bool) -> EvaluateConfig:
    """With nothing to compare with, the default is the rewards alone."""
    impossible = {"lpips"} if has_real_images else {"lpips", "fid", "kid"}
    if not impossible & set(settings.metrics):
        return settings
    if request.options.keys() & {"metrics", "features"}:
        raise InputError(
            "this export has no base model here to compare with; give it with --set model.pretrained=PATH, "
            "evaluate the run's folder, or give --real for fid and kid"
        )
    return settings.model_copy(update={"metrics": []})


def _scores(opened: _Opened, request: EvaluationRequest, start_name: str) -> dict[str, Any]:
    """Draw from the trained model. The evaluator's reference holds the start's images, if there is a start."""
    evaluator, real = opened.evaluator, opened.real
    measurer = evaluator.measurer
    start = evaluator.reference
    result = evaluator.drawn_images()

    scores = reward_scores(result, start)
    scores |= {f"start/{name}": mean for name, mean in start.means("reward").items()}
    against, reference = "nothing", ImageSet()
    if start:
        scores |= evaluator.drift_and_variety() | measurer.compare(start, result, same_seeds=True)
        against, reference = f"{start_name}, on the same seeds", start
    if real is not None:
        against_real = measurer.compare(real, result)
        if start:
            scores |= _distances("start_against_real/", measurer.compare(real, start))
        scores |= _distances("result_against_real/", against_real)
        if request.real or not start:
            scores |= against_real
            against, reference = "real images", real
    elif not start:
        scores |= measurer.compare(result, result)  # only the Inception Score is left, which needs one set
    return (
        scores
        | evaluator.method()
        | measurer.method(reference, result)
        | {"against": against, "summary": _summary(scores, start_name)}
    )


def _distances(prefix: str, scores: dict[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in scores.items() if name.startswith(("fid", "kid"))}


class Requested(NamedTuple):
    settings: EvaluateConfig
    scores_training_rewards: bool
    """Whether the trainer loads its rewards, whose weighted sum is then scored too."""


def requested(stage: Stage, options: dict[str, Any]) -> Requested:
    """`options` are keys of the `evaluate` section. If they name metrics or rewards, no other reward is scored."""
    saved = _inherited(stage.evaluate, options)
    sampler = saved.get("sample", {}) | options.get("sample", {})
    raw = saved | options | {"sample": sampler}
    if not options.keys() & {"metrics", "rewards"}:
        return Requested(validate(EvaluateConfig, raw, "evaluate"), scores_training_rewards=True)

    trainer = find_trainer(stage.trainer_settings).settings
    trained = trainer.rewards if isinstance(trainer, RewardedSettings) else []
    own = [*trained, *(stage.evaluate.rewards if stage.evaluate else [])]
    asked = [_own_or_new(entry, own) for entry in options.get("rewards", [])]
    asks_for_all_trained = bool(trained) and all(reward in asked for reward in trained)
    if asks_for_all_trained:
        asked = [reward for reward in asked if reward not in trained]
    return Requested(validate(EvaluateConfig, raw | {"rewards": asked}, "evaluate"), asks_for_all_trained)


def _inherited(own: EvaluateConfig | None, options: dict[str, Any]) -> dict[str, Any]:
    names = {"samples", "sample", "prompts", "rewards"}
    needs_features = {"fid", "kid", "is"} & set(options.get("metrics", ["fid"]))
    if needs_features and "features" not in options:
        names |= {"features", "inception_layer"}
    return own.model_dump(mode="json", include=names) if own else {}


def _own_or_new(entry: dict[str, Any], own: list[RewardConfig]) -> Any:
    """A bare name means the run's own reward of that name or type, with its settings."""
    named = [reward for reward in own if entry == {"type": reward.label}]
    typed = [reward for reward in own if entry == {"type": reward.type} and reward.name is None]
    return next(iter(named + typed), entry)
