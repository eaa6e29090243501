"""Input that means something else elsewhere is used as it was meant, or is named; and what is said is true."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

import diffusion_rl
from diffusion_rl import InputError, RunError
from diffusion_rl.cli import main
from diffusion_rl.data.examples import Example, ExampleLoader
from diffusion_rl.data.sources import matching_sources
from diffusion_rl.rewards.collection import Rewards
from tests.support.helpers import (
    ROOT,
    assert_same_image,
    card_pipeline,
    column,
    open_model,
    our_image,
    parse,
    picture,
    stock_image,
    train,
    write_config,
    write_pictures,
)


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    return capsys.readouterr().err


def edits(header, cell):
    for folder in ("before", "after"):
        Path("data", folder).mkdir(parents=True)
        picture(len(folder)).save(f"data/{folder}/0.png")
    Path("data/metadata.csv").write_text(f"file_name,text,{header}\nafter/0.png,brighter,{cell}\n")
    return {"path": "data"}


@pytest.mark.parametrize(
    ("family", "header", "cell", "words"),
    [
        ("klein", "source_file_name", "before/0.png", 'line 2: "source_file_name" names.*Call the column "source"'),
        ("klein", "original", "before/0", '"original" names'),
        ("klein", "reference", "before/0.png", '"reference" names'),
        ("klein", "source", "before/0", "without its extension"),
        ("klein", "source,source_2", "before/0.png,after/0.png", "only one source"),
        ("sd", "source", "before/0.png", "this model reads no second picture"),
        ("klein", "note", "a scan", "the pictures in before would be trained on as results"),
    ],
)
def test_editing_data_is_never_trained_as_text_to_image(make, family, header, cell, words):
    with pytest.raises(InputError, match=words):
        train(make("sft", family, data=edits(header, cell)))


def test_a_table_of_prompts_does_not_lose_its_sources_either(make):
    edits("source_image", "before/0.png")
    with pytest.raises(InputError, match='"source_image" names'):
        train(make("branch", "klein", data={"prompts": None, "source": "data/metadata.csv"}))


def test_a_numbered_source_is_the_source_unless_there_are_two():
    write_pictures("sources", 0)
    results = {"a.png": Path("a.png"), "b_1.png": Path("b_1.png")}
    for name in ("a_0", "b_1"):
        picture(0).save(f"sources/{name}.png")
    assert [file.stem for file in matching_sources(Path("sources"), results).values()] == ["a_0", "b_1"]
    picture(0).save("sources/a_1.png")
    with pytest.raises(InputError, match=r"which has 2, a_0\.png, a_1\.png"):
        matching_sources(Path("sources"), results)


def test_a_source_of_nearly_its_results_shape_is_stretched_and_another_is_refused(make):
    source = picture(0, (480, 270))
    source.save("source.png")
    source.resize((348, 188), Image.Resampling.BICUBIC).save("result.png")
    decoded = ExampleLoader([], None).decode(Example("a", Path("result.png"), source_content=Path("source.png")))
    assert np.array_equal(decoded.pixels, decoded.source)
    write_pictures("results", 4)
    write_pictures("sources", 4, size=(24, 16))
    raw = make("sft", "klein", data={"path": "results", "source_path": "sources"}, train={"max_steps": 1})
    with pytest.raises(InputError, match=r"000\.png is 16 x 16, and its source 24 x 16.*data\.crop_sources"):
        train(raw)
    train(raw, data={"crop_sources": True})


@pytest.mark.parametrize(
    "sections",
    [
        {"data": {"prompts": ["a bag --n blurry"]}},
        {"sample": {"previews": 1, "preview_prompts": ["smile --ctrl_img b.png"]}},
        {"sample": {"negative_prompt": "<lora:bad:1>"}},
        {"evaluate": {"prompts": ["a cat --ar 3:4"]}},
    ],
)
def test_another_tools_option_is_refused_wherever_a_prompt_comes_from(make, capsys, sections):
    raw = make("ddpo", **sections)
    assert "looks like another tool's option" in refusal(capsys, "validate", write_config(raw, "mine.json"))
    with pytest.raises(InputError, match="another tool's option"):
        diffusion_rl.train(raw)
    assert parse(raw)  # as a stored run's config is read


def test_so_it_is_on_the_command_line_and_in_a_table(make, built, capsys):
    for command in ("sample", "steer"):
        assert "--seed looks like" in refusal(capsys, command, built("sd"), "--prompt", "a bag --seed 1")
    Path("prompts.csv").write_text("prompt,tag\na dash -- is text,x\na bag --w 512,y\n")
    with pytest.raises(InputError, match="line 3: --w looks like"):
        train(make("ddpo", data={"prompts": None, "source": "prompts.csv"}))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (r'output_dir: "runs\new"', "output_dir.*control character.*single quotes"),
        (r'output_dir: "C:\Users\me"', "single quotes"),
        ("data: {type: prompts, prompts: [style: a red bag]}", r"data\.prompts\.0: .*put it in quotes"),
        ("data: {type: prompts, prompts: [1984]}", r"data\.prompts\.0 = 1984: .*put it in quotes"),
        ("data: {type: prompts, prompts: [a], source: b}", r"--set data\.source=null"),
    ],
)
def test_yaml_that_means_something_else_is_explained(capsys, line, words):
    Path("a.yaml").write_text(
        f"model: {{pretrained: m}}\ntrainer: {{type: ddpo, rewards: [{{type: aesthetic}}]}}\n{line}"
    )
    assert re.search(words, refusal(capsys, "validate", "a.yaml"))


def test_all_shipped_json_files_validate_together():
    assert main(["validate", *map(str, ROOT.glob("configs/*.json"))]) == 0


@pytest.mark.parametrize(
    ("scorer", "words"),
    [
        (lambda images, prompts: {"a": images.mean((1, 2, 3))}, "returned a dict: .*one number for each image"),
        (lambda images, prompts: [{"score": 1}] * len(images), "a dict for each image"),
        (lambda images, prompts: images.mean(), "returned one number for 8 images"),
    ],
)
def test_a_reward_is_told_what_it_returned_and_what_is_wanted(make, scorer, words):
    with pytest.raises(RunError, match=words):
        diffusion_rl.train(make("ddpo", "pixel", watch=False, trainer={"rewards": [scorer]}))


@pytest.mark.parametrize("kind", ["ddpo", "branch", "critic"])
def test_a_reward_may_squeeze_and_may_have_any_scale(make, kind):
    def faint(images, prompts):
        return 1e-45 * images.double().mean((1, 2, 3)).squeeze()

    raw = make(kind, "pixel", watch=False, trainer={"rewards": [faint]}, train={"max_steps": 1})
    assert column(diffusion_rl.train(raw).parent, "grad_norm")[0] > 1e-6


def test_a_run_is_never_written_where_another_was_meant(make, capsys):
    train(make("sft"))
    assert "--from STEP" in refusal(capsys, "resume", "run", "--set", "output_dir=new")
    assert "another run writes" in refusal(capsys, "resume", "run", "--from", 3, "--output", "run/checkpoints/x")
    assert not Path("new").exists()
    assert not Path("run/checkpoints/x").exists()


def test_a_loaded_loras_own_rank_is_said(make, caplog):
    train(make("sft", output_dir="first"))
    caplog.clear()
    train(make("sft", load={"path": "first"}) | {"unet": {"lora": {}}})
    assert "training a LoRA of rank 2" in caplog.text


@pytest.mark.long
def test_the_grid_has_some_of_each_prompt_and_one_seeds_scales_in_a_column(make, built, capsys):
    assert "from 1 to 1,000,000" in refusal(capsys, "sample", built("sd"), "--prompt", "x", "--count", 10**9)
    train(make("sft", train={"lr": 0.2}, sample={"steps": 1}))

    def is_at(sheet, name, left, top):
        shown = np.asarray(Image.open(sheet))[top : top + 96 : 6, left : left + 96 : 6]
        return np.array_equal(shown, Image.open(name))

    prompts = [word for prompt in "abc" for word in ("--prompt", prompt)]
    assert main(["sample", "run", *prompts, "--count", "32"]) == 0
    assert is_at("samples/0001-grid.png", "samples/0001-064.png", 2 + 2 * 98, 2 + 5 * 98)  # the 43rd cell
    assert main(["sample", "run", *prompts * 3, "--scale", "0,0.5,1"]) == 0
    width, height = Image.open("samples/0002-grid.png").size
    for scale in range(3):
        tops = [
            top
            for top in range(height - 96)
            if is_at("samples/0002-grid.png", f"samples/0002-{9 * scale + 8:03}.png", width - 98, top)
        ]
        assert tops


def test_evaluate_claims_no_change_within_its_error_and_labels_its_rows(make, built, capsys):
    train(make("sft", train={"lr": 1e-4}))
    capsys.readouterr()
    assert main(["evaluate", "--run", "run", "--samples", "10", "--features", built("classifier")]) == 0
    printed = capsys.readouterr().out
    assert "the KID from real pictures is not clearly different" in printed
    assert float(re.search(r"KID between it and real pictures +\S+ ± (\S+)", printed)[1]) > 0
    assert "FID between it and the start" in printed
    assert len(printed.splitlines()) < 16


def test_evaluate_says_when_a_reward_could_not_be_measured(make, monkeypatch):
    train(make("critic", "pixel", watch=False))
    monkeypatch.setattr(
        Rewards, "score", lambda self, images, _: torch.full((len(images), len(self.names)), torch.nan).double()
    )
    assert (
        "the reward could not be measured" in diffusion_rl.evaluate("run", samples=4, metrics=["brightness"])["summary"]
    )


def test_the_card_of_an_sdxl_word_pools_at_the_end_of_the_text(make, editable):
    base = editable("sdxl")
    config = base / "text_encoder_2/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": 2}))  # as the real one has
    run = train(make("textual_inversion", "sdxl", model={"pretrained": str(base)}, sample={"steps": 4}))
    pipeline = card_pipeline(run / "export", str(base))
    assert_same_image(our_image(*open_model(run), "a <x> on a mat"), stock_image(pipeline, "a <x> on a mat"))


@pytest.mark.parametrize(("family", "architecture"), [("sd3", "stable-diffusion-3"), ("klein", "Flux.2-klein")])
def test_every_lora_says_what_it_is_for_and_has_a_name_of_its_own(make, built, family, architecture):
    raw = make("sft", family, data={"caption": "a sks"}, train={"max_steps": 1})
    first, second = (train(raw, output_dir=f"{seed}/my run", seed=seed) / "export" for seed in (0, 1))
    (one,), (other,) = (list(export.glob("comfyui/my-run-*.safetensors")) for export in (first, second))
    assert one.name != other.name
    for path in (one, first / "pytorch_lora_weights.safetensors"):
        with safe_open(path, "pt") as file:
            facts = [file.metadata()[f"modelspec.{name}"] for name in ("architecture", "title", "trigger_phrase")]
            assert file.metadata()["ss_sd_model_name"] == f"<local>/{Path(built(family)).name}"
        assert facts == [f"{architecture}/lora", "my run", "a sks"]
