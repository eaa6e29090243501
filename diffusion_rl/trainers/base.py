"""The interface between a trainer and the loop, and how a config finds its trainer."""

import inspect
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, get_args

from pydantic import BaseModel
from torch import Tensor, nn

from diffusion_rl import plugins
from diffusion_rl.config.base import Section
from diffusion_rl.config.loading import validate
from diffusion_rl.config.messages import nearest
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.trainers import TrainerSettings
from diffusion_rl.errors import InputError, micro_batches
from diffusion_rl.io.files import atomic
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.rewards.collection import Rewards
from diffusion_rl.trees import KeyPath, map_leaves


@dataclass(frozen=True)
class Update:
    """One optimiser update."""

    batches: Iterable[Any]
    """This process's micro-batches, each of which is passed to `loss`."""
    size: int
    """Loss terms over all processes: the loop divides their sum by this."""
    metrics: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, list[float]] = field(default_factory=dict)


class Trainer(ABC):
    """What trains, on which micro-batches, with which loss. Subclass this for `"type": "package.module:Class"`."""

    Settings: ClassVar[type[BaseModel]] = Section
    """The model of the `trainer` section's other keys."""

    rewards: Rewards | None = None
    asks_before_training: ClassVar[bool] = False
    """Whether it asks for dear scores before its first update, so that step 0 must be saved to resume among them."""

    def __init__(self, settings: Any, config: Stage, model: DiffusionModel, processes: Processes) -> None:
        self.settings = settings
        self.config = config
        self.model = model
        self.processes = processes
        self.writing: Callable[[Path], AbstractContextManager[Path]] = atomic
        """Gives a hidden path, whose file or folder then takes the named place in the run's folder."""

    def check_new_run(self) -> None:
        """Refuse what a new run cannot use. Called first, and not when a run is resumed."""

    @abstractmethod
    def parameters(self) -> dict[str, nn.Parameter]:
        """Add any adapters or words, and return what trains, by its name in the model.

        Called once, while the model is on the CPU. Placing it may then replace the parameters.
        """

    def prepare(self) -> None:
        """Open the data and check what can be checked. The model is on its device, with its starting weights."""

    def begin(self) -> None:
        """Called once the run is sure to start, so it may write files. The model still has its starting weights."""

    @abstractmethod
    def updates(self, step: int) -> Iterator[Update]:
        """The updates that follow the first `step`. They usually have no end; if they have, the run ends there."""

    @abstractmethod
    def loss(self, batch: Any) -> dict[str, Tensor]:
        """A value for each term of a micro-batch, under "loss" and under any other name to log."""

    def lr_factor(self) -> float:
        """What the scheduled learning rate of the next update is multiplied by."""
        return 1.0

    def after_step(self, lr: float) -> dict[str, float] | None:
        """Called after each update that was applied, before the EMA moves. It may return values to log."""

    def end_update(self, step: int) -> None:
        """Called when update number `step` has its final weights, whether it was applied or skipped."""

    def check_result(self) -> None:
        """Raise RunError if the finished run cannot have learned anything, so that it is not exported."""

    def close(self, error: BaseException | None) -> None:
        """Let go of what `begin` opened. The run has exported, or has ended with `error`."""

    def updates_per_epoch(self) -> float:
        return 1

    def samples_per_update(self) -> float:
        return self.config.train.batch_size

    def validation(self) -> Update | None:
        """Held-out micro-batches, whose mean loss repeats exactly."""
        return None

    def held_out(self, count: int) -> Iterator[Inputs]:
        """Up to `count` inputs in batches, with their real images if any, the same on every process."""
        prompts = self.config.sample.preview_prompts or [""]
        yield Inputs([prompts[index % len(prompts)] for index in range(count)])

    def fingerprints(self) -> dict[str, str]:
        """A hash of each part of the data, by its name in a sentence. Resuming is refused if one has changed."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Tensors and JSON values to resume from. Every process is called, and the first one's are saved."""
        return {}

    def freeze_state(self) -> Callable[[], dict[str, Any]]:
        """A function that gives the present `state_dict` later, if the next update is broken off.

        It is called after every update, so a trainer with a large state should put off the copying.
        """
        state = map_leaves(_copied, self.state_dict())
        return lambda: state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` gave. Called after `prepare`."""


def _copied(_path: KeyPath, value: Any) -> Any:
    """A leaf of a state. Unlike deepcopy, this also takes tensors that are part of a graph."""
    return value.detach().clone() if isinstance(value, Tensor) else value


class FoundTrainer(NamedTuple):
    kind: type[Trainer]
    settings: BaseModel


def find_trainer(config: TrainerSettings) -> FoundTrainer:
    kind = plugins.find(config.reference)
    if not (isinstance(kind, type) and issubclass(kind, Trainer)):
        raise InputError(f"trainer.type: {config.type} is not a subclass of diffusion_rl.Trainer")
    if inspect.isabstract(kind):
        raise InputError(f"trainer.type: {config.type} lacks {', '.join(sorted(kind.__abstractmethods__))}")
    if config.model_extra is None:  # a built-in trainer's keys are already validated
        return FoundTrainer(kind, config)
    return FoundTrainer(kind, _plugin_settings(kind.Settings, config.type, dict(config.model_extra)))


def _plugin_settings(model: type[BaseModel], name: str, raw: dict[str, object]) -> BaseModel:
    fields = model.model_fields
    known = {*fields, *(field.alias for field in fields.values() if field.alias)}
    for key in raw:
        if key not in known:  # even if its own model would ignore it
            raise InputError(f"{name}: trainer.{key}: unknown key{nearest(key, known)}")
    if "type" in fields:  # it extends a built-in trainer's settings
        literals = get_args(fields["type"].annotation)
        raw["type"] = literals[0] if literals else name
    return validate(model, raw, name, prefix="trainer")


@micro_batches()
def accumulate(trainer: Trainer, update: Update, backward: Callable[[Tensor], None] | None = None) -> dict[str, float]:
    """This process's share of the mean of each of the loss's terms. `backward` is given each micro-batch's share."""
    sums: dict[str, Tensor | float] = defaultdict(float)
    for batch in update.batches:
        shares = {name: values.sum() / update.size for name, values in trainer.loss(batch).items()}
        if backward:
            backward(shares["loss"])
        for name, share in shares.items():
            sums[name] += share.detach()
    return {name: float(total) for name, total in sums.items()}
