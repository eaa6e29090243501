from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from diffusion_rl import InputError, RunError, reward
from diffusion_rl.functional.randomness import generators_for, normal
from diffusion_rl.models.model import DiffusionModel
from tests import plugins
from tests.support.helpers import (
    assert_same,
    assert_same_run,
    build,
    column,
    distance,
    first_batch,
    parse,
    stock_pipeline,
    train,
    weights,
)

SGD = {"optimizer": "SGD", "lr": 10.0, "max_grad_norm": False}
METHODS = {
    "draft": {"last_steps": 2},
    "alignprop": {"last_steps": 3, "min_last_steps": 1},
    "lv": {"repeats": 2},
    "refl": {"random_step": {}},
}


def moved(raw):
    """A trainer whose LoRA has left its start, so that every factor and the anchor have a gradient."""
    built, source = build(raw), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in built.parameters.values():
            parameter += 0.05 * torch.randn(parameter.shape, generator=source)
    return built.trainer, list(built.parameters.values())


def gradient(trainer, parameters):
    return torch.autograd.grad(trainer.loss(first_batch(trainer))["loss"].sum(), parameters)


@pytest.mark.parametrize(
    ("family", "options"),
    [("sd", {"last_steps": 3}), ("sd3", {"last_steps": 2, "hinge": 1}), ("pixel", {"random_step": {}})],
    ids=["whole-chain", "flow", "refl"],
)
def test_the_gradient_matches_finite_differences_in_float64(make, built, family, options):
    rewards = [{"type": "clip_score", "model": built("transformers_clip"), "text": "a cat"}]
    raw = make("reward_backprop", family, trainer=options | {"rewards": rewards}, sample={"eta": 0.5})
    trainer, parameters = moved(raw)
    for network in (*trainer.model.networks.values(), trainer.rewards.rewards[0].model.network):
        network.double()
    trainer.model.conditioner.forget_prompts()
    trainer.anchor.start.values = {name: x.double() for name, x in trainer.anchor.start.values.items()}
    torch.set_default_dtype(torch.float64)
    try:
        batch = first_batch(trainer)
        gradients = torch.autograd.grad(trainer.loss(batch)["loss"].sum(), parameters)
        source, start = torch.Generator().manual_seed(1), [x.detach().clone() for x in parameters]
        direction = [torch.randn(x.shape, generator=source) for x in parameters]

        @torch.no_grad()
        def loss_at(step):
            for parameter, origin, towards in zip(parameters, start, direction, strict=True):
                parameter.copy_(origin + step * towards)
            return float(trainer.loss(batch)["loss"].sum())

        measured = (loss_at(1e-7) - loss_at(-1e-7)) / 2e-7
    finally:
        torch.set_default_dtype(torch.float32)
    computed = float(sum((a * b).sum() for a, b in zip(gradients, direction, strict=True)))
    assert abs(computed) > 1e-3
    assert computed == pytest.approx(measured, rel=1e-6)


