"""Noising clean samples, and the loss of undoing it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from diffusion_rl.config.trainers.supervised import SupervisedSettings
from diffusion_rl.errors import InputError
from diffusion_rl.functional.losses import Noised, denoising_loss, loss_weights
from diffusion_rl.functional.randomness import normal_like, uniform
from diffusion_rl.functional.schedule import Schedule
from diffusion_rl.models.conditioner import Augmentation
from diffusion_rl.objectives.encoding import EncodedImages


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


@dataclass(frozen=True)
class DenoisingLoss:
    """The loss on real images, summed over the models of a cascade. By default it is plain, as validation needs."""

    distance: str
    cache_prompts: bool
    weights: Tensor | None = None  # [T]
    offset_noise: float = 0.0
    input_perturbation: float = 0.0
    caption_dropout: float = 0.0

    @classmethod
    def for_training(
        cls, settings: SupervisedSettings, schedule: Schedule, cache_prompts: bool, caption_dropout: float
    ) -> "DenoisingLoss":
        if settings.scale_v_loss and schedule.prediction_type != "v_prediction":
            raise InputError(f"trainer.scale_v_loss needs a v-prediction model, not {schedule.prediction_type}")
        gamma = schedule.usual_min_snr_gamma if settings.min_snr_gamma == "auto" else settings.min_snr_gamma
        weights = loss_weights(schedule, gamma or None, settings.scale_v_loss)
        noise = settings.model_dump(include={"offset_noise", "input_perturbation"})
        return cls(settings.loss, cache_prompts, weights, caption_dropout=caption_dropout, **noise)

    def __call__(
        self,
        images: EncodedImages,
        timestep_indices: Tensor,
        generators: Sequence[Generator],
        augmentation: Augmentation | None = None,
    ) -> Tensor:
        """[B] losses."""
        inputs = images.inputs
        if self.caption_dropout:
            inputs = inputs.dropped((uniform(generators) < self.caption_dropout).tolist())
        weights = torch.ones(len(inputs)) if self.weights is None else self.weights[timestep_indices]

        losses = []
        for model, posterior in images.posteriors.items():
            x0 = (
                posterior.sample(normal_like(posterior.mean, generators)) if model.codec.has_latents else posterior.mean
            )
            t = model.schedule.training_timesteps()[timestep_indices].to(model.device)
            sample = noised(model.schedule, x0, t, generators, self.offset_noise, self.input_perturbation)
            output = model.forward(sample.x, t, model.condition(inputs, augmentation, self.cache_prompts))
            on_device = weights.to(model.device)
            losses.append(denoising_loss(model.schedule, output, sample, on_device, self.distance, images.weights))
        return torch.stack(losses).sum(0)
