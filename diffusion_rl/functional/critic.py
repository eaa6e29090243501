"""A stand-in for a reward, fitted by ridge regression on a denoiser's features, and the push that it gives.

It is this package's own method. Its relatives are classifier guidance (Dhariwal and Nichol 2021), linear probes of a
denoiser (Xiang et al. 2023), and HERO (Hiranaka et al. 2024), which learns a stand-in from clicks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_RIDGES = (0.5, 2.0, 8.0)
_SHARINGS = (0.1, 0.5, 0.9)
# A fit costs the cube of its pictures, so the many fits that choose its settings see only the latest.
_PICTURES_TO_CHOOSE_BY = 256
_HANDICAP = 1.25  # with few scores, a smaller lead is mostly chance
_WILD_DEVIATIONS = 3.0
_MOST_NOISE_TO_SIGNAL = 12.0


def cell_means(maps: Tensor) -> Tensor:
    """[B, C, 4]: the means of `maps` [B, C, H, W] over 2 x 2 cells. An odd side's middle is in both halves."""
    # A Mac's GPU has no adaptive pooling for odd sides.
    rows, columns = ((slice((side + 1) // 2), slice(side // 2, None)) for side in maps.shape[2:])
    return torch.stack([maps[:, :, row, column].mean((2, 3)) for row in rows for column in columns], dim=2)


def centred_by_group(values: Tensor, groups: Tensor) -> Tensor:
    """`values` [N, ...] less the mean of their group, where `groups` [N] numbers the groups from 0."""
    counts = torch.bincount(groups).clamp(min=1)
    rows = values.reshape(len(values), -1)
    sums = rows.new_zeros(len(counts), rows.shape[1]).index_add(0, groups, rows)
    return values - (sums / counts[:, None])[groups].view_as(values)


def spread_within_groups(scores: Tensor, groups: Tensor) -> float:
    """The pooled standard deviation of `scores` [N] about their group's mean, or 0 if none differs from it."""
    if len(set(zip(groups.tolist(), scores.tolist(), strict=True))) == len(groups.unique()):
        return 0.0
    degrees_of_freedom = len(scores) - len(groups.unique())
    return float((centred_by_group(scores, groups).square().sum() / degrees_of_freedom).sqrt())


def standardized(scores: Tensor, groups: Tensor) -> Tensor:
    """`scores` [N] with a mean of 0 in each group and a spread of 1, or zeros if no group's scores differ."""
    spread = spread_within_groups(scores, groups)
    return centred_by_group(scores, groups) / spread if spread else torch.zeros_like(scores)


def without_outliers(scores: Tensor, groups: Tensor) -> Tensor:
    """`scores` [N], each at most three usual deviations from its group's median.

    The usual deviation is the upper quartile of those that are not 0, so a rare yes among many a no stays as it is.
    Ranks would bound an outlier too, but would make much of the tiny differences among pictures that are all right.
    """
    medians = torch.empty_like(scores)
    for group in groups.unique():
        medians[groups == group] = scores[groups == group].median()
    deviations = (scores - medians).abs()
    if not deviations.any():
        return scores
    limit = _WILD_DEVIATIONS * deviations[deviations > 0].quantile(0.75, interpolation="lower")
    return scores.clamp(medians - limit, medians + limit)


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


class View(NamedTuple):
    """Some of the blocks of features, by their places, with their four cells apart or averaged."""

    blocks: Sequence[int]
    keeps_layout: bool


class Observations(NamedTuple):
    """What a critic is fitted to. Every tensor has N rows."""

    blocks: Sequence[Tensor]
    """Each [N, C, 4]."""
    scores: Tensor
    groups: Tensor
    """Scores are compared only within a group, whose level is free."""
    prompts: Tensor
    """Numbered from 0. Each prompt may have a direction of its own, beside the one that all share."""

    def latest(self, count: int) -> "Observations":
        blocks = [block[-count:] for block in self.blocks]
        return Observations(blocks, self.scores[-count:], self.groups[-count:], self.prompts[-count:])


class Fit(NamedTuple):
    """value = the sum over the chosen blocks of features . (shared + own[prompt]), up to a constant."""

    shared: dict[int, Tensor]
    """[C, 4] by the block's place."""
    own: dict[int, Tensor]
    """[prompts, C, 4] by the block's place."""
    predictions: Tensor
    """[N]: each score as a fit to all the others predicts it."""
    r_squared: float
    """The share of the variance within groups that those predictions explain."""


class _Scaled(NamedTuple):
    features: Tensor
    scale: Tensor


def _scaled_blocks(observed: Observations, view: View) -> list[_Scaled]:
    """The view's blocks, centred by group, so that the kernel's mean diagonal is 1 and each block has an equal part.

    No channel keeps more than the median channel's spread, because transformers have a few huge ones.
    """
    scaled = []
    for place in view.blocks:
        block = centred_by_group(observed.blocks[place], observed.groups)
        if not view.keeps_layout:
            block = block.mean(2, keepdim=True).expand_as(block)
        spreads = block.square().mean((0, 2)).sqrt()[:, None]
        scale = 1 / spreads.clamp(min=spreads.median().clamp(min=1e-9))
        length = (len(view.blocks) * (block * scale).square().sum((1, 2)).mean()).sqrt()
        scale = scale / length.clamp(min=1e-9)
        scaled.append(_Scaled(block * scale, scale))
    return scaled


def _products(blocks: Sequence[_Scaled]) -> Tensor:
    features = torch.cat([block.features.flatten(1) for block in blocks], dim=1)
    return (features @ features.T).double()


def _regression(observed: Observations, products: Tensor, sharing: float, ridges: Sequence[float]) -> Ridge:
    """The kernel is (features . features') (sharing + (1 - sharing) [same prompt])."""
    same_prompt = observed.prompts[:, None] == observed.prompts
    kernel = products * torch.where(same_prompt, 1, sharing)
    return ridge_regression(kernel, observed.scores, observed.groups, torch.tensor(ridges, dtype=torch.float64))


def _best_settings(observed: Observations, views: Sequence[View]) -> tuple[View, float, float]:
    """The view, the sharing and the ridge with the least leave-one-out error. The first view's blocks are favoured."""
    sharings = _SHARINGS if len(observed.prompts.unique()) > 1 else (1.0,)
    tried = []
    for view in views:
        products = _products(_scaled_blocks(observed, view))
        handicap = 1.0 if view.blocks == views[0].blocks else _HANDICAP
        for sharing in sharings:
            errors = handicap * _regression(observed, products, sharing, _RIDGES).errors.square().nansum(1)
            tried += [(float(error), (view, sharing, ridge)) for error, ridge in zip(errors, _RIDGES, strict=True)]
    _, settings = min(tried, key=lambda trial: trial[0])
    return settings


def fit_critic(observed: Observations, views: Sequence[View]) -> Fit:
    view, sharing, ridge = _best_settings(observed.latest(_PICTURES_TO_CHOOSE_BY), views)
    blocks = _scaled_blocks(observed, view)
    (duals,), (errors,) = _regression(observed, _products(blocks), sharing, [ridge])

    shared, own = {}, {}
    for place, block in zip(view.blocks, blocks, strict=True):
        terms = duals.float()[:, None, None] * block.features * block.scale
        by_prompt = terms.new_zeros(int(observed.prompts.max()) + 1, *terms.shape[1:])
        shared[place] = sharing * terms.sum(0)
        own[place] = (1 - sharing) * by_prompt.index_add(0, observed.prompts, terms)

    sizes = torch.bincount(observed.groups)[observed.groups]
    errors_of_the_mean = centred_by_group(observed.scores, observed.groups) * sizes / (sizes - 1)
    r_squared = 1 - float(errors.square().nanmean() / errors_of_the_mean.square().nanmean())
    return Fit(shared, own, observed.scores - errors, r_squared)


def agreement(predictions: Tensor, scores: Tensor, groups: Tensor) -> float:
    """Of the pairs within a group whose scores differ, the share that the predictions put in the right order."""
    is_better = (scores[:, None] > scores) & (groups[:, None] == groups)
    return float((predictions[:, None] > predictions)[is_better].double().mean())


def guided_change(gradient: Tensor, alpha: Tensor, sigma: Tensor) -> Tensor:
    """(sigma^2 / alpha) g: how the estimate of x0 changes when g [B, C, H, W] is added to the score of x_t.

    This is Tweedie's formula (Efron 2011). Near pure noise, where alpha vanishes, sigma / alpha is bounded.
    """
    return sigma * (sigma / alpha).clamp(max=_MOST_NOISE_TO_SIGNAL) * gradient


def without_contrast(change: Tensor, x0: Tensor) -> Tensor:
    """`change` less its part along x0 - mean(x0), which would only raise the contrast. Both are [B, ...]."""
    direction = F.normalize(x0.flatten(1) - x0.flatten(1).mean(1, keepdim=True))
    along = (change.flatten(1) * direction).sum(1, keepdim=True)
    return change - (along * direction).view_as(change)