@pytest.mark.parametrize(
    "options", [{"last_steps": 2}, {"repeats": 2}, {"random_step": {"earliest": 2, "latest": 2}}], ids=str
)
def test_the_gradient_is_that_of_the_papers_loop_on_stock_diffusers(make, built, options):
    settings = {"trainer": options | {"anchor_weight": 0}, "data": {"prompts": ["a cat"]}, "sample": {"steps": 4}}
    prepared = build(make("reward_backprop", unet={"lora": None}, train={"batch_size": 1}, **settings))
    (ours,) = gradient(prepared.trainer, [prepared.parameters["unet.conv_in.weight"]])

    pipeline, generators = stock_pipeline(built("sd")), generators_for([0], 0, "rollout", 0)
    scheduler, vae = pipeline.scheduler, pipeline.vae
    scheduler.set_timesteps(4)
    text = torch.cat(pipeline.encode_prompt("a cat", "cpu", 1, True)[::-1]).detach()

    def draw():
        return normal(generators, (4, 8, 8))

    def step(x, t):
        negative, positive = pipeline.unet(torch.cat([x, x]), t, text).sample.chunk(2)
        return scheduler.step(negative + 5 * (positive - negative), t, x)

    first_trained = 2 if "random_step" in options else 4 - options.get("last_steps", 1)
    x = draw()
    for index, t in enumerate(scheduler.timesteps):
        with torch.set_grad_enabled(index >= first_trained):
            output = step(x, t)
        draw()  # the step's noise, which eta 0 ignores
        x = output.prev_sample
        if "random_step" in options and index == first_trained:
            x = output.pred_original_sample
            break
    finals = [x]
    for _ in range(options.get("repeats", 0)):
        finals.append(step(scheduler.add_noise(x.detach(), draw(), t), t).pred_original_sample)
    images = (vae.decode(torch.cat(finals) / vae.config.scaling_factor).sample / 2 + 0.5).clamp(0, 1)
    (expected,) = torch.autograd.grad(-plugins.redness(images, None).mean(), pipeline.unet.conv_in.weight)
    assert (ours - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_batch_sizes_change_nothing(make, method):
    raw = make("reward_backprop", trainer=METHODS[method], sample={"eta": 0.5}, train=SGD | {"max_steps": 2})
    raw["trainer"]["anchor_weight"] = 1e-3
    split = train(raw, output_dir="split", train={"micro_batch_size": 3}, sample={"batch_size": 2})
    assert_same(weights(split), weights(train(raw)), 1e-5)
    assert distance(weights(split), weights(split, "start")) > 1e-3


def saved_bytes_and_gradient(raw):
    trainer, parameters = moved(raw)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
        loss = trainer.loss(first_batch(trainer))["loss"].sum()
    return sum(kept), torch.autograd.grad(loss, parameters)


def test_memory_follows_the_trained_steps_and_not_the_samplers_length(make):
    short, long, deeper = (
        saved_bytes_and_gradient(make("reward_backprop", sample={"steps": steps}, trainer={"last_steps": trained}))[0]
        for steps, trained in [(3, 1), (12, 1), (12, 3)]
    )
    assert short == long < deeper / 1.3


def test_checkpointing_the_vae_and_the_reward_keeps_the_gradient(make, built):
    rewards = [{"type": "classifier", "model": built("classifier"), "labels": ["dog"]}]
    (plain_bytes, plain), (fewer_bytes, recomputed) = (
        saved_bytes_and_gradient(
            make("reward_backprop", unet={"gradient_checkpointing": True}, trainer={"rewards": rewards} | options)
        )
        for options in ({"checkpoint_rewards": False}, {})
    )
    assert_close(plain, recomputed)
    assert fewer_bytes < plain_bytes / 2


def test_the_hinge_leaves_good_images_alone(make):
    def terms(**options):
        trainer, parameters = moved(make("reward_backprop", trainer={"anchor_weight": 0, "last_steps": 1} | options))
        return trainer.loss(first_batch(trainer)), parameters

    rewards = terms()[0]["reward/mean"].detach()
    hinge = float(rewards.mean())
    hinged, parameters = terms(hinge=hinge)
    assert_close(hinged["loss"].detach(), F.relu(hinge - rewards))
    assert not any(x.any() for x in torch.autograd.grad(hinged["loss"][rewards.argmax()], parameters))


@pytest.mark.parametrize("method", ["draft", "refl"])
@pytest.mark.slow
def test_the_reward_rises_and_the_default_anchor_limits_the_drift(make, method):
    raw = make("reward_backprop", "sd3", trainer=METHODS[method], evaluate={"samples": 16, "metrics": []})
    raw["train"] |= {"max_steps": 10, "lr": 0.02}
    held, free = train(raw), train(raw, output_dir="free", trainer={"anchor_weight": 1e-9})
    assert column(free, "eval/reward_gain")[-1] > 3 * column(free, "eval/reward_gain_stderr")[-1] > 0
    assert column(held, "anchor")[0] == pytest.approx(0, abs=1e-9)
    assert sum(column(held, "anchor")[-3:]) < sum(column(free, "anchor")[-3:]) / 3


def test_trained_steps_are_drawn_within_their_bounds(make):
    def positions(options):
        trainer = build(make("reward_backprop", "pixel", trainer=options, sample={"steps": 5})).trainer
        return [first_batch(trainer, step).positions for step in range(12)]

    assert {tuple(row) for row in positions({"last_steps": 3, "min_last_steps": 2})} == {(2,) * 4, (3,) * 4}
    assert {at for row in positions({"random_step": {"latest": 3}}) for at in row} == {1, 2, 3}


def test_each_reward_is_weighted_and_logged(make):
    rewards = [{"type": "tests.plugins:smooth_redness", "weight": 3}, {"type": "tests.plugins:SmoothFlaky"}]
    trainer, _ = moved(make("reward_backprop", trainer={"rewards": rewards, "anchor_weight": 2, "last_steps": 1}))
    batch = first_batch(trainer)
    terms = trainer.loss(batch)
    assert_close(terms["reward/mean"], 3 * terms["reward/smooth_redness"] + terms["reward/SmoothFlaky"])
    assert_close(terms["loss"], 2 * terms["anchor"] - terms["reward/mean"])
    assert_close(trainer.loss(replace(batch, anchor=None))["loss"], -terms["reward/mean"])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ({"type": "jpeg_compressibility"}, "jpeg_compressibility has no gradient"),
        ({"type": "tests.plugins:brightness"}, r"brightness has no gradient.*differentiable=True"),
        ({"type": "tests.plugins:detached"}, "detached is marked differentiable, but"),
        ({"type": "aesthetic", "offload": True}, "aesthetic cannot be offloaded"),
    ],
)
def test_a_reward_that_cannot_be_backpropagated_is_refused_by_name(make, tmp_path, reward, message):
    with pytest.raises(InputError, match=message):
        train(make("reward_backprop", trainer={"rewards": [reward]}))
    assert not (tmp_path / "run/config.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"last_steps": 4}, "more than a rollout's 3 steps"),
        ({"min_last_steps": 2}, "more than last_steps"),
        ({"random_step": {"latest": 3}}, "earliest <= latest < 3"),
        ({"random_step": {}, "repeats": 1}, "repeats has no effect"),
    ],
)
def test_contradictory_settings_are_refused(make, options, message):
    with pytest.raises(InputError, match=message):
        parse(make("reward_backprop", trainer=options))


