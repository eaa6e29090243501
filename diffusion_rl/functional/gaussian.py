"""A diagonal Gaussian: one sampler step, or a VAE's posterior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Gaussian:
    """N(mean, std^2), with `mean` [B, C, H, W] and a `std` that broadcasts to it."""

    mean: Tensor
    std: Tensor

    def __getitem__(self, rows: Sequence[int]) -> "Gaussian":
        # Unlike indexing, index_select sums the gradients of a repeated row in a fixed order.
        index = torch.tensor(rows).to(self.mean.device)
        return Gaussian(self.mean.index_select(0, index), self.std.index_select(0, index))

    @staticmethod
    def joined(parts: Sequence["Gaussian"]) -> "Gaussian":
        return Gaussian(torch.cat([part.mean for part in parts]), torch.cat([part.std for part in parts]))

    def to(self, device: torch.device | str) -> "Gaussian":
        return Gaussian(self.mean.to(device), self.std.to(device))

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.std * noise

    def log_prob(self, x: Tensor) -> Tensor:
        """[B]: -(x - mean)^2 / (2 std^2) - log(std sqrt(2 pi)), as a mean over dimensions (Black et al. 2023)."""
        density = -0.5 * ((x - self.mean) / self.std) ** 2 - self.std.log() - 0.5 * math.log(2 * math.pi)
        return density.flatten(1).mean(1)

    def kl(self, other: "Gaussian") -> Tensor:
        """[B]: KL(self || other) = ((m1 - m2)^2 / s2^2 + r - 1 - log r) / 2, r = (s1 / s2)^2, as a mean like above."""
        ratio = (self.std / other.std) ** 2
        divergence = 0.5 * (((self.mean - other.mean) / other.std) ** 2 + (ratio - 1 - ratio.log()))
        return divergence.flatten(1).mean(1)
