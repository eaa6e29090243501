"""Sharded CPU processes against one."""

import json
import subprocess
from pathlib import Path

import pytest

from diffusion_rl import InputError
from diffusion_rl.config.stage import merge
from tests.support.helpers import (
    ANY_STEP,
    assert_same,
    assert_same_image,
    column,
    distance,
    load_export,
    open_model,
    our_image,
    parse,
    stock_image,
    train,
    weights,
)
from tests.support.launching import launch, launch_command, training

# Three samples a batch, one a micro-batch, and one preview: no two processes make the same passes.
UNEVEN = {"sharding": "fsdp", "optimizer": "SGD", "lr": 0.1, "batch_size": 3, "micro_batch_size": 1, "ema": True}
ROLLOUT = {"samples_per_epoch": 6, "group_size": 2}
EARLY = {"latest": 1}  # the last step adds so little noise that its gradient magnifies rounding a hundredfold
HELD_OUT = {"data": {"splits": {"train": 0.7, "val": 0.3}}}
TRAINERS = {
    "sft": HELD_OUT,
    "dpo": HELD_OUT,
    "textual_inversion": HELD_OUT,
    "ddpo": {"trainer": ROLLOUT | {"window": EARLY, "clip_range": 10, "kl_weight": 0.1, "drift_budget": 0.5}},
    "nft": {"trainer": ROLLOUT | {"old_decay_rate": 0.2}},
    "branch": {"trainer": ROLLOUT},
    "reward_backprop": {"trainer": {"last_steps": 2, "repeats": 1}, "unet": {"gradient_checkpointing": True}},
}


@pytest.fixture
def uneven(make, built):
    def config(kind, family="sd", **sections):
        busy = {"sample": {"previews": 1}, "evaluate": {"samples": 3, "features": built("classifier")}}
        return merge(merge(make(kind, family, train=UNEVEN | ANY_STEP, **busy), TRAINERS[kind]), sections)

    return config


def assert_like_one_process(cases, processes=2):
    result = launch(*(training(name, raw) for name, raw in cases.items()), processes=processes)
    assert result.returncode == 0, result.stderr[-4000:]
    for name, raw in cases.items():
        alone = train(raw, output_dir=f"{name}-alone")
        assert distance(weights(alone), weights(train(raw, output_dir=f"{name}-1", train={"max_steps": 1}))) > 2e-5
        for kind in ("weights", "average"):
            assert_same(weights(name, kind), weights(alone, kind), 1e-5)
        for metric in ("loss", "grad_norm", "validation/loss", "eval/reward"):
            assert column(name, metric) == pytest.approx(column(alone, metric), rel=2e-3, abs=2e-5), (name, metric)
        # Features see 8-bit pictures, in which rounding can flip a whole level.
        assert column(name, "eval/kid_mean") == pytest.approx(column(alone, "eval/kid_mean"), rel=2e-2, abs=2e-5)
    return result


@pytest.mark.long
def test_two_processes_sharded_or_not_equal_one(uneven, built):
    adam = {"optimizer": {"type": "AdamW", "eps": 0.1}, "lr": 0.01}
    raw = uneven("ddpo", unet={"lora": None}, sample={"steps": 4}, trainer={"drift_budget": None}, train=adam)
    assert_like_one_process({"whole": raw, "replicated": uneven("sft", train={"sharding": None})})
    assert json.loads(Path("held-1.json").read_text()) == pytest.approx([0.5, 1], abs=0.01)
    assert_same_image(
        stock_image(load_export(built("sd"), Path("whole/export"))), our_image(*open_model("whole-alone"))
    )
    assert {path.name for path in Path("whole/export").rglob("*")} == {
        path.name for path in Path("whole-alone/export").rglob("*")
    }
    # It was saved in the middle of a rollout, with Adam's state.
    resumed = (train(raw, output_dir=run, resume=True, train={"max_steps": 4}) for run in ("whole", "whole-alone"))
    assert_same(*map(weights, resumed), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "whole"])
def test_every_trainer_on_two_sharded_processes_equals_one(uneven, built, lora):
    kinds = [kind for kind in TRAINERS if lora is not None or kind != "textual_inversion"]
    cases = {kind: uneven(kind, **({"unet": {"lora": None}} if lora is None else {})) for kind in kinds}
    assert_like_one_process(cases)
    ours = our_image(*open_model("sft-alone"))
    assert_same_image(stock_image(load_export(built("sd"), Path("sft/export")), steps=3), ours)


