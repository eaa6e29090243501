"""Losses on real pictures: denoising with its weights and timesteps, and preferences between pairs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from diffusion_rl.functional.randomness import normal_like
from diffusion_rl.functional.schedules import DiscreteSchedule, Gaussian, Schedule, interpolate_std

VARIATIONAL_WEIGHT = 0.001

LOSS_HISTORY = 10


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


def clean_picture_weights(schedule: Schedule) -> Tensor:
    """[T]: the weights that make the squared error of the output that of x0, times alpha / sigma."""
    t = schedule.training_timesteps()
    x0_for_each_unit, _ = schedule.split(torch.ones(len(t), 1), torch.zeros(len(t), 1), t)
    return schedule.snr(t).sqrt() * x0_for_each_unit.flatten() ** 2


def loss_weights(schedule: Schedule, gamma: float | None, scale_v: bool = False) -> Tensor:
    """[T]: the weight of each training timestep.

    Min-SNR (Hang et al. 2023) weights the error in x0 by min(SNR, gamma), which is divided by SNR for epsilon,
    by SNR + 1 for v and by 1 / sigma^2 for a flow. Without it, `scale_v` weights v by s / (s + 1), s = min(SNR, 1000).
    """
    t = schedule.training_timesteps()
    snr = schedule.snr(t)
    if gamma:
        flow = schedule.levels(t)[1] ** -2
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
    beta, _ = schedule.step_variances(x, t, t - 1)
    # The posterior's variance is 0 at t = 0, so that step borrows its neighbour's.
    _, variance = schedule.step_variances(x, t.clamp(min=1), t.clamp(min=1) - 1)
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


def noised(
    schedule: Schedule,
    x0: Tensor,
    t: Tensor,
    generators: Sequence[Generator],
    offset_noise: float = 0.0,
    input_perturbation: float = 0.0,
) -> Noised:
    """`x0` [B, C, H, W] at `t` [B].

    Offset noise is shared by all pixels of a channel. An input perturbation is noise in the input that the target
    lacks (Ning et al. 2023).
    """
    noise = normal_like(x0, generators)
    if offset_noise:
        noise = noise + offset_noise * normal_like(x0[:, :, :1, :1], generators)
    input_noise = noise
    if input_perturbation:
        input_noise = noise + input_perturbation * normal_like(x0, generators)
    return Noised(schedule.add_noise(x0, input_noise, t), t, x0, noise)


def uniform_probabilities(count: int) -> Tensor:
    return torch.full((count,), 1 / count, dtype=torch.float64)


def logit_normal_probabilities(count: int, mean: float = 0.0) -> Tensor:
    """[T]: the mass of sigmoid(N(mean, 1)) in each of T equal bins (Esser et al. 2024)."""
    edges = torch.linspace(0, 1, count + 1, dtype=torch.float64)
    return torch.special.ndtr(edges.logit() - mean).diff()


def loss_aware_probabilities(history: Tensor) -> Tensor:
    """[T] proportional to the RMS of each row of `history` [T, 10] (Nichol and Dhariwal 2021, eq. 18).

    Uniform while any entry is NaN, which stands for a loss not seen yet. A thousandth always stays uniform.
    """
    uniform = uniform_probabilities(len(history))
    if history.isnan().any() or not history.any():
        return uniform
    rms = history.double().square().mean(1).sqrt()
    return 0.999 * rms / rms.sum() + 0.001 * uniform


def record_losses(history: Tensor, indices: Tensor, losses: Tensor) -> Tensor:
    """`history` [T, 10] with each of `losses` [B] pushed onto the row of its timestep."""
    history = history.clone()
    for index, loss in zip(indices.tolist(), losses, strict=True):
        history[index] = torch.cat([history[index, 1:], loss[None]])
    return history


def draw_indices(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """[B] indices into `probabilities` [T], by the inverse CDF of `uniform` [B]."""
    return torch.searchsorted(probabilities.cumsum(0), uniform.double(), right=True).clamp(max=len(probabilities) - 1)


def preference_margin(errors: Tensor, reference_errors: Tensor) -> Tensor:
    """[B]: how much more the model has improved on the chosen image than on the rejected one.

    Both arguments are denoising errors [2, B], with the chosen images' first.
    """
    chosen_gain, rejected_gain = reference_errors - errors
    return chosen_gain - rejected_gain


def dpo_loss(margin: Tensor, beta: float) -> Tensor:
    """[B]: -log sigmoid(beta margin / 2), which starts at log 2 (Diffusion-DPO, Wallace et al. 2023)."""
    return -F.logsigmoid(beta / 2 * margin)


def ranked_rightly(margin: Tensor) -> Tensor:
    """[B]: 1 where the chosen image is preferred, 0 where the rejected one is, and 1/2 for a tie."""
    return (margin.detach().sign() + 1) / 2
