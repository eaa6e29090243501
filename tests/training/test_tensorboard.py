"""The event files, as TensorBoard itself reads them."""

import shutil
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from diffusion_rl import InputError
from tests.support.helpers import column, train

TRACKER = {"type": "tensorboard"}


def test_a_resumed_run_has_one_history_and_overwriting_clears_only_its_files(make):
    busy = {"max_steps": 2, "save_every_steps": 1}
    raw = make("ddpo", "pixel", tracker=TRACKER, sample={"steps": 2, "previews": 1}, train=busy)
    train(raw)
    shutil.rmtree("run/checkpoints/step-00000002")
    train(raw, resume=True, train={"max_steps": 3, "lr": 0.02})

    events = EventAccumulator("run/tensorboard").Reload()
    assert [x.step for x in events.Scalars("loss")] == [1, 2, 3]
    for name in ("loss", "lr", "reward/mean"):
        assert [x.value for x in events.Scalars(name)] == pytest.approx(column("run", name))
    assert events.Histograms("rewards/brightness")[0].histogram_value.num == 8
    assert [x.step for x in events.Images("samples/0")] == [0, 1, 2, 3]

    Path("run/tensorboard/mine.txt").write_text("mine")
    train(raw, overwrite=True, tracker={"type": "console"}, train={"max_steps": 1})
    assert [path.name for path in Path("run/tensorboard").iterdir()] == ["mine.txt"]


def test_without_the_package_the_command_to_install_it_is_named(make, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        train(make("sft", "new", tracker=TRACKER))
    assert not Path("run").exists()


def test_a_stage_may_have_the_name_of_the_trackers_folder(make):
    raw = make("sft", "new", train={"max_steps": 1}, stages=[{"name": "tensorboard"}])
    train(raw)
    train(raw, resume=True, train={"max_steps": 2})
    assert (train(raw, overwrite=True) / "tensorboard/export").exists()
