"""A run that fails ends with a healthy checkpoint, and says that it failed."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import diffusion_rl
from diffusion_rl import InputError, RunError
from diffusion_rl.cli import main
from diffusion_rl.config.stage import merge
from diffusion_rl.io import http
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.runs.checkpoints import Checkpoints
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.trainers.sft import SFTTrainer
from diffusion_rl.training import recorder
from diffusion_rl.training.budget import DriftBudget
from diffusion_rl.training.loop import Loop
from tests.support.helpers import (
    ROOT,
    assert_same_run,
    column,
    exported_step,
    forked,
    serve,
    train,
    tree,
    write_config,
    write_shards,
)
from tests.support.manual import blocks

pytestmark = pytest.mark.long


def saved_steps():
    return Checkpoints(Path("run/checkpoints")).steps()


@pytest.mark.parametrize("sections", [{}, {"train": {"max_steps": 4}}, {"train": {"export_every_steps": 1}}], ids=str)
def test_a_diverged_run_keeps_its_checkpoint_and_its_export(make, capsys, sections):
    raw = make("sft", train={"save_every_steps": 1, "keep_checkpoints": 1})
    export = tree(train(raw) / "export")
    wild = raw | {"train": raw["train"] | {"lr": 1e10, "max_steps": 7} | sections.get("train", {})}
    assert main(["train", "--config", write_config(wild), "--resume"]) == 1
    assert "diverged" in capsys.readouterr().err
    assert tree("run/export") == export
    assert saved_steps() == [3]
    longer = {"max_steps": 5}
    assert_same_run(train(raw, resume=True, train=longer), train(raw, output_dir="unbroken", train=longer))


@pytest.mark.parametrize(("lora", "lr", "steps"), [({}, 100, 4), ({}, 100, 5), (None, 10, 5)])
def test_weights_that_are_finite_but_useless_replace_nothing(make, lora, lr, steps):
    raw = make("sft", unet={"lora": lora}, train={"save_every_steps": 1, "keep_checkpoints": 1})
    export = tree(train(raw) / "export")
    with pytest.raises(RunError, match="continues from run/checkpoints/step-00000003"):
        train(raw, resume=True, train={"lr": lr, "max_steps": steps})
    assert tree("run/export") == export
    assert saved_steps() == [3]


def test_weights_in_range_whose_output_overflows_have_diverged(make):
    with pytest.raises(RunError, match="its output has reached"):
        train(
            make(
                "sft", train={"max_steps": 1, "lr": 3e4, "precision": "fp16", "optimizer": "Adam"}, unet={"lora": None}
            )
        )
    assert not Path("run/export").exists()
    assert saved_steps() == []


@pytest.mark.parametrize("last_step", [4, 20])
def test_a_checkpoint_that_training_could_not_go_on_from_replaces_no_other(make, monkeypatch, last_step):
    raw = make("sft", "new", train={"save_every_steps": 1, "keep_checkpoints": 1, "max_steps": last_step})
    loss, calls = SFTTrainer.loss, iter(range(1, 99))

    def poisoned(*arguments):
        return {"loss": loss(*arguments)["loss"] * (1 if next(calls) <= 2 else torch.nan)}

    with monkeypatch.context() as patch, pytest.raises(RunError, match="continues from run/checkpoints/step-00000001"):
        patch.setattr(SFTTrainer, "loss", poisoned)
        train(raw)
    assert saved_steps() == [1]
    assert not Path("run/export").exists()
    assert Path("run/checkpoints/step-00000002.superseded/weights.safetensors").exists()
    assert_same_run(train(raw, resume=True, train={"max_steps": 4}), train(raw, output_dir="b", train={"max_steps": 4}))


def at_forward_pass(patch, number, action):
    """Do something in the middle of the model's forward pass with this number."""
    forward, calls = DiffusionModel.forward, iter(range(1, 10**6))

    def patched(*arguments):
        if next(calls) == number:
            action()
        return forward(*arguments)

    patch.setattr(DiffusionModel, "forward", patched)


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(("number", "step"), [(2, 0), (8, 1), (11, 1), (13, 2)])
def test_a_signal_at_any_moment_saves_the_last_finished_update(make, monkeypatch, number, step):
    """In the first rollout, with the reference swapped in, between two micro-batches, and in a later rollout."""
    trainer = {"kl_weight": 1, "per_prompt_stats": {"min_count": 2}}
    raw = make("ddpo", "pixel", trainer=trainer, watch=False, train={"max_steps": 4, "ema": True})
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"stopped by SIGTERM\. Saved"):
        at_forward_pass(patch, number, terminate)
        train(raw)
    assert saved_steps() == [step] == [len(column("run", "loss"))]
    assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))


