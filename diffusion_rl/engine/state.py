"""Everything that changes as a run trains, which is what a checkpoint holds."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from diffusion_rl.engine.checkpoints import Checkpoint, TrainedWeights
from diffusion_rl.engine.ema import Ema
from diffusion_rl.engine.health import check_health
from diffusion_rl.engine.optimizer import Optimizer
from diffusion_rl.parallel.shards import copy_into, is_sharded
from diffusion_rl.trainers.base import Trainer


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
