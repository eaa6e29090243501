"""A stand-in for a reward, fitted by ridge regression on a denoiser's features, and the target that it gives.

It is this package's own method. Its relatives are SEIKO (Uehara et al. 2024) and HERO (Hiranaka et al. 2024), which
learn a stand-in online, and LRM (Zhang et al. 2025), which scores with a denoiser's features.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CELLS = 2
_RIDGES = (0.03, 0.1, 0.3, 1.0, 3.0)
_SHARINGS = (0.1, 0.5, 0.9)


def pooled_features(latents: Tensor, maps: Sequence[Tensor]) -> list[Tensor]:
    """[B, 4 C] for the latents and for each of `maps` [B, C, H, W], as means over 2 x 2 cells.

    Each position of a map is first scaled to unit length, so that a few large activations do not decide.
    """
    unit_maps = [F.normalize(features.float()) for features in maps]
    return [F.adaptive_avg_pool2d(features, _CELLS).flatten(1) for features in (latents, *unit_maps)]


def centred_by_group(values: Tensor, groups: Tensor) -> Tensor:
    """`values` [N, D] less the mean of their group, where `groups` [N] numbers the groups from 0."""
    counts = torch.bincount(groups)
    sums = values.new_zeros(len(counts), values.shape[1]).index_add(0, groups, values)
    return values - (sums / counts.clamp(min=1)[:, None])[groups]


def spread_within_groups(scores: Tensor, groups: Tensor) -> float:
    """The pooled standard deviation of `scores` [N] about their group's mean, or 0 if none differs from it."""
    if len(set(zip(groups.tolist(), scores.tolist(), strict=True))) == len(groups.unique()):
        return 0.0
    degrees_of_freedom = len(scores) - len(groups.unique())
    return float((centred_by_group(scores[:, None], groups).square().sum() / degrees_of_freedom).sqrt())


class Ridge(NamedTuple):
    """A kernel ridge regression for each of R ridges. Both tensors are [R, N]."""

    duals: Tensor
    errors: Tensor
    """Each score, less what a fit to all the others predicts for it. NaN for a score that is alone in its group."""


def ridge_regression(kernel: Tensor, scores: Tensor, groups: Tensor, ridges: Tensor) -> Ridge:
    """Fit `scores` [N] with a free constant for each group, given the `kernel` [N, N] of features centred by group.

    With P the centring by group and A = P (K + ridge I)^-1 P: duals = A y, and the leave-one-out error of score i
    is duals_i / A_ii (Rifkin and Lippert 2007).
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(kernel)
    basis = centred_by_group(eigenvectors, groups)
    inverses = 1 / (eigenvalues.clamp(min=0) + ridges[:, None])
    duals = (inverses * (scores @ basis)) @ basis.T
    diagonals = inverses @ basis.square().T
    is_alone = torch.bincount(groups)[groups] == 1
    return Ridge(duals, (duals / diagonals).masked_fill(is_alone, torch.nan))


@dataclass(frozen=True)
class Critic:
    """critic(features, group) = features . (shared + own[group]), up to a constant."""

    shared: Tensor  # [D]
    own: Tensor  # [groups, D]
    predictions: Tensor
    """[N]: each score as a fit to all the others predicts it."""
    r_squared: float
    """The share of the variance within groups that those predictions explain."""

    def weights(self, group: int | None) -> Tensor:
        """[D]. A group that has no scores gets what all groups share."""
        return self.shared if group is None else self.shared + self.own[group]


def fit_critic(blocks: Sequence[Tensor], scores: Tensor, groups: Tensor) -> Critic:
    """Fit `scores` [N] on the features of some `blocks` [N, D_i], which are each scaled to the same total variance.

    The kernel is (features . features') (s + (1 - s) [same group]). The ridge and s have the least leave-one-out error.
    """
    centred = [centred_by_group(block.float(), groups) for block in blocks]
    lengths = [(len(blocks) * block.square().sum(1).mean()).sqrt().clamp(min=1e-12) for block in centred]
    scales = torch.cat([length.expand(block.shape[1]) for block, length in zip(centred, lengths, strict=True)])
    features = torch.cat(centred, dim=1) / scales
    products = (features @ features.T).double()
    same_group = groups[:, None] == groups

    sharings = _SHARINGS if groups.max() > 0 else (1.0,)
    ridges = torch.tensor(_RIDGES, dtype=torch.float64)
    fits = [ridge_regression(products * torch.where(same_group, 1, s), scores, groups, ridges) for s in sharings]
    squared_errors = torch.stack([fit.errors.square().nanmean(1) for fit in fits])
    which, ridge = divmod(int(squared_errors.argmin()), len(ridges))
    duals, errors = (values[ridge] for values in fits[which])

    without_features = ridge_regression(torch.zeros_like(products), scores, groups, ridges[:1]).errors
    r_squared = 1 - float(errors.square().nanmean() / without_features.square().nanmean())
    terms = duals.float()[:, None] * features / scales
    own = terms.new_zeros(int(groups.max()) + 1, terms.shape[1]).index_add(0, groups, terms)
    return Critic(sharings[which] * terms.sum(0), (1 - sharings[which]) * own, scores - errors, r_squared)


def agreement(predictions: Tensor, scores: Tensor, groups: Tensor) -> float:
    """Of the pairs within a group whose scores differ, the share that the predictions put in the right order."""
    is_better = (scores[:, None] > scores) & (groups[:, None] == groups)
    return float((predictions[:, None] > predictions)[is_better].double().mean())


def input_shift(gradient: Tensor, alpha: Tensor, sigma: Tensor, longest: float) -> Tensor:
    """delta = (sigma / alpha) g for `gradient` g [B, C, H, W], shortened where its RMS passes `longest`.

    The denoiser of p(x0) exp(g . x0) at x_t is the denoiser of p at x_t + sigma delta. So the starting model itself
    gives the target, which is always something that it would draw.
    """
    delta = sigma / alpha.clamp(min=1e-3) * gradient  # alpha is 0 at a flow's first step
    rms = delta.square().mean((1, 2, 3), keepdim=True).sqrt()
    return delta * (longest / rms.clamp(min=longest))