def test_a_signal_in_a_preview_saves_the_raw_weights_and_the_preview_is_made_later(make, monkeypatch):
    raw = make("sft", "new", sample={"previews": 1}, train={"ema": True, "preview_every_steps": 2})
    with monkeypatch.context() as patch, pytest.raises(RunError, match="step-00000002"):
        at_forward_pass(patch, 3 + 2 + 2, terminate)
        train(raw)
    assert not Path("run/samples/step-00000002.png").exists()
    assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))
    assert (
        tree("run/samples")[Path("run/samples/step-00000002.png")]
        == Path("unbroken/samples/step-00000002.png").read_bytes()
    )


def test_any_failure_saves_without_the_data_that_it_had_read(make, monkeypatch, capsys):
    raw = make("sft", "new", data=write_shards([5, 6]), trainer={"timestep_sampling": "loss_aware"})
    raw["train"] |= {"max_steps": 4, "micro_batch_size": 2}
    with monkeypatch.context() as patch:
        at_forward_pass(patch, 6, lambda: 1 / 0)
        assert main(["train", "--config", write_config(raw)]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert saved_steps() == [2]
    assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))


def test_a_failure_while_the_weights_change_saves_nothing(make, monkeypatch):
    monkeypatch.setattr(SFTTrainer, "after_step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(make("sft", "new"))
    assert saved_steps() == []


def test_a_shard_server_that_goes_away_costs_no_update(make, monkeypatch, capsys):
    monkeypatch.setattr(http, "FIRST_PAUSE", 0)
    section, is_away, apply = write_shards([4] * 8) | {"shuffle": False}, [], Loop._hold_budget

    def answer(request, _):
        return (503, b"") if is_away else (200, Path(request.path[1:]).read_bytes())

    def apply_and_go_away(loop, histograms):
        is_away.extend([True] * (loop.state.progress.step == 3))
        return apply(loop, histograms)

    with serve(answer) as url:
        raw = make("sft", "new", data=section | {"urls": f"{url}/{section['urls']}"}, train={"max_steps": 6})
        with monkeypatch.context() as patch:
            patch.setattr(Loop, "_hold_budget", apply_and_go_away)
            assert main(["train", "--config", write_config(raw)]) == 1
        assert "after 7 tries" in capsys.readouterr().err
        assert saved_steps() == [3]
        is_away.clear()
        assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))


@pytest.mark.slow
def test_a_hung_reward_and_a_hangup_save_and_end_the_program(make):
    raw = make(
        "ddpo",
        "pixel",
        watch=False,
        trainer={"rewards": [{"type": "tests.plugins:Flaky", "options": {"how": "hangup"}}]},
    )
    ended = subprocess.run(
        [sys.executable, "-m", "diffusion_rl", "train", "--config", write_config(raw)],
        env=os.environ | {"FAIL_AT": "3"},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert ended.returncode == 1
    assert "stopped by SIGHUP. Saved" in ended.stderr
    assert saved_steps() == [2]


def test_a_hangup_is_ignored_under_nohup(make, monkeypatch):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        at_forward_pass(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGHUP))
        assert len(column(train(make("sft", "new")), "loss")) == 3
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_an_empty_preview_is_skipped(make):
    raw = make("sft", "new", sample={"previews": 1})
    train(raw, train={"max_steps": 1})
    Path("run/samples/step-00000000.png").write_bytes(b"")
    assert len(column(train(raw, resume=True), "loss")) == 3


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_no_checkpoint_stays_mapped_after_a_resume(make, monkeypatch):
    raw, maps = make("ddpo", "pixel", train={"ema": True}), []
    train(raw, train={"max_steps": 1})
    at_forward_pass(monkeypatch, 1, lambda: maps.append(Path("/proc/self/maps").read_text()))
    train(raw, resume=True)
    assert os.path.abspath("run/checkpoints") not in maps[0]


