from itertools import islice

import pytest
import torch
from torch.testing import assert_close

from diffusion_rl import InputError
from diffusion_rl.functional.policy import rank_advantages, regression_directions
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.sampler import Sampler
from diffusion_rl.trainers.branch import BranchSampler
from tests import plugins
from tests.support.helpers import assert_same, build, column, distance, first_batch, parse, train, weights

RECORDED = {"rewards": [{"type": "tests.plugins:recorded"}]}


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def test_the_directions_give_the_slope_that_ridge_regression_gives():
    samples, values = 3 + 0.2 * normal(2, 4, 1, 3, 3), normal(2, 4)
    for rows, wanted, directions in zip(samples.flatten(2), values, regression_directions(samples, 0.3), strict=True):
        design = rows - rows.mean(0)
        design /= design.square().mean().sqrt()
        slope = torch.linalg.solve(design.T @ design / 9 + 0.3 * torch.eye(9), design.T @ wanted)
        assert_close(wanted @ directions.flatten(1), slope)


def test_enough_branches_find_a_linear_rewards_gradient_however_unevenly_they_spread():
    samples = normal(1, 8, 1, 1, 3) * torch.tensor([1.0, 0.1, 5.0])
    gradient = torch.tensor([1.0, 2.0, -2.0]).double()
    estimate = samples[0].flatten(1) @ gradient @ regression_directions(samples, 1e-8)[0].flatten(1)
    assert_close(estimate / estimate.norm(), gradient / 3, atol=1e-4, rtol=0)


def test_branches_that_are_all_alike_point_nowhere():
    assert not regression_directions(torch.ones(1, 4, 1, 2, 2), 0.3).any()


def test_ranks_ignore_the_size_of_a_lead_and_a_tied_group_counts_for_nothing():
    advantages = rank_advantages(torch.tensor([0.0, 1e6, 1.0, 7.0, 7.0, 7.0]), 3)
    assert advantages.tolist() == pytest.approx([-(3**0.5), 3**0.5, 0, 0, 0, 0], abs=1e-4)


def test_branches_lie_in_opposite_pairs_about_the_samplers_own_step(make, monkeypatch):
    raw = make("branch", "sd3", trainer={"fresh_noise": 0.36, "latest": 0}, sample={"size": 32})
    trainer = build(raw).trainer
    starts, follow = [], Sampler.follow

    def spying(sampler, predict, x, *rest):
        starts.append(x)
        return follow(sampler, predict, x, *rest)

    monkeypatch.setattr(Sampler, "follow", spying)
    batch = first_batch(trainer)
    branches = starts[1].unflatten(0, (2, 4))[0]
    level = float(trainer.sampler.timesteps[1]) / 1000
    with torch.no_grad():
        velocity = trainer.guide(batch.inputs)(batch.x, trainer.sampler.times([0], "cpu"))
    x0 = batch.x - velocity  # at the first step, x is the noise itself
    centre = (1 - level) * x0 + level * 0.8 * batch.x
    assert_close((branches[:2] + branches[2:]) / 2, centre.expand(2, -1, -1, -1), atol=1e-4, rtol=0)
    assert float((branches - centre).std()) == pytest.approx(level * 0.6, rel=0.1)


def test_a_fork_with_no_fresh_noise_takes_the_samplers_own_clipped_step(make):
    trainer = build(make("branch", "pixel", trainer={"fresh_noise": 1e-12})).trainer
    branches = BranchSampler(trainer.model, trainer.sampler, trainer.config.sample, trainer.settings, 0)
    x, guided = normal(1, 3, 16, 16).float(), trainer.guide(Inputs([""]))
    with torch.no_grad():
        assert trainer.sampler.estimate(guided, x, [0]).abs().max() > 1
        forked = branches._branches(guided, x, [0], x[None])
        assert_close(forked, trainer.sampler.step(guided, x, [0]).mean, atol=1e-4, rtol=0)


def test_a_group_is_scored_as_one_prompt_and_trained_as_one_row(make):
    trainer = build(make("branch", trainer=RECORDED, train={"batch_size": 8, "micro_batch_size": 8})).trainer
    batch = first_batch(trainer)
    images, prompts = plugins.seen[-1]
    assert len(images.unique(dim=0)) == 8
    assert [prompt for prompt in batch.inputs.prompts for _ in range(4)] == prompts


def test_every_prompt_comes_once_before_any_comes_again(make):
    prompts = list("abcde")
    trainer = build(make("branch", data={"prompts": prompts}, train={"batch_size": 8, "micro_batch_size": 8})).trainer
    drawn = [prompt for update in islice(trainer.updates(0), 5) for prompt in next(update.batches).inputs.prompts]
    assert sorted(drawn[:5]) == sorted(drawn[5:]) == prompts
    assert drawn[:5] != drawn[5:]


@pytest.mark.parametrize("eta", [0.0, pytest.param(1.0, marks=pytest.mark.slow)])
def test_batch_sizes_change_nothing(make, eta):
    settings = {"optimizer": "SGD", "lr": 0.3, "batch_size": 8, "micro_batch_size": 8}
    raw = make("branch", "sd3", trainer={"tail_steps": 2}, sample={"eta": eta}, train=settings)
    split = train(raw, output_dir="split", train={"micro_batch_size": 1}, sample={"batch_size": 1})
    assert_same(weights(split), weights(train(raw)), 1e-5)
    assert distance(weights(split), weights(split, "start")) > 1e-3


@pytest.mark.parametrize("prediction", ["flow", "epsilon", pytest.param("v_prediction", marks=pytest.mark.slow)])
def test_the_reward_rises(make, prediction):
    gentle = {} if prediction == "flow" else {"num_train_timesteps": 30, "beta_end": 0.1, "clip_sample": False}
    scheduler = {"prediction_type": prediction, **gentle}
    raw = make("branch", "pixel", scheduler=scheduler, sample={"batch_size": 32, "size": 4})
    settings = {"max_steps": 6, "batch_size": 32, "micro_batch_size": 8, "lr": 1e-3}
    sections = {"trainer": {"samples_per_epoch": 32}, "unet": {"lora": None}, "train": settings}
    run = train(raw, evaluate={"samples": 32, "metrics": []}, **sections)
    assert column(run, "eval/reward_gain")[-1] > 3 * column(run, "eval/reward_gain_stderr")[-1] > 0


def test_a_budget_never_lowers_the_anchor_under_its_own_weight(make):
    run = train(make("branch", "pixel", trainer={"drift_budget": 5, "anchor_weight": 0.2}, train={"lr": 1e-5}))
    assert set(column(run, "anchor_weight")) == {0.2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"latest": 2}, "trainer.latest"), ({"group_size": 1}, "group_size"), ({"group_size": 3}, "group_size")],
)
def test_settings_that_cannot_branch_are_refused(make, settings, message):
    with pytest.raises(InputError, match=message):
        parse(make("branch", trainer=settings | {"samples_per_epoch": 12}))
