"""Finding the model in a run folder, a checkpoint or an export."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from diffusion_rl.config.loading import validate
from diffusion_rl.config.root import Config
from diffusion_rl.engine.checkpoints import INDEX, Checkpoint, Checkpoints
from diffusion_rl.errors import InputError
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.models.export import MANIFEST, has_pipeline, read_adapters, read_manifest
from diffusion_rl.models.origins import full_location
from diffusion_rl.run.build import DeltaSource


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
    for folder in reversed(RunFolder(path).stages() or [RunFolder(path)]):
        latest = latest_checkpoint(folder.path)
        if latest is None:
            continue
        was_named = latest.path == path
        if was_named or latest.best_step is None or not latest.config().exports_best:
            return latest
        return Checkpoint.open(Checkpoints(latest.path.parent).path(latest.best_step))
    raise InputError(f"{path} is not a run, checkpoint or export folder, or has no complete checkpoint yet")


def open_result(path: Path) -> Result:
    if not (path / MANIFEST).exists():
        checkpoint = result_checkpoint(path)
        return Result(checkpoint.config(), lambda _model: checkpoint.result())
    raw = read_manifest(path)["config"]
    if has_pipeline(path):
        raw["model"] |= {"pretrained": str(path), "revision": None}
        raw["unet"]["architecture"] = None
        raw["scheduler"] = {}
    elif raw["model"]["pretrained"]:
        raw["model"]["pretrained"] = full_location("model.pretrained", raw["model"]["pretrained"], path)
    data = raw["data"] or {}
    for name in ("source", "nouns", "activities"):  # from which `sample` takes its prompts
        if data.get(name):
            data[name] = full_location(f"data.{name}", data[name], path)
    return Result(validate(Config, raw, str(path / MANIFEST)), partial(read_adapters, path))
