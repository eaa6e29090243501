"""Where a run goes on from: which folder, which stage and which checkpoint."""

import logging
from dataclasses import dataclass
from pathlib import Path

from diffusion_rl.config.changes import check_resumable, keep_evaluation_sampler
from diffusion_rl.config.loading import validate
from diffusion_rl.config.root import Config
from diffusion_rl.config.stage import Stage
from diffusion_rl.engine.checkpoints import Checkpoint, Checkpoints
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import cache_folder
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.models.export import MANIFEST, has_pipeline, read_manifest
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import Weights
from diffusion_rl.run.build import DeltaSource
from diffusion_rl.run.results import latest_checkpoint, open_result
from diffusion_rl.trainers.loading import find_trainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RemainingWork:
    stages: list[Stage]
    checkpoint: Checkpoint | None
    """From which the first of them goes on."""
    handed_on: DeltaSource | None
    """What it starts from if it has no checkpoint."""


def remaining_work(config: Config, resume: bool, overwrite: bool) -> RemainingWork:
    stages = config.resolved_stages()
    earlier = _earlier_run(config, resume, overwrite)
    if earlier is None:
        return RemainingWork(stages, None, _loaded_delta(config))

    checkpoints = [latest_checkpoint(earlier / stage.name) for stage in stages]
    stages = [_resumed(stage, checkpoint) for stage, checkpoint in zip(stages, checkpoints, strict=True)]
    first = _first_unfinished(stages, checkpoints)
    if checkpoints[first] is None:
        log.info("%s has no complete checkpoint yet, so it starts afresh", earlier / stages[first].name)
    handed_on = open_result(earlier / stages[first - 1].name).delta if first > 0 else _loaded_delta(config)
    return RemainingWork(stages[first:], checkpoints[first], handed_on)


def _earlier_run(config: Config, resume: bool, overwrite: bool) -> Path | None:
    """The folder to resume from, if any. Refuses to start on top of a run unless told to."""
    own = Path(config.output_dir)
    stages = config.resolved_stages()
    occupied = [path for part in (config, *stages) for path in RunFolder(part.output_dir).contents()]
    earlier = own if resume else None
    if config.load and config.load.resume and not (resume and occupied):
        earlier = _load_path(config)
        if not earlier.exists() and earlier.resolve() != own.resolve():
            raise InputError(f"load.path: {earlier} does not exist")
    in_place = earlier is not None and earlier.resolve().is_relative_to(own.resolve())
    if overwrite and in_place:
        raise InputError("--overwrite would delete the run that is being resumed")
    for needed in filter(None, (stage.model.pretrained for stage in stages)):
        if any(Path(needed).resolve().is_relative_to(path.resolve()) for path in occupied):
            raise InputError(f"model.pretrained is inside output_dir, where this run would replace it: {needed}")
    if occupied and not (overwrite or in_place):
        raise InputError(
            f"output_dir: {own} already holds a run ({occupied[0].name}); continue it with --resume, replace it "
            "with --overwrite, or choose another folder"
        )
    if earlier:
        _check_same_stages(config, RunFolder(earlier))
    return earlier


def _check_same_stages(config: Config, earlier: RunFolder) -> None:
    """Stages may be added or left out at the end, and no other way."""
    if config.stages and earlier.path.resolve() != Path(config.output_dir).resolve():
        raise InputError("load.path: a run with stages is resumed in its own output_dir")
    if not earlier.config.exists():
        return
    before = [folder.path.name for folder in earlier.stages()]
    now = [stage.name for stage in config.stages]
    shared = min(len(before), len(now))
    if bool(before) != bool(now) or before[:shared] != now[:shared]:
        raise InputError(f"cannot resume {earlier.path} with changed stages: they were {before}, and are now {now}")


def _resumed(stage: Stage, checkpoint: Checkpoint | None) -> Stage:
    if checkpoint is None:
        return stage
    saved = checkpoint.config()
    stage = keep_evaluation_sampler(stage, saved)
    check_resumable(saved, stage, find_trainer(stage.trainer_settings).settings, str(checkpoint.path))
    return stage


def _first_unfinished(stages: list[Stage], checkpoints: list[Checkpoint | None]) -> int:
    """The last stage is always opened again."""
    for index, stage in enumerate(stages[:-1]):
        if checkpoints[index] and _has_exported(stage):
            log.info("stage %s is finished", stage.name)
            continue
        for later in stages[index + 1 :]:
            if Checkpoints(RunFolder(later.output_dir).checkpoints).steps():
                raise InputError(
                    f"stage {stage.name} would train again, but stage {later.name} has started from its old "
                    f"result; restore its length, or move {later.output_dir} away"
                )
        return index
    return len(stages) - 1


def _has_exported(stage: Stage) -> bool:
    """Whether the stage has an export, made at its present length."""
    export = RunFolder(stage.output_dir).export
    if not (export / MANIFEST).exists():
        return False
    saved = validate(Config, read_manifest(export)["config"], str(export)).train
    return saved.max_steps == stage.train.max_steps and saved.epochs == stage.train.epochs


def _load_path(config: Config) -> Path:
    assert config.load
    if config.load.source == "wandb":
        from diffusion_rl.tracking.wandb import download_run  # slow to import

        return download_run(config.load.path or "", cache_folder() / "wandb")
    return Path(config.load.path or config.output_dir)


def _loaded_delta(config: Config) -> DeltaSource | None:
    """What `load` gives without `resume`. It is opened only if the run does start from it."""
    if not config.load or config.load.resume:
        return None

    def delta(model: DiffusionModel) -> Weights:
        path = _load_path(config)
        if has_pipeline(path):
            raise InputError(f"load.path: {path} is a whole model; name it in model.pretrained instead")
        result = open_result(path)
        own = config.resolved_stages()[0]
        if result.config.model.pretrained != own.model.pretrained or result.config.scheduler != own.scheduler:
            log.warning("%s was trained with another model.pretrained or scheduler than this config has", path)
        return result.delta(model)

    return delta
