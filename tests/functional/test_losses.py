import math

import diffusers
import pytest
import torch
from diffusers.optimization import get_scheduler
from diffusers.training_utils import compute_snr
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from diffusion_rl.functional import losses, policy, rates
from diffusion_rl.functional.losses import distance, loss_weights, variational_bound
from diffusion_rl.functional.schedules import DiscreteSchedule, Gaussian
from diffusion_rl.models.schedulers import build_schedule


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_min_snr_weights():
    snr = compute_snr(diffusers.DDPMScheduler(), torch.arange(1000))
    capped = snr.clamp(max=5)
    for kind, expected in {"epsilon": capped / snr, "v_prediction": capped / (snr + 1), "sample": capped}.items():
        assert_close(loss_weights(build_schedule({"prediction_type": kind}), 5), expected, rtol=1e-3, atol=0)
    v = build_schedule({"prediction_type": "v_prediction"})
    assert_close(loss_weights(v, 5, scale_v=True), loss_weights(v, 5))
    assert_close(loss_weights(v, None, True), 1 - 1 / (snr.clamp(max=1000) + 1), rtol=2e-3, atol=0)


@pytest.mark.parametrize("kind", ["v_prediction", "sample"])
def test_the_pure_noise_step_is_learned(kind):
    weights = loss_weights(build_schedule({"prediction_type": kind, "rescale_betas_zero_snr": True}), 5)
    assert weights.isfinite().all()
    assert weights[-1] == weights[-2] > 0


@pytest.mark.parametrize(("kind", "expected"), [("l2", 4.625), ("l1", 1.75), ("huber", 1.3125)])
def test_distances(kind, expected):
    assert distance(torch.tensor([[0.5, -3.0]]), torch.zeros(1, 2), kind) == expected


@pytest.mark.parametrize("t", [0, 1, 500, 999])
def test_variational_bound_matches_torch_distributions(t):
    beta = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)
    a = (1 - beta).cumprod(0)
    before = torch.cat([a.new_ones(1), a[:-1]])
    variance = (beta * (1 - before) / (1 - a))[max(t, 1)]
    x0 = torch.randint(1, 255, (2, 3, 4, 4)).double() / 127.5 - 1
    noise, error, v = torch.randn(3, *x0.shape, dtype=torch.float64)
    x = a[t].sqrt() * x0 + (1 - a[t]).sqrt() * noise
    output = torch.cat([noise + 0.1 * error, 0.3 * v], dim=1).requires_grad_()

    def mean(epsilon):  # Ho et al. 2020, eq. 11
        return (x - beta[t] / (1 - a[t]).sqrt() * epsilon) / (1 - beta[t]).sqrt()

    model = Normal(mean(noise + 0.1 * error), torch.lerp(variance.log(), beta[t].log(), (0.3 * v + 1) / 2).div(2).exp())
    nats = kl_divergence(Normal(mean(noise), variance.sqrt()), model)
    if t == 0:
        nats = -(model.cdf(x0 + 1 / 255) - model.cdf(x0 - 1 / 255)).log()
    schedule = DiscreteSchedule(a, learned_variance=True, dtype=torch.float64)
    bound = variational_bound(schedule, output, x0, x, torch.tensor([t, t]))
    assert_close(bound, nats.mean((1, 2, 3)) / math.log(2))
    bound.sum().backward()
    assert not output.grad[:, :3].any()
    assert output.grad[:, 3:].all()


def test_policy_gradient_of_a_known_case():
    """For x ~ N(m, s^2) and the reward -(x - 3)^2, the expected reward's gradient is -2 (m - 3)."""
    mean = torch.tensor(1.0, requires_grad=True)
    step = Gaussian(mean.expand(400_000, 1), torch.tensor(0.5))
    x = step.sample(torch.randn(400_000, 1)).detach()
    rewards, log_prob = -((x[:, 0] - 3) ** 2), step.log_prob(x)
    policy.clipped_policy_loss(log_prob - log_prob.detach(), rewards - rewards.mean(), 1e-4).mean().backward()
    assert -mean.grad == pytest.approx(4, rel=0.01)