def test_an_image_that_overflowed_skips_its_update(make, monkeypatch):
    decode, factors = DiffusionModel.decode, iter([1, torch.nan, 1])
    monkeypatch.setattr(DiffusionModel, "decode", lambda *arguments: decode(*arguments) * next(factors))
    assert [loss is None for loss in column(train(make("reward_backprop", "pixel", watch=False)), "loss")] == [
        False,
        True,
        False,
    ]


def test_a_reward_that_fails_in_mid_update_saves_the_update_before(make, monkeypatch):
    rewards = [{"type": "tests.plugins:SmoothFlaky"}]
    raw = make("reward_backprop", "pixel", trainer={"rewards": rewards}, train={"micro_batch_size": 2}, watch=False)
    unbroken = train(raw, output_dir="unbroken")
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"SmoothFlaky failed.*step-00000001"):
        patch.setenv("FAIL_AT", "5")
        train(raw)
    assert_same_run(train(raw, resume=True), unbroken)


@reward(differentiable=True)
def unevenly_scaled_redness(images, prompts):
    scales = torch.tensor([1e-3 if prompt == "a cat" else 50.0 for prompt in prompts])
    return scales * plugins.smooth_redness(images, prompts)


def test_a_normalised_gradient_ignores_each_images_scale_and_still_raises_the_reward(make):
    raw = make("reward_backprop", trainer={"normalize_gradient": True}, train={"optimizer": "SGD", "lr": 0.3})
    even = train(raw, output_dir="even", evaluate={"samples": 8, "metrics": []})
    uneven = train(raw, trainer={"rewards": [{"type": f"{__name__}:unevenly_scaled_redness"}]})
    assert_same(weights(uneven), weights(even), 1e-5)
    assert column(even, "eval/reward_gain")[-1] > 3 * column(even, "eval/reward_gain_stderr")[-1] > 0


def test_a_config_that_names_no_method_trains_at_random_steps_and_a_stored_run_keeps_its_own(make):
    raw = make("reward_backprop", train={"max_steps": 2})
    assert parse(raw).trainer.random_step
    assert parse(raw).trainer.normalize_gradient
    train(raw, trainer={"last_steps": 1}, train={"max_steps": 1})
    assert_same_run(train(raw, resume=True), train(raw, trainer={"last_steps": 1}, output_dir="unbroken"))
