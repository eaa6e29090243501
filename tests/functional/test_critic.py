"""The critic's maths, against closed forms and brute force."""

import pytest
import torch
from torch.testing import assert_close

from diffusion_rl.functional.critic import (
    Observations,
    View,
    agreement,
    cell_means,
    centred_by_group,
    fit_critic,
    guided_change,
    ridge_regression,
    standardized,
    without_contrast,
    without_outliers,
)

WHOLE = [View([0], keeps_layout=True)]


def normal(seed, *shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def fitted(blocks, scores, groups, prompts=None, views=WHOLE):
    prompts = torch.zeros_like(groups) if prompts is None else prompts
    return fit_critic(
        Observations([block.float() for block in blocks], standardized(scores, groups), groups, prompts), views
    )


def test_the_guided_estimate_is_the_denoiser_of_a_gaussian_that_a_linear_reward_has_tilted():
    root, mean, slope, x = normal(0, 4, 4), normal(1, 4), normal(2, 4), normal(3, 4).requires_grad_()
    covariance, alpha, sigma = root @ root.T, torch.tensor(0.5), torch.tensor(0.75)

    def denoised(mean):
        noisy = alpha**2 * covariance + sigma**2 * torch.eye(4)
        return mean + alpha * covariance @ torch.linalg.solve(noisy, x - alpha * mean)

    (gradient,) = torch.autograd.grad(slope @ denoised(mean), x)
    assert_close(denoised(mean) + guided_change(gradient, alpha, sigma), denoised(mean + covariance @ slope))


def test_a_change_without_contrast_is_uncorrelated_with_the_picture():
    x0, change = normal(0, 2, 3, 4, 4) + 1, normal(1, 2, 3, 4, 4)
    centred = x0 - x0.mean((1, 2, 3), keepdim=True)
    assert_close((without_contrast(change, x0) * centred).sum((1, 2, 3)), torch.zeros(2).double())
    assert_close(without_contrast(change + 3 * centred, x0), without_contrast(change, x0))


@pytest.mark.parametrize("sides", [(4, 6), (7, 9), (1, 3)])
def test_cell_means_are_those_of_adaptive_pooling(sides):
    maps = normal(0, 2, 3, *sides)
    assert_close(cell_means(maps), torch.nn.functional.adaptive_avg_pool2d(maps, 2).flatten(2))


def test_the_leave_one_out_error_is_that_of_fitting_again_without_each_score():
    groups = torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 2, 3])
    raw, scores = normal(0, 10, 6), normal(1, 10) + 5 * groups
    features = centred_by_group(raw, groups)
    errors = ridge_regression(features @ features.T, scores, groups, torch.tensor([0.7]).double()).errors[0]
    design = torch.cat([raw, torch.eye(4)[groups]], dim=1)
    penalty = torch.diag(torch.tensor([0.7] * 6 + [0.0] * 4))
    for left_out in range(9):
        rest = torch.arange(10) != left_out
        solved = torch.linalg.solve(design[rest].T @ design[rest] + penalty, design[rest].T @ scores[rest])
        assert float(errors[left_out]) == pytest.approx(float(scores[left_out] - design[left_out] @ solved), rel=1e-5)
    assert errors[9].isnan()


def test_each_prompt_gets_its_own_direction_and_a_prompts_level_explains_nothing():
    groups, features = torch.arange(200) % 2, normal(0, 200, 2, 4)
    scores = features[:, 0, 0] * (1 - 2 * groups)
    opposed = fitted([features], scores, groups, groups)
    assert opposed.r_squared > 0.95
    assert (opposed.shared[0] + opposed.own[0])[:, 0, 0].tolist() == pytest.approx([1, -1], abs=0.15)
    assert agreement(opposed.predictions, scores, groups) > 0.95
    small = torch.arange(200) // 4
    assert fitted([normal(1, 200, 75, 4) + small[:, None, None]], normal(2, 200) + 9 * small, small).r_squared < 0.1


def test_the_view_that_predicts_best_is_chosen():
    blocks, groups = [normal(0, 60, 4, 4), normal(1, 60, 4, 4)], torch.zeros(60, dtype=torch.long)
    views = [View([place], keeps_layout) for place in (0, 1) for keeps_layout in (False, True)]
    assert list(fitted(blocks, blocks[0][:, 0].mean(1), groups, views=views).shared) == [0]
    by_layout = fitted(blocks, blocks[1][:, 0, 0] - blocks[1][:, 0, 1], groups, views=views)
    assert list(by_layout.shared) == [1]
    assert by_layout.r_squared > 0.9


def test_a_few_huge_channels_do_not_decide_the_fit():
    features, groups = normal(0, 100, 8, 4), torch.zeros(100, dtype=torch.long)
    features[:, :2] *= 1000
    assert fitted([features], features[:, 5].mean(1), groups).r_squared > 0.8


def test_one_wild_score_does_not_decide_the_fit_and_a_rare_yes_stays():
    features, groups = normal(0, 96, 2, 4), torch.zeros(96, dtype=torch.long)
    scores = features[:, 0, 0].clone()
    scores[7] = -9999
    assert fitted([features], scores, groups).r_squared < 0.1
    assert fitted([features], without_outliers(scores, groups), groups).r_squared > 0.7
    rare = (torch.arange(96) == 3).double()
    assert_close(without_outliers(rare, groups), rare)
