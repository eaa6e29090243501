"""Running one stage."""

from dataclasses import replace
from functools import partial

import torch

from diffusion_rl import redaction
from diffusion_rl.config.loading import what_trains
from diffusion_rl.config.sections import TensorBoardConfig, WandbConfig
from diffusion_rl.config.stage import Stage, as_json
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import DeltaSource, Weights, is_token, lora_factors, lora_rank
from diffusion_rl.parallel.launch import with_sharding
from diffusion_rl.parallel.strategy import Parallel
from diffusion_rl.runs.changes import check_finished_stage, check_same_inputs
from diffusion_rl.runs.checkpoints import Checkpoint
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.resume import has_tighter_budget
from diffusion_rl.trainers.rewarded import RewardedTrainer
from diffusion_rl.training.budget import DriftBudget
from diffusion_rl.training.build import PreparedTrainer, configured_delta, prepare_trainer
from diffusion_rl.training.exports import Exports
from diffusion_rl.training.looks import Looks
from diffusion_rl.training.loop import Loop
from diffusion_rl.training.memory import Saving, savings
from diffusion_rl.training.optimizer import Optimizer
from diffusion_rl.training.recorder import Recorder
from diffusion_rl.training.state import Ema, TrainingState
from diffusion_rl.training.timetable import Timetable
from diffusion_rl.training.trackers import ConsoleTracker, TensorBoardTracker, Tracker

log = redaction.logger(__name__)


class StageRun:
    """One stage, ready to run. Building it checks everything and writes nothing.

    It goes on from `checkpoint` if there is one. Otherwise it starts from `handed_on`, which is the previous
    stage's result or what `load` gives. With `loaded`, it trains that model and loads none.
    """

    def __init__(
        self,
        config: Stage,
        handed_on: DeltaSource | None,
        checkpoint: Checkpoint | None,
        parallel: Parallel,
        loaded: PreparedTrainer | None = None,
    ) -> None:
        self.parallel = parallel = with_sharding(parallel, config.train.sharding)
        self.config = config
        self.checkpoint = checkpoint
        self.processes = parallel.processes
        self.folder = RunFolder(config.output_dir)

        source = partial(_starting_delta, config, handed_on, checkpoint)
        if loaded:
            self.prepared = loaded.again(config)
        else:
            self.prepared = prepare_trainer(config, source, parallel, is_new_run=checkpoint is None)
        trainer, model, parameters = self.prepared.trainer, self.prepared.model, self.prepared.parameters
        optimizer = Optimizer(parameters, config.train, parallel, fp16=model.dtype == torch.float16)
        ema = Ema(parameters, config.train.ema) if config.train.ema else None
        trainer.writing = self.folder.ledger.writing
        self.state = TrainingState(trainer, optimizer, ema)
        self.timetable = Timetable(config, trainer)
        fingerprints = model.fingerprints | trainer.fingerprints()
        if checkpoint:
            check_same_inputs(checkpoint, fingerprints)
        if checkpoint and checkpoint.step >= self.timetable.total:
            check_finished_stage(checkpoint, config)
        self.recorder = Recorder(config, self.folder, self._tracker(), fingerprints, self.processes)

        self.looks = Looks(trainer, self.timetable, self.recorder)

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

    def savings(self, in_a_micro_batch: bool) -> list[Saving]:
        rewards = self.state.trainer.rewards
        movable = rewards.movable() if rewards else []
        return savings(self.config, in_a_micro_batch, self.processes.count, movable)

    def run(self, is_trial: bool = False) -> None:
        try:
            self._run(is_trial)
        except BaseException as error:
            self.state.trainer.close(error)
            raise
        self.state.trainer.close(None)

    def _run(self, is_trial: bool) -> None:
        layers = lora_factors(self.prepared.start).get(self.prepared.model.denoiser.name)
        log.info(
            "%s: training %s, %s parameters, for %d updates on %d x %s in %s",
            self.config.name or self.config.output_dir,
            what_trains(self.config, lora_rank(layers) if layers else None),
            f"{sum(parameter.numel() for parameter in self.prepared.parameters.values()):,}",
            self.timetable.total,
            self.processes.count,
            self.prepared.model.device.type,
            str(self.prepared.model.dtype).removeprefix("torch."),
        )
        trainer = self.state.trainer
        if self.processes.is_main and self.checkpoint:
            self.folder.take_inputs(RunFolder(self.checkpoint.path.parents[1]))
        trainer.begin()
        self.recorder.fingerprints |= trainer.fingerprints()  # with what it has just written
        self.looks.set_references()
        if isinstance(trainer, RewardedTrainer) and self.config.drift_budget:
            self.state.budget = DriftBudget(trainer)
        if self.checkpoint:
            self.state.restore(self.checkpoint)
            if has_tighter_budget(self.config, self.checkpoint.config()):
                self.state.progress = replace(self.state.progress, best_step=None, assessed=False)
            self.recorder.resumed_from(self.state.progress)
            log.info("resuming from %s", self.checkpoint.path)
        self.processes.wait()
        if self.processes.is_main:
            self._prepare_folder()
        self.prepared.start.clear()  # it is on disk now
        exports = Exports(self.config, self.state, self.looks, self.recorder, self.processes, is_trial)
        Loop(self.state, self.timetable, self.looks, exports, self.recorder, self.processes).run()

    def _prepare_folder(self) -> None:
        checkpoints = self.recorder.checkpoints
        last_kept_step = self.checkpoint.step if self.checkpoint else -1
        self.folder.claim()
        self.folder.write_config(as_json(self.config))
        self.folder.rewind(last_kept_step)
        checkpoints.set_aside_after(last_kept_step)
        if self.checkpoint:
            checkpoints.copy_in(self.checkpoint)
            earlier = RunFolder(self.checkpoint.path.parents[1])
            self.folder.copy_history(earlier, last_kept_step)
            if has_tighter_budget(self.config, self.checkpoint.config()):
                self.folder.forget_looks()
        else:
            checkpoints.save_start(self.prepared.start)
        self.folder.write_notes(self.looks.notes())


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
