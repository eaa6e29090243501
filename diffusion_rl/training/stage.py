"""Running one stage."""

from functools import partial

import torch

from diffusion_rl import redaction
from diffusion_rl.config.sections import TensorBoardConfig, WandbConfig
from diffusion_rl.config.stage import UNRANKED, Stage, as_json
from diffusion_rl.errors import InputError
from diffusion_rl.evaluation.evaluator import Monitor
from diffusion_rl.evaluation.watch import Watch
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import DeltaSource, Weights, is_token
from diffusion_rl.parallel.launch import with_sharding
from diffusion_rl.parallel.strategy import Parallel
from diffusion_rl.runs.checkpoints import Checkpoint
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.report.pages import write_report
from diffusion_rl.trainers.rewarded import RewardedTrainer
from diffusion_rl.training.build import configured_delta, prepare_trainer
from diffusion_rl.training.looks import (
    DriftGuard,
    Evaluation,
    Exports,
    Hook,
    KeepBest,
    Previews,
    Report,
    Validation,
    Watching,
    preview_inputs,
)
from diffusion_rl.training.loop import Loop
from diffusion_rl.training.optimizer import Optimizer
from diffusion_rl.training.state import Ema, Recorder, TrainingState
from diffusion_rl.training.timetable import Timetable
from diffusion_rl.training.trackers import ConsoleTracker, TensorBoardTracker, Tracker

log = redaction.logger(__name__)


