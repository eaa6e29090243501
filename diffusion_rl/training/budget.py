"""Holding the model within a drift budget."""

import math
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.evaluation.probe import Probe
from diffusion_rl.functional import pictures
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.trainers.rewarded import RewardedTrainer

log = redaction.logger(__name__)

_IMAGES = 16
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
# So little noise in the sampler changes nothing but how the network rounds.
_FAINT_ETA = 1e-3
_STALLED_LR_FACTOR = 1e-3
_STALLED = (
    "to hold trainer.drift_budget = %g, the learning rate has fallen under a thousandth of train.lr. Either that is "
    "far too high, or the budget is so small that rounding in half precision fills it"
)


@dataclass
class Controller:
    """Sets the anchor's weight and a factor of the learning rate from the measured drift."""

    anchor_weight: float
    level: float = _LEAST_LEVEL
    lr_factor: float = 2.0**-_MOST_DOUBLINGS
    is_warming_up: bool = True

    def steer_anchor(self, excess: float, least_weight: float) -> None:
        """`excess` is the drift's excess over the aim, as a share of the aim."""
        change = 2 ** _clip(excess / _EXCESS_THAT_DOUBLES_THE_LEVEL, -0.5, 0.5)
        self.level = _clip(self.level * change, max(_LEAST_LEVEL, least_weight), _GREATEST_LEVEL)
        response = 2 ** _clip(excess / _EXCESS_THAT_DOUBLES_THE_RESPONSE, -10, 2)
        self.anchor_weight = max(least_weight, self.level * response)

    def steer_lr(self, excess: float, room: float, kept: float, check_every: int) -> None:
        """Long updates fill the budget with their noise, and leave none of it for the reward.

        `room` is how many times longer the latest updates could have been, and `kept` the share that a pull left.
        """
        fastest_rise = (2.0 if self.is_warming_up else _FASTEST_LR_RISE) ** min(check_every, _MOST_DOUBLINGS)
        change = _clip(room, _FASTEST_LR_FALL, fastest_rise if excess < 0 else 1.0)
        if kept < 1:
            change = min(change, kept)
        self.lr_factor = min(1.0, self.lr_factor * change)
        if change < 2 or self.lr_factor == 1:
            self.is_warming_up = False


class Check(NamedTuple):
    """What a check found of some weights. Making it changes nothing."""

    found: Tensor
    """Their thumbnails."""
    held: Tensor
    """The thumbnails after any pull."""
    pulled: WeightCopy | None
    """The weights after the pull, if they were over the budget."""
    kept: float
    """The share of their distance from the start that the pull left."""


class DriftBudget:
    """Measures the drift on fixed seeds, steers the anchor and the learning rate, and pulls back what is over.

    An anchor takes several updates to act, and cannot make an update shorter, which is why the other two are needed.
    It draws the starting model's pictures, so create it before training or restoring.
    """

    def __init__(self, trainer: RewardedTrainer) -> None:
        settings, config = trainer.settings, trainer.config
        assert settings.drift_budget
        assert trainer.anchor
        self.model = trainer.model
        self.anchor = trainer.anchor
        self.start_weights = trainer.start
        self.limit = settings.drift_budget
        self.check_every = settings.drift_check_every
        self.longest_stride = settings.longest_stride * self.limit
        self.least_weight = settings.anchor_weight if settings.has_scale_free_loss else 0.0
        self.controller = Controller(self.least_weight)
        self.anchor.weight = self.least_weight
        self.unchecked_updates = 0
        self.has_checked = False
        """Whether the present weights were held by this very budget."""

        prompts = trainer.prompts.some(trainer.prompts.training, _IMAGES // 2, "budget")
        steps = min(config.training_sample.steps, _MOST_STEPS)
        sampler = config.sample.model_copy(update={"steps": steps, "eta": 0.0, "sampler": None})
        key = (config.seed, "budget")
        self.probe = Probe.of(Inputs(prompts), _IMAGES // len(prompts), sampler, key, trainer.processes)
        self.start = self.latest = self.probe.thumbnails(self.model)

        # In half precision any update moves the pictures a little, however short it is. That is allowed for.
        jittered = replace(self.probe, sampler=sampler.model_copy(update={"eta": _FAINT_ETA}))
        self.rounding_stride = 2 * pictures.stride(jittered.thumbnails(self.model), self.start, self.start)

    def is_due(self, updates_applied: int) -> bool:
        return updates_applied % self.check_every == 0 or self.controller.is_warming_up

    def drift(self, thumbnails: Tensor) -> float:
        return pictures.drift(thumbnails, self.start)

    def check(self, weights: WeightCopy | None = None) -> Check:
        """Measure `weights`, or else the model's own. If they are over the budget, pull a copy towards the start."""
        found = held = self._draw(weights)
        pulled = None
        kept = 1.0
        while self.drift(held) > self.limit and kept > 1e-6:  # below which the drift is rounding alone
            pulled = pulled or WeightCopy(self.start_weights.parameters, values=weights.values if weights else None)
            share = max(_AIM * self.limit / self.drift(held), _SMALLEST_PULL)
            pulled.shrink_towards(self.start_weights.values, share)
            kept *= share
            held = self._draw(pulled)
        return Check(found, held, pulled, kept)

    def _draw(self, weights: WeightCopy | None) -> Tensor:
        with weights.active() if weights else nullcontext():
            return self.probe.thumbnails(self.model)

    def hold(self, check: Check | None) -> dict[str, float]:
        """Act on the check of an update that was applied, if one was due. Returns what to log."""
        self.unchecked_updates += 1
        self.has_checked = check is not None
        if check is None:
            return {}
        if check.pulled:
            check.pulled.write_to_parameters()
        controller = self.controller
        excess = self.drift(check.found) / (_AIM * self.limit) - 1
        controller.steer_anchor(excess, self.least_weight)
        self.anchor.weight = controller.anchor_weight

        stride = pictures.stride(check.found, self.latest, self.start)
        longest_stride = self.longest_stride * self.unchecked_updates + self.rounding_stride
        earlier_factor = controller.lr_factor
        controller.steer_lr(excess, longest_stride / stride if stride else math.inf, check.kept, self.check_every)
        if controller.lr_factor < _STALLED_LR_FACTOR <= earlier_factor:
            log.warning(_STALLED, self.limit)

        self.latest = check.held
        self.unchecked_updates = 0
        return {"drift": self.drift(check.held), "anchor_weight": self.anchor.weight}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.controller) | {"unchecked_updates": self.unchecked_updates, "latest": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.controller = Controller(**{name: state[name] for name in asdict(self.controller)})
        self.anchor.weight = self.controller.anchor_weight
        self.unchecked_updates = state["unchecked_updates"]
        self.latest = state["latest"].to(self.start)


def _clip(value: float, least: float, most: float) -> float:
    return max(least, min(value, most))
