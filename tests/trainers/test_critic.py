"""The critic: its maths against closed forms and brute force, and that it learns from few scores."""

import pytest
import torch
from torch.testing import assert_close

import diffusion_rl
from diffusion_rl import InputError, RunError
from diffusion_rl.functional.critic import agreement, centred_by_group, fit_critic, input_shift, ridge_regression
from diffusion_rl.runs.results import latest_checkpoint
from diffusion_rl.trainers import critic
from tests import plugins
from tests.support import tiny
from tests.support.helpers import assert_same, build, column, distance, first_batch, parse, train, weights


def normal(seed, *shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_the_target_is_the_denoiser_of_a_gaussian_that_a_linear_reward_has_tilted():
    root, mean, gradient, x = normal(0, 4, 4), normal(1, 4), normal(2, 4), normal(3, 4)
    covariance, alpha, sigma = root @ root.T, torch.tensor(0.5), torch.tensor(0.75)

    def denoised(x, mean):
        noisy = alpha**2 * covariance + sigma**2 * torch.eye(4)
        return mean + alpha * covariance @ torch.linalg.solve(noisy, x - alpha * mean)

    delta = input_shift(gradient.view(1, 1, 2, 2), alpha, sigma, longest=99).flatten()
    assert_close(denoised(x + sigma * delta, mean), denoised(x, mean + covariance @ gradient))
    shortened = input_shift(gradient.view(1, 1, 2, 2), alpha, sigma, longest=0.1).flatten()
    assert_close(shortened, 0.1 * delta / delta.square().mean().sqrt())


def test_the_leave_one_out_error_is_that_of_fitting_again_without_each_score():
    groups = torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 2, 3])
    raw, scores = normal(0, 10, 6), normal(1, 10) + 5 * groups
    features = centred_by_group(raw, groups)
    errors = ridge_regression(features @ features.T, scores, groups, torch.tensor([0.7]).double()).errors[0]
    design = torch.cat([raw, torch.eye(4)[groups]], dim=1)
    penalty = torch.diag(torch.tensor([0.7] * 6 + [0.0] * 4))
    for left_out in range(9):
        rest = torch.arange(10) != left_out
        fitted = torch.linalg.solve(design[rest].T @ design[rest] + penalty, design[rest].T @ scores[rest])
        assert float(errors[left_out]) == pytest.approx(float(scores[left_out] - design[left_out] @ fitted), rel=1e-5)
    assert errors[9].isnan()


def test_each_prompt_gets_its_own_direction_and_a_prompts_level_explains_nothing():
    groups, features = torch.arange(200) % 2, normal(0, 200, 5)
    opposed = fit_critic([features], features[:, 0] * (1 - 2 * groups), groups)
    assert opposed.r_squared > 0.95
    assert [float(opposed.weights(group)[0]) for group in (0, 1)] == pytest.approx([1, -1], abs=0.05)
    assert agreement(opposed.predictions, features[:, 0] * (1 - 2 * groups), groups) > 0.95
    small_groups = torch.arange(200) // 4
    noise = fit_critic([normal(1, 200, 300) + small_groups[:, None]], normal(2, 200) + 9 * small_groups, small_groups)
    assert noise.r_squared < 0.1


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "flow"])
def test_the_reward_rises(make, prediction):
    gentle = {} if prediction == "flow" else {"num_train_timesteps": 30, "beta_end": 0.1, "clip_sample": False}
    raw = make("critic", "pixel", scheduler={"prediction_type": prediction, **gentle}, unet={"lora": None})
    sections = {"trainer": {"first_scores": 32}, "train": {"max_steps": 8, "lr": 1e-3, "batch_size": 8}}
    run = train(raw, sample={"size": 4, "batch_size": 32}, watch={"seeds": 32}, **sections)
    assert column(run, "watch/reward_gain")[-1] > 3 * column(run, "watch/reward_gain_stderr")[-1] > 0
    assert column(run, "critic/scores") == [32, 40, 48, 56]
    assert min(column(run, "critic/r2")) > 0.5


