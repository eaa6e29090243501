"""The tutorials, run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from tests.support.helpers import ROOT, column

pytestmark = pytest.mark.slow


def follow(page):
    """A block whose first line is a comment with a file's name is saved, and any other is run."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        if language == "text":  # which is only shown
            continue
        if named := re.match(r"(?:#|//) (\w+\.\w+)\n", text):
            Path(named[1]).write_text(text)
        else:
            interpreter = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}[language]
            subprocess.run([*interpreter, text], env=environment, check=True)


def has_clearly_gained(run):
    is_clear = column(run, "watch/reward_gain")[-1] > 3 * column(run, "watch/reward_gain_stderr")[-1]
    return is_clear and column(run, "watch/collapsed_prompts")[-1] == 0


def test_your_own_reward():
    follow("your-own-reward.md")
    assert has_clearly_gained("runs/outdoors")
    assert Image.open("outdoors.png").size == (32, 32)


def test_your_own_subject():
    follow("your-own-subject.md")
    pictures = [pil_to_tensor(Image.open(path)) for path in Path("pictures").glob("*[0-9].png")]
    is_white = [(picture.amin(0) > 190).sum() >= 10 for picture in pictures]
    is_red = [((picture[0] > 170) & (picture[1] < 110)).sum() >= 20 for picture in pictures]
    assert len(pictures) == 8
    assert all(is_white)
    assert all(is_red)
    assert column("runs/ball", "watch/others_kept")[-1] > 0.7
