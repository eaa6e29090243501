"""Running a config: its stages in order, each resumed or started."""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic_core import PydanticSerializationError

from diffusion_rl import plugins, redaction
from diffusion_rl.config.loading import check_process_count
from diffusion_rl.config.model import CascadeArchitecture
from diffusion_rl.config.stage import Config, Stage, as_json
from diffusion_rl.errors import ChangedError, InputError, OutOfMemory, RewardError, RunError, is_out_of_memory
from diffusion_rl.evaluation.probe import draw_previews
from diffusion_rl.io.files import remove_leftovers
from diffusion_rl.io.images import enlarged
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.weights.delta import DeltaSource, Weights
from diffusion_rl.page.board import Board
from diffusion_rl.page.worker import Worker, open_board
from diffusion_rl.parallel.launch import check_is_launched_together, memory_of
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.strategy import Parallel, Replicated
from diffusion_rl.redaction import remember_secrets
from diffusion_rl.runs.answers import answers_of_stage
from diffusion_rl.runs.changes import check_finished_stage
from diffusion_rl.runs.checkpoints import Checkpoint
from diffusion_rl.runs.export.card import open_card_with
from diffusion_rl.runs.export.files import read_manifest
from diffusion_rl.runs.folder import RunFolder, record_plugin_folders, training_plugin_folders
from diffusion_rl.runs.history import History
from diffusion_rl.runs.inputs import check_inputs, check_unredacted, run_folders
from diffusion_rl.runs.lineage import trainings_in, trigger_words
from diffusion_rl.runs.previews import before_and_after, read_samples
from diffusion_rl.runs.report.pages import write_report
from diffusion_rl.runs.results import open_result
from diffusion_rl.runs.resume import RemainingWork, remaining_work
from diffusion_rl.training.build import base_model, check_commands
from diffusion_rl.training.environment import explained_failures, launched
from diffusion_rl.training.memory import agree_on_shortage, next_thing_to_try, remember, with_remembered_savings
from diffusion_rl.training.stage import StageRun

log = redaction.logger(__name__)


def train(
    config: Config, board: Board | None, *, resume: bool = False, overwrite: bool = False, allow_pipe: bool = False
) -> Path:
    """Run `config`, and return its export folder. The `board` is that of its page, if it serves one."""
    folder = RunFolder(config.output_dir)

    def run_stage(run: StageRun) -> None:
        if run.config.page:
            Worker(run, board).run()
        else:
            run.run()

    with plugins.searching(training_plugin_folders(config)), launched() as parallel, explained_failures():
        processes = parallel.processes
        check_may_start(config, parallel, allow_pipe)
        with folder.locked() if processes.is_main else nullcontext():
            run_stages(config, parallel, resume, overwrite, run_stage, board)
            if processes.is_main:
                _finish(config, parallel)
            processes.wait()
    return folder.export


def check_may_start(config: Config, parallel: Parallel, allow_pipe: bool) -> None:
    check_is_launched_together(parallel.processes)
    remember_secrets(_json_values(config))
    check_unredacted(config)
    for stage in config.resolved_stages():
        check_process_count(stage, parallel.processes.count)
        check_commands(stage, allow_pipe)
    check_inputs(config)


def _json_values(config: Config) -> dict[str, Any]:
    """A dict from Python may hold anything in free-form keys, such as a reward's `options`."""
    try:
        return config.model_dump(mode="json")
    except PydanticSerializationError as error:
        raise InputError(
            f"config: it is saved with the run, so all but the rewards themselves must be JSON values ({error})"
        ) from None


def run_stages(
    config: Config,
    parallel: Parallel,
    resume: bool,
    overwrite: bool,
    run_stage: Callable[[StageRun], None],
    board: Board | None = None,
) -> None:
    """Build each stage that has work left, and give it to `run_stage`."""
    parallel.processes.wait()
    work = remaining_work(config, resume, overwrite, parallel.processes)
    parallel.processes.wait()  # all have read the folder before one writes in it
    _check_finished_stages(work, parallel)
    if len(work.stages) > 1:
        _check_all_stages(work, parallel)
    handed_on = work.handed_on
    checkpoint = work.checkpoint
    for stage in work.stages:
        if board and stage.page:
            open_board(board, stage)
        fitted = stage if overwrite else with_remembered_savings(stage, memory_of(parallel.device))
        run: StageRun | None = StageRun(fitted, handed_on, checkpoint, parallel)
        if parallel.processes.is_main and stage is work.stages[0]:
            _open_folder(config, overwrite)
        while run and (retry := _attempt(run, run_stage)):
            run = None
            _free_networks()
            run = StageRun(retry.stage, handed_on, retry.checkpoint, parallel)
        if stage is not work.stages[-1]:
            del run
            _free_networks()
            handed_on = open_result(Path(stage.output_dir)).delta
            checkpoint = None


class _Retry(NamedTuple):
    stage: Stage
    checkpoint: Checkpoint | None


