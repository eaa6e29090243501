"""Where a run goes on from, and which settings may differ when it does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from diffusion_rl import redaction
from diffusion_rl.config.base import EXPORT_MANIFEST
from diffusion_rl.config.loading import validate
from diffusion_rl.config.stage import Config, RunConfig, Stage
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import cache_folder
from diffusion_rl.models.loading import fitted_to_model
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import DeltaSource, Weights, describe_lora, lora_factors
from diffusion_rl.models.weights.files import lora_files, read_lora
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.runs.changes import check_resumable
from diffusion_rl.runs.checkpoints import INDEX, Checkpoint, Checkpoints
from diffusion_rl.runs.export.files import has_pipeline, read_manifest
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.inputs import is_where_a_run_writes, run_folders
from diffusion_rl.runs.legacy import with_stored_behaviour, with_stored_end
from diffusion_rl.runs.results import latest_checkpoint, open_result
from diffusion_rl.trainers.base import find_trainer

log = redaction.logger(__name__)


@dataclass(frozen=True)
class RemainingWork:
    stages: list[Stage]
    checkpoint: Checkpoint | None
    """From which the first of them goes on."""
    handed_on: DeltaSource | None
    """What it starts from if it has no checkpoint."""
    finished: Sequence[tuple[Stage, Checkpoint]] = ()
    """The stages before them, each with its last checkpoint."""


def remaining_work(config: Config, resume: bool, overwrite: bool, processes: Processes) -> RemainingWork:
    stages = config.resolved_stages()
    earlier = _earlier_run(config, resume, overwrite)
    if earlier is None:
        return RemainingWork(list(map(fitted_to_model, stages)), None, _loaded_delta(config))

    checkpoints = [_verified_once(earlier / stage.name, processes) for stage in stages]
    for stage, checkpoint in zip(stages, checkpoints, strict=True):
        if checkpoint is None and not stage.page:
            _check_nothing_was_exported(earlier / stage.name)
    if not (any(checkpoints) or stages[0].page):
        _check_nothing_was_exported(earlier)
    stages = [_resumed(stage, checkpoint) for stage, checkpoint in zip(stages, checkpoints, strict=True)]
    first = _first_unfinished(stages, checkpoints)
    if checkpoints[first] is None and not stages[first].page:
        if (earlier / EXPORT_MANIFEST).exists():
            raise InputError(f"load.path: {earlier} is an export, which cannot be resumed; leave out load.resume")
        log.info("%s has no complete checkpoint yet, so it starts afresh", earlier / stages[first].name)
    handed_on = open_result(earlier / stages[first - 1].name).delta if first > 0 else _loaded_delta(config)
    earlier_stages = zip(stages[:first], checkpoints, strict=False)
    finished = [(stage, checkpoint) for stage, checkpoint in earlier_stages if checkpoint and not stage.page]
    if stages[first].page and (latest := checkpoints[first]):  # each of the page's LoRAs has the same start
        return RemainingWork(stages[first:], None, lambda _model: latest.start(), finished)
    return RemainingWork(stages[first:], checkpoints[first], handed_on, finished)


def _verified_once(folder: Path, processes: Processes) -> Checkpoint | None:
    """The latest intact checkpoint. Only the first process hashes its files."""

    def latest_path() -> str | None:
        checkpoint = latest_checkpoint(folder)
        return str(checkpoint.path) if checkpoint else None

    path = processes.done_by_main(latest_path)
    return Checkpoint.open(Path(path), verify=False) if path else None


def _earlier_run(config: Config, resume: bool, overwrite: bool) -> Path | None:
    """The folder to resume from, if any. Refuses to start on top of a run unless told to."""
    own = Path(config.output_dir)
    holds_a_run = any(folder.holds_a_run for folder in run_folders(config))
    earlier = own if resume else None
    if config.load and config.load.resume and not (resume and holds_a_run):
        earlier = _load_path(config)
        if not earlier.exists() and earlier.resolve() != own.resolve():
            raise InputError(f"load.path: {earlier} does not exist")
        if config.load.path and is_foreign_lora(earlier):
            raise InputError(f"load.path: {earlier} is a LoRA, which cannot be resumed; leave out load.resume")
    in_place = earlier is not None and _is_part_of_the_run(earlier, config)
    if overwrite and in_place:
        raise InputError("--overwrite would delete the run that is being resumed")
    if holds_a_run and not (overwrite or in_place):
        raise InputError(
            f"output_dir: {own} already holds a run; continue it with `{RunFolder(own).resume_command}` or --resume, "
            "replace it with --overwrite, or choose another folder"
        )
    if earlier:
        _check_same_stages(config, RunFolder(earlier))
    return earlier


def _is_part_of_the_run(path: Path, config: Config) -> bool:
    folders = run_folders(config)
    is_a_folder = any(path.resolve() == folder.path.resolve() for folder in folders)
    return is_a_folder or is_where_a_run_writes(path, folders)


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


def _check_nothing_was_exported(folder: Path) -> None:
    export = RunFolder(folder).export
    if (export / EXPORT_MANIFEST).exists():
        raise InputError(
            f"{folder} has an export but no checkpoint, so resuming would train from the start and replace "
            f"{export}. Use --overwrite for that, or start a new run from the export"
        )


def _resumed(stage: Stage, checkpoint: Checkpoint | None) -> Stage:
    if checkpoint is None:
        return fitted_to_model(stage)
    saved = checkpoint.config()
    stage = fitted_to_model(with_stored_behaviour(stage, saved))
    if stage.page:  # which decides for each LoRA whether it goes on
        return stage
    stage = with_stored_end(stage, saved, checkpoint.path, checkpoint.index)
    check_resumable(checkpoint, stage, find_trainer(stage.trainer_settings).settings)
    is_in_place = checkpoint.path.resolve().parents[1] == Path(stage.output_dir).resolve()
    if is_in_place and has_tighter_budget(stage, saved):
        raise InputError(
            f"trainer.drift_budget = {stage.drift_budget:g}: a resumed run may raise its budget, but not add or lower "
            "one. Do that in a new run, with `diffusion-rl resume RUN --from STEP --output DIR`"
        )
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
    if not (export / EXPORT_MANIFEST).exists():
        return False
    saved = validate(Config, read_manifest(export)["config"], str(export)).train
    return saved.max_steps == stage.train.max_steps and saved.epochs == stage.train.epochs


def _load_path(config: Config) -> Path:
    assert config.load
    if config.load.source == "wandb":
        return _download_run(config.load.path or "", cache_folder() / "wandb")
    return Path(config.load.path or config.output_dir)


def is_foreign_lora(path: Path) -> bool:
    is_ours = (path / EXPORT_MANIFEST).exists() or (path / INDEX).exists() or path.name == "checkpoints"
    return not is_ours and not RunFolder(path).holds_a_run and bool(lora_files(path))


def _loaded_delta(config: Config) -> DeltaSource | None:
    """What `load` gives without `resume`. It is opened only if the run does start from it."""
    if not config.load or config.load.resume:
        return None

    def delta(model: DiffusionModel) -> Weights:
        path = _load_path(config)
        if _is_part_of_the_run(path, config):
            raise InputError(f"load.path is inside output_dir, where this run writes its own files: {path}")
        if has_pipeline(path):
            raise InputError(f"load.path: {path} is a whole model; name it in model.pretrained instead")
        if is_foreign_lora(path):
            return _foreign_lora(path, model)
        result = open_result(path)
        own = config.resolved_stages()[0]
        if result.config.model.pretrained != own.model.pretrained or result.config.scheduler != own.scheduler:
            log.warning("%s was trained with another model.pretrained or scheduler than this config has", path)
        return result.delta(model)

    return delta


def _foreign_lora(path: Path, model: DiffusionModel) -> Weights:
    lora = read_lora(path, model)
    for network, layers in lora_factors(lora).items():
        log.info("%s: a LoRA on the %s, with %s", path, network, describe_lora(layers))
    return lora


def _download_run(path: str, folder: Path) -> Path:
    """Fetch the latest checkpoint of ENTITY/PROJECT/RUN_ID, as a run folder under `folder`."""
    import wandb  # slow to import

    project, _, run_id = path.rpartition("/")
    try:
        artifact = wandb.Api().artifact(f"{project}/checkpoint-{run_id}:latest")
        return Path(artifact.download(str(folder / artifact.digest)))
    except Exception as error:
        raise InputError(f"load.path: no checkpoint could be fetched from {path}: {error}") from None


def has_tighter_budget(stage: Stage, saved: RunConfig) -> bool:
    """If it has, the steps that were saved may be further from the start than it allows."""
    return (stage.drift_budget or math.inf) < (saved.drift_budget or math.inf)
