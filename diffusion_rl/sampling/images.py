"""Whole images from a model."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Generator, Tensor

from diffusion_rl.config.sample import SampleConfig
from diffusion_rl.errors import InputError
from diffusion_rl.functional.batching import chunks
from diffusion_rl.functional.randomness import normal
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.sampling.guidance import guide
from diffusion_rl.sampling.sampler import Sampler, path


def check_settings(model: DiffusionModel, settings: SampleConfig, steps_section: str = "sample") -> None:
    """Refuse settings that this model cannot use."""
    timesteps = len(model.schedule.training_timesteps())
    if settings.steps > timesteps:
        raise InputError(f"{steps_section}.steps = {settings.steps}: the schedule has only {timesteps} timesteps")
    if settings.guidance_scale not in (None, 1) and not model.supports_guidance:
        raise InputError("sample.guidance_scale has no effect, because the model is unconditional")
    text_keys = settings.changed("negative_prompt", "preview_prompts")
    if text_keys and not model.reads_text:
        raise InputError(f"sample.{text_keys[0]} has no effect, because the model reads no text")
    guidance = model.family.guidance.kind
    if guidance == "distilled" and settings.guidance_scale not in (None, 1):
        raise InputError("sample.guidance_scale has no effect, because this model is distilled; leave it out")
    if guidance != "classifier-free" and settings.negative_prompt:
        raise InputError(f"sample.negative_prompt has no effect, because this model's guidance is {guidance}")


def initial_noise(model: DiffusionModel, inputs: Inputs, generators: Sequence[Generator]) -> Tensor:
    return normal(generators, model.latent_shape_for(inputs.size)).to(model.device)


@torch.no_grad()
def generate(model: DiffusionModel, settings: SampleConfig, inputs: Inputs, generators: Sequence[Generator]) -> Tensor:
    """Images [B, 3, H, W] in [0, 1] on the CPU. Each takes all its noise from its own generator."""
    images = []
    for rows in chunks(range(len(inputs)), settings.batch_size):
        # A real picture's crop does not describe the image that is drawn from its caption.
        batch = replace(model.with_embeddings(inputs[rows]), geometry=None)
        images.append(_draw(model, settings, batch, [generators[row] for row in rows]).cpu())
    return torch.cat(images)


def _draw(model: DiffusionModel, settings: SampleConfig, inputs: Inputs, generators: Sequence[Generator]) -> Tensor:
    if model.previous:
        small = _draw(model.previous, settings, replace(inputs, size=model.previous.default_size), generators)
        inputs = replace(inputs, images=small)
    sampler = Sampler(model.schedule_for(inputs.size), settings)
    paths = [path(0, sampler.steps)] * len(inputs)
    x0 = sampler.follow(guide(model, settings, inputs), initial_noise(model, inputs, generators), paths, generators)
    return model.decode(x0)
