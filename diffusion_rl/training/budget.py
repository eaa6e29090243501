"""Holding the model within a drift budget."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.trainers import RewardedSettings
from diffusion_rl.evaluation.probe import FixedSeeds
from diffusion_rl.functional import pictures
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.parallel.processes import Processes

if TYPE_CHECKING:
    from diffusion_rl.trainers.rewarded import Anchor, Prompts

log = redaction.logger(__name__)


_PROBES = 16
_MOST_STEPS = 10
# The controller aims at this share of the budget, so that ordinary updates stay inside it.
_AIM = 0.9
# The anchor's weight is a level times a response. Both follow the drift's excess over the aim, as a share of the aim.
# The level finds the reward's scale over many updates, and the response acts at once, so the drift does not swing.
_EXCESS_THAT_DOUBLES_THE_LEVEL = 0.4
_EXCESS_THAT_DOUBLES_THE_RESPONSE = 0.05
_LEAST_LEVEL, _GREATEST_LEVEL = 0.01, 1e4
_SMALLEST_PULL = 0.25
_FASTEST_LR_FALL, _FASTEST_LR_RISE = 0.5, 1.05
# One wild first update can spoil a run, so the learning rate starts low and doubles until something holds it back.
_MOST_DOUBLINGS = 5
_FIRST_LR_FACTOR = 2.0**-_MOST_DOUBLINGS
# So little noise in the sampler changes nothing but how the network rounds.
_FAINT_ETA = 1e-3
_STALLED_LR_FACTOR = 1e-3
_STALLED = (
    "to hold trainer.drift_budget = %g, the learning rate has fallen under a thousandth of train.lr. Either that is "
    "far too high, or the budget is so small that rounding in half precision fills it"
)


class DriftBudget:
    """Measures the drift every few updates, on fixed seeds, and steers the anchor's weight by it.

    An anchor takes several updates to act, and cannot make an update shorter. So a model that has passed the budget
    is also pulled straight back towards its start, and the learning rate falls where updates are too long.

    Make it while the model has its starting weights.
    """

    def __init__(
        self,
        settings: RewardedSettings,
        anchor: "Anchor",
        config: Stage,
        model: DiffusionModel,
        prompts: "Prompts",
        processes: Processes,
    ) -> None:
        assert settings.drift_budget
        self.limit = settings.drift_budget
        self.check_every = settings.drift_check_every
        self.longest_stride = settings.longest_stride * self.limit
        self.least_weight = settings.anchor_weight if settings.has_scale_free_loss else 0.0
        self.updates = self.unchecked_updates = 0
        self.anchor = anchor
        self.anchor.weight = self.least_weight
        self.level = _LEAST_LEVEL
        self.lr_factor = _FIRST_LR_FACTOR
        self.is_warming_up = True
        chosen = prompts.some(prompts.training, _PROBES // 2, "budget")
        steps = min(config.training_sample.steps, _MOST_STEPS)
        sample = config.sample.model_copy(update={"steps": steps, "eta": 0.0})
        self.probes = FixedSeeds(model, sample, chosen, _PROBES // len(chosen), (config.seed, "budget"), processes)
        self.start = self.latest = _draw(self.probes)

        # In half precision any update moves the pictures a little, however short it is. That is allowed for.
        jittered = _draw(replace(self.probes, settings=sample.model_copy(update={"eta": _FAINT_ETA})))
        self.rounding_stride = 2 * pictures.stride(jittered, self.start, self.start)

    def _measure(self) -> float:
        """Draw from the present weights, and return their drift."""
        self.latest = _draw(self.probes)
        return pictures.drift(self.latest, self.start)

    def hold(self) -> dict[str, float]:
        """Call in every process after each update. Returns what to log."""
        self.updates += 1
        self.unchecked_updates += 1
        if self.updates % self.check_every and not self.is_warming_up:
            return {}
        aim = _AIM * self.limit
        previous = self.latest
        drift = self._measure()
        self._steer_anchor(drift / aim - 1)
        lr_change = self._lr_change(pictures.stride(self.latest, previous, self.start), may_rise=drift < aim)

        kept = 1.0
        while drift > self.limit and kept > 1e-6:  # below which the drift is rounding alone
            share = max(aim / drift, _SMALLEST_PULL)
            self.anchor.reference.attract(share)
            kept *= share
            drift = self._measure()
        if kept < 1:
            lr_change = min(lr_change, kept)
        if self.lr_factor * lr_change < _STALLED_LR_FACTOR <= self.lr_factor:
            log.warning(_STALLED, self.limit)
        self.lr_factor = min(1.0, self.lr_factor * lr_change)
        if lr_change < 2 or self.lr_factor == 1:
            self.is_warming_up = False
        self.unchecked_updates = 0
        return {"drift": drift, "anchor_weight": self.anchor.weight}

    def _lr_change(self, stride: float, may_rise: bool) -> float:
        """Long updates fill the budget with their noise, and leave none of it for the reward."""
        longest_stride = self.longest_stride * self.unchecked_updates + self.rounding_stride
        room = longest_stride / stride if stride else math.inf
        fastest_rise = (2.0 if self.is_warming_up else _FASTEST_LR_RISE) ** min(self.check_every, _MOST_DOUBLINGS)
        return _clip(room, _FASTEST_LR_FALL, fastest_rise if may_rise else 1.0)

    def _steer_anchor(self, excess: float) -> None:
        change = 2 ** _clip(excess / _EXCESS_THAT_DOUBLES_THE_LEVEL, -0.5, 0.5)
        self.level = _clip(self.level * change, max(_LEAST_LEVEL, self.least_weight), _GREATEST_LEVEL)
        response = 2 ** _clip(excess / _EXCESS_THAT_DOUBLES_THE_RESPONSE, -10, 2)
        self.anchor.weight = max(self.least_weight, self.level * response)

    def state_dict(self) -> dict[str, Any]:
        learning_rate = {"lr_factor": self.lr_factor, "is_warming_up": self.is_warming_up}
        checks = {"updates": self.updates, "unchecked_updates": self.unchecked_updates, "latest": self.latest}
        return {"level": self.level, "anchor_weight": self.anchor.weight, **learning_rate, **checks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.level = state["level"]
        self.anchor.weight = state["anchor_weight"]
        self.lr_factor = state["lr_factor"]
        self.is_warming_up = state["is_warming_up"]
        if "latest" in state:
            self.updates, self.unchecked_updates = state["updates"], state["unchecked_updates"]
            self.latest = state["latest"].to(self.start)
        else:  # the checkpoint is from when every update was checked
            self._measure()


def _draw(probes: FixedSeeds) -> Tensor:
    """A pixel that is not a number counts as far from any picture."""
    thumbnails = probes.by_prompt([pictures.thumbnails(images) for images, _ in probes.own_batches()])
    return thumbnails.nan_to_num(1e3)


def _clip(value: float, least: float, most: float) -> float:
    return max(least, min(value, most))
