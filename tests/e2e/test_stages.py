import gc
import os
import signal
import weakref
from pathlib import Path

import pytest
from safetensors.torch import load_file

from diffusion_rl import InputError
from diffusion_rl.trainers.textual_inversion import TextualInversionTrainer
from diffusion_rl.training import build as building
from tests.support.helpers import (
    assert_same,
    assert_same_image,
    assert_same_run,
    column,
    forked,
    load_export,
    open_model,
    our_image,
    stock_image,
    train,
    weights,
)


@pytest.fixture
def staged(make):
    stages = [
        make("sft", train={"ema": True}),
        make("textual_inversion", train={"max_steps": 4, "save_every_steps": 2}),
        make("ddpo", data={"prompts": ["a <x>"]}, trainer={"kl_weight": 1}),
    ]
    own = [
        {"name": name} | {k: x[k] for k in ("unet", "data", "trainer", "train")}
        for name, x in zip("abc", stages, strict=True)
    ]
    return {"output_dir": "run", "model": stages[0]["model"], "sample": {"steps": 4, "previews": 0}, "stages": own}


@pytest.mark.parametrize("whole", [False, True], ids=["lora", "whole"])
@pytest.mark.slow
def test_stages_hand_on_their_averages_and_export_the_sum(staged, built, whole):
    if whole:
        staged["stages"][0]["unet"] = {}
    run = train(staged)
    handed_on, start = weights(run / "a", "average") | weights(run / "b", "average"), weights(run / "c", "start")
    assert_same(handed_on, {name: start[name] for name in handed_on})
    assert column(run / "c", "kl")[0] == 0
    assert_same_image(
        our_image(*open_model(run), "a <x>"), stock_image(load_export(built("sd"), run / "export"), "a <x>")
    )


@pytest.mark.slow
def test_a_run_killed_in_stage_two_resumes_there(staged):
    def killed():
        after_step, steps = TextualInversionTrainer.after_step, iter(range(1, 9))

        def step_or_die(*arguments):
            if next(steps) == 4:
                os.kill(os.getpid(), signal.SIGKILL)
            after_step(*arguments)

        TextualInversionTrainer.after_step = step_or_die
        train(staged)

    assert forked(killed) == -signal.SIGKILL
    finished = Path("run/a/metrics.jsonl").stat().st_mtime_ns
    run, unbroken = train(staged, resume=True), train(staged, output_dir="unbroken")
    assert Path("run/a/metrics.jsonl").stat().st_mtime_ns == finished
    for name in "abc":
        assert_same_run(run / name, unbroken / name)
    assert_same(*(load_file(x / "export/pytorch_lora_weights.safetensors") for x in (run, unbroken)))


def test_a_mistake_in_the_last_stage_is_found_before_the_first(staged):
    staged["stages"][2]["data"] = {"type": "prompts", "source": "missing.txt"}
    with pytest.raises(InputError, match=r"stage c: .*missing\.txt"):
        train(staged)
    assert not Path("run/a").exists()


def test_an_export_is_a_starting_point(make):
    first = train(make("sft", trainer={"train_text_encoder": True}))
    second = weights(train(make("ddpo", output_dir="b", load={"path": "run/export"})), "start")
    assert_same(weights(first), {name: second[name] for name in weights(first)})


@pytest.mark.parametrize("name", ["tests.plugins:unmarked", "tests.plugins:Flaky", "os:abort"])
def test_what_is_not_a_trainer_is_refused_uncalled(make, name):
    with pytest.raises(InputError, match="is not a subclass"):
        train(make("sft"), trainer={"type": name})


@pytest.mark.slow
def test_a_stages_networks_are_freed_before_the_next_is_loaded(staged, monkeypatch):
    load_model, networks = building.load_model, []

    def watched(config):
        assert not any(network() for network in networks)
        model = load_model(config)
        networks.extend(map(weakref.ref, model.networks.values()))
        return model

    monkeypatch.setattr(building, "load_model", watched)
    gc.disable()
    try:
        train(staged | {"stages": staged["stages"][1:]})
    finally:
        gc.enable()
    assert len(networks) == 4 * 3


def test_a_token_that_two_stages_initialise_is_refused_before_the_first(make):
    raw = make("textual_inversion", stages=[{"name": "a"}, {"name": "b"}])
    with pytest.raises(InputError, match=r"stage b: .*already loaded, so its initializer has no effect"):
        train(raw)
    assert not Path("run/a").exists()
    raw["stages"][1]["trainer"] = {"tokens": [{"placeholder": "<x>"}]}
    run = train(raw)
    assert_same(weights(run / "a", "average"), weights(run / "b", "start"))


def test_a_lora_is_merged_in_when_whole_weights_go_on_from_it(make):
    first = train(make("sft", trainer={"train_text_encoder": True}))
    raw = make("sft", unet={"lora": None}, load={"path": "run"}, train={"lr": 1e-30, "max_steps": 1})
    assert_same_image(our_image(*open_model(train(raw, output_dir="whole"))), our_image(*open_model(first)))
