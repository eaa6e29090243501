"""The commands and the code of the README and of the tutorial on steering, on tiny models in place of real ones."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from diffusion_rl.cli import main
from tests.support.helpers import ROOT, column, write_pictures
from tests.support.manual import blocks
from tests.support.rating import finish_after_one_round

pytestmark = pytest.mark.long

MODEL = "google/ddpm-cifar10-32"
FEW_SCORES = {"trainer.first_scores": 8, "trainer.samples_per_epoch": 8, "trainer.updates_per_epoch": 1}


def changes(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def commands(page, start):
    lines = "".join(blocks(ROOT / page, "sh")).splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(start)]


@pytest.mark.parametrize("page", ["README.md", "docs/steering.md"])
def test_the_ways_to_steer(built, page):
    write_pictures("good", 2)
    write_pictures("bad", 2, first=2)
    Path("good/stars.csv").write_text("file_name,score\n000.png,5\n001.png,1")
    ways = commands(page, "diffusion-rl steer")
    for _, *words in ways:
        words = [built("pixel") if word == MODEL else word for word in words] + changes(FEW_SCORES)
        short = changes({"train.max_steps": 2})
        if "--towards" in words:
            assert main([*words, *short, *changes({"trainer.rewards.0.model": built("transformers_clip")})]) == 0
        elif {"--liked", "--ratings", "--scores"} & set(words):
            assert main([*words, *short]) == 0
        else:
            assert finish_after_one_round(*words, *short) == 0
    assert len(list(Path("runs").glob("*/export/model_index.json"))) == len(ways) > 1


def test_your_own_function(built):
    (code,) = blocks(ROOT / "README.md", "python")
    exec(code.replace(MODEL, built("pixel")), {})
    assert column("runs/red", "critic/r2")[-1] > 0.5
    assert column("runs/red", "watch/drift")[-1] > 0


def test_the_commands_for_a_config(built):
    Path("configs").symlink_to(ROOT / "configs")
    ((_, *validation),) = commands("README.md", "diffusion-rl validate")
    assert main(validation) == 0
    small = {
        "model.pretrained": built("sd"),
        "sample": {"steps": 2, "previews": 0},
        "trainer.rewards": ["jpeg_compressibility"],
        "trainer.samples_per_epoch": 4,
        "train": {"max_steps": 1},
        "watch": False,
        "evaluate": None,
    }
    additions = {"train.py": changes(small), "evaluate.py": ["--features", built("classifier"), "--samples", "8"]}
    for _, script, *words in commands("README.md", "python"):
        printed = subprocess.check_output([sys.executable, ROOT / script, *words, *additions[script]], text=True)
    assert re.search("(?s)fid.*kid", printed)


def test_the_demo(built):
    (recipe,) = re.findall(r"(?m)^demo:.*\n\t\S+ train\.py (.*)", (ROOT / "Makefile").read_text())
    Path("configs").symlink_to(ROOT / "configs")
    models = {"model.pretrained": built("pixel"), "trainer.rewards.0.model": built("transformers_clip")}
    assert main(["train", *recipe.split(), *changes(models | FEW_SCORES | {"train.max_steps": 2})]) == 0
    assert Path("runs/demo_critic/samples/before-after.png").exists()
