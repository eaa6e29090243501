"""Finding the model in a run folder, a checkpoint or an export."""

from collections.abc import Container
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from diffusion_rl.config.base import locations
from diffusion_rl.config.loading import full_location, validate
from diffusion_rl.config.stage import Config
from diffusion_rl.errors import InputError
from diffusion_rl.models.weights.delta import DeltaSource
from diffusion_rl.runs.checkpoints import INDEX, Checkpoint, Checkpoints
from diffusion_rl.runs.export.files import MANIFEST, has_pipeline, read_adapters, read_manifest
from diffusion_rl.runs.folder import RunFolder


class Result(NamedTuple):
    """A trained model: the config that names its base, and the weight delta that goes on top."""

    config: Config
    delta: DeltaSource


def latest_checkpoint(path: Path) -> Checkpoint | None:
    """The checkpoint that `path` is, or the newest intact one of that run or `checkpoints` folder."""
    if (path / INDEX).exists() or path.name.startswith("step-"):
        return Checkpoint.open(path)
    return Checkpoints(path if path.name == "checkpoints" else RunFolder(path).checkpoints).latest()


def result_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint that a run exports: of its last stage that has one, the latest or the best."""
    latest = _latest_of_any_stage(path)
    was_named = latest.path == path
    if was_named or latest.best_step is None or not latest.config().exports_best:
        return latest
    return Checkpoint.open(Checkpoints(latest.path.parent).path(latest.best_step))


def chosen_checkpoint(path: Path, step: int | Literal["best"] | None) -> Checkpoint:
    """That step of the last stage that has a checkpoint, or else the one that the run exports."""
    if step is None:
        return result_checkpoint(path)
    latest = _latest_of_any_stage(path)
    if latest.path == path:
        raise InputError(f"--step has no effect, because {path} is one checkpoint; give the run's folder")
    checkpoints = Checkpoints(latest.path.parent)
    kept = f"{checkpoints.folder} holds these steps: {', '.join(map(str, checkpoints.steps()))}"
    number = latest.best_step if step == "best" else step
    if number is None:
        raise InputError(f"--step best: this run did not rank its checkpoints; {kept}")
    if number not in checkpoints.steps():
        raise InputError(f"--step {step}: step {number} was not kept; {kept}")
    return Checkpoint.open(checkpoints.path(number))


def _latest_of_any_stage(path: Path) -> Checkpoint:
    for folder in reversed(RunFolder(path).stages() or [RunFolder(path)]):
        if latest := latest_checkpoint(folder.path):
            return latest
    raise InputError(f"{path} is not a run, checkpoint or export folder, or has no complete checkpoint yet")


def open_result(path: Path) -> Result:
    if not (path / MANIFEST).exists():
        checkpoint = result_checkpoint(path)
        return Result(checkpoint.config(), lambda _model: checkpoint.result())
    return Result(exported_config(path, recorded_config(path)), partial(read_adapters, path))


def recorded_config(export: Path) -> dict[str, Any]:
    """The config that an export was trained with, with its paths in full where they are known."""
    raw = read_manifest(export)["config"]
    keys = {key for key, _ in locations(validate(Config, raw, str(export / MANIFEST)))}
    return with_full_locations(raw, keys, export)


def exported_config(export: Path, recorded: dict[str, Any]) -> Config:
    """The config that loads the export's model: a whole model is its own checkpoint."""
    raw = deepcopy(recorded)
    if has_pipeline(export):
        raw["model"] |= {"pretrained": str(export), "config": None, "revision": None, "variant": None}
        raw["model"] |= {"vae": None, "loras": []}  # which are part of it
        raw["unet"]["architecture"] = None
        raw["scheduler"] = {}
    return validate(Config, raw, str(export / MANIFEST))


def with_full_locations(node: Any, keys: Container[str], export: Path, key: str = "") -> Any:
    """An export's config, as JSON, with the full location at each of `keys`."""
    if isinstance(node, dict):
        prefix = f"{key}." if key else ""
        return {name: with_full_locations(value, keys, export, prefix + name) for name, value in node.items()}
    if isinstance(node, list):
        return [with_full_locations(item, keys, export, key) for item in node]
    return full_location(key, node, export) if key in keys and isinstance(node, str) else node
