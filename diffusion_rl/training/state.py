"""All that changes as a run trains, and how it is checked, saved and restored."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from diffusion_rl.config.train import EmaConfig
from diffusion_rl.errors import DivergedError
from diffusion_rl.functional.rates import ema_warmup_decay
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.parallel.strategy import copy_into, is_sharded
from diffusion_rl.runs.checkpoints import Checkpoint, TrainedWeights
from diffusion_rl.trainers.base import Trainer
from diffusion_rl.training.budget import DriftBudget
from diffusion_rl.training.optimizer import Optimizer

# Users load exports in half precision, where anything larger is infinite.
_LARGEST_WEIGHT = torch.finfo(torch.float16).max
# Every kind of prediction has an RMS of about 1.
_LARGEST_OUTPUT = 30


class Ema(WeightCopy):
    """The exponential moving average of the trained weights."""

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
    pending: dict[str, Any] | None = None
    """The `metrics` of this step's update and whether it `was_applied`, until the budget and the EMA have acted."""
    assessed: bool = False
    """Whether this step's result has been held to the budget and looked at."""
    tracker_id: str | None = None

    @property
    def position(self) -> tuple[int, bool, bool]:
        return self.step, self.pending is None, self.assessed


@dataclass
class TrainingState:
    trainer: Trainer
    optimizer: Optimizer
    ema: Ema | None
    budget: DriftBudget | None = None
    pulled: WeightCopy | None = None
    """This step's result, if that had to be pulled back within the budget. Training goes on without it."""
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

    @property
    def result(self) -> WeightCopy | None:
        """The weights that are looked at and exported, unless they are the model's own."""
        return self.pulled or self.ema

    def showing_result(self) -> AbstractContextManager[None]:
        return self.result.active() if self.result else nullcontext()

    def weights(self) -> TrainedWeights:
        """As this process holds them, which may be in shards."""
        return TrainedWeights(dict(self.optimizer.named), self.result.values if self.result else None)

    def state_dict(self) -> dict[str, Any]:
        """All but the weights. Every process must call this."""
        state = {
            "progress": asdict(self.progress),
            "optimizer": self.optimizer.state_dict(),
            "trainer": self._trainer_state(),
        }
        if self.budget:
            state["budget"] = self.budget.state_dict()
        if self.ema and self.pulled:  # otherwise the result is the EMA
            state["ema"] = self.ema.values
        return state

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        weights = checkpoint.trained_weights()
        for name, parameter in self.optimizer.named.items():
            copy_into(parameter, weights.raw[name])
        state = checkpoint.state(mapped=self.optimizer.parallel.is_sharded)
        if self.ema:
            self.ema.load(state.get("ema") or weights.result)
        if self.budget and state.get("budget"):  # a new run may add one
            self.budget.load_state_dict(state["budget"])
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
