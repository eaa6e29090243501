import math
from itertools import pairwise

import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from diffusion_rl.functional.schedules import (
    CoefficientPreservingFlow,
    DiscreteSchedule,
    FlowSchedule,
    Gaussian,
    make_betas,
    zero_terminal_snr,
)
from diffusion_rl.models.schedulers import build_schedule
from tests.support.helpers import draws
from tests.support.tiny import SD_BETAS

TYPES = ["epsilon", "v_prediction", "sample"]
BETAS = ["linear", "quadratic", "cosine", "sigmoid", "jsd"]


def exact(name="linear", kind="epsilon", **options):
    return DiscreteSchedule((1 - make_betas(name, 1000, 1e-4, 0.02)).cumprod(0), kind, dtype=torch.float64, **options)


@pytest.mark.parametrize("name", ["linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid"])
def test_betas_match_diffusers(name):
    assert_close(make_betas(name, 1000, 1e-4, 0.02).float(), diffusers.DDPMScheduler(beta_schedule=name).betas)


def test_jsd_betas_make_the_signal_fall_linearly():
    assert_close((1 - make_betas("jsd", 10, 0, 0)).cumprod(0)[:-1], torch.arange(9, 0, -1).double() / 10)


def test_zero_terminal_snr_matches_diffusers():
    plain, rescaled = (diffusers.DDIMScheduler(rescale_betas_zero_snr=on).alphas_cumprod for on in (False, True))
    assert_close(zero_terminal_snr(plain), rescaled)
    assert zero_terminal_snr(plain)[-1] == 0


@pytest.mark.parametrize("spacing", ["leading", "trailing", "linspace"])
@pytest.mark.parametrize("steps", [7, 20, 50])
def test_timesteps_match_diffusers(spacing, steps):
    stock = diffusers.DDIMScheduler(timestep_spacing=spacing, **SD_BETAS)
    stock.set_timesteps(steps)
    assert build_schedule(stock.config).sampling_timesteps(steps)[:-1].tolist() == stock.timesteps.tolist()


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize(("eta", "clip", "ends_clean"), [(1, False, False), (0.4, True, True), (0, False, True)])
def test_transition_matches_ddim(kind, eta, clip, ends_clean):
    stock = diffusers.DDIMScheduler(prediction_type=kind, clip_sample=clip, set_alpha_to_one=ends_clean, **SD_BETAS)
    stock.set_timesteps(10)
    schedule, (x, output, noise) = build_schedule(stock.config), draws(3)
    timesteps = schedule.sampling_timesteps(10)
    for t, t_next in pairwise(timesteps):
        expected = stock.step(output, t, x, eta, True, variance_noise=noise).prev_sample
        ours = schedule.transition(output, x, t.expand(2), t_next.expand(2), eta)
        assert_close(ours.sample(noise), expected, atol=2e-4, rtol=1e-4)


def test_learned_variance_matches_ddpm():
    stock = diffusers.DDPMScheduler(variance_type="learned_range", clip_sample=False)
    stock.set_timesteps(10)
    x, *output = draws(3)
    output = torch.cat(output, dim=1)
    step = build_schedule(stock.config).transition(output, x, torch.tensor([500] * 2), torch.tensor([400] * 2), 1.0)
    expected = stock.step(output, 500, x, torch.Generator().manual_seed(1)).prev_sample
    assert_close(step.sample(draws(1, seed=1)[0]), expected, atol=1e-4, rtol=1e-4)


@given(st.sampled_from(BETAS), st.sampled_from([*TYPES, "flow"]), st.integers(0, 999))
def test_split_inverts_noising(name, kind, level):
    schedule = FlowSchedule() if kind == "flow" else exact(name, kind)
    x0, noise = draws(2, dtype=torch.float64)
    t = schedule.training_timesteps()[level].expand(2)
    t = t.double() if kind == "flow" else t
    assert_close(schedule.split(schedule.target(x0, noise, t), schedule.add_noise(x0, noise, t), t), (x0, noise))


@given(st.sampled_from(BETAS), st.integers(0, 999), st.integers(1, 999), st.floats(0, 1))
def test_a_perfect_model_keeps_the_marginals(name, level, stride, eta):
    schedule, one = exact(name, "sample"), torch.ones(1, 1, 1, 1, dtype=torch.float64)
    t, t_next = torch.tensor([level]), torch.tensor([max(level - stride, -1)])
    of_x0, of_noise = (
        schedule.transition(x0, schedule.add_noise(x0, noise, t), t, t_next, eta)
        for x0, noise in ((one, 0 * one), (0 * one, one))
    )
    assert_close((of_x0.mean, torch.hypot(of_noise.mean, of_noise.std)), schedule.coefficients(t_next, of_x0.mean))


