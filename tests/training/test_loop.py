"""What the loop does for every trainer, seen in the weights and the log."""

import os
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from diffusion_rl import InputError
from tests.support.helpers import column, train, weights

SGD = {"optimizer": "SGD", "max_steps": 1, "weight_decay": 0}


def step_length(run):
    start = weights(run, "start")
    return float(torch.cat([(x - start[name]).flatten() for name, x in weights(run).items()]).norm())


def test_clipping_shortens_the_step_and_the_log_has_the_norm_before(make):
    raw = make("sft", "new", train=SGD | {"lr": 1.0})
    free = train(raw, train={"max_grad_norm": False})
    clipped = train(raw, output_dir="clipped", train={"max_grad_norm": 0.1})
    assert column(free, "grad_norm") == column(clipped, "grad_norm") == [pytest.approx(step_length(free), rel=1e-4)]
    assert step_length(clipped) == pytest.approx(0.1, rel=1e-4) != step_length(free)


def test_the_logged_rate_warms_up_and_is_the_one_applied(make):
    schedule = {"type": "constant_with_warmup", "warmup_steps": 4}
    raw = make("sft", "new", train=SGD | {"lr": 0.1, "lr_schedule": schedule, "max_grad_norm": False, "max_steps": 2})
    run = train(raw)
    assert step_length(run) == pytest.approx(0.025 * column(run, "grad_norm")[1], rel=1e-3)
    assert column(train(raw, resume=True, train={"max_steps": 6}), "lr") == pytest.approx(
        [0, 0.025, 0.05, 0.075, 0.1, 0.1]
    )


def test_weight_decay_spares_biases_and_norms(make):
    raw = make("sft", "new", train=SGD | {"lr": 0.1})
    plain, decayed = weights(train(raw)), weights(train(raw, output_dir="decayed", train={"weight_decay": 0.5}))
    for name, start in weights("run", "start").items():
        assert_close(plain[name] - decayed[name], 0.05 * start * (start.ndim > 1))


def test_a_run_may_go_on_past_its_drift_limit(make, built):
    section = {"samples": 4, "every_steps": 1, "features": built("classifier"), "metrics": ["kid"]}
    raw = make("ddpo", "pixel", unet={"lora": None}, evaluate=section | {"max_drift": 1e-12, "stop_on_drift": False})
    run = train(raw, train={"lr": 0.05})
    assert len(column(run, "loss")) == 3
    assert max(column(run, "eval/kid_mean")[1:-1]) > 1e-12


def test_resuming_from_an_earlier_step_forgets_later_snapshots(make):
    raw = make("sft", train={"export_every_steps": 1, "save_every_steps": 1, "keep_checkpoints": "all"})
    train(raw)
    train(raw, load={"path": "run/checkpoints/step-00000001", "resume": True}, train={"max_steps": 2})
    assert sorted(os.listdir("run/snapshots")) == ["step-00000001", "step-00000002"]


PLUGIN = """
from pydantic import BaseModel, Field
from diffusion_rl import Trainer, Update, network_parameters

class Shrink(Trainer):
    class Settings(BaseModel):
        target: float = 0.0
        strength: float = Field(1.0, json_schema_extra={"resumable": True})
        validates: bool = True

    def parameters(self):
        return network_parameters(self.model, self.config.unet)

    def updates(self, step):
        while True:
            yield Update([None], 1)

    def validation(self):
        return Update([None], 1) if self.settings.validates else None

    def loss(self, batch):
        bias = self.model.networks["unet"].conv_out.bias
        return {"loss": self.settings.strength * (bias - self.settings.target).square()}
"""


def test_a_plugin_ranks_checkpoints_and_declares_what_may_change(make, monkeypatch):
    Path("shrinking.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(os.getcwd())
    raw = make("sft", "pixel", trainer={"type": "shrinking:Shrink"}, data=None, unet={"lora": None})
    raw["train"] |= {"export_best": True, "optimizer": "SGD", "lr": 1.5, "max_grad_norm": False}
    run = train(raw)
    assert '"step": 0' in (run / "export/diffusion_rl.json").read_text()
    train(raw, resume=True, trainer={"strength": 2}, train={"max_steps": 4})
    with pytest.raises(InputError, match=r"trainer\.target was"):
        train(raw, resume=True, trainer={"target": 2})
    with pytest.raises(InputError, match="exporting the best checkpoint"):
        train(raw, output_dir="unranked", trainer={"validates": False})
