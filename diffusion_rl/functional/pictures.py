"""How pictures compare with those that the starting model drew from the same seeds.

Pictures are [prompts, seeds, 3, H, W] unless a function says otherwise. None of this needs a network.
"""

import math

import torch.nn.functional as F
from torch import Tensor

_THUMBNAIL_SIDE = 64
# Half a level of 8 bits, squared. It stands in for a variance of zero.
_LEAST_VARIANCE = (0.5 / 255) ** 2


def thumbnails(images: Tensor) -> Tensor:
    """Images [B, 3, H, W] at 64 px at most and on the CPU, so that the measures mean the same at every size."""
    height, width = (min(side, _THUMBNAIL_SIDE) for side in images.shape[-2:])
    return F.adaptive_avg_pool2d(images.cpu(), (height, width))


def seed_variance(pictures: Tensor) -> Tensor:
    """[prompts]: a pixel's variance over the seeds, as a mean over the pixels."""
    return pictures.var(1).flatten(1).mean(1).clamp(min=_LEAST_VARIANCE)


def drift(pictures: Tensor, start: Tensor) -> float:
    """sqrt(mean((pictures - start)^2) / (2 seed variance of start)).

    Two seeds of one prompt differ by twice that variance, so at 1 the pictures have changed as a new seed changes them.
    """
    return float(((pictures - start).square().mean() / (2 * seed_variance(start).mean())).sqrt())


def stride(pictures: Tensor, previous: Tensor, start: Tensor) -> float:
    """The median picture's change from `previous`, in the unit of `drift`. A few that flip over do not sway it."""
    changes = (pictures - previous).square().flatten(2).mean(2)
    return float((changes.median() / (2 * seed_variance(start).mean())).sqrt())


def variety(pictures: Tensor, start: Tensor) -> float:
    """The pixels' standard deviation over the seeds of a prompt, as a share of the start's."""
    return float((seed_variance(pictures).mean() / seed_variance(start).mean()).sqrt())


def chance_distance(first: Tensor, second: Tensor) -> float:
    """sqrt(var1 / N1 + var2 / N2): how far apart the mean pictures of two sets [N, 3, H, W] are by chance alone."""
    return math.sqrt(sum(float(own.var(0).mean()) / len(own) for own in (first, second) if len(own) > 1))


def distance_of_means(first: Tensor, second: Tensor) -> float:
    """The RMS difference of the mean pictures of two sets [N, 3, H, W], less what the chance of few pictures adds.

    Its square is mean((m1 - m2)^2) - var1 / N1 - var2 / N2, which is unbiased for independent sets.
    """
    squared = (first.mean(0) - second.mean(0)).square().mean() - chance_distance(first, second) ** 2
    return float(squared.clamp(min=0).sqrt())


def contrast(images: Tensor) -> Tensor:
    """[B]: the standard deviation over the pixels of each of `images` [B, 3, H, W], which is 0 for a flat colour.

    It is that of the strongest channel, so that a white thing that turns blue has lost none.
    """
    return images.var((2, 3)).amax(1).clamp(min=_LEAST_VARIANCE).sqrt()


def grain(images: Tensor) -> Tensor:
    """[B]: 1 - the correlation of neighbouring pixels. It is near 0 for a smooth picture, and 1 for white noise."""
    across = images.diff(dim=3).square().mean((1, 2, 3))
    down = images.diff(dim=2).square().mean((1, 2, 3))
    variance = images.var((2, 3)).mean(1).clamp(min=_LEAST_VARIANCE)
    return (across + down) / (4 * variance)