@given(st.sampled_from(["leading", "trailing", "linspace"]), st.integers(1, 1000), st.integers(0, 1))
def test_timesteps_fall_and_stay_in_range(spacing, steps, offset):
    t = exact(spacing=spacing, steps_offset=offset).sampling_timesteps(steps)
    assert len(t) == steps + 1
    assert (t.diff() < 0).all()
    assert t[0] < 1000


def test_zero_terminal_snr_steps_are_finite():
    config = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    schedule, x = build_schedule(config), torch.ones(10, 1, 1, 1)
    t = schedule.sampling_timesteps(10)
    step = schedule.transition(x, x, t[:-1], t[1:], 1.0)
    assert schedule.snr(t[:1]) == 0
    assert step.mean.isfinite().all()
    assert step.std.isfinite().all()


def test_gaussian_matches_torch():
    a, b, c, d, x = draws(5)
    first, second = Normal(a, b.exp()), Normal(c, d.exp())
    assert_close(Gaussian(a, b.exp()).log_prob(x), first.log_prob(x).mean((1, 2, 3)))
    assert_close(Gaussian(a, b.exp()).kl(Gaussian(c, d.exp())), kl_divergence(first, second).mean((1, 2, 3)))


def test_flow_matches_euler():
    stock, schedule = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), FlowSchedule(shift=3.0)
    stock.set_timesteps(6)
    timesteps, (x, output) = schedule.sampling_timesteps(6), draws(2)
    assert_close(timesteps[:-1], stock.timesteps)
    for t, t_next in pairwise(timesteps):
        ours = schedule.transition(output, x, t.expand(2), t_next.expand(2), 0.0)
        assert_close(ours.mean, stock.step(output, stock.timesteps[timesteps[:-1] == t][0], x).prev_sample)


@pytest.mark.parametrize("eta", [0, 0.7, 1])
def test_flow_samplers_reach_the_data_distribution(eta):
    """For data N(2, 0.5^2), the best velocity is known exactly."""
    schedule, source = FlowSchedule(), torch.Generator().manual_seed(0)
    x, timesteps = torch.randn(1, 1, 200, 200, generator=source), schedule.sampling_timesteps(300)
    for t, t_next in zip(timesteps[:, None], timesteps[1:, None], strict=False):
        alpha, sigma = schedule.coefficients(t, x)
        velocity = (sigma - alpha * 0.25) / (alpha**2 * 0.25 + sigma**2) * (x - 2 * alpha) - 2
        x = schedule.transition(velocity, x, t, t_next, eta).sample(torch.randn(x.shape, generator=source))
    assert (float(x.mean()), float(x.std())) == pytest.approx((2, 0.5), abs=0.012)


@given(st.floats(0.01, 1), st.floats(0, 1), st.floats(0, 1))
def test_cps_keeps_a_perfect_models_marginals_at_any_step_length(level, share, eta):
    schedule, one = CoefficientPreservingFlow(), torch.ones(1, 1, 1, 1, dtype=torch.float64)
    t = torch.tensor([1000 * level], dtype=torch.float64)
    of_x0, of_noise = (
        schedule.transition(noise - x0, schedule.add_noise(x0, noise, t), t, share * t, eta)
        for x0, noise in ((one, 0 * one), (0 * one, one))
    )
    assert_close((of_x0.mean, torch.hypot(of_noise.mean, of_noise.std)), schedule.coefficients(share * t, of_x0.mean))
    assert float(of_noise.std) == pytest.approx(share * level * math.sin(eta * math.pi / 2))


@pytest.mark.parametrize("kind", [*TYPES, "flow"])
def test_a_steps_length_is_how_far_the_output_moves_it(kind):
    schedule = FlowSchedule() if kind == "flow" else exact(kind=kind)
    timesteps, x = schedule.sampling_timesteps(5), torch.ones(5, 1, 1, 1, dtype=torch.float64)
    t, t_next = timesteps[:-1], timesteps[1:]
    moved = schedule.transition(x, x, t, t_next, 0).mean - schedule.transition(0 * x, x, t, t_next, 0).mean
    assert_close(schedule.step_length(t, t_next).double(), moved.abs().flatten(), atol=1e-6, rtol=1e-6)
