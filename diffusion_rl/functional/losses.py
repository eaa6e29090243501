"""The supervised denoising loss and its weights, and other losses on samples."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from diffusion_rl.functional.gaussian import Gaussian
from diffusion_rl.functional.schedule import DiscreteSchedule, Schedule, interpolate_std

VARIATIONAL_WEIGHT = 0.001


class Noised(NamedTuple):
    """A noisy sample `x` at `t`, and the clean sample and the noise from which its target is made."""

    x: Tensor
    t: Tensor
    x0: Tensor
    noise: Tensor


def distance(prediction: Tensor, target: Tensor, kind: str, mask: Tensor | None = None) -> Tensor:
    """[B]: the mean of d^2 (l2), |d| (l1), or d^2 / 2 within 1 and |d| - 1/2 beyond (huber).

    Each place is weighted by `mask` [B, 1, H', W'], which is averaged down to the target's size.
    """
    function = {"l2": F.mse_loss, "l1": F.l1_loss, "huber": F.huber_loss}[kind]
    distances = function(prediction, target, reduction="none")  # type: ignore[operator]
    if mask is not None:
        distances = distances * F.adaptive_avg_pool2d(mask, distances.shape[-2:])
    return distances.flatten(1).mean(1)


def loss_weights(schedule: Schedule, gamma: float | None, scale_v: bool = False) -> Tensor:
    """[T]: the weight of each training timestep.

    Min-SNR (Hang et al. 2023) weights the error in x0 by min(SNR, gamma), which is divided by SNR for epsilon,
    by SNR + 1 for v and by 1 / sigma^2 for a flow. Without it, `scale_v` weights v by s / (s + 1), s = min(SNR, 1000).
    """
    t = schedule.training_timesteps()
    snr = schedule.snr(t)
    if gamma:
        flow = schedule.coefficients(t)[1].flatten() ** -2
        divisor = {"epsilon": snr, "v_prediction": snr + 1, "sample": torch.ones_like(snr), "flow": flow}
        weights = snr.clamp(max=gamma) / divisor[schedule.prediction_type]
    elif scale_v:
        weights = snr.clamp(max=1000) / (snr.clamp(max=1000) + 1)
    else:
        weights = torch.ones_like(snr)
    if snr[-1] == 0:  # or the step that every sample starts with would never be learned
        weights[-1] = weights[-2]
    return weights


def denoising_error(
    schedule: Schedule, output: Tensor, sample: Noised, kind: str = "l2", mask: Tensor | None = None
) -> Tensor:
    """[B]: the distance between the network's prediction and its target."""
    prediction = output[:, : sample.x.shape[1]]
    return distance(prediction, schedule.target(sample.x0, sample.noise, sample.t), kind, mask)


def denoising_loss(
    schedule: Schedule, output: Tensor, sample: Noised, weights: Tensor, kind: str, mask: Tensor | None = None
) -> Tensor:
    """[B]: the weighted distance to the target; with a learned variance, plus 0.001 of the variational bound."""
    loss = weights * denoising_error(schedule, output, sample, kind, mask)
    if isinstance(schedule, DiscreteSchedule) and schedule.learned_variance:
        loss = loss + VARIATIONAL_WEIGHT * variational_bound(schedule, output, sample.x0, sample.x, sample.t)
    return loss


def variational_bound(schedule: DiscreteSchedule, output: Tensor, x0: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """[B] in bits a dimension: KL(q(x_{t-1} | x_t, x0) || p(x_{t-1} | x_t)), or -log p(x0 | x_t) at t = 0.

    The model's mean is detached, so this trains the variance alone (Nichol and Dhariwal 2021).
    """
    prediction, variance_output = output.chunk(2, dim=1)
    beta, _ = schedule.step_variances(t, t - 1)
    # The posterior's variance is 0 at t = 0, so that step borrows its neighbour's.
    _, variance = schedule.step_variances(t.clamp(min=1), t.clamp(min=1) - 1)
    predicted_x0, _ = schedule.split(prediction.detach(), x, t)
    model = Gaussian(
        schedule.posterior_mean(predicted_x0, x, t, t - 1), interpolate_std(variance_output, beta, variance)
    )
    posterior = Gaussian(schedule.posterior_mean(x0, x, t, t - 1), variance.sqrt())
    return torch.where(t == 0, -pixel_log_likelihood(model, x0), posterior.kl(model)) / math.log(2)


def pixel_log_likelihood(model: Gaussian, x0: Tensor) -> Tensor:
    """[B]: mean log-mass of each pixel's 8-bit bin of [-1, 1]; the outer bins are open (Ho et al. 2020, eq. 13)."""
    upper = torch.where(x0 > 0.999, 1, torch.special.ndtr((x0 + 1 / 255 - model.mean) / model.std))
    lower = torch.where(x0 < -0.999, 0, torch.special.ndtr((x0 - 1 / 255 - model.mean) / model.std))
    return (upper - lower).clamp(min=1e-12).log().flatten(1).mean(1)


def unit_slope(x: Tensor, gradient: Tensor) -> Tensor:
    """[B]: mean(x g / rms(g)), a loss that pulls each row of `x` as `gradient` does, but all rows equally hard."""
    direction = F.normalize(gradient.flatten(1), dim=1)
    return (x.flatten(1) * direction).sum(1) / direction.shape[1] ** 0.5