@pytest.mark.parametrize(
    "family", ["sd", "sd3", *(pytest.param(name, marks=pytest.mark.long) for name in tiny.LARGE_FLOWS)]
)
def test_features_are_the_pictures_own_and_checkpointing_changes_no_target(make, family):
    plain, checkpointed = (
        build(make("critic", family, unet={"gradient_checkpointing": flag})).trainer for flag in (False, True)
    )
    assert_close(first_batch(plain).x0, first_batch(checkpointed).x0)
    assert not any(block.requires_grad for block in plain.pool.features)
    assert all(parameter.grad is None for parameter in plain.start.parameters.values())

    model = plain.model
    x, _, condition = model.made_up_inputs()
    changed = x.clone()
    changed[..., 0, -1] += 10
    t = plain.feature_timestep[None]
    with torch.no_grad():
        change = (model.feature_maps(changed, t, condition)[0] - model.feature_maps(x, t, condition)[0]).norm(dim=1)[0]
    row, place = divmod(int(change.argmax()), change.shape[1])
    assert (row, place) == (0, change.shape[1] - 1)


def test_batch_sizes_change_nothing(make):
    raw = make("critic", train={"optimizer": "SGD", "lr": 0.01, "micro_batch_size": 8})
    split = train(raw, output_dir="split", train={"micro_batch_size": 1}, sample={"batch_size": 3})
    assert_same(weights(split), weights(train(raw)), 1e-5)
    assert distance(weights(split), weights(split, "start")) > 1e-4


def test_it_draws_more_while_the_scores_are_alike_and_gives_up_in_the_end(make, caplog, monkeypatch):
    numbers = iter(range(999))

    def rare(images, prompts):
        return [next(numbers) == 30 for _ in images]

    diffusion_rl.train(make("critic", "pixel", trainer={"rewards": [rare]}, watch=False))
    assert column("run", "critic/scores")[0] == 32
    assert "all 24 scores are alike" in caplog.text
    monkeypatch.setattr("diffusion_rl.trainers.rewarded._PATIENT_SCORES", 1)
    with pytest.raises(RunError, match="reward constant gave the same score"):
        train(make("critic", "pixel", trainer={"rewards": [{"type": "tests.plugins:constant"}]}), output_dir="other")


def test_a_reward_may_skip_pictures_among_thousands_of_prompts_and_the_pool_is_bounded(make, monkeypatch):
    monkeypatch.setattr(critic, "MOST_SCORES", 10)

    def choosy(images, prompts):
        return [None if row == 0 else float(score) for row, score in enumerate(plugins.brightness(images, prompts))]

    prompts = [f"a cat {number}" for number in range(3000)]
    run = diffusion_rl.train(make("critic", trainer={"rewards": [choosy]}, data={"prompts": prompts})).parent
    pool = latest_checkpoint(run).state()["trainer"]["pool"]
    assert pool["scores"].isfinite().tolist() == [True] * 10
    assert column(run, "watch/reward_gain")[-1] is not None


def test_a_loss_that_grows_halves_the_learning_rate(make, caplog):
    settings = {"lr": 0.03, "lr_schedule": "constant", "export_best": False}
    assert column(train(make("critic", "pixel", unet={"lora": None}, train=settings)), "lr") == [0.03, 0.03, 0.015]
    assert "train.lr is too high" in caplog.text


@pytest.mark.parametrize(("guidance", "error", "factor"), [(1, 0.3, 0.5), (4, 0.3, 1), (4, 0.5, 0.5)])
def test_guidance_allows_a_larger_error_before_the_rate_is_halved(make, guidance, error, factor):
    trainer = build(make("critic", "sd", sample={"guidance_scale": guidance})).trainer
    trainer._errors = [torch.tensor([error])]
    trainer.end_update(step=1)
    assert trainer.lr_factor() == factor


def test_sharding_is_refused(make):
    with pytest.raises(InputError, match=r"train\.sharding"):
        parse(make("critic", train={"sharding": "fsdp"}))
