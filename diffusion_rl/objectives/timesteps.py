"""Which noise levels supervised training visits. They are indices into the schedule's training timesteps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Generator, Tensor

from diffusion_rl.functional import timesteps
from diffusion_rl.functional.randomness import uniform
from diffusion_rl.functional.schedule import Schedule
from diffusion_rl.parallel.processes import Processes


class FixedTimesteps:
    """Draws from `probabilities` [T], which stay as they are."""

    def __init__(self, probabilities: Tensor) -> None:
        self.probabilities = probabilities

    def draw(self, generators: Sequence[Generator]) -> Tensor:
        return timesteps.draw_indices(self.probabilities, uniform(generators))

    def importance(self, indices: Tensor) -> Tensor:
        """[B]: the factor of each draw's loss."""
        return torch.ones(len(indices))

    def begin_update(self) -> None:
        """Forget the losses of an update that was not applied."""

    def record(self, indices: Tensor, losses: Tensor) -> None:
        """Note a micro-batch's losses."""

    def end_update(self) -> None:
        """Learn from the losses of an update that was applied."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take what `state_dict` gave."""


class LossAwareTimesteps(FixedTimesteps):
    """Draws more often where the loss is high, and corrects for it (Nichol and Dhariwal 2021)."""

    def __init__(self, count: int, processes: Processes) -> None:
        self.processes = processes
        self.indices: list[Tensor] = []
        self.losses: list[Tensor] = []
        self._set_history(torch.full((count, timesteps.LOSS_HISTORY), torch.nan))

    def _set_history(self, history: Tensor) -> None:
        self.history = history
        self.probabilities = timesteps.loss_aware_probabilities(history)

    def importance(self, indices: Tensor) -> Tensor:
        return 1 / (len(self.probabilities) * self.probabilities[indices]).float()

    def begin_update(self) -> None:
        self.indices.clear()
        self.losses.clear()

    def record(self, indices: Tensor, losses: Tensor) -> None:
        self.indices.append(indices)
        self.losses.append(losses.detach())

    def end_update(self) -> None:
        indices = self.processes.gather(torch.cat(self.indices))
        losses = self.processes.gather(torch.cat(self.losses))
        self._set_history(timesteps.record_losses(self.history, indices, losses))

    def state_dict(self) -> dict[str, Any]:
        return {"loss_history": self.history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_history(state["loss_history"])


def timestep_sampler(kind: str, schedule: Schedule, processes: Processes) -> FixedTimesteps:
    count = len(schedule.training_timesteps())
    if kind == "auto":
        kind = schedule.usual_timestep_sampling
    if kind == "loss_aware":
        return LossAwareTimesteps(count, processes)
    if kind == "logit_normal":
        return FixedTimesteps(timesteps.logit_normal_probabilities(count))
    return FixedTimesteps(timesteps.uniform_probabilities(count))
