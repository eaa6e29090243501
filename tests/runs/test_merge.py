"""`diffusion-rl merge`, against stock diffusers with the parts loaded side by side."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from diffusion_rl.cli import main
from tests.models.test_large_flows import drawn_by
from tests.support.helpers import assert_same_image, stock_pipeline, train
from tests.support.tiny import LARGE_FLOWS

LORA = "pytorch_lora_weights.safetensors"


def two_runs(make, family):
    raw = make("sft", family, train={"max_steps": 1, "lr": 0.3})
    has_clip = family in ("sd", "sdxl", "flux")
    wider = {"unet": {"lora": {"rank": 3, "alpha": 1, "targets": ["to_q", "to_v"]}}, "seed": 1}
    train(raw, output_dir="one", data={"caption": "a sks"}, trainer={"train_text_encoder": has_clip})
    train(raw, output_dir="two", data={"caption": "zwx"}, **wider)


def drawn_with(base, files, scales):
    pipeline = stock_pipeline(base)
    for number, file in enumerate(files):
        pipeline.load_lora_weights(file, adapter_name=f"part{number}")
    pipeline.set_adapters([f"part{number}" for number in range(len(files))], scales)
    return drawn_by(pipeline)


@pytest.mark.parametrize(
    "family", ["sd", *(pytest.param(name, marks=pytest.mark.long) for name in ["sdxl", "sd3", *LARGE_FLOWS])]
)
def test_a_merged_file_draws_what_stock_diffusers_draws_with_its_parts(make, built, family):
    two_runs(make, family)
    assert main(["merge", "one", "two/export", "--scale", "0.5,-1.5", "--output", "both"]) == 0
    parts = [f"{run}/export/{LORA}" for run in ("one", "two")]
    expected = drawn_with(built(family), parts, [0.5, -1.5])
    assert (expected - drawn_with(built(family), parts, [0.5, 0])).abs().max() > 2e-3
    for file in ("both", *map(str, Path("both").glob("*/*.safetensors"))):
        assert_same_image(drawn_with(built(family), [file], [1]), expected)
    with safe_open(f"both/{LORA}", "pt") as file:
        assert file.metadata()["modelspec.trigger_phrase"] == "a sks, zwx"


@pytest.mark.parametrize("family", ["sd", pytest.param("sdxl", marks=pytest.mark.long)])
def test_other_peoples_files_need_no_metadata_and_no_model(make, family):
    two_runs(make, family)
    save_file(load_file("one/export/kohya/lora.safetensors"), "kohya.safetensors")
    save_file(load_file("two/export/kohya/lora.safetensors"), "other.safetensors")
    assert main(["merge", "kohya.safetensors", "other.safetensors", "--output", "theirs"]) == 0
    assert main(["merge", "one", "two", "--output", "ours"]) == 0
    for name in (LORA, "kohya/lora.safetensors"):
        torch.testing.assert_close(load_file(f"theirs/{name}"), load_file(f"ours/{name}"))


def test_what_cannot_be_summed_is_refused_by_name_and_nothing_is_replaced(make, capsys):
    for family in ("sd", "sdxl", "sd3"):
        train(make("sft", family, output_dir=family, train={"max_steps": 1}))
    train(make("sft", "pixel", output_dir="whole", unet={"lora": None}, train={"max_steps": 1}))
    save_file(load_file(f"sdxl/export/{LORA}"), "bare.safetensors")
    shutil.copytree("sd/export", "taken")
    for arguments, words in [
        (["sd", "sdxl"], "sd/export is a LoRA for Stable Diffusion 1.x or 2.x, and sdxl/export one for SDXL"),
        (["sd3", "bare.safetensors"], "for Stable Diffusion 3, and bare.safetensors one for a UNet"),
        (["sd", "bare.safetensors"], "were made for different models"),
        (["sd", "whole"], "holds a whole model"),
        (["sd", "nowhere"], "nowhere is no LoRA"),
        (["sd", "sd", "--scale", "1"], "give one for each"),
        (["sd", "--output", "taken"], "which is not replaced"),
    ]:
        assert main(["merge", "--output", "both", *arguments]) == 2
        assert words in capsys.readouterr().err
    assert not Path("both").exists()