def _attempt(run: StageRun, run_stage: Callable[[StageRun], None]) -> _Retry | None:
    """If memory runs out, return how to go on with less. Resuming is exact, so the result stays the same."""
    try:
        run_stage(run)
        return None
    except OutOfMemory as error:
        in_a_micro_batch, outcome = error.in_a_micro_batch, error.outcome
    except Exception as error:
        if not is_out_of_memory(error) or run.parallel.is_broken:
            raise
        in_a_micro_batch = agree_on_shortage(error, run.processes).in_a_micro_batch
        outcome = "Earlier checkpoints are intact"
    saving = next(iter(run.savings(in_a_micro_batch)), None)
    if saving is None:
        raise RunError(
            f"out of memory, even with the smallest batches and gradient checkpointing. {outcome}, if you can free "
            f"some. Otherwise try a new run with {next_thing_to_try(run.config)}"
        )
    log.info("out of memory, so the run goes on with %s, which leaves its result as it is", saving)
    if run.processes.is_main:
        remember(run.folder, saving, memory_of(run.parallel.device))
    run.processes.wait()
    return _Retry(saving.applied_to(run.config), run.recorder.latest_saved() or run.checkpoint)


def _check_finished_stages(work: RemainingWork, parallel: Parallel) -> None:
    """Refuse changes to them, which would be ignored. Their data is no longer needed, so it may be gone."""
    for stage, checkpoint in work.finished:
        check_finished_stage(checkpoint, stage)
        try:
            with _quiet():
                StageRun(stage, None, checkpoint, parallel)
        except ChangedError:
            raise
        except (InputError, RewardError) as error:
            log.info("the inputs of stage %s could not be compared with its checkpoint: %s", stage.name, error)
        _free_networks()


def _check_all_stages(work: RemainingWork, parallel: Parallel) -> None:
    """Build every stage without training, so that a mistake in the last is found before the first starts."""
    log.info("checking all stages")
    handed_on = work.handed_on
    checkpoint = work.checkpoint
    for stage in work.stages:
        try:
            with _quiet():
                handed_on = _constant(StageRun(stage, handed_on, checkpoint, parallel).prepared.start)
        except InputError as error:
            raise InputError(f"stage {stage.name}: {error}") from error
        checkpoint = None
        _free_networks()


def _constant(delta: Weights) -> DeltaSource:
    return lambda _model: delta


def _free_networks() -> None:
    """Networks hold reference cycles, so without this two stages' models could be on the device at once."""
    gc.collect()
    if torch.cuda.is_initialized():  # so that a trial's peak is that of one stage
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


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
    plugin_folders = training_plugin_folders(config)  # some are noted in the run that may be cleared
    if overwrite:
        for folder in reversed(run_folders(config)):
            folder.clear()
    folder = RunFolder(config.output_dir)
    folder.claim()
    remove_leftovers(folder.path)
    folder.write_config(as_json(config))
    record_plugin_folders(folder, plugin_folders)
    folder.write_notes({"working_folder": os.getcwd(), "evaluated": None})
    if config.load and config.load.path and "loaded_trainings" not in folder.read_notes():
        trainings = trainings_in(Path(config.load.path))
        earlier = trainings[:-1] if config.load.resume else trainings  # whose last is this very one
        folder.write_notes({"loaded_trainings": [training._asdict() for training in earlier]})


def _finish(config: Config, parallel: Parallel) -> None:
    folder = RunFolder(config.output_dir)
    stages = config.resolved_stages()
    if stages[-1].page and not RunFolder(stages[-1].output_dir).export.exists():
        log.info("No LoRA was made. Every rating is saved; go on with `%s`", folder.resume_command)
        return
    if config.stages:  # each stage's export holds all that came before it
        last = RunFolder(stages[-1].output_dir)
        _free_networks()
        has_pictures = _draw_whole_run(stages[-1], folder, parallel)
        with folder.ledger.writing(folder.export) as partial:
            last.ledger.link_files(last.export, partial)
            if has_pictures:
                open_card_with(partial, folder.comparison)
        write_report(folder)
    for stage in stages:
        own = RunFolder(stage.output_dir)
        prefix = f"{stage.name}: " if stage.name else ""
        history = History(own)
        facts, alarms = history.summary()
        for line in (*(answer.text for answer in answers_of_stage(history)), *facts, *alarms):
            log.info("%s%s", prefix, line)
        if own.comparison.exists():
            log.info("%sBefore and after: %s", prefix, own.comparison)
    if config.stages and folder.comparison.exists():
        log.info("The whole run, before and after: %s", folder.comparison)
    log.info("Export: %s\nReport: %s", folder.export, folder.report)
    if words := trigger_words(trainings_in(folder.export)):
        log.info("Prompt: %s", ", ".join(words))


def _draw_whole_run(last: Stage, folder: RunFolder, parallel: Parallel) -> bool:
    """Put the base model's pictures above the last stage's previews, which have the same prompts and seeds.

    Returns whether there is such a picture for the card to show.
    """
    stage = RunFolder(last.output_dir)
    after = read_samples(stage.preview(read_manifest(stage.export)["step"]))
    if not after or isinstance(last.unet.architecture, CascadeArchitecture):  # whose previews need the data
        return False
    model = base_model(last, Replicated(parallel.device, Processes()))
    prompts = [sample.request(model.default_size) for sample in after]
    before = enlarged(draw_previews(model, last, Inputs(prompts), Processes()))
    folder.write_picture(folder.comparison, *before_and_after(before, after))
    return after[0].source is None or last.sample.publish_sources
