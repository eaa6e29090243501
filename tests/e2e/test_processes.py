"""Two CPU processes against one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from diffusion_rl.config.stage import merge
from tests.support.datasets import BUCKETS, write_mixed
from tests.support.helpers import assert_same, column, train, weights, write_pictures, write_shards
from tests.support.launching import launch, training

SGD = {"optimizer": "SGD", "lr": 0.1, "batch_size": 4}
# One launch runs many configs, because starting is what takes the time.


@pytest.mark.long
def test_two_processes_equal_one(make, built):
    busy = {"sample": {"previews": 3}, "evaluate": {"samples": 5, "features": built("classifier")}}
    policy = {"clip_range": 10, "kl_weight": 0.1}
    draft = {"last_steps": 2, "min_last_steps": 1, "repeats": 1, "anchor_weight": 1e-3}
    write_mixed()
    cases = {
        "buckets": make("sft", "sdxl", train=SGD, **BUCKETS),
        "sft": make("sft", train=SGD | {"ema": True}, data={"splits": {"train": 0.7, "val": 0.3}}, **busy),
        "tokens": make("textual_inversion", train=SGD),
        "plain": make("ddpo", train=SGD, trainer=policy | {"per_prompt_stats": {"min_count": 2}}, **busy),
        "groups": make("ddpo", train=SGD, trainer=policy | {"group_size": 2, "window": {}}),
        "split": make("ddpo", "pixel", train=SGD, trainer=policy | {"group_size": 8, "window": {"size": 2}}),
        "draft": make("reward_backprop", train=SGD | {"lr": 5}, trainer=draft),
        "refl": make("reward_backprop", "sd3", unet={"lora": None}, train=SGD, trainer={"random_step": {}}),
        "nft": make("nft", "pixel", train=SGD, trainer={"old_decay_rate": 0.2}, scheduler={"prediction_type": "flow"}),
        "branch": make("branch", train=SGD, trainer={"group_size": 8, "drift_budget": 0.5}),
        "budget": make("ddpo", "pixel", train=SGD, trainer=policy | {"drift_budget": 4e-3}, watch={"seeds": 3}),
        "critic": make("critic", train=SGD | {"lr": 0.01}),
        "dpo": make("dpo", train=SGD, data={"splits": {"train": 0.7, "val": 0.3}}),
    }
    logged = {
        "sft": ["validation/loss", "eval/kid_mean"],
        "plain": ["reward/mean", "eval/reward", "eval/kid_mean"],
        "groups": ["reward/mean"],
        "split": ["reward/mean"],
        "nft": ["reward/mean"],
        "branch": ["reward/mean", "anchor"],
        "budget": ["drift", "anchor_weight", "watch/reward", "watch/variety"],
        "critic": ["critic/r2", "critic/agreement"],
        "dpo": ["validation/loss"],
        "draft": ["reward/mean", "anchor"],
        "refl": ["reward/mean", "anchor"],
    }
    shards = make("sft", "new", data=write_shards([2, 9, 3]), train={"max_steps": 8})
    result = launch(*(training(name, raw) for name, raw in cases.items()), training("streamed", shards))
    assert result.returncode == 0, result.stderr
    first, second = (json.loads(Path(f"rows-{rank}.json").read_text()) for rank in range(2))
    # Half of three batches of four, and the two rows of the last health check.
    assert first == second
    assert first[1:3] == [6 + 2, 6 + 2]
    assert len(column("streamed", "loss")) == 8
    for name, raw in cases.items():
        alone = train(raw, output_dir=f"{name}-alone")
        assert_same(weights(name), weights(alone), 1e-5)
        for metric in ("loss", *logged.get(name, ())):
            assert column(alone, metric)
            assert column(name, metric) == pytest.approx(column(alone, metric), rel=1e-3, abs=1e-5)
    # Saved between two updates of one rollout, and continued by one process.
    longer = merge(cases["plain"], {"train": {"max_steps": 5}})
    assert_same(weights(train(longer, output_dir="plain", resume=True)), weights(train(longer)), 1e-5)


@pytest.mark.slow
def test_one_process_is_continued_by_two_and_sets_are_scored_by_two(make, built):
    raw = make("ddpo", train=SGD | {"max_steps": 5}, trainer={"clip_range": 10, "inner_epochs": 2})
    train(raw, output_dir="two", train={"max_steps": 3})
    write_pictures("real", 70), write_pictures("fake", 40, first=70)
    evaluate = ["evaluate", "--real", "real", "--fake", "fake", "--features", built("classifier"), "--json"]
    result = launch(training("two", raw, "--resume"), evaluate)
    assert result.returncode == 0, result.stderr
    assert_same(weights("two"), weights(train(raw)), 1e-5)
    alone = subprocess.check_output(
        [sys.executable, "-m", "diffusion_rl", *evaluate], env=os.environ | {"XDG_CACHE_HOME": "other"}
    )
    assert json.loads(result.stdout) == json.loads(alone)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["raise", "crash"])
def test_one_failing_process_ends_the_run(make, how):
    raw = make(
        "ddpo", "pixel", watch=False, trainer={"rewards": [{"type": "tests.plugins:Flaky", "options": {"how": how}}]}
    )
    result = launch(training("run", raw), FAIL_AT="3", FAIL_RANK="1")
    assert result.returncode != 0
    assert ("reward Flaky failed" in result.stderr) == (how == "raise")
    assert Path("run/checkpoints/step-00000002").exists()


@pytest.mark.slow
def test_a_killed_process_ends_the_other_without_a_launcher(make, free_port):
    raw = make(
        "ddpo",
        "pixel",
        watch=False,
        trainer={"rewards": [{"type": "tests.plugins:Flaky", "options": {"how": "crash"}}]},
    )
    shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port, "WORLD_SIZE": "2", "FAIL_AT": "3"}
    shared |= {"FAIL_RANK": "1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "diffusion_rl", *training("run", raw)]
    survivor, killed = (subprocess.Popen(command, env=shared | {"RANK": x, "LOCAL_RANK": x}) for x in "01")
    try:
        assert killed.wait(200) == 3
        assert survivor.wait(60) == 1
    finally:
        survivor.kill()
        killed.kill()
    assert Path("run/checkpoints/step-00000002").exists()


@pytest.mark.parametrize(
    "how", [pytest.param("signal", marks=pytest.mark.slow), pytest.param("raise", marks=pytest.mark.long)]
)
def test_a_process_that_stops_in_mid_rollout_saves_with_the_other(make, how):
    reward = {"type": "tests.plugins:Flaky", "options": {"how": how}}
    raw = make("ddpo", "pixel", watch=False, trainer={"rewards": [reward], "clip_range": 10}, train=SGD)
    result = launch(training("run", raw), FAIL_AT="3", FAIL_RANK="1")
    assert "Saved run/checkpoints/step-00000002" in result.stderr, result.stderr
    assert_same(weights(train(raw, resume=True)), weights(train(raw, output_dir="alone")), 1e-5)
