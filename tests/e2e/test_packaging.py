import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import ROOT, column, write_pictures
from tests.support.rating import finish_after_one_round


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_ddpo_steers_and_teaches_outside_the_checkout(built, source, monkeypatch):
    pip, package = [sys.executable, "-m", "pip"], f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", ROOT], check=True)
        (package,) = Path().glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", package], check=True)
    installed = {"env": os.environ | {"PYTHONPATH": "site"}, "text": True}
    where = subprocess.check_output([sys.executable, "-c", "import diffusion_rl as x; print(x.__file__)"], **installed)
    assert Path(where).resolve().is_relative_to(Path("site").resolve())
    small = {
        "model.pretrained": built("sd"),
        "sample": {"steps": 2, "previews": 0},
        "trainer.samples_per_epoch": 4,
        "train": {"max_steps": 1},
    }
    changes = [f"--set={key}={json.dumps(value)}" for key, value in small.items()]
    subprocess.run(
        ["site/bin/diffusion-rl", "train", "--config=ddpo_compressibility", *changes], check=True, **installed
    )
    assert column("runs/ddpo_compressibility", "reward/mean")

    monkeypatch.setenv("PYTHONPATH", "site")
    few = ["--set=trainer.first_scores=4", "--set=trainer.samples_per_epoch=4", "--set=train.max_steps=2"]
    assert (
        finish_after_one_round("steer", built("pixel"), "--output=mine", *few, program=["site/bin/diffusion-rl"]) == 0
    )
    assert Path("mine/export/model_index.json").exists()

    write_pictures(Path("photos"), 3)
    few = ["--set=train.max_steps=2", "--set=sample.steps=2", "--set=trainer.subject.anchor_pictures=3"]
    teach = ["teach", built("sd"), "photos", "--word=ohwx", "--kind=dog", "--output=taught"]
    subprocess.run(["site/bin/diffusion-rl", *teach, *few], check=True, **installed)
    assert Path("taught/export/pytorch_lora_weights.safetensors").exists()
