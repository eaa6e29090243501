"""A run that lacks memory goes on with less, and ends as if it had had enough."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

from diffusion_rl import RunError, reward
from diffusion_rl.cli import main
from diffusion_rl.config.stage import merge
from diffusion_rl.errors import is_out_of_memory
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.training.optimizer import Optimizer
from tests.support.helpers import assert_same, build, distance, pairs, train, weights
from tests.support.launching import launch_command, training

pytestmark = pytest.mark.long

KINDS = ["sft", "textual_inversion", "dpo", "ddpo", "branch", "nft", "reward_backprop", "critic"]
SGD = {"optimizer": "SGD", "lr": 0.1, "max_steps": 2, "export_best": False}
GUIDED = {"previews": 8, "steps": 2, "guidance_scale": 5}  # so that a drawing pass has 16 rows
# Which passes fail: given their rows, whether they keep a graph, and whether the network recomputes.
SHORTAGES = {
    "update": lambda rows, has_graph, recomputes: has_graph and rows > 2,
    "drawing": lambda rows, has_graph, recomputes: not has_graph and rows > 8,
    "activations": lambda rows, has_graph, recomputes: has_graph and not recomputes,
}


def starve(monkeypatch, fails):
    def forward(model, x, *rest, own=DiffusionModel.own_forward):
        if fails(len(x), torch.is_grad_enabled(), model.denoiser.network.is_gradient_checkpointing):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return own(model, x, *rest)

    monkeypatch.setattr(DiffusionModel, "own_forward", forward)


@pytest.mark.parametrize(("kind", "place"), pairs(KINDS, SHORTAGES))
def test_every_trainer_ends_with_the_weights_of_an_unhindered_run(make, monkeypatch, caplog, kind, place):
    trainer = {"ddpo": {"clip_range": 10}, "branch": {"group_size": 2}}.get(kind, {})
    raw = make(kind, trainer=trainer, train=SGD, sample=GUIDED, watch=False)
    unhindered = weights(train(raw, output_dir="unhindered"))
    moved = distance(unhindered, build(raw).start)
    starve(monkeypatch, SHORTAGES[place])
    assert_same(weights(train(raw)), unhindered, 1e-3 * moved + 1e-7)
    key = {"update": "train.micro_batch_size", "drawing": "sample.batch_size", "activations": "unet.gradient_check"}
    assert f"out of memory, so the run goes on with {key[place]}" in caplog.text
    assert Path("run/export/diffusion_rl.json").exists()


@pytest.mark.gpu
def test_it_recovers_from_a_real_lack_of_memory_on_cuda(make, monkeypatch, caplog):
    def forward(model, x, *rest, own=DiffusionModel.own_forward):
        if len(x) > 2:
            torch.empty(2**50, dtype=torch.uint8, device="cuda")
        return own(model, x, *rest)

    raw = make("critic", train=SGD | {"tf32": False}, sample={"previews": 4}, watch=False)
    unhindered = weights(train(raw, output_dir="unhindered"))
    monkeypatch.setattr(DiffusionModel, "own_forward", forward)
    assert_same(weights(train(raw)), unhindered, 1e-3)
    assert "sample.batch_size = 1" in caplog.text


def test_the_setting_is_remembered_for_a_resume_unless_the_user_changes_it(make, monkeypatch, caplog):
    raw = make("sft", train=SGD)
    starve(monkeypatch, SHORTAGES["update"])
    train(raw)
    caplog.clear()
    train(raw, resume=True, train={"max_steps": 3})
    assert main(["resume", "run", "--set", "train.max_steps=4"]) == 0
    assert "memory ran out before, so this run has train.micro_batch_size = 2" in caplog.text
    assert "out of memory" not in caplog.text
    train(raw, resume=True, train={"max_steps": 5, "micro_batch_size": 1})
    assert json.loads(Path("run/config.json").read_text())["train"]["micro_batch_size"] == 1


def test_a_lack_while_the_weights_change_goes_back_to_the_last_checkpoint(make, monkeypatch):
    raw = make("sft", train=SGD | {"max_steps": 3, "save_every_steps": 1})
    unhindered = weights(train(raw, output_dir="unhindered"))
    calls = iter(range(99))

    def step(optimizer, *arguments, own=Optimizer.step):
        taken = own(optimizer, *arguments)
        if next(calls) == 1:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")
        return taken

    monkeypatch.setattr(Optimizer, "step", step)
    assert_same(weights(train(raw)), unhindered, 1e-6)


@reward
class Large:
    """It notes whether it has been taken off the device since it was put there."""

    moves = 0

    def __init__(self):
        Large.moves = 0

    def to(self, device):
        Large.moves += 1

    def __call__(self, images, prompts):
        return images.mean((1, 2, 3))


def test_a_reward_is_taken_off_the_card_and_then_the_run_saves_and_names_what_to_try(make, monkeypatch, caplog):
    smallest = {"train": {"micro_batch_size": 1}, "sample": {"batch_size": 1}, "unet": {"gradient_checkpointing": True}}
    trainer = {"rewards": [{"type": f"{__name__}:Large"}], "samples_per_epoch": 4}
    raw = merge(make("branch", trainer=trainer, train=SGD, watch=False), smallest)
    starve(monkeypatch, lambda rows, has_graph, recomputes: has_graph and Large.moves < 2)
    train(raw)
    assert "goes on with trainer.rewards.0.offload = true" in caplog.text
    starve(monkeypatch, lambda rows, has_graph, recomputes: has_graph)
    with pytest.raises(RunError, match=r'out of memory, even with.*Saved .*step-00000000.*model\.quantize "int8"'):
        train(raw, output_dir="hopeless")


def test_a_servers_lack_of_memory_is_not_ours():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_out_of_memory(refusal.value)
    assert not is_out_of_memory(RunError("reward http failed: 500: CUDA out of memory"))


def test_two_processes_agree_when_only_one_lacks_memory(make):
    raw = make("sft", train=SGD, sample={"previews": 8})
    command = launch_command([training("two", raw)], ["--standalone", "--nproc-per-node", "2"])
    starving = """
def counted(model, x, *rest, forward=DiffusionModel.forward):
    if os.environ["RANK"] == "1" and len(x) > (1 if torch.is_grad_enabled() else 4):
        raise torch.OutOfMemoryError
"""
    driver = Path("driver.py")
    driver.write_text(driver.read_text().replace("\n".join(starving.splitlines()[:2]) + "\n", starving))
    result = subprocess.run(**command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert "sample.batch_size = 2" in result.stderr
    assert result.stderr.count("train.micro_batch_size = 1") == 1
    assert_same(weights("two"), weights(train(raw)), 1e-5)
