"""Estimating a reward's gradient from a few finished samples that lie close together."""

import math

import torch
from torch import Tensor

_LEAST_VARIANCE = 1e-12


def refreshed(noise: Tensor, fresh: Tensor, share: float) -> Tensor:
    """sqrt(1 - share) noise + sqrt(share) fresh, which has unit variance if both have."""
    return math.sqrt(1 - share) * noise + math.sqrt(share) * fresh


def regression_directions(samples: Tensor, ridge: float) -> Tensor:
    """[groups, G, C, H, W]: directions V for which sum_i A_i V_i is the slope of a plane fitted to any values A_i.

    With the rows of U the group's `samples` less their mean, scaled to mean(U^2) = 1, and with D dimensions,
    V = (U U^T / D + ridge I)^-1 U. That is ridge regression in its dual form (Saunders et al. 1998).
    """
    rows = samples.flatten(2)
    centered = rows - rows.mean(1, keepdim=True)
    variance = centered.square().mean((1, 2), keepdim=True)
    scaled = centered / variance.clamp(min=_LEAST_VARIANCE).sqrt()
    gram = scaled @ scaled.mT / scaled.shape[2]
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    return torch.linalg.solve(gram + ridge * identity, scaled).view_as(samples)
