"""The model card of an export."""

import json
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from PIL import Image
from safetensors import safe_open

from diffusion_rl.cli import main
from diffusion_rl.config.public import shareable
from diffusion_rl.io.images import to_pil
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.sampler import generate
from diffusion_rl.runs.export.card import write_card
from diffusion_rl.runs.export.files import published_trainings
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.results import open_result
from tests.support.helpers import ROOT, column, measured, open_model, parse, picture, train

slow = pytest.mark.slow
MARKDOWN = MarkdownIt("commonmark").enable("table")


def card(export):
    return ModelCard((Path(export) / "README.md").read_text())


def code_of(export):
    (fence,) = [token for token in MARKDOWN.parse(card(export).text) if token.type == "fence"]
    return fence


def pixels(image, side=16):
    return np.array(image.resize((side, side), Image.Resampling.NEAREST), int)


def assert_the_snippet_draws_the_exports_image(export, base, prompt):
    """The one edit is the one that the snippet asks for. Stock pipelines take their noise from torch's own seed."""
    model, _ = open_model(export)
    settings = open_result(export).config.evaluation_sample
    (expected,) = to_pil(generate(model, settings, Inputs([prompt]), [torch.Generator().manual_seed(0)]))
    code = code_of(export).content.replace(repr(shareable(base)), repr(base))
    with chdir(shutil.copytree(export, "downloaded")):
        exec(code.replace("image = pipeline(", "torch.manual_seed(0); image = pipeline("), {})
        drawn = Image.open("image.png")
        assert drawn.size == expected.size
        assert np.abs(pixels(drawn) - pixels(expected)).max() <= 1


def test_the_snippet_of_a_lora_with_a_token(three_stages, built):
    assert_the_snippet_draws_the_exports_image(three_stages / "export", built("sd"), "a <x>")


CHANGED = {"scheduler": {"prediction_type": "v_prediction"}, "sample": {"size": 8, "negative_prompt": "a 'dog'"}}
TOKENS = [{"placeholder": name, "initializer": "dog"} for name in ("<x>", "<y>")]
TWO_WORDS = {"trainer": {"tokens": TOKENS, "templates": None}, "data": {"caption": "<x> <y>"}}


@pytest.mark.parametrize(
    ("trainer", "family", "sections", "prompt"),
    [
        ("sft", "pixel", {}, ""),
        ("sft", "sd", {"unet": {"lora": None}}, "a photo"),
        ("textual_inversion", "sdxl", TWO_WORDS, "<x> <y>"),
        pytest.param("sft", "sd", CHANGED, "a photo", marks=slow),
        pytest.param("sft", "sdxl", {"trainer": {"train_text_encoder": True}}, "a photo", marks=slow),
        pytest.param("sft", "sd3", {"model": {"t5": False}, "scheduler": {"shift": 1.5}}, "a photo", marks=slow),
        pytest.param("sft", "sd3", {"model": {"t5_tokens": 4}, "unet": {"lora": None}}, "a photo", marks=slow),
        pytest.param("sft", "new", {}, "", marks=slow),
    ],
)
def test_the_snippet_of_each_kind_of_export(make, built, trainer, family, sections, prompt):
    raw = make(trainer, family, **sections)
    run = train(raw, train={"max_steps": 1, "lr": 0.05, "lr_schedule": "constant"})
    assert_the_snippet_draws_the_exports_image(run / "export", raw.get("model", {}).get("pretrained", ""), prompt)


@pytest.mark.parametrize("family", ["new_text", *(pytest.param(x, marks=slow) for x in ("new_flow", "cascade"))])
def test_the_command_of_a_model_with_no_stock_pipeline(make, family):
    export = train(make("sft", family, train={"max_steps": 1}, sample={"steps": 1})) / "export"
    program, *arguments = shlex.split(code_of(export).content)
    with chdir(export):
        picture(0).save("picture.png")
        assert program == "diffusion-rl"
        assert main(arguments) == 0
        assert Path("samples/0001-grid.png").exists()
    assert card(export).data.library_name is None


