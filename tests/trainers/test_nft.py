from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from diffusion_rl.functional.policy import centered_group_advantages, nft_loss
from diffusion_rl.runs.checkpoints import Checkpoint
from diffusion_rl.runs.results import latest_checkpoint
from diffusion_rl.training.optimizer import Optimizer
from tests import plugins
from tests.support.helpers import assert_same, build, column, distance, draws, first_batch, train, weights


def test_the_loss_is_the_papers_in_velocities():
    sample, noise, v, v_old = draws(4, dtype=torch.float64)
    advantages, beta, sigma = torch.tensor([3.0, -1.0]).double(), 0.3, 0.6
    x = (1 - sigma) * sample + sigma * noise

    def weighted_error(velocity):
        error = x - sigma * velocity - sample
        return error.square().mean((1, 2, 3)) / error.abs().mean((1, 2, 3))

    p = 0.5 + advantages / 10
    positive, negative = (1 - beta) * v_old + beta * v, (1 + beta) * v_old - beta * v
    expected = 5 / beta * (p * weighted_error(positive) + (1 - p) * weighted_error(negative))
    assert_close(nft_loss(x - sigma * v, x - sigma * v_old, sample, advantages, beta, 5), expected)


@pytest.mark.parametrize("beta", [0.1, 1])
def test_on_policy_the_gradient_is_the_advantage_times_that_of_the_denoising_error(beta):
    sample, old = draws(2, dtype=torch.float64)
    advantages, estimate = torch.tensor([3.0, -1.0]).double(), old.clone().requires_grad_()
    nft_loss(estimate, old, sample, advantages, beta, 5).sum().backward()
    error = old - sample
    assert_close(estimate.grad, advantages.view(2, 1, 1, 1) * 2 * error / error.abs().sum((1, 2, 3), keepdim=True))


def test_a_group_that_barely_differs_barely_counts():
    advantages = centered_group_advantages(torch.tensor([-3.0, 3.0, -0.01, 0.01]), 2)
    assert advantages.tolist() == pytest.approx([-(2**0.5), 2**0.5, -0.0047, 0.0047], abs=1e-3)


def test_batch_sizes_change_nothing(make):
    raw = make("nft", "sd3", trainer={"timestep_fraction": 0.7}, train={"optimizer": "SGD", "lr": 0.3})
    split = train(raw, output_dir="split", train={"micro_batch_size": 3}, sample={"batch_size": 1})
    assert_same(weights(split), weights(train(raw)), 1e-5)
    assert distance(weights(split), weights(split, "start")) > 1e-3


def test_only_clean_samples_are_kept_and_a_groups_members_differ(make):
    trainer = build(make("nft", trainer={"rewards": [{"type": "tests.plugins:recorded"}]})).trainer
    batch = first_batch(trainer)
    ((name, kept),) = trainer.state_dict()["trajectories"].items()
    images, prompts = plugins.seen[-1]
    assert name == "x0"
    assert len(kept.unique(dim=0)) == 8
    assert len(set(prompts[:4])) == 1
    assert_close(trainer.model.decode(kept), images)
    assert_close(batch.x0[0], kept[0])


def test_the_old_policy_draws_and_follows_the_weights_after_each_rollout(make):
    options = {"old_decay_rate": 0.1, "old_decay": 0.3}
    run = train(
        make("nft", "pixel", trainer=options, train={"max_steps": 5, "save_every_steps": 1, "keep_checkpoints": "all"})
    )
    expected = weights(run, "start")
    for step, decay in ((2, 0.2), (4, 0.3)):
        trained = weights(run / f"checkpoints/step-{step:08}")
        expected = {name: decay * expected[name] + (1 - decay) * x for name, x in trained.items()}
    assert_close(latest_checkpoint(run).state()["trainer"]["old_policy"], expected)

    def drawn(change):
        prepared = build(make("nft", "pixel"))
        with torch.no_grad():
            for parameter in prepared.parameters.values():
                parameter += change
        return first_batch(prepared.trainer)

    assert_close(drawn(0.1).x0, drawn(0).x0)
    assert_close(drawn(0.1).old_estimate, drawn(0).old_estimate)


def test_the_anchor_is_added_with_its_weight(make):
    trainer = build(make("nft", trainer={"anchor_weight": 3})).trainer
    batch = first_batch(trainer)
    batch = replace(batch, anchor=batch.anchor._replace(reference_x0=batch.anchor.reference_x0 + 2))
    assert_close(
        trainer.loss(batch)["loss"] - trainer.loss(replace(batch, anchor=None))["loss"], torch.full((4,), 12.0)
    )


@pytest.mark.parametrize("prediction", ["flow", "v_prediction"])
def test_the_reward_rises(make, prediction):
    # With little noise at its last level, even a random noise predictor does not saturate the pixels.
    gentle = {} if prediction == "flow" else {"num_train_timesteps": 30, "beta_end": 0.1, "clip_sample": False}
    raw = make(
        "nft", "pixel", scheduler={"prediction_type": prediction, **gentle}, sample={"batch_size": 32, "size": 4}
    )
    settings = {"max_steps": 10, "batch_size": 32, "micro_batch_size": 96, "lr": 1e-3}
    sections = {"trainer": {"samples_per_epoch": 32}, "unet": {"lora": None}, "train": settings}
    run = train(raw, evaluate={"samples": 32, "metrics": []}, **sections)
    assert column(run, "eval/reward_gain")[-1] > 3 * column(run, "eval/reward_gain_stderr")[-1] > 0


def test_the_reward_rises_with_a_noise_predictor(make):
    """It is trained first, because the error of one that ignores its input says nothing of the image."""
    gentle = {"num_train_timesteps": 30, "beta_schedule": "linear", "beta_end": 0.2}
    unet = {"architecture": {"image_size": 4}}
    lessons = {"max_steps": 40, "batch_size": 10, "micro_batch_size": 10, "lr": 5e-3}
    base = train(make("sft", "new", unet=unet, scheduler=gentle, train=lessons), output_dir="base")

    raw = make("nft", "pixel", model={"pretrained": str(base / "export")}, sample={"batch_size": 32})
    settings = {"max_steps": 10, "batch_size": 32, "micro_batch_size": 96, "lr": 1e-3}
    sections = {"trainer": {"samples_per_epoch": 32}, "unet": {"lora": None}, "train": settings}
    run = train(raw, evaluate={"samples": 32, "metrics": []}, **sections)
    assert column(run, "eval/reward_gain")[-1] > 3 * column(run, "eval/reward_gain_stderr")[-1] > 0


def test_the_old_policy_follows_a_rollout_whose_last_update_was_skipped(make, monkeypatch):
    step, calls = Optimizer.step, iter(range(1, 99))
    monkeypatch.setattr(Optimizer, "step", lambda self, lr, is_finite: step(self, lr, next(calls) != 2))
    run = train(make("nft", "pixel", trainer={"old_decay_rate": 0}, train={"save_every_steps": 2}))
    second = Checkpoint.open(run / "checkpoints/step-00000002")
    assert distance(second.trained_weights().raw, second.start()) > 1e-3
    assert_same(second.state()["trainer"]["old_policy"], second.trained_weights().raw, 1e-7)