@pytest.mark.slow
def test_every_family_on_three_sharded_processes_equals_one(uneven):
    families = ["pixel", "sdxl", "sd3", "flux", "klein", "z_image", "qwen_image"]
    cases = {family: uneven("reward_backprop", family, train={"batch_size": 4, "lr": 1}) for family in families}
    cases["cascade"] = uneven("sft", "cascade", train={"batch_size": 4})
    cases["text"] = uneven(
        "sft", trainer={"train_text_encoder": True}, train={"batch_size": 4, "export_every_steps": 2}
    )
    assert_like_one_process(cases, processes=3)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains_sharded(uneven, precision):
    half = {"precision": precision, "optimizer": "AdamW", "lr": 1e-4, "max_steps": 6}
    cases = {"lora": uneven("sft", train=half), "text": uneven("sft", train=half, trainer={"train_text_encoder": True})}
    result = launch(*(training(name, raw) for name, raw in cases.items()))
    assert result.returncode == 0, result.stderr[-4000:]
    for name, raw in cases.items():
        alone = train(raw, output_dir=f"{name}-alone")
        assert column(name, "grad_norm")[-1] == pytest.approx(column(alone, "grad_norm")[-1], rel=0.05)


@pytest.mark.slow
def test_a_run_moves_between_any_numbers_of_processes_sharded_or_not(uneven):
    raw = uneven("nft", unet={"lora": None}, train={"optimizer": {"type": "AdamW", "eps": 1e-2}, "lr": 1e-3})
    legs = [(2, "fsdp"), (1, "fsdp"), (3, "fsdp"), (2, None), (2, "fsdp")]
    for steps, (processes, sharding) in enumerate(legs, start=1):
        leg = merge(raw, {"train": {"max_steps": steps, "sharding": sharding}})
        if processes == 1:
            train(leg, resume=True)
        else:
            result = launch(training("run", leg, "--resume"), processes=processes)
            assert result.returncode == 0, result.stderr[-4000:]
    unbroken = train(raw, output_dir="unbroken", train={"max_steps": len(legs)})
    assert_same(weights("run"), weights(unbroken), 1e-5)
    assert_same(weights("run", "average"), weights(unbroken, "average"), 1e-5)


@pytest.mark.slow
def test_a_sharded_process_that_fails_in_mid_rollout_saves_with_the_other(uneven):
    reward = {"type": "tests.plugins:Flaky", "options": {"how": "raise"}}
    raw = uneven("nft", "pixel", trainer={"rewards": [reward]}, evaluate=None, watch=False)
    result = launch(training("run", raw), FAIL_AT="3", FAIL_RANK="1")
    assert "Saved run/checkpoints/step-00000002" in result.stderr, result.stderr[-4000:]
    assert_same(weights(train(raw, resume=True)), weights(train(raw, output_dir="alone")), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["fsdp", "hsdp"])
def test_two_nodes_train_together(uneven, free_port, sharding):
    raw = uneven("sft", unet={"lora": None}, train={"batch_size": 5, "sharding": sharding})
    commands = [training("run", raw)]
    nodes = ["--nnodes", "2", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", free_port]
    started = [subprocess.Popen(**launch_command(commands, [*nodes, "--node-rank", rank])) for rank in "01"]
    try:
        assert [node.wait(280) for node in started] == [0, 0]
        assert "gloo" not in Path("threads-0.txt").read_text()  # one that outlives Python can abort the process
    finally:
        for node in started:
            node.terminate()
    assert json.loads(Path("held-0.json").read_text()) == [
        pytest.approx({"fsdp": 0.25, "hsdp": 0.5}[sharding], abs=0.01)
    ]
    assert_same(weights("run"), weights(train(raw, output_dir="alone")), 1e-5)


@pytest.mark.parametrize(
    ("sections", "message"),
    [({"model": {"quantize": "nf4"}}, "quantised"), ({"train": {"optimizer": "prodigyopt:Prodigy"}}, "not with prod")],
)
def test_what_cannot_be_sharded_is_refused_before_loading(uneven, sections, message):
    with pytest.raises(InputError, match=message):
        parse(uneven("sft", **sections))