class StageRun:
    """Building it checks everything and writes nothing; `run` writes.

    It goes on from `checkpoint` if there is one. Otherwise it starts from `handed_on`, which is the previous
    stage's result or what `load` gives.
    """

    def __init__(
        self, config: Stage, handed_on: DeltaSource | None, checkpoint: Checkpoint | None, parallel: Parallel
    ) -> None:
        parallel = with_sharding(parallel, config.train.sharding)
        self.config = config
        self.checkpoint = checkpoint
        self.processes = parallel.processes
        self.folder = RunFolder(config.output_dir)

        source = partial(_starting_delta, config, handed_on, checkpoint)
        self.prepared = prepare_trainer(config, source, parallel, is_new_run=checkpoint is None)
        trainer, model, parameters = self.prepared.trainer, self.prepared.model, self.prepared.parameters
        optimizer = Optimizer(parameters, config.train, parallel, fp16=model.dtype == torch.float16)
        ema = Ema(parameters, config.train.ema) if config.train.ema else None
        self.state = TrainingState(trainer, optimizer, ema)
        self.timetable = Timetable(config, trainer)
        fingerprints = self.prepared.base_fingerprints | trainer.fingerprints()
        self.recorder = Recorder(config, self.folder, self._tracker(), fingerprints, self.processes)

        self.preview_inputs = preview_inputs(config, trainer) if config.sample.previews else None
        self.monitor = None
        if config.evaluate:
            self.monitor = Monitor(config, model, trainer.held_out, trainer.rewards, self.processes)
        self.watch = None
        if config.watch and isinstance(trainer, RewardedTrainer):
            self.watch = Watch(config, config.watch, trainer, self.folder)
            self.timetable.intervals["watch"] = self.watch.interval(self.timetable.total)
        is_ranked = self.watch or (self.monitor and trainer.rewards) or trainer.validation()
        if config.exports_best and not is_ranked:
            raise InputError(UNRANKED)

    def _tracker(self) -> Tracker:
        if not self.processes.is_main:
            return Tracker()
        console = ConsoleTracker(self.config.name or self.config.trainer_settings.type)
        settings = self.config.tracker
        if isinstance(settings, TensorBoardConfig):
            return TensorBoardTracker(self.folder, console)
        if not isinstance(settings, WandbConfig):
            return console
        from diffusion_rl.training.wandb import WandbTracker

        return WandbTracker(settings, self.config, console if settings.console else Tracker())

    def _ranks_by_watch(self) -> bool:
        """A resumed run goes on ranking as it did, while it still can, so that its best checkpoint is not lost."""
        progress = self.state.progress
        if self.watch and self.monitor and progress.best_score is not None:
            return progress.best_by_watch
        return self.watch is not None and self.config.ranks_by_watch

    def _hooks(self, whole_run: RunFolder) -> list[Hook]:
        config, model, timetable = self.config, self.prepared.model, self.timetable
        hooks: list[Hook] = []
        if self.monitor:
            hooks.append(Evaluation(self.monitor, timetable))
        if config.evaluate and config.evaluate.max_drift:
            hooks.append(DriftGuard(config.evaluate.max_drift, config.evaluate.stop_on_drift, timetable))
        if self.watch:
            hooks.append(Watching(self.watch, timetable))
        hooks.append(Validation(self.prepared.trainer, timetable, self.processes))
        if config.train.keep_best:
            hooks.append(KeepBest(self._ranks_by_watch()))
        if self.preview_inputs:
            hooks.append(Previews(config, model, self.preview_inputs, timetable, self.recorder, self.processes))
        hooks.append(Exports(config, model, self.state, timetable, self.recorder, self.processes))
        if self.processes.is_main:
            hooks.append(Report(partial(write_report, self.folder), timetable))
        if self.processes.is_main and config.name:
            hooks.append(Report(partial(write_report, whole_run), timetable))
        return hooks

    def run(self, whole_run: RunFolder) -> None:
        log.info(
            "%s: training %s parameters for %d updates on %d x %s in %s",
            self.config.name or self.config.output_dir,
            f"{sum(parameter.numel() for parameter in self.prepared.parameters.values()):,}",
            self.timetable.total,
            self.processes.count,
            self.prepared.model.device.type,
            str(self.prepared.model.dtype).removeprefix("torch."),
        )
        if self.monitor:
            self.monitor.set_reference()
        if self.watch:
            self.watch.set_reference()
        if self.checkpoint:
            self.state.restore(self.checkpoint)
            self.recorder.resumed_from(self.state.progress)
            log.info("resuming from %s", self.checkpoint.path)
            _warn_of_changes(self.checkpoint, self.recorder.fingerprints)
        self.processes.wait()
        if self.processes.is_main:
            self._prepare_folder()
        self.prepared.start.clear()  # it is on disk now
        Loop(self.state, self.timetable, self.recorder, self._hooks(whole_run), self.processes).run()

    def _prepare_folder(self) -> None:
        checkpoints = self.recorder.checkpoints
        last_kept_step = self.checkpoint.step if self.checkpoint else -1
        self.folder.claim()
        self.folder.write_config(as_json(self.config))
        self.folder.rewind(last_kept_step)
        checkpoints.set_aside_after(last_kept_step)
        if self.checkpoint:
            checkpoints.copy_in(self.checkpoint)
        else:
            checkpoints.save_start(self.prepared.start)
        previews = self.preview_inputs
        notes = {
            "preview_prompts": previews.prompts if previews else [],
            "preview_has_real_images": previews is not None and previews.images is not None,
            "evaluation": self.monitor.method() if self.monitor else {},
        }
        self.folder.write_notes(notes)


def _warn_of_changes(checkpoint: Checkpoint, fingerprints: dict[str, str]) -> None:
    changed = [name for name, saved in checkpoint.fingerprints.items() if fingerprints.get(name) != saved]
    if changed:
        log.warning("%s changed since the checkpoint was saved, so this is not the same run", " and ".join(changed))


def _starting_delta(
    config: Stage, handed_on: DeltaSource | None, checkpoint: Checkpoint | None, model: DiffusionModel
) -> Weights:
    if checkpoint:
        return checkpoint.start()
    own = configured_delta(config, model)
    if handed_on is None:
        return own
    # Handed-on weights already hold, or have merged, any LoRA that came with the checkpoint.
    tokens = {name: vectors for name, vectors in own.items() if is_token(name)}
    return tokens | handed_on(model)
