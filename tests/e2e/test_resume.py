"""N + M steps against N+M, and what happens when things go wrong."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from diffusion_rl import InputError, RunError
from diffusion_rl.parallel import strategy
from diffusion_rl.runs import checkpoints
from diffusion_rl.runs.checkpoints import Checkpoints
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.trainers.sft import SFTTrainer
from diffusion_rl.training.looks import Looks
from diffusion_rl.training.timetable import Timetable
from tests.support.helpers import (
    ANY_STEP,
    ROOT,
    assert_same,
    assert_same_run,
    column,
    forked,
    train,
    weights,
    write_shards,
)

pytestmark = pytest.mark.long

CROP = [{"type": "RandomResizedCrop", "size": 16}]
CASES = {
    "ddpo": ("ddpo", "sd", {"trainer": {"per_prompt_stats": {"min_count": 2}, "inner_epochs": 2}}),
    "ddpo-fast": ("ddpo", "pixel", {"trainer": {"group_size": 4, "window": {}, "kl_weight": 1}}),
    "draft": ("reward_backprop", "sd", {"trainer": {"last_steps": 2, "min_last_steps": 1}, "sample": {"eta": 1}}),
    "refl": ("reward_backprop", "pixel", {"trainer": {"random_step": {}}, "train": {"ema": True}}),
    "ddpo-guard": ("ddpo", "sd3", {"trainer": {"flow_step": "cps", "normalize_ratio": True}, "sample": {"eta": 0.8}}),
    "nft": ("nft", "pixel", {"trainer": {"old_decay_rate": 0.2, "timestep_fraction": 0.7}}),
    "budget": ("ddpo", "pixel", {"trainer": {"drift_budget": 0.02}, "watch": {"every_steps": 2, "seeds": 2}}),
    "critic": ("critic", "sd", {"trainer": {"drift_budget": 0.5}}),
    "dpo": ("dpo", "pixel", {"data": {"preprocessing": CROP}}),
    "sft-folder": ("sft", "sd", {"data": {"workers": 2, "preprocessing": CROP}, "train": {"ema": True}}),
    "sft-bf16": ("sft", "new", {"trainer": {"timestep_sampling": "loss_aware"}, "train": {"precision": "bf16"}}),
    "cascade": ("sft", "cascade", {"train": {"optimizer": {"type": "SGD", "options": {"momentum": 0.9}}}}),
    "tokens": ("textual_inversion", "sd", {"trainer": {"vector_dropout": 0.3}}),
    "branch": ("branch", "pixel", {"trainer": {"drift_budget": 0.02, "drift_check_every": 2}}),
}


def after_update(monkeypatch, step, action):
    """Do something once update number `step` has been computed."""
    lr = Timetable.lr

    def patched(timetable, done):
        if done + 1 == step:
            action()
        return lr(timetable, done)

    monkeypatch.setattr(Timetable, "lr", patched)


def interrupted(raw, step, number=signal.SIGTERM):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match=f"stopped by {number.name}. Saved"):
        after_update(patch, step, lambda: signal.raise_signal(number))
        train(raw, resume=True)
    assert Checkpoints(Path("run/checkpoints")).latest().step == step


@pytest.fixture
def quick(make):
    return make("sft", "new", train={"max_steps": 4, "save_every_steps": 2})


QUICK = {"ddpo", "critic", "draft", "budget", "sft-folder", "cascade", "branch"}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in QUICK else pytest.mark.long) for case in CASES]
)
def test_an_interrupted_run_equals_an_unbroken_one(make, case):
    kind, family, sections = CASES[case]
    raw = make(kind, family, **sections)
    raw["train"] = ANY_STEP | raw["train"] | {"max_steps": 6}
    interrupted(raw, 3)
    assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))


@pytest.mark.parametrize(
    "options", [{"workers": 2}, {"resample": True, "epoch_samples": 9}], ids=["workers", "resample"]
)
def test_shards_resume_in_mid_epoch(make, options):
    raw = make("sft", "new", data=write_shards([3, 5, 2, 4, 3]) | options, train={"max_steps": 7})
    interrupted(raw, 2)
    interrupted(raw, 5, signal.SIGINT)
    assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))


def test_a_signal_during_the_last_look_is_not_lost(quick, monkeypatch):
    look = Looks.look

    def signalled(looks, step, due):
        if step == 4:
            signal.raise_signal(signal.SIGTERM)
        return look(looks, step, due)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="stopped by SIGTERM"):
        patch.setattr(Looks, "look", signalled)
        train(quick)
    assert (train(quick, resume=True) / "export").exists()
    assert len(column("run", "loss")) == 4


def test_a_finished_run_is_extended(quick):
    train(quick, train={"max_steps": 3})
    assert_same_run(train(quick, load={"resume": True}), train(quick, output_dir="unbroken"))
    assert json.loads(Path("run/export/diffusion_rl.json").read_text())["step"] == 4


def test_a_run_resumes_into_another_folder_or_lends_its_weights(quick):
    train(quick, train={"max_steps": 2})
    train(quick, output_dir="b", load={"path": "run", "resume": True})
    assert len(column("b", "loss")) == 4
    assert_same(weights("b"), weights(train(quick, output_dir="unbroken")))
    lent = train(quick, output_dir="c", load={"path": "run"})
    assert_same(weights(lent, "start"), weights("run"))
    assert len(column(lent, "loss")) == 4


def test_saving_previews_and_evaluation_change_nothing(make, built):
    raw = make("ddpo", train={"ema": True})
    busy = {
        "train": {"save_every_steps": 1, "preview_every_steps": 1, "export_every_steps": 1},
        "sample": {"previews": 2},
        "evaluate": {"every_steps": 1, "samples": 4, "features": built("classifier")},
    }
    assert_same_run(train(raw), train(raw, output_dir="busy", **busy))


def test_a_run_is_not_overwritten_unless_asked(quick):
    (train(quick) / "mine.txt").write_text("keep")
    with pytest.raises(InputError, match="already holds a run"):
        train(quick)
    with pytest.raises(InputError, match="is not a folder"):
        train(quick, overwrite=True, data={"path": "missing"})
    assert len(column("run", "loss")) == 4
    train(quick, overwrite=True, train={"max_steps": 1})
    assert len(column("run", "loss")) == 1
    assert Path("run/mine.txt").exists()


def test_a_second_run_on_one_folder_is_refused(quick):
    with RunFolder("run").locked(), pytest.raises(InputError, match="another run is using"):
        train(quick, resume=True)


def test_a_changed_setting_is_named(quick):
    train(quick)
    with pytest.raises(InputError, match=r"train\.batch_size was 4, and is now 8"):
        train(quick, resume=True, train={"batch_size": 8})


@pytest.mark.parametrize("file", ["weights.safetensors", "state.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(quick, caplog, file):
    shutil.copytree(train(quick), "unbroken")
    path = Path("run/checkpoints/step-00000004", file)
    content = path.read_bytes()
    path.write_bytes(content.replace(b'"step": 4', b'"step": 5') if file.endswith("json") else content[:-1] + b"?")
    with Path("run/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 5, "lo')
    assert_same_run(train(quick, resume=True), "unbroken")
    assert "falling back" in caplog.text
    assert [json.loads(line)["step"] for line in Path("run/metrics.jsonl").read_text().splitlines()] == [1, 2, 3, 4]


def test_a_newer_format_is_refused(quick, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 99)
        train(quick)
    with pytest.raises(InputError, match=r"format 99.*upgrade"):
        train(quick, resume=True)


@pytest.mark.parametrize("save", [1, 3, 5])
def test_sigkill_in_the_middle_of_a_save(quick, save):
    def killed():
        write, calls = strategy.save_file, iter(range(1, 99))

        def write_and_die(*arguments):
            write(*arguments)
            if next(calls) == save:
                os.kill(os.getpid(), signal.SIGKILL)

        strategy.save_file = write_and_die
        train(quick, train={"keep_checkpoints": 1})

    assert forked(killed) == -signal.SIGKILL
    assert Checkpoints(Path("run/checkpoints")).steps() == [2] * (save == 5)
    assert_same_run(train(quick, resume=True), train(quick, output_dir="unbroken"))
    assert not list(Path("run").rglob(".partial*"))


def test_a_full_disk_keeps_the_last_checkpoint(quick):
    def starved():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limit = (resource.RLIMIT_FSIZE, (20_000, 20_000))
        after_update(pytest.MonkeyPatch(), 3, lambda: resource.setrlimit(*limit))
        with pytest.raises(RunError, match="the disk is full"):
            train(quick, train={"keep_checkpoints": 1})

    assert forked(starved) == 0
    assert Checkpoints(Path("run/checkpoints")).latest().step == 2
    assert_same_run(train(quick, resume=True), train(quick, output_dir="unbroken"))


def test_non_finite_updates_change_nothing_and_stop_the_run(quick, monkeypatch):
    quick["train"]["ema"] = True
    before = Checkpoints(train(quick) / "checkpoints").latest().index["files"]
    loss = SFTTrainer.loss
    monkeypatch.setattr(SFTTrainer, "loss", lambda *arguments: {"loss": loss(*arguments)["loss"] * torch.nan})
    with pytest.raises(RunError, match="not finite in 5 updates in a row"):
        train(quick, resume=True, train={"max_steps": 20})
    assert Checkpoints(Path("run/checkpoints")).latest().index["files"] == before
    assert column("run", "loss")[4:] == [None] * 5


@pytest.mark.parametrize(("how", "message"), [("raise", "down"), ("nan", "NaN"), ("short", "returned the shape")])
def test_a_failing_reward_saves_a_checkpoint(make, monkeypatch, how, message):
    raw = make(
        "ddpo", "pixel", watch=False, trainer={"rewards": [{"type": "tests.plugins:Flaky", "options": {"how": how}}]}
    )
    unbroken = train(raw, output_dir="unbroken")
    monkeypatch.setenv("FAIL_AT", "3")
    with pytest.raises(RunError, match=f"reward Flaky .*{message}.*Saved run/checkpoints/step-00000002"):
        train(raw)
    assert_same_run(train(raw, resume=True), unbroken)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"save_every_steps": 2}, [4, 6]),
        ({"save_every_samples": 12, "keep_checkpoints": "all"}, [3, 6]),
        ({"save_every_epochs": 1, "keep_checkpoints": "all"}, [3, 5, 6]),
    ],
)
def test_saving_and_rotation(make, options, steps):
    assert Checkpoints(train(make("sft", "new", train=options | {"max_steps": 6})) / "checkpoints").steps() == steps


def test_the_best_checkpoint_survives_rotation(make):
    options = {"max_steps": 6, "lr": 0.3, "save_every_steps": 1, "keep_checkpoints": 1, "export_best": True}
    run = train(make("sft", "pixel", data={"splits": {"train": 0.7, "val": 0.3}}, unet={"lora": None}, train=options))
    assert Checkpoints(run / "checkpoints").steps() == [0, 6]
    exported = load_file(run / "export/unet/diffusion_pytorch_model.safetensors")
    assert_same(
        {f"unet.{k}": x for k, x in exported.items()}, load_file(run / "checkpoints/step-00000000/weights.safetensors")
    )


def test_the_committed_format_1_checkpoint_resumes():
    shutil.copytree(ROOT / "tests/fixtures/format-1", ".", dirs_exist_ok=True)
    raw = json.loads(Path("run/config.json").read_text())
    assert Checkpoints(Path("run/checkpoints")).steps() == [3]
    resumed = train(raw, resume=True, train={"max_steps": 5})
    for kind in ("weights", "average"):
        assert_same(weights(resumed, kind), load_file(f"step-5-{kind}.safetensors"), 1e-4)
