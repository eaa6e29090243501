"""A loss that holds the model near the one that it started as."""

from typing import NamedTuple

import torch
from torch import Tensor

from diffusion_rl.functional.losses import distance
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.objectives.copies import WeightCopy
from diffusion_rl.sampling.sampler import Predictor, Sampler


class AnchorPoint(NamedTuple):
    """Noisy samples on the model's own trajectories, and what the starting model makes of them."""

    x: Tensor
    positions: list[int]
    reference_x0: Tensor


class Anchor:
    """Make it while the model has its starting weights."""

    def __init__(self, model: DiffusionModel, sampler: Sampler, weight: float) -> None:
        self.weight = weight
        self.sampler = sampler
        self.reference = WeightCopy(trained_weights(model))

    @torch.no_grad()
    def at(self, predict: Predictor, x: Tensor, positions: list[int]) -> AnchorPoint:
        with self.reference.active():
            return AnchorPoint(x, positions, self.sampler.estimate(predict, x, positions))

    def added_to(self, terms: dict[str, Tensor], point: AnchorPoint, x0: Tensor) -> dict[str, Tensor]:
        """Add weight x mean((x0 - reference x0)^2) to the loss, for the trained model's estimate `x0` at `point`."""
        squared = distance(x0, point.reference_x0, "l2")
        return terms | {"loss": terms["loss"] + self.weight * squared, "anchor": squared}
