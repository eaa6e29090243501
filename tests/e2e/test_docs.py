"""The manual's commands, configs, examples and links."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from diffusion_rl import InputError, load_config
from diffusion_rl.cli import _parser
from diffusion_rl.config.parsing import parse_json
from diffusion_rl.config.stage import merge
from tests.support.helpers import ROOT, assert_same_run, column, parse, train
from tests.support.manual import DDPO, SFT, blocks

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md")), ROOT / "benchmarks/README.md"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.mark.parametrize("text", [text for page in PAGES for text in blocks(page, "json")], ids=lambda text: text[:40])
def test_configs_validate(text):
    valid = []
    for base in (DDPO, SFT):
        with suppress(InputError):
            valid.append(parse(merge(base, parse_json(text))))
    assert valid, text


@each_page
def test_commands_exist_and_parse(page, monkeypatch, tmp_path):
    saved = {text.split()[1]: text for text in blocks(page, "json") if text.startswith("//")}
    for name, text in saved.items():
        Path(name).write_text(text)
    monkeypatch.chdir(tmp_path if saved else ROOT)
    for line in "".join(blocks(page, "sh")).splitlines():
        line = line.partition(" > ")[0].partition(" #")[0].removesuffix(" &")
        if found := re.search(r"(?:\b(train|evaluate)\.py|^diffusion-rl (\w+))(.*)", line):
            arguments = _parser().parse_args([found[1] or found[2], *shlex.split(found[3])])
            if "config" in arguments:
                load_config(arguments.config or arguments.file, arguments.overrides)
        elif found := re.match(r"make ([\w-]+)", line):
            assert f"\n{found[1]}:" in Path("Makefile").read_text()
        elif found := re.match(r"python (?:-m ([\w.]+)|(\S+))", line):
            module = (found[1] or "").replace(".", "/")
            files = [found[2]] if found[2] else [f"{module}.py", f"{module}/__main__.py"]
            assert any(Path(file).exists() for file in files)


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_list_of_keys_is_current():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/config_reference.py"], text=True)
    assert generated == (ROOT / "docs/configuration-keys.md").read_text(), "run: make generated"


@pytest.mark.long
def test_the_examples_of_extending_run(make, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    page = ROOT / "docs/python.md"
    for code in blocks(page, "python")[1:]:
        assert len(code.splitlines()) < 40
        Path(code.split()[1]).write_text(code)
    rewarded, erasing = (merge(make("ddpo", watch=None), parse_json(text)) for text in blocks(page, "json"))
    assert column(train(rewarded, output_dir="rewarded"), "reward/brightness")
    train(erasing, train={"max_steps": 2})
    erasing["train"]["max_steps"] = 8
    assert_same_run(train(erasing, resume=True), train(erasing, output_dir="unbroken"))
    assert column("run", "loss")[-1] < column("run", "loss")[0] / 2
    with pytest.raises(InputError, match='did you mean "prompt"'):
        train(erasing, output_dir="typo", trainer={"promt": "x"})


@pytest.mark.long
def test_the_example_of_python_runs(built):
    code, *_ = blocks(ROOT / "docs/python.md", "python")
    names = {}
    exec(code.replace("google/ddpm-cifar10-32", built("pixel")), names)
    assert (names["export"] / "model_index.json").exists()
    assert len(column("runs/bright", "reward/brightness")) == 4