def test_clipping_stops_only_the_moves_that_already_paid():
    log_ratio = torch.tensor([0.5, 0.5, -0.5, -0.5], requires_grad=True)
    policy.clipped_policy_loss(log_ratio, torch.tensor([1.0, -1, 1, -1]), 0.2).sum().backward()
    assert log_ratio.grad.tolist() == pytest.approx([0, math.exp(0.5), -math.exp(-0.5), 0])


def test_group_advantages():
    advantages = policy.group_advantages(torch.tensor([1.0, 3, 50, 10, 7, 7]), 2)
    assert advantages.tolist() == pytest.approx([-1, 1, 1, -1, 0, 0], abs=1e-5)


def test_per_prompt_advantages_use_the_buffer_once_it_is_full_enough():
    history = {"a": [100.0, 0.0, 0.0, 4.0]}
    advantages, history = policy.per_prompt_advantages(torch.tensor([4.0, 10]), ["a", "b"], history, 4, 3)
    assert advantages.tolist() == pytest.approx([1, 1], abs=1e-5)
    assert history == {"a": [0, 0, 4, 4], "b": [10]}


def test_loss_aware_sampling_is_uniform_until_warm():
    history = torch.full((2, 10), torch.nan)
    history = losses.record_losses(history, torch.tensor([0] * 10 + [1] * 9), torch.tensor([1.0] * 10 + [3.0] * 9))
    assert losses.loss_aware_probabilities(history).tolist() == [0.5, 0.5]
    history = losses.record_losses(history, torch.tensor([1]), torch.tensor([3.0]))
    assert losses.loss_aware_probabilities(history).tolist() == pytest.approx([0.25, 0.75], abs=1e-3)


def test_logit_normal_levels():
    levels = losses.draw_indices(losses.logit_normal_probabilities(1000), torch.rand(100_000))
    logits = ((levels + 0.5) / 1000).logit()
    assert (float(logits.mean()), float(logits.std())) == pytest.approx((0, 1), abs=0.015)


def followed(make_scheduler, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, factors = make_scheduler(optimizer), []
    for _ in range(steps):
        factors.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return factors


@pytest.mark.parametrize("name", ["constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"])
def test_lr_schedules_match_diffusers(name):
    cycles, power = 3 if "restarts" in name else 1, 2.0 if name == "polynomial" else 1.0
    expected = followed(lambda x: get_scheduler(name, x, None, 5, 40, cycles, power), 40)
    assert [rates.lr_factor(i, 40, 5, name, cycles, power) for i in range(40)] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("shape", ["cos", "linear"])
def test_one_cycle_matches_torch(shape):
    options = {"pct_start": 11 / 41, "anneal_strategy": shape, "final_div_factor": 1e9, "cycle_momentum": False}
    expected = followed(lambda x: torch.optim.lr_scheduler.OneCycleLR(x, 1.0, 41, **options), 40)
    ours = [rates.lr_factor(step, 40, 10, "one_cycle", warmup_shape=shape, anneal_shape=shape) for step in range(40)]
    assert ours == pytest.approx(expected, abs=1e-6)


def test_norm_decay():
    assert rates.norm_decay_fraction(0.6, 1.1, 0.1, 1.0) == pytest.approx(0.5)
    assert rates.norm_decay_fraction(1e-4, 1e-4, 1e-4, 1.0) == 1
    assert_close(rates.decay_norms(torch.tensor([[3.0, 4.0]]), 1.0, 0.5), torch.tensor([[1.8, 2.4]]))


def test_the_normalised_ratio_is_grpo_guards():
    mean, old_mean, noise = torch.randn(3, 2, 3, 4, 4, dtype=torch.float64)
    std = torch.tensor([0.1, 0.7], dtype=torch.float64).view(2, 1, 1, 1)
    x = old_mean + std * noise
    log_ratio = (Normal(mean, std).log_prob(x) - Normal(old_mean, std).log_prob(x)).mean((1, 2, 3))
    bias = ((mean - old_mean) ** 2 / (2 * std**2)).mean((1, 2, 3))
    assert_close(policy.normalized_log_ratio(mean, Gaussian(old_mean, std), x), std.flatten() * (log_ratio + bias))
