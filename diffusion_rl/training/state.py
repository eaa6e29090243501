"""The exponential moving average of the trained weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from diffusion_rl.config.stage import Stage, as_json
from diffusion_rl.config.train import EmaConfig
from diffusion_rl.errors import DivergedError
from diffusion_rl.functional.rates import ema_warmup_decay
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.strategy import copy_into, is_sharded
from diffusion_rl.runs.checkpoints import START, Checkpoint, Checkpoints, TrainedWeights
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.trainers.base import Trainer
from diffusion_rl.training.optimizer import Optimizer
from diffusion_rl.training.trackers import Tracker

# Users load exports in half precision, where anything larger is infinite.
_LARGEST_WEIGHT = torch.finfo(torch.float16).max
# Every kind of prediction has an RMS of about 1.
_LARGEST_OUTPUT = 30


class Ema(WeightCopy):
    def __init__(self, parameters: Mapping[str, nn.Parameter], config: EmaConfig) -> None:
        super().__init__(parameters)
        self.config = config

    def update(self, updates_applied: int) -> float:
        """Move towards the weights, and return the decay that was used."""
        decay = self.config.decay
        if self.config.warmup:
            decay = ema_warmup_decay(updates_applied, self.config.inv_gamma, self.config.power, decay)
        self.follow(decay)
        return decay


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    """Spent on rollouts, rewards, data and updates; not on previews, evaluation or saving."""
    best_step: int | None = None
    best_score: float | None = None
    best_by_watch: bool = False
    drift: float | None = None
    assessed: bool = False
    """Whether this step's validation, evaluation and preview are done."""
    tracker_id: str | None = None

    def advance(self, seconds: float) -> None:
        self.step += 1
        self.seconds += seconds
        self.assessed = False


@dataclass
class TrainingState:
    trainer: Trainer
    optimizer: Optimizer
    ema: Ema | None
    progress: Progress = field(default_factory=Progress)
    can_roll_back: bool = False
    """False while an update is being applied, when the weights may be neither the old ones nor the new."""

    def __post_init__(self) -> None:
        self._trainer_state: Callable[[], dict[str, Any]] = self.trainer.state_dict
        self._finished_trainer_state = self._trainer_state
        self._storage = [parameter.data for parameter in self.optimizer.parameters]

    def mark_finished(self) -> None:
        """Note this as the state to roll back to. Every process must call this."""
        self._finished_trainer_state = self.trainer.freeze_state()
        self.can_roll_back = True

    @contextmanager
    def changing(self) -> Iterator[None]:
        self.can_roll_back = False
        yield
        self.mark_finished()

    def roll_back(self) -> None:
        """Forget an unfinished update, in order to save. Its trainer cannot go on afterwards."""
        self._trainer_state = self._finished_trainer_state
        # It may have been broken off while a copy of the weights stood in for them.
        for parameter, storage in zip(self.optimizer.parameters, self._storage, strict=True):
            if not is_sharded(parameter):
                parameter.data = storage

    def check_health(self, with_gradient: bool = False) -> None:
        """Raise DivergedError if the weights or their average have diverged."""
        check_health(self.trainer.model, self.optimizer, with_gradient)
        if self.ema:
            with self.ema.active():
                check_health(self.trainer.model, self.optimizer)

    def averaged(self) -> AbstractContextManager[None]:
        """Let the model compute with the EMA, if there is one."""
        return self.ema.active() if self.ema else nullcontext()

    def weights(self) -> TrainedWeights:
        """As this process holds them, which may be in shards."""
        return TrainedWeights(dict(self.optimizer.named), self.ema.values if self.ema else None)

    def state_dict(self) -> dict[str, Any]:
        """All but the weights. Every process must call this."""
        return {
            "progress": asdict(self.progress),
            "optimizer": self.optimizer.state_dict(),
            "trainer": self._trainer_state(),
        }

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        weights = checkpoint.trained_weights()
        for name, parameter in self.optimizer.named.items():
            copy_into(parameter, weights.raw[name])
        if self.ema and weights.average:
            self.ema.load(weights.average)
        state = checkpoint.state(mapped=self.optimizer.parallel.is_sharded)
        self.optimizer.load_state_dict(state["optimizer"])
        self.trainer.load_state_dict(state["trainer"])
        self.progress = Progress(**state["progress"])


