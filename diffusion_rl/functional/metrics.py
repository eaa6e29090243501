"""Distances between sets of feature vectors [N, D], in float64."""

import torch
from torch import Generator, Tensor

_CHUNK = 4096


def moments(features: Tensor) -> tuple[Tensor, Tensor]:
    """Mean [D] and unbiased covariance [D, D], with no float64 copy of the whole set."""
    mean = torch.stack([chunk.double().sum(0) for chunk in features.split(_CHUNK)]).sum(0) / len(features)
    scatter = mean.new_zeros(len(mean), len(mean))
    for chunk in features.split(_CHUNK):
        centered = chunk.double() - mean
        scatter += centered.T @ centered
    return mean, scatter / (len(features) - 1)


def frechet_distance(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> float:
    """FID = |m1 - m2|^2 + tr(C1 + C2 - 2 (C1 C2)^(1/2)) (Heusel et al. 2017).

    The last trace is the nuclear norm of C1^(1/2) C2^(1/2), which stays real when a covariance is singular.
    """

    def root(covariance: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(covariance)
        return vectors * values.clamp(min=0).sqrt()

    (mean1, cov1), (mean2, cov2) = first, second
    spread = float(cov1.trace() + cov2.trace())
    distance = float(
        (mean1 - mean2).square().sum() + spread - 2 * torch.linalg.svdvals(root(cov1).T @ root(cov2)).sum()
    )
    return distance if distance > 1e-9 * spread else 0.0  # what is left below that is rounding


def squared_mmd(x: Tensor, y: Tensor, paired: bool = False) -> float:
    """Unbiased MMD^2 of two sets of one size, with k(a, b) = (a.b / D + 1)^3 (KID, Binkowski et al. 2018).

    When row i of both sets comes from one seed, `paired` leaves those pairs out, and equal sets give exactly 0.
    """

    def mean_kernel(a: Tensor, b: Tensor, diagonal: bool) -> Tensor:
        kernel = (a.double() @ b.double().T / a.shape[1] + 1) ** 3
        return kernel.mean() if diagonal else (kernel.sum() - kernel.trace()) / (len(a) * (len(a) - 1))

    return float(mean_kernel(x, x, False) + mean_kernel(y, y, False) - 2 * mean_kernel(x, y, not paired))


def kernel_distance(
    x: Tensor, y: Tensor, subsets: int, size: int, rng: Generator, paired: bool = False
) -> tuple[float, float]:
    """KID's mean and standard deviation over random subsets of `size` rows."""
    values = []
    for _ in range(1 if size == len(x) == len(y) else subsets):
        rows = torch.randperm(len(x), generator=rng)[:size]
        other_rows = rows if paired else torch.randperm(len(y), generator=rng)[:size]
        values.append(squared_mmd(x[rows], y[other_rows], paired))
    std, mean = torch.std_mean(torch.tensor(values, dtype=torch.float64), correction=0)
    return float(mean), float(std)


def inception_score(logits: Tensor, splits: int, rng: Generator) -> tuple[float, float]:
    """Mean and std over shuffled parts of exp(E KL(p(y | x) || p(y))), from logits [N, K] (Salimans et al. 2016)."""
    scores = []
    for rows in torch.randperm(len(logits), generator=rng).tensor_split(splits):
        p = logits[rows].double().softmax(1)
        scores.append((torch.xlogy(p, p) - torch.xlogy(p, p.mean(0))).sum(1).mean().exp())
    std, mean = torch.std_mean(torch.stack(scores), correction=0)
    return float(mean), float(std)


def diversity(features: Tensor, reference: Tensor) -> float:
    """Total variance of `features` over that of `reference`: 1 is as varied, 0 is all alike."""
    return float(features.double().var(0).sum() / reference.double().var(0).sum().clamp(min=1e-30))


def bertscore_recall(candidate: Tensor, reference: Tensor) -> Tensor:
    """Mean over the reference's tokens [R, D] of the best cosine similarity among [C, D] (Zhang et al. 2020)."""
    return torch.cosine_similarity(reference[:, None], candidate[None], dim=-1).amax(1).mean()
