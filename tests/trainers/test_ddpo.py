import math
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest
import torch
from torch.testing import assert_close

from diffusion_rl import InputError
from diffusion_rl.errors import RewardError
from diffusion_rl.functional.randomness import generators_for, normal
from diffusion_rl.trainers.rollouts import Advantages
from tests import plugins
from tests.support.helpers import (
    assert_same,
    build,
    column,
    distance,
    first_batch,
    parse,
    stock_image,
    stock_pipeline,
    train,
    weights,
)

FAST = {"group_size": 4, "window": {"size": 2}}
SGD = {"optimizer": "SGD", "lr": 1.0, "max_grad_norm": False}
RECORDED = {"rewards": [{"type": "tests.plugins:recorded"}]}


@pytest.mark.parametrize("family", ["pixel", "sd", "sd3"])
@pytest.mark.parametrize("options", [{}, FAST], ids=["plain", "fast"])
def test_the_first_update_is_on_policy(make, family, options):
    run = train(make("ddpo", family, trainer=options | {"kl_weight": 0.1}, sample={"steps": 4}, train={"max_steps": 2}))
    assert column(run, "ratio_deviation")[0] < 1e-5 < column(run, "ratio_deviation")[1]
    assert column(run, "clip_fraction")[0] == 0
    assert column(run, "kl")[0] == 0 < column(run, "kl")[1]
    assert len(column(run, "reward/mean")) == 1
    assert column(run, "grad_norm")[0] > 0


@pytest.mark.parametrize("options", [{}, FAST], ids=["plain", "fast"])
def test_batch_sizes_change_nothing(make, options):
    raw = make("ddpo", trainer=options | {"clip_range": 10}, sample={"steps": 4}, train=SGD | {"max_steps": 2})
    raw["watch"] = False  # a random model's reward may fall
    one = train(raw, output_dir="one", train={"micro_batch_size": 1}, sample={"batch_size": 3})
    assert_same(weights(one), weights(train(raw)), 1e-5)
    assert distance(weights(one), build(raw).start) > 1e-3


def test_a_rollout_is_the_stock_pipelines_image(make, built):
    sample = {"steps": 4, "negative_prompt": "blur"}
    trainer = build(make("ddpo", trainer=RECORDED, data={"prompts": ["a cat"]}, sample=sample)).trainer
    next(trainer.updates(0))
    latents, later_noise = normal(generators_for([0], 0, "group", 0), (4, 8, 8)), generators_for([0], 0, "sample", 0)
    options = {"latents": latents, "generator": later_noise, "eta": 1.0, "negative_prompt": "blur"}
    assert_close(plugins.seen[-1][0][:1], stock_image(stock_pipeline(built("sd")), **options), atol=1e-4, rtol=0)


def test_a_group_shares_all_but_its_window(make):
    trainer = build(make("ddpo", trainer=FAST | RECORDED, sample={"steps": 6})).trainer
    rows = []
    trainer.model.denoiser.network.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]) // 2))
    next(trainer.updates(0))
    kept = trainer.state_dict()["trajectories"]
    latents, starts = kept["latents"], kept["starts"][::4].tolist()
    assert [len(latents[:, offset].unique(dim=0)) for offset in range(3)] == [2, 8, 8]
    assert len(set(plugins.seen[-1][1][:4])) == 1
    assert sum(rows) == sum(start + 1 + 4 * (5 - start) for start in starts)


@pytest.mark.parametrize(("tail", "expected"), [(None, [481, 321, 161, 1]), (2, [481, 161]), (0, [])])
def test_a_short_tail_takes_longer_steps(make, tail, expected):
    options = {"group_size": 8, "window": {"earliest": 1, "latest": 1, "tail_steps": tail}}
    raw = make("ddpo", trainer=options, sample={"steps": 6}, scheduler={"num_train_timesteps": 960})
    trainer, visited = build(raw).trainer, []
    trainer.model.denoiser.network.register_forward_pre_hook(lambda _, inputs: visited.append(int(inputs[1][0])))
    next(trainer.updates(0))
    assert visited == [801, 641, *expected]