def test_the_head_the_pictures_and_the_figures_are_those_of_the_exported_step(three_stages):
    gains = [f"{gain:+.4g}" for gain in column(three_stages / "c", "eval/reward_gain")]
    head, text = card(three_stages / "export").data, card(three_stages / "export").text
    assert head.instance_prompt == "a sks, <x>"
    assert "Before that it was trained by sft, then by textual\\_inversion." in text
    with safe_open(three_stages / "export/kohya/lora.safetensors", "pt") as file:
        assert file.metadata()["modelspec.trigger_phrase"] == "a sks, <x>"
        assert file.metadata()["modelspec.title"] == three_stages.name
    assert {"lora", "textual_inversion"} <= set(head.tags)
    assert head.base_model is None
    assert head.base_model_folder.endswith("sd0")
    assert [x["output"]["url"] for x in head.widget] == ["sample-1.png", "sample-2.png"]
    assert gains[2] in text
    assert gains[1] not in text

    assert main(["export", str(three_stages), "--output", "one", "--step", "1"]) == 0
    assert gains[1] in card("one").text
    assert gains[2] not in card("one").text
    assert main(["export", str(three_stages), "--output", "none", "--scale", "0"]) == 0
    assert "Gain" not in card("none").text
    assert "did not measure" in card("none").text
    with Image.open(RunFolder(three_stages / "c").preview(0)) as start:
        second_cell = pixels(start.crop((100, 2, 196, 98)))
    assert np.abs(pixels(Image.open("none/sample-2.png")) - second_cell).max() <= 1
    assert np.abs(pixels(Image.open(three_stages / "export/sample-2.png")) - second_cell).max() > 5


def test_the_pictures_are_drawn_ones_and_never_the_training_pictures_above_them(three_stages):
    assert main(["sample", str(three_stages / "a"), "--prompt", "a sks", "--count", "1"]) == 0
    shown = pixels(Image.open(three_stages / "a/export/sample-1.png"))
    assert np.abs(shown - pixels(Image.open("samples/0001-000.png"))).max() <= 1


@pytest.fixture
def write(make):
    """Write only the card of step 2, for a config and rows of metrics."""

    def written(rows=(), **sections):
        model = load_model(parse(make("ddpo")))
        config = parse(make(sections.pop("kind", "ddpo"), **sections))
        trainings = [own._asdict() for own in published_trainings(RunFolder("run"), config, {})]
        Path("diffusion_rl.json").write_text(json.dumps({"step": 2, "scale": 1, "trainings": trainings}))
        write_card(Path(), config, model, {}, list(rows), [])
        return card(".")

    return written


def test_the_figures_are_the_watchs_by_which_the_step_was_chosen_and_then_the_evaluations(write):
    watched = [measured("watch", 1, 0.111, 0.311), measured("watch", 2, 0.122, 0.322, variety=0.77)]
    text = write(watched).text
    assert all(x in text for x in ("+0.122", "0.025", "0.322", "77%"))
    assert "KID" not in text
    assert "0.111" not in text
    text = write([*watched, measured("eval", 2, 0.222, 14.5)]).text
    assert "Gain in reward | +0.122" in text
    assert "Gain in the evaluation | +0.222" in text
    assert "a new seed) | 14.5" in write([measured("eval", 2, 0.222, 14.5)]).text
    assert "Gain" not in write([measured("watch", 1, 0.111, 0.311), measured("eval", 3, 0.3, 3)]).text


def test_users_text_stays_text_and_holds_no_secret(write, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cr3t-v4lue")
    evil = "<img src=x> ![a](b) *c* ``` --- \"' | &amp; s3cr3t-v4lue"
    model = {"pretrained": "owner/model", "revision": "v1"}
    written = write(kind="sft", data={"caption": evil}, model=model)
    shown = evil.replace("s3cr3t-v4lue", "<redacted>")
    assert written.data.base_model == "owner/model"
    assert written.data.instance_prompt == shown
    inline = [child for token in MARKDOWN.parse(written.text) for child in token.children or []]
    assert {token.type for token in inline} <= {"text", "code_inline", "softbreak"}
    assert any(shown in token.content for token in inline)
    assert "s3cr3t" not in written.content
    assert {shown, "owner/model", "v1"} <= set(compile(code_of(".").content, "", "exec").co_consts)


def test_a_card_that_was_edited_is_kept(caplog):
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "run")
    raw = json.loads(Path("run/config.json").read_text())
    train(raw, resume=True)
    train(raw, resume=True, train={"max_steps": 4})
    assert "step 4" in card("run/export").text
    assert "edited by hand" not in caplog.text
    Path("run/export/README.md").write_text("mine")
    train(raw, resume=True, train={"max_steps": 5})
    assert Path("run/export/README.edited.md").read_text() == "mine"
    assert "step 5" in card("run/export").text
    assert "edited by hand" in caplog.text
    assert json.loads(Path("run/export/diffusion_rl.json").read_text())["step"] == 5