def check_health(model: DiffusionModel, optimizer: Optimizer, with_gradient: bool = False) -> None:
    """Raise DivergedError unless the trained weights and their output are in range, and its gradient is finite."""
    largest = float(optimizer.parallel.total_norm([weight.detach() for weight in optimizer.parameters], torch.inf))
    if not largest <= _LARGEST_WEIGHT:
        raise DivergedError(f"the model has diverged: its weights have reached {largest:.3g}")
    for part in model.cascade:
        timesteps = part.schedule.training_timesteps().to(model.device)
        for t in (timesteps[:1], timesteps[-1:]):
            with torch.set_grad_enabled(with_gradient):
                x, _, condition = part.made_up_inputs()
                output = part.forward(x, t, condition)
                size = torch.linalg.vector_norm(output) / output.numel() ** 0.5
            if not size.detach() <= _LARGEST_OUTPUT:
                raise DivergedError(f"the model has diverged: its output has reached {size.detach():.3g}")
            if size.requires_grad and not optimizer.has_finite_gradient(size):
                raise DivergedError("the model has diverged: its gradient is not finite")


class Recorder:
    """Every process calls it, and the first one writes."""

    def __init__(
        self, config: Stage, folder: RunFolder, tracker: Tracker, fingerprints: dict[str, str], processes: Processes
    ) -> None:
        self.config = config
        self.folder = folder
        self.checkpoints = Checkpoints(folder.checkpoints)
        self.tracker = tracker
        self.fingerprints = fingerprints
        self.processes = processes
        self._saved: Progress | None = None
        self._trusted_step: int | None = None
        self._latest_is_trusted = False

    def resumed_from(self, progress: Progress) -> None:
        self._saved = replace(progress)
        self._trusted_step = progress.step

    @contextmanager
    def tracking(self, progress: Progress, total: int) -> Iterator[None]:
        self.tracker.start(progress.step, total, progress.tracker_id)
        progress.tracker_id = self.tracker.run_id
        try:
            yield
        except BaseException:
            self.tracker.close(failed=True)
            raise
        self.tracker.close()

    def log(
        self, progress: Progress, metrics: Mapping[str, float], histograms: Mapping[str, list[float]] | None = None
    ) -> None:
        if self.processes.is_main:
            row = {"seconds": round(progress.seconds, 3), **metrics}
            self.folder.append_metrics(progress.step, row)
            self.tracker.log(progress.step, row, histograms or {})

    def save(self, state: TrainingState, is_extra: bool = False) -> Path:
        """Write a checkpoint, unless this very state has one, and return its path. A diverged model is refused.

        An extra one is kept only while it is the best or the latest.
        """
        state.check_health()
        progress = state.progress
        path = self.checkpoints.path(progress.step)
        if self._saved and (self._saved.step, self._saved.assessed) == (progress.step, progress.assessed):
            return path
        index = {"step": progress.step, "best_step": progress.best_step, "config": as_json(self.config)}
        index |= {"fingerprints": self.fingerprints, "is_extra": is_extra}
        self.checkpoints.save(index, state.weights(), state.state_dict(), state.optimizer.parallel)
        if self.processes.is_main:
            files = [*self.folder.ledger.owned().intersection(path.iterdir()), self.folder.checkpoints / START]
            by_name = {file.relative_to(self.folder.path).as_posix(): file for file in files}
            self.tracker.log_checkpoint(progress.step, by_name)
        self.processes.wait()  # the others learn here if the writing failed
        self._saved = replace(progress)
        self._latest_is_trusted = False
        return path

    def trust_latest_checkpoint(self) -> None:
        """Training has gone on from it with finite values, or has ended there. Only now may older ones go."""
        if self._saved is None or self._latest_is_trusted:
            return
        self._trusted_step = self._saved.step
        self._latest_is_trusted = True
        if self.processes.is_main:
            self.checkpoints.rotate(self.config.train.keep_checkpoints)

    def set_aside_unproven(self) -> Path | None:
        """After a divergence, let resuming find the last trusted checkpoint, and return the one that it will find."""
        if self._trusted_step is None:
            return self.checkpoints.path(self._saved.step) if self._saved else None
        if self.processes.is_main:
            self.checkpoints.set_aside_after(self._trusted_step)
        return self.checkpoints.path(self._trusted_step)