def test_sharing_a_forward_pass_keeps_the_gradient(make):
    built = build(make("ddpo", trainer=FAST, sample={"steps": 4}, train={"micro_batch_size": 64}))
    batch = first_batch(built.trainer)
    rows = batch.input_rows
    unshared = {"inputs": batch.inputs[rows], "x": batch.x[rows], "positions": [batch.positions[row] for row in rows]}
    apart = replace(batch, **unshared, input_rows=list(range(len(rows))), reference=None)
    losses = (built.trainer.loss(x)["loss"].sum() for x in (batch, apart))
    assert len(batch.x) < len(apart.x)
    assert_close(*(torch.autograd.grad(loss, list(built.parameters.values())) for loss in losses))


def test_inner_epochs_and_timestep_fraction(make):
    options = {"inner_epochs": 2, "timestep_fraction": 0.5}
    updates = build(make("ddpo", trainer=options, sample={"steps": 5})).trainer.updates(0)
    has_rollout, passes = [], [Counter(), Counter()]
    for index, update in enumerate(islice(updates, 4)):
        has_rollout.append("reward/mean" in update.metrics)
        # A sample is known by its advantage.
        terms = {
            pair for batch in update.batches for pair in zip(batch.advantages.tolist(), batch.positions, strict=True)
        }
        passes[index // 2].update(advantage for advantage, _ in terms)
    assert passes[0] == passes[1]
    assert list(passes[0].values()) == [2] * 8
    assert has_rollout == [True, False, False, False]
    assert "reward/mean" in next(updates).metrics


@pytest.mark.parametrize("options", [{}, {"group_size": 4, "window": {}}], ids=["plain", "fast"])
def test_the_reward_rises(make, options):
    # A random network steers a flow, whereas as a noise predictor it only saturates the pixels.
    raw = make("ddpo", "pixel", scheduler={"prediction_type": "flow"}, sample={"batch_size": 32, "size": 4})
    settings = {"max_steps": 15, "batch_size": 32, "micro_batch_size": 64, "lr": 1e-3}
    sections = {"trainer": options | {"samples_per_epoch": 32}, "unet": {"lora": None}, "train": settings}
    run = train(raw, evaluate={"samples": 32, "metrics": []}, **sections)
    assert column(run, "eval/reward_gain")[-1] > 3 * column(run, "eval/reward_gain_stderr")[-1] > 0


@pytest.mark.slow
def test_the_kl_term_limits_drift(make):
    raw = make("ddpo", "pixel", unet={"lora": None}, train={"max_steps": 11, "batch_size": 8, "lr": 3e-4})
    free, held = train(raw), train(raw, output_dir="held", trainer={"kl_weight": 1000})
    assert column(held, "kl")[-1] < column(free, "kl")[-1] / 3


def test_constant_rewards_teach_nothing(make, caplog):
    with pytest.raises(RewardError, match="gave the same score to all pictures"):
        train(make("ddpo", "pixel", trainer={"rewards": [{"type": "tests.plugins:constant"}]}))
    assert column("run", "grad_norm") == [0, 0, 0]
    assert "all alike" in caplog.text


def test_normalised_rewards_ignore_scale(make):
    def update(scale, normalize):
        rewards = [{"type": "tests.plugins:brightness", "options": {"scale": scale}}, {"type": "tests.plugins:redness"}]
        trainer = build(make("ddpo", "pixel", trainer={"rewards": rewards, "normalize_rewards": normalize})).trainer
        assert {"reward/brightness", "reward/redness"} <= next(trainer.updates(0)).metrics.keys()
        return trainer.state_dict()["advantages"]

    assert_close(update(1, True), update(100, True))
    assert not torch.allclose(update(1, False), update(100, False), atol=0.1)


def test_each_prompt_is_encoded_once(make):
    trainer, calls = build(make("ddpo")).trainer, []
    trainer.model.text["text_encoder"].network.register_forward_hook(lambda *_: calls.append(1))
    for update, _ in zip(trainer.updates(0), range(3), strict=False):
        trainer.loss(next(iter(update.batches)))
    assert len(calls) == len(["a cat", "a dog", ""])


@pytest.mark.parametrize(
    ("family", "sections", "message"),
    [
        ("pixel", {"sample": {"guidance_scale": 3}}, "unconditional"),
        ("pixel", {"sample": {"steps": 1}}, "no step adds noise"),
        ("sd", {"data": None}, "prompts are needed"),
        ("sd", {"sample": {"size": 15}}, "multiple of 2"),
        ("sd", {"unet": {"lora": {"targets": ["to_z"]}}}, "to_z"),
        ("new", {}, "needs a trained model"),
    ],
)
def test_what_the_model_cannot_do_is_refused(make, family, sections, message):
    with pytest.raises(InputError, match=message):
        train(make("ddpo", family, **sections), **({"data": None} if family == "new" else {}))


def test_advantages_are_clipped(make):
    def advantages(limit):
        trainer = build(make("ddpo", "pixel", trainer={"advantage_clip": limit})).trainer
        next(trainer.updates(0))
        return trainer.state_dict()["advantages"]

    free = advantages(100)
    assert free.abs().max() > 0.5
    assert_close(advantages(0.5), free.clamp(-0.5, 0.5))


def test_normalised_ratios_give_every_noise_level_a_like_say(make):
    def spread(normalize):
        """The largest gradient on the network's output over the smallest, among one trajectory's steps."""
        options = {"normalize_ratio": normalize, "samples_per_epoch": 2}
        sizes = {"batch_size": 2, "micro_batch_size": 64}
        trainer, outputs = (
            build(make("ddpo", trainer=options, sample={"steps": 10, "guidance_scale": 1}, train=sizes)).trainer,
            [],
        )
        batch = first_batch(trainer)
        trainer.model.denoiser.network.register_forward_hook(lambda _, __, output: outputs.append(output.sample))
        terms = trainer.loss(batch)
        assert terms["ratio_deviation"].max() < 1e-5
        norms = torch.autograd.grad(terms["loss"].sum(), outputs[0])[0].flatten(1).norm(dim=1)
        return norms.max() / norms.min()

    assert spread(True) < min(2, spread(False) / 4)


def test_cps_is_the_rollouts_step_and_needs_a_flow(make):
    trainer = build(make("ddpo", "sd3", trainer={"flow_step": "cps"}, sample={"eta": 1.0})).trainer
    batch = first_batch(trainer)
    noise_level = trainer.sampler.timesteps[1] / 1000  # at eta 1, all of the next sample's noise is fresh
    entropy = float(noise_level.log()) + 0.5 * math.log(2 * math.pi * math.e)
    assert float(batch.old_log_prob.mean()) == pytest.approx(-entropy, abs=0.07)
    with pytest.raises(InputError, match="flow_step has no effect"):
        build(make("ddpo", trainer={"flow_step": "cps"}))


def test_rewards_are_standardised_within_each_group(make):
    rewards = [{"type": "tests.plugins:brightness"}, {"type": "tests.plugins:redness"}]
    options = {"rewards": rewards, "normalize_rewards": "group", "group_size": 2, "advantage_scale": "rollout"}
    scores = torch.tensor([[0, 0], [1, 1], [0, 5], [900, 4], [7, 3], [7.1, 3]]).double()
    advantages = Advantages(parse(make("ddpo", trainer=options)).trainer)(scores, [""] * 6)
    assert_close(advantages, torch.tensor([-2.0, 2, 0, 0, -1, 1]) / (10 / 6) ** 0.5, atol=1e-3, rtol=0)


def test_the_reward_rises_with_ddim_and_a_lora(make):
    """The paper's own path. With little noise at the last level, even a random noise predictor can steer."""
    gentle = {"num_train_timesteps": 100, "beta_end": 0.05}
    lora = {"lora": {"targets": ["conv_out"]}}
    raw = make("ddpo", "pixel", scheduler=gentle, unet=lora, sample={"batch_size": 64, "size": 2})
    settings = {"max_steps": 10, "batch_size": 64, "micro_batch_size": 256, "lr": 0.03}
    run = train(raw, trainer={"samples_per_epoch": 64}, train=settings, evaluate={"samples": 32, "metrics": []})
    assert column(run, "eval/reward_gain")[-1] > 3 * column(run, "eval/reward_gain_stderr")[-1] > 0


@pytest.mark.parametrize(("family", "same"), [("sd3", "cps"), ("pixel", "sde")])
def test_the_automatic_flow_step_suits_the_model(make, family, same):
    schedules = [build(make("ddpo", family, trainer={"flow_step": x})).trainer.sampler.schedule for x in ("auto", same)]
    assert type(schedules[0]) is type(schedules[1])