def test_a_tighter_drift_limit_never_exports_a_step_that_is_over_it(make, built):
    section = {"samples": 16, "every_steps": 1, "features": built("classifier"), "metrics": ["kid"], "max_drift": 1e9}
    settings = {"max_steps": 4, "lr": 2e-3, "keep_checkpoints": "all", "save_every_steps": 1}
    raw = make("ddpo", "pixel", unet={"lora": None}, evaluate=section, train=settings)
    kids = column(train(raw), "eval/kid_mean")
    limit = kids[exported_step("run")] / 2
    assert limit > 0
    assert kids[exported_step(train(raw, resume=True, evaluate={"max_drift": limit}))] <= limit


@pytest.mark.parametrize("kind", ["branch", "nft"])
def test_running_out_of_memory_in_the_budgets_check_loses_no_update(make, monkeypatch, kind):
    trainer = {"drift_budget": 0.02, "drift_check_every": 1}
    raw = make(kind, "pixel", trainer=trainer, watch=False, train={"max_steps": 4, "ema": True, "lr": 0.3})
    raw = merge(
        raw, {"sample": {"batch_size": 1}, "train": {"micro_batch_size": 1}, "unet": {"gradient_checkpointing": True}}
    )
    check, calls = DriftBudget.check, iter(range(1, 99))

    def starved(budget, weights=None):
        if weights is None and next(calls) == 2:
            raise torch.OutOfMemoryError
        return check(budget, weights)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="out of memory"):
        patch.setattr(DriftBudget, "check", starved)
        train(raw)
    assert saved_steps() == [2]
    assert main(["export", "run", "--output", "unchecked"]) == 2
    assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))


def test_a_run_also_saves_by_the_clock_and_keeps_only_the_latest_of_those(make, monkeypatch):
    monkeypatch.setattr(recorder.Chore, "is_due", True)
    raw = make("sft", "new", train={"max_steps": 6})

    def killed():
        at_forward_pass(pytest.MonkeyPatch(), 14, lambda: os.kill(os.getpid(), signal.SIGKILL))
        train(raw)

    assert forked(killed) == -signal.SIGKILL
    assert saved_steps()[-1] >= 3
    assert RunFolder("run").status() == "stopped"
    assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))
    assert saved_steps() == [6]


def test_the_report_of_a_stopped_run_says_so_and_counts_every_update(make, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError):
        at_forward_pass(patch, 3, terminate)
        train(make("sft", "new"))
    assert re.search(r"<td>stopped</td>\s*<td>2</td>", Path("run/report.html").read_text())


def test_mistakes_in_users_code_are_bad_input(make, monkeypatch):
    Path("unimportable.py").write_text("raise KeyError('no weights')")
    monkeypatch.syspath_prepend(os.getcwd())
    for name in ("tests.plugins:Unbuildable", "unimportable:reward"):
        with pytest.raises(InputError, match=f"{name}.*KeyError: 'no weights'"):
            train(make("ddpo", "pixel", trainer={"rewards": [{"type": name}]}))


def test_train_takes_a_dict(make):
    assert diffusion_rl.train(make("sft", "new")) == Path("run/export")
    with pytest.raises(InputError, match='did you mean "train"'):
        diffusion_rl.train(make("sft", "new") | {"trian": {}})


def test_the_slurm_recipe_saves_and_requeues_at_the_time_limit():
    """Stand-ins play SLURM's part, as sbatch's and scancel's manuals describe it."""
    (recipe,) = (text for text in blocks(ROOT / "docs/hardware.md", "sh") if "#SBATCH" in text)
    assert "--signal=B:USR1@" in recipe
    assert "--requeue" in recipe
    commands = {
        "srun": 'trap "sleep 0.2; echo saved >> log; exit 1" TERM; echo $$ > step; kill -USR1 $PPID\n'
        "while true; do sleep 0.05; done",
        "scancel": "kill -TERM $(cat step)",
        "scontrol": 'echo "$@" >> log',
    }
    for name, text in commands.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    environment = os.environ | {"PATH": f".:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    subprocess.run(["bash", "-c", recipe], env=environment, timeout=60)
    assert Path("log").read_text() == "saved\nrequeue 7\n"
