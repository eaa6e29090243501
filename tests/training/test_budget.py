"""The drift budget."""

import pytest
import torch
from torch.testing import assert_close

from diffusion_rl import InputError
from diffusion_rl.functional import pictures
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.sampler import generate
from diffusion_rl.models.weights.trainable import WeightCopy
from diffusion_rl.training.budget import Controller, DriftBudget
from tests.support.helpers import (
    assert_same,
    assert_same_run,
    build,
    column,
    distance,
    open_model,
    parse,
    train,
    weights,
)

pytestmark = pytest.mark.long

TRAINERS = ["ddpo", "nft", "reward_backprop"]


def noise(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_drift_is_0_for_the_same_pictures_and_1_for_new_seeds():
    by_prompt = 5 * noise(0, 4, 1, 3, 16, 16)
    start, redrawn = (by_prompt + 0.1 * noise(seed, 4, 8, 3, 16, 16) for seed in (1, 2))
    assert pictures.drift(start, start) == 0
    assert pictures.drift(redrawn, start) == pytest.approx(1, abs=0.02)
    assert pictures.drift(start + 0.1, start) == pytest.approx(0.5**0.5, abs=0.02)


def test_drift_does_not_depend_on_the_size_or_the_contrast():
    start, now = noise(0, 8, 3, 64, 64), noise(1, 8, 3, 64, 64).lerp(noise(0, 8, 3, 64, 64), 0.7)

    def large(images):
        return pictures.thumbnails(3 * images.repeat_interleave(4, 2).repeat_interleave(4, 3))[None]

    assert pictures.drift(large(now), large(start)) == pytest.approx(pictures.drift(now[None], start[None]))


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_learning_rate_that_is_far_too_high_stays_within_the_budget(make, kind):
    raw = make(kind, "pixel", train={"max_steps": 4, "export_best": False})

    def drawn(model, settings):
        deterministic = settings.model_copy(update={"eta": 0.0})
        return generate(model, deterministic, Inputs([""] * 16), generators_for(range(16), "other"))[None]

    def drift_on_other_seeds(run):
        return pictures.drift(drawn(*open_model(run)), drawn(load_model(parse(raw)), parse(raw).sample))

    held = train(raw, output_dir="held", trainer={"drift_budget": 0.1}, train={"lr": 10})
    assert 0.05 < max(column(held, "drift")) <= 0.1
    assert column(held, "lr")[1] < column(held, "lr")[0] / 2
    assert 0.02 < drift_on_other_seeds(held) < 0.13
    assert drift_on_other_seeds(train(raw, trainer={"anchor_weight": 0}, train={"lr": 10 / 32})) > 0.3


def test_a_budget_that_is_checked_now_and_then_warms_up_at_once_and_still_holds(make):
    raw = make("branch", "pixel", trainer={"drift_budget": 0.1}, watch=False, train={"max_steps": 10})
    gentle = train(raw, output_dir="gentle", train={"lr": 32e-7})
    assert column(gentle, "lr")[:3] == pytest.approx([1e-7, 32e-7, 32e-7])
    assert len(column(gentle, "drift")) == 3  # after updates 1, 5 and 10
    wild = train(raw, train={"lr": 10})
    assert 0.05 < max(column(wild, "drift")) <= 0.1
    assert column(wild, "lr")[1] < column(wild, "lr")[0]


def test_checks_with_no_budget_are_refused(make):
    with pytest.raises(InputError, match=r"drift_check_every.*no drift_budget"):
        parse(make("ddpo", trainer={"drift_check_every": 3}))


def test_the_anchors_weight_rises_over_the_aim_and_falls_under_it():
    controller = Controller(anchor_weight=0)

    def weights_at(excess):
        return [controller.steer_anchor(excess, least_weight=0) or controller.anchor_weight for _ in range(5)]

    over, under = weights_at(0.09), weights_at(-0.5)
    assert over == sorted(set(over))
    assert under[-1] < under[0] < over[0]


@pytest.mark.parametrize(
    ("excess", "room", "kept", "change"), [(-1, 9, 1, 2), (0.1, 9, 1, 1), (-1, 0.1, 1, 0.5), (0.5, 9, 0.3, 0.3)]
)
def test_the_learning_rate_rises_only_with_room_and_falls_with_a_pull(excess, room, kept, change):
    controller = Controller(anchor_weight=0)
    controller.steer_lr(excess, room, kept, check_every=1)
    assert controller.lr_factor == pytest.approx(change / 32)
    assert controller.is_warming_up == (change == 2)


@pytest.mark.parametrize("ema", [False, {"decay": 0.1, "warmup": False}])
def test_a_step_between_two_checks_is_exported_within_the_budget_and_trains_on_unchanged(make, monkeypatch, ema):
    monkeypatch.setattr(Controller, "steer_lr", lambda self, *_: vars(self).update(is_warming_up=False))
    trainer = {"drift_budget": 0.05, "drift_check_every": 50}
    raw = make("branch", "pixel", trainer=trainer, train={"lr": 0.3, "max_steps": 5, "ema": ema, "export_best": False})
    run = train(raw)
    budget = DriftBudget(fresh := build(raw).trainer)

    def drift_of(kind):
        return budget.drift(budget.check(WeightCopy(fresh.start.parameters, values=weights(run, kind))).found)

    assert drift_of("average") == pytest.approx(column(run, "drift")[-1], rel=1e-3)
    assert drift_of("average") <= 0.05 < drift_of("weights")
    longer = {"max_steps": 7}
    assert_same_run(train(raw, resume=True, train=longer), train(raw, output_dir="unbroken", train=longer))


def test_the_learning_rate_doubles_up_to_its_setting_unless_updates_get_too_long(make):
    raw = make("ddpo", "pixel", trainer={"drift_budget": 0.5}, watch=False, train={"max_steps": 7})
    long, short = (train(raw, output_dir=str(lr), train={"lr": lr}) for lr in (0.3, 32e-6))
    assert column(short, "lr") == pytest.approx([1e-6, 2e-6, 4e-6, 8e-6, 16e-6, 32e-6, 32e-6])
    assert max(column(long, "drift")) < 0.45
    assert max(column(long, "lr")) < 0.1


@pytest.mark.slow
def test_rounding_in_half_precision_does_not_lower_the_learning_rate(make):
    settings = {"max_steps": 3, "lr": 32e-6, "precision": "bf16"}
    run = train(make("ddpo", trainer={"drift_budget": 0.1}, train=settings))
    assert min(column(run, "drift")) > 0.05 * 0.1
    assert column(run, "lr") == sorted(set(column(run, "lr")))


def test_the_anchor_holds_ddpo_outside_its_window_too(make):
    window = {"size": 1, "earliest": 0, "latest": 0}
    settings = {"anchor_weight": 3, "group_size": 2, "window": window, "samples_per_epoch": 32}
    trainer = build(make("ddpo", "pixel", trainer=settings, train={"batch_size": 32})).trainer
    anchored = [batch for batch in next(trainer.updates(0)).batches if hasattr(batch, "point")]
    assert {position for batch in anchored for position in batch.point.positions} == {0, 1, 2}

    batch = anchored[0]
    batch.point.reference_x0.add_(2)
    assert_close(trainer.loss(batch)["loss"], torch.full((len(batch.point.x),), 2 * 3 * 2.0**2))


def test_batch_sizes_change_nothing(make):
    settings = {"drift_budget": 0.01, "clip_range": 10}
    raw = make("ddpo", "pixel", trainer=settings, train={"optimizer": "SGD", "lr": 0.3})
    split = train(raw, output_dir="split", train={"micro_batch_size": 3}, sample={"batch_size": 5})
    assert_same(weights(split), weights(train(raw)), 1e-5)
    assert distance(weights(split), weights(split, "start")) > 1e-3


@pytest.mark.slow
def test_a_resumed_run_may_raise_its_budget_but_not_lower_it(make):
    raw = make("ddpo", "pixel", trainer={"drift_budget": 0.02}, train={"lr": 0.3})
    train(raw)
    with pytest.raises(InputError, match="not add or lower"):
        train(raw, resume=True, trainer={"drift_budget": 0.01})
    run = train(raw, resume=True, trainer={"drift_budget": 1}, train={"max_steps": 20})
    assert max(column(run, "drift")[:3]) <= 0.02 < max(column(run, "drift"))


@pytest.mark.slow
def test_a_budget_that_rounding_fills_is_warned_of(make, caplog):
    train(make("ddpo", trainer={"drift_budget": 1e-4}, train={"precision": "bf16"}))
    assert "rounding in half precision fills it" in caplog.text


@pytest.mark.slow
def test_the_evaluations_sampler_changes_no_weight(make):
    raw = make("ddpo", trainer={"drift_budget": 0.05}, train={"lr": 0.3})
    evaluated = train(raw, output_dir="scored", evaluate={"samples": 2, "metrics": [], "sample": {"guidance_scale": 2}})
    assert_same(weights(evaluated), weights(train(raw)))


def test_a_weight_beside_the_budget_is_refused(make):
    with pytest.raises(InputError, match=r"anchor_weight.*drift_budget"):
        parse(make("nft", trainer={"drift_budget": 0.5, "anchor_weight": 1}))
