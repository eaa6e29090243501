"""Finding the model in a run folder, a checkpoint or an export."""

from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from diffusion_rl import redaction
from diffusion_rl.config.base import EXPORT_MANIFEST
from diffusion_rl.config.loading import validate
from diffusion_rl.config.public import restored
from diffusion_rl.config.stage import Config
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.best import Row, choose_best, choose_export, with_kid_limit
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import DeltaSource, Weights, blend, named_weights
from diffusion_rl.runs import legacy
from diffusion_rl.runs.checkpoints import INDEX, Checkpoint, Checkpoints
from diffusion_rl.runs.export.files import has_pipeline, read_adapters, read_manifest
from diffusion_rl.runs.folder import RunFolder

log = redaction.logger(__name__)


class Result(NamedTuple):
    """A trained model: the config that names its base, and the weight delta that goes on top."""

    config: Config
    delta: DeltaSource
    fingerprints: dict[str, str]


def latest_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint that `path` is, or the newest intact one of that run or `checkpoints` folder."""
    if (path / INDEX).exists() or path.name.startswith("step-"):
        return Checkpoint.open(path)
    return Checkpoints(path if path.name == "checkpoints" else RunFolder(path).checkpoints).latest()


def result_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint to look at or to start from: the one that the run exports, or else its latest."""
    latest = _latest_of_any_stage(path)
    step = None if latest.path == path else _exported_step(latest)
    if step is None or step == latest.step:
        return latest
    log.info("%s: using step %d, which is the one that the run exports", path, step)
    return Checkpoint.open(Checkpoints(latest.path.parent).path(step))


def _judged_rows(checkpoint: Checkpoint) -> list[Row]:
    """The metrics of the run around a checkpoint."""
    return with_kid_limit(RunFolder(checkpoint.path.parents[1]).read_metrics(), checkpoint.config().max_kid)


def _exported_step(latest: Checkpoint) -> int | None:
    config, rows = latest.config(), _judged_rows(latest)
    if not rows:  # the checkpoints were moved without them
        return latest.best_step if config.exports_best else latest.step
    return choose_export(rows, _exportable_steps(latest), config)


def _exportable_steps(latest: Checkpoint) -> list[int]:
    """A checkpoint that was saved as a run broke off may be over the drift budget."""
    indices = Checkpoints(latest.path.parent).indices()
    intact = {step: index for step, index in indices.items() if index and step <= latest.step}
    has_budget = bool(latest.config().drift_budget)
    return [step for step, index in intact.items() if index["state"]["progress"]["assessed"] or not has_budget]


def chosen_checkpoint(path: Path, step: int | Literal["best"] | None) -> Checkpoint:
    """That step of the last stage that has a checkpoint, or else the one that the run exports."""
    latest = _latest_of_any_stage(path)
    if latest.path == path:
        if step is not None:
            raise InputError(f"--step has no effect, because {path} is one checkpoint; give the run's folder")
        return latest
    checkpoints = Checkpoints(latest.path.parent)
    kept = f"{checkpoints.folder} holds these steps: {', '.join(map(str, checkpoints.steps()))}"
    if step is None or step == "best":
        number = _exported_step(latest) if step is None else _best_step(latest)
        if number is None and step == "best":
            raise InputError(f"--step best: this run did not rank its checkpoints; {kept}")
        if not number:
            raise InputError(
                f"{path}: no kept step was found to be both sound and better than the start. Look at the report, and "
                f"name a step with --step; {kept}"
            )
        step = number
    if step not in checkpoints.steps():
        raise InputError(f"--step {step}: step {step} was not kept; {kept}")
    return Checkpoint.open(checkpoints.path(step))


def _best_step(latest: Checkpoint) -> int | None:
    rows = _judged_rows(latest)
    return choose_best(rows, _exportable_steps(latest)) if rows else latest.best_step


def _latest_of_any_stage(path: Path) -> Checkpoint:
    for folder in reversed(RunFolder(path).stages() or [RunFolder(path)]):
        if latest := latest_checkpoint(folder.path):
            return latest
    raise InputError(f"{path} is not a run, checkpoint or export folder, or has no complete checkpoint yet")


def delta_at(checkpoint: Checkpoint, scale: float, model: DiffusionModel) -> Weights:
    """The weight delta of a checkpoint's result, where a `scale` of 0 is its start and 1 is as it was trained."""
    start = checkpoint.start()
    return start | blend(named_weights(model), start, checkpoint.trained_weights().result, scale)


def is_export(path: Path) -> bool:
    """A run's folder is that run, even if an export was once written into it."""
    return (path / EXPORT_MANIFEST).exists() and not RunFolder(path).is_a_run


def open_result(path: Path) -> Result:
    if not is_export(path):
        checkpoint = result_checkpoint(path)
        return Result(checkpoint.config(), lambda _model: checkpoint.result(), checkpoint.fingerprints)
    config = exported_config(path, recorded_config(path))
    return Result(config, partial(read_adapters, path), read_manifest(path).get("fingerprints", {}))


def recorded_config(export: Path) -> dict[str, Any]:
    """The config that an export was trained with, with its private parts where they are known."""
    recorded = read_manifest(export)["config"]
    legacy.upgrade_config(recorded)
    return restored(recorded, export)


def exported_config(export: Path, recorded: dict[str, Any]) -> Config:
    """The config that loads the export's model: a whole model is its own checkpoint."""
    raw = deepcopy(recorded)
    if has_pipeline(export):
        raw["model"] |= {"pretrained": str(export), "config": None, "revision": None, "variant": None}
        raw["model"] |= {"vae": None, "loras": []}  # which are part of it
        raw["unet"]["architecture"] = None
        raw["scheduler"] = {}
    return validate(Config, raw, str(export / EXPORT_MANIFEST))
