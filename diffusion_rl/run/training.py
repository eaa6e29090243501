"""Running a config: its stages in order, each resumed or started."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from diffusion_rl.config.changes import check_resumable
from diffusion_rl.config.loading import validate
from diffusion_rl.config.plan import check_process_count
from diffusion_rl.config.root import Config, as_json
from diffusion_rl.config.stage import Stage
from diffusion_rl.engine.checkpoints import Checkpoint, Checkpoints
from diffusion_rl.engine.runtime import Runtime
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.report import summarize, write_report
from diffusion_rl.io.files import atomic, cache_folder
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.models.base import DiffusionModel
from diffusion_rl.models.export import MANIFEST, read_manifest
from diffusion_rl.models.weights import Weights
from diffusion_rl.run.build import Start, begin, check_commands, fixed
from diffusion_rl.run.failures import explained_failures
from diffusion_rl.run.results import has_pipeline, latest_checkpoint, open_result
from diffusion_rl.run.stage import StageRun

log = logging.getLogger(__name__)


def train(config: Config, *, resume: bool = False, overwrite: bool = False, allow_pipe: bool = False) -> Path:
    """Run `config` and return its export folder.

    `resume` continues the run in `output_dir` if there is one, `overwrite` replaces it, and `allow_pipe`
    lets `pipe:` URLs run their commands. Bad input raises InputError, and a failed run RunError.
    """
    runtime, folder, stages = begin(), RunFolder(config.output_dir), config.resolved_stages()
    for stage in stages:
        check_process_count(stage, runtime.processes.count)
        check_commands(stage, allow_pipe)
    is_main = runtime.processes.is_main
    with explained_failures(), folder.locked() if is_main else nullcontext():
        runtime.processes.wait()
        earlier = _earlier_run(config, stages, resume, overwrite)
        checkpoints = [latest_checkpoint(earlier / stage.name) if earlier else None for stage in stages]
        first = _first_unfinished(stages, checkpoints)
        if earlier and not checkpoints[first]:
            log.info("%s has no complete checkpoint yet, so it starts afresh", earlier / stages[first].name)
        start = open_result(earlier / stages[first - 1].name)[1] if earlier and first else _loaded_weights(config)
        if len(stages) - first > 1:
            _rehearse(stages[first:], start, checkpoints[first], runtime)
        for index, stage in list(enumerate(stages))[first:]:
            run = StageRun(stage, start, checkpoints[index], runtime)
            if is_main and index == first:
                _open_folder(config, overwrite)
            run.run(lambda: write_report(folder))
            del run  # or two models would be in memory at once
            start = open_result(Path(stage.output_dir))[1]
        if is_main:
            _finish(config, stages)
        runtime.processes.wait()
    return folder.export


def _earlier_run(config: Config, stages: list[Stage], resume: bool, overwrite: bool) -> Path | None:
    """The folder to resume from, if any. Refuses to start on top of a run unless told to."""
    own, load = Path(config.output_dir), config.load
    occupied = [path for part in (config, *stages) for path in RunFolder(part.output_dir).contents()]
    earlier = own if resume else None
    if load and load.resume and not (resume and occupied):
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
    if earlier and config.stages and earlier.resolve() != own.resolve():
        raise InputError("load.path: a run with stages is resumed in its own output_dir")
    if earlier and (saved := RunFolder(earlier)).config.exists():
        before, now = [x.path.name for x in saved.stages()], [stage.name for stage in config.stages]
        if bool(before) != bool(now) or before[: len(now)] != now[: len(before)]:
            raise InputError(f"cannot resume {earlier} with changed stages: they were {before}, and are now {now}")
    return earlier


def _load_path(config: Config) -> Path:
    assert config.load
    if config.load.source == "wandb":
        from diffusion_rl.tracking.wandb import download_run  # slow to import

        return download_run(config.load.path or "", cache_folder() / "wandb")
    return Path(config.load.path or config.output_dir)


def _loaded_weights(config: Config) -> Start | None:
    """What `load` gives without `resume`. It is opened only if the run does start from it."""
    if not config.load or config.load.resume:
        return None

    def weights(model: DiffusionModel) -> Weights:
        if has_pipeline(path := _load_path(config)):
            raise InputError(f"load.path: {path} is a whole model; name it in model.pretrained instead")
        saved, start = open_result(path)
        own = config.resolved_stages()[0]
        if (saved.model.pretrained, saved.scheduler) != (own.model.pretrained, own.scheduler):
            log.warning("%s was trained with another model.pretrained or scheduler than this config has", path)
        return start(model)

    return weights


def _first_unfinished(stages: list[Stage], checkpoints: list[Checkpoint | None]) -> int:
    """A stage is finished once it has exported at its present length. The last is always opened again."""
    for stage, checkpoint in zip(stages, checkpoints, strict=True):
        if checkpoint:
            check_resumable(checkpoint.config(), stage, str(checkpoint.path))
    for index, stage in enumerate(stages[:-1]):
        export = RunFolder(stage.output_dir).export
        done = checkpoints[index] and (export / MANIFEST).exists()
        saved = validate(Config, read_manifest(export)["config"], str(export)).train if done else None
        if not saved or (saved.max_steps, saved.epochs) != (stage.train.max_steps, stage.train.epochs):
            for later in stages[index + 1 :]:
                if any(checkpoints) and Checkpoints(RunFolder(later.output_dir).checkpoints).steps():
                    raise InputError(
                        f"stage {stage.name} would train again, but stage {later.name} has started from its old "
                        f"result; restore its length, or move {later.output_dir} away"
                    )
            return index
        log.info("stage %s is finished", stage.name)
    return len(stages) - 1


def _rehearse(stages: list[Stage], start: Start | None, checkpoint: Checkpoint | None, runtime: Runtime) -> None:
    """Build every stage without training, so that a mistake in the last is found before the first starts."""
    log.info("checking all stages")
    for stage in stages:
        with _quiet():
            try:
                weights = StageRun(stage, start, checkpoint, runtime).built.start
            except InputError as error:
                raise InputError(f"stage {stage.name}: {error}") from error
        start, checkpoint = fixed(weights), None


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("diffusion_rl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _open_folder(config: Config, overwrite: bool) -> None:
    """Nothing is deleted or written until the new run is known to be able to start."""
    if overwrite:
        for path in (config.output_dir, *(stage.output_dir for stage in config.resolved_stages())):
            RunFolder(path).clear()
    RunFolder(config.output_dir).write_config(as_json(config))


def _finish(config: Config, stages: list[Stage]) -> None:
    folder = RunFolder(config.output_dir)
    if config.stages:  # each stage's export holds all that came before it
        with atomic(folder.export) as partial:
            shutil.copytree(RunFolder(stages[-1].output_dir).export, partial, copy_function=_link_or_copy)
    for stage in stages:
        own, prefix = RunFolder(stage.output_dir), f"{stage.name}: " if stage.name else ""
        facts, alarms = summarize(own)
        for line in (*facts, *alarms):
            log.info("%s%s", prefix, line)
        if own.comparison.exists():
            log.info("%sBefore and after: %s", prefix, own.comparison)
    log.info("Export: %s\nReport: %s", folder.export, write_report(folder))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
