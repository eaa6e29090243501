"""That the critic learns from few scores, goes as far as it is told, and asks for nothing twice."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import diffusion_rl
from diffusion_rl import InputError, RunError, limits
from diffusion_rl.critic.store import rounds_of
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.sampler import initial_noise
from tests import plugins
from tests.support import tiny
from tests.support.helpers import (
    assert_same,
    assert_same_run,
    build,
    column,
    distance,
    exported_step,
    first_batch,
    parse,
    steerable,
    train,
    weights,
)


def gain(run):
    return column(run, "watch/reward_gain")[-1]


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "flow"])
def test_the_guide_and_then_the_weights_raise_the_reward(make, prediction):
    run = train(steerable(make, prediction))
    assert gain(run) > 3 * column(run, "watch/reward_gain_stderr")[-1] > 0
    *plain, guided = (torch.tensor([own.score for own in saved.ratings]) for saved in rounds_of(run))
    assert guided.mean() > torch.cat(plain).mean() + torch.cat(plain).std() / 2
    assert set(column(run, "critic/scores")) == {48}
    assert min(column(run, "critic/r2")) > 0.5
    assert (run / "samples/steered.png").exists()


def test_a_higher_strength_moves_further_and_a_second_try_asks_for_nothing(make):
    reaching = {"max_steps": 12, "lr": 3e-3}  # or the optimiser's pace would limit the higher strengths
    raw = steerable(make, trainer={"rewards": [{"type": "tests.plugins:recorded"}]}, train=reaching)
    gains = [gain(train(raw, trainer={"strength": 0.3}))]
    for strength in (1, 3, 9):
        second = {"strength": strength, "scores": "run"}
        run = train(raw, output_dir=f"at-{strength}", trainer=second)
        assert [saved.identity for saved in rounds_of(run)] == [saved.identity for saved in rounds_of(Path("run"))]
        gains.append(column(run, "watch/reward_gain/recorded")[-1])
    assert gains == sorted(gains)
    assert gains[-1] > 3 * gains[0] > 0
    plugins.seen.clear()
    train(raw, output_dir="unwatched", trainer={"scores": "run"}, watch=False)
    assert sum(len(images) for images, _ in plugins.seen) == 1  # the test picture


def test_it_chooses_a_strength_says_so_and_keeps_it_on_a_resume(make, caplog):
    raw = steerable(make, trainer={"strength": None}, train={"lr_schedule": "constant"})
    whole = train(raw, output_dir="whole")
    (strength,) = set(column(whole, "critic/strength"))
    assert f"chose a strength of {strength:g}, because" in caplog.text
    train(raw, train={"max_steps": 2})
    caplog.clear()
    assert_same_run(train(raw, resume=True), whole)
    assert "chose a strength" not in caplog.text


def test_a_run_that_fails_among_its_rounds_resumes_exactly_and_asks_for_no_round_again(make, monkeypatch):
    raw = make("critic", trainer={"rewards": [{"type": "tests.plugins:Flaky"}], "rounds": 2}, watch=False)
    whole = train(raw, output_dir="whole")
    monkeypatch.setenv("FAIL_AT", "4")
    with pytest.raises(RunError, match="down"):
        train(raw)
    assert len(rounds_of(Path("run"))) == 2
    monkeypatch.setenv("FAIL_AT", "3")  # which leaves the test picture and one round
    assert_same_run(train(raw, resume=True), whole)


def test_one_wild_score_does_not_end_the_learning(make):
    calls = iter(range(999))

    def failing_once(images, prompts):
        scores = plugins.brightness(images, prompts)
        scores[0] -= 9999 * (next(calls) == 3)
        return scores

    run = diffusion_rl.train(steerable(make, trainer={"rewards": [failing_once]})).parent
    assert min(own.score for saved in rounds_of(run) for own in saved.ratings) < -9000
    assert gain(run) > 0.6 * gain(train(steerable(make), output_dir="clean")) > 0


@pytest.mark.parametrize(
    "family", ["sd", "sd3", *(pytest.param(name, marks=pytest.mark.long) for name in tiny.LARGE_FLOWS)]
)
def test_features_are_the_pictures_own_and_checkpointing_changes_no_target(make, family):
    plain, checkpointed = (
        build(make("critic", family, output_dir=str(flag), unet={"gradient_checkpointing": flag})).trainer
        for flag in (False, True)
    )
    assert_close(first_batch(plain).x0, first_batch(checkpointed).x0)
    assert all(parameter.grad is None for parameter in plain.start.parameters.values())

    features = plain.steering.features
    x, _, condition = plain.model.made_up_inputs()
    changed = x.clone()
    changed[..., 0, -1] += 10
    before, after = (features.of_pass(own, features.timestep[None], condition, 2)[1][1] for own in (x, changed))
    assert int((after - before).norm(dim=1).argmax()) == 1  # the top right cell


def test_targets_come_from_the_starting_weights_whatever_has_been_trained(make):
    raw = make("critic")
    fresh = first_batch(build(raw).trainer)
    prepared = build(raw | {"output_dir": "moved"})
    for parameter in prepared.parameters.values():
        parameter.data = parameter.data + 0.1
    assert_close(first_batch(prepared.trainer).x0, fresh.x0)


def test_in_fp16_a_tiny_gradient_does_not_underflow(make):
    trainer = build(make("critic", "pixel")).trainer
    batch = first_batch(trainer)
    critic = trainer.taste.critic
    faint = type(critic)(critic.features, critic.fit, critic.prompts, unit=critic.unit * 1e7)

    def change():
        return trainer.steering.guide(batch.inputs.prompts, faint, 1e7).pushed(batch.x, batch.t).change

    exact = change()
    trainer.model.dtype = torch.float16
    assert (change() - exact).norm() < 0.05 * exact.norm()


@pytest.mark.long
def test_it_compiles_with_gradient_checkpointing(make, monkeypatch):
    compile_block = torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", lambda block: compile_block(block, backend="aot_eager"))
    raw = make("critic", "sd3", unet={"gradient_checkpointing": True}, watch=False, train={"max_steps": 1})
    raw["train"]["optimizer"] = "SGD"
    assert_same(weights(train(raw, train={"compile": True})), weights(train(raw, output_dir="plain")), 1e-5)


def test_a_guide_of_no_strength_draws_the_starting_models_pictures(make):
    trainer = build(make("critic")).trainer
    first_batch(trainer)
    steering, prompts = trainer.steering, ["a cat", "an unknown prompt"]
    noise = initial_noise(trainer.model, Inputs(prompts), generators_for(range(2), 0))
    guided = steering.sampler.draw(steering.guide(prompts, trainer.taste.critic, 0.0), noise, [])
    assert_close(guided, steering.draw(prompts, generators_for(range(2), 0), None, 0.0), atol=1e-3, rtol=1e-4)


def test_batch_sizes_change_nothing(make):
    raw = make("critic", train={"optimizer": "SGD", "lr": 0.01, "micro_batch_size": 8})
    split = train(raw, output_dir="split", train={"micro_batch_size": 1}, sample={"batch_size": 3})
    assert_same(weights(split), weights(train(raw)), 1e-5)
    assert distance(weights(split), weights(split, "start")) > 1e-4


@pytest.mark.long
def test_it_draws_more_while_the_scores_are_alike_and_gives_up_in_the_end(make, caplog, monkeypatch):
    numbers = iter(range(999))

    def rare(images, prompts):
        return [next(numbers) == 30 for _ in images]

    diffusion_rl.train(make("critic", "pixel", trainer={"rewards": [rare]}, watch=False))
    assert column("run", "critic/scores")[0] == 32
    assert "no two of the 24 scores differ" in caplog.text
    monkeypatch.setattr("diffusion_rl.trainers.rewarded._PATIENT_SCORES", 1)
    with pytest.raises(RunError, match="reward constant gave the same score"):
        train(make("critic", "pixel", trainer={"rewards": [{"type": "tests.plugins:constant"}]}), output_dir="other")
    silent = [lambda images, prompts: [None] * len(images)]
    with pytest.raises(RunError, match="returned None 160 times"):
        diffusion_rl.train(make("critic", "pixel", trainer={"rewards": silent}, output_dir="silent"))


@pytest.mark.long
def test_a_reward_may_skip_pictures_among_thousands_of_prompts_and_the_pool_is_bounded(make, monkeypatch):
    monkeypatch.setattr(limits, "SCORED_PICTURES", 8)

    def choosy(images, prompts):
        return [None if row == 0 else float(score) for row, score in enumerate(plugins.brightness(images, prompts))]

    prompts = [f"a cat {number}" for number in range(3000)]
    run = diffusion_rl.train(make("critic", trainer={"rewards": [choosy]}, data={"prompts": prompts})).parent
    assert column(run, "critic/scores")[-1] == 7


def test_a_run_whose_watch_has_no_scored_pair_is_still_exported(make):
    def skips_the_watch(images, prompts):
        return plugins.brightness(images, prompts) if len(images) == 8 else [None] * len(images)

    run = diffusion_rl.train(make("critic", "pixel", trainer={"rewards": [skips_the_watch]})).parent
    assert exported_step(run) == 3
    assert not column(run, "watch/reward_gain")


def test_sharding_is_refused(make):
    with pytest.raises(InputError, match=r"train\.sharding"):
        parse(make("critic", train={"sharding": "fsdp"}))
