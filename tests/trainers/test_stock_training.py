"""Latents and the supervised loss, against the same things computed with stock diffusers."""

import diffusers
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl.functional.randomness import generator
from tests.support.helpers import build, column, picture, stock_pipeline, train, write_pictures

IMAGE = pil_to_tensor(picture(0))[None] / 255


def stock_latents(vae, noise):
    posterior = vae.encode(IMAGE * 2 - 1).latent_dist
    sample = posterior.mean + posterior.std * noise
    return (sample - (vae.config.shift_factor or 0)) * vae.config.scaling_factor


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3"])
@torch.no_grad()
def test_latents_are_the_stock_vaes(make, built, family):
    model = build(make("sft", family)).trainer.model
    noise = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    assert_close(model.encode(IMAGE).sample(noise), stock_latents(stock_pipeline(built(family)).vae, noise))


def stock_loss(family, pipeline, x0, noise, level):
    """One sample's loss, as diffusers' training examples compute it."""
    if family == "sd3":
        t, sigma = pipeline.scheduler.timesteps.flip(0)[level], pipeline.scheduler.sigmas.flip(0)[level]
        text, _, pooled, _ = pipeline.encode_prompt("cat 0", None, None, do_classifier_free_guidance=False)
        output = pipeline.transformer((1 - sigma) * x0 + sigma * noise, text, pooled, timestep=t[None])
        return F.mse_loss(output.sample, noise - x0)
    t = torch.tensor([level])
    x = diffusers.DDPMScheduler.from_config(pipeline.scheduler.config).add_noise(x0, noise, t)
    if family == "sd":
        return F.mse_loss(pipeline.unet(x, t, pipeline.encode_prompt("cat 0", "cpu", 1, False)[0]).sample, noise)
    text, _, pooled, _ = pipeline.encode_prompt("cat 0", do_classifier_free_guidance=False)
    added = {"text_embeds": pooled, "time_ids": torch.tensor([[16, 16, 0, 0, 16, 16]])}
    return F.mse_loss(pipeline.unet(x, t, text, added_cond_kwargs=added).sample, noise)


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3"])
def test_the_first_loss_is_that_of_diffusers_examples(make, built, family):
    plain = {"min_snr_gamma": False, "timestep_sampling": "uniform"}
    raw = make("sft", family, trainer=plain, data={"path": str(write_pictures("one", 1))})
    run = train(raw, train={"batch_size": 1, "max_steps": 1})

    # A sample draws its timestep, then its VAE noise, then its diffusion noise.
    source = generator(0, "train", 0, 0)
    level = int(1000 * torch.rand((), generator=source))
    vae_noise = torch.randn(1, 4, 8, 8, generator=source)
    noise = torch.randn(1, 4, 8, 8, generator=source)
    pipeline = stock_pipeline(built(family))
    with torch.no_grad():
        expected = stock_loss(family, pipeline, stock_latents(pipeline.vae, vae_noise), noise, level)
    assert column(run, "loss") == [pytest.approx(float(expected), rel=1e-5)]
