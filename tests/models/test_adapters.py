"""Other tools' LoRAs and embeddings, against what stock pipelines and peft make of them."""

import re
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from diffusion_rl import InputError
from diffusion_rl.cli import main
from tests.support.helpers import (
    assert_same_image,
    assert_same_run,
    build,
    card_pipeline,
    distance,
    load_export,
    open_model,
    our_image,
    parse,
    stock_image,
    stock_pipeline,
    train,
    weights,
)
from tests.support.original_layout import unet_name

FROZEN = {"max_steps": 1, "lr": 1e-30, "weight_decay": 0}
PREFIXES = {"sd": {"text_encoder": "lora_te"}, "sdxl": {"text_encoder": "lora_te1", "text_encoder_2": "lora_te2"}}


def write_kohya(pipeline, family, path="kohya.safetensors", attention_alphas=1):
    """Every kind of layer, in three ranks and with other alphas. SDXL's have the original code's names."""
    torch.manual_seed(0)
    tensors = {}
    for network, prefix in ({"unet": "lora_unet"} | PREFIXES[family]).items():
        for index, (name, layer) in enumerate(getattr(pipeline, network).named_modules()):
            if not re.search(r"(to_[qv]|to_out\.0|proj_in|net\.2|conv1|[qv]_proj|out_proj|fc1)$", name):
                continue
            if network != "unet":
                name = "text_model." + name.removeprefix("text_model.")
            elif family == "sdxl":
                name = unet_name(f"{name}.weight").removesuffix(".weight")
            stem, rank = f"{prefix}_{name.replace('.', '_')}", 1 + index % 3
            tensors[f"{stem}.lora_down.weight"] = 0.2 * torch.randn(rank, *layer.weight.shape[1:]).half()
            tensors[f"{stem}.lora_up.weight"] = 0.2 * torch.randn(
                len(layer.weight), rank, *[1] * (layer.weight.ndim - 2)
            )
            alphas = attention_alphas if ".to_" in name else 2
            tensors[f"{stem}.alpha"] = torch.tensor(1.0 + index // 3 % alphas)
    save_file(tensors, path)
    return path


def merged_by_hand(pipeline, family, path):
    tensors = load_file(path)
    for network, prefix in ({"unet": "lora_unet"} | PREFIXES[family]).items():
        for name, layer in getattr(pipeline, network).named_modules():
            if network != "unet":
                name = "text_model." + name.removeprefix("text_model.")
            elif family == "sdxl":
                name = unet_name(f"{name}.weight").removesuffix(".weight")
            stem = f"{prefix}_{name.replace('.', '_')}"
            if f"{stem}.alpha" in tensors:
                down, up = (tensors[f"{stem}.lora_{side}.weight"].float().flatten(1) for side in ("down", "up"))
                layer.weight.data += tensors[f"{stem}.alpha"] / len(down) * (up @ down).view_as(layer.weight)
    return pipeline


def going_on(make, family, path, **sections):
    raw = make("sft", family, load={"path": str(path)}, sample={"steps": 4}, **sections)
    return raw | {"unet": {"lora": {"kohya_export": family != "sd3"}}}


@pytest.mark.parametrize("family", ["sd", "sdxl"])
@pytest.mark.slow
def test_a_kohya_lora_that_is_exported_untouched_gives_the_same_pixels(make, built, family):
    path = write_kohya(stock_pipeline(built(family)), family)
    original = stock_pipeline(built(family))
    original.load_lora_weights(load_file(path))
    expected = stock_image(original)
    assert_same_image(expected, stock_image(merged_by_hand(stock_pipeline(built(family)), family, path)))
    assert (expected - stock_image(stock_pipeline(built(family)))).abs().max() > 0.05

    run = train(going_on(make, family, path, train=FROZEN))
    assert_same_image(our_image(*open_model(run / "export")), expected)
    assert torch.equal(stock_image(load_export(built(family), run / "export")), expected)
    again = stock_pipeline(built(family))
    again.load_lora_weights(load_file(run / "export/kohya/lora.safetensors"))
    assert torch.equal(stock_image(again), expected)


def with_peft(pipeline, network, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False, **options)
    return peft.get_peft_model(getattr(pipeline, network), config)


@pytest.mark.parametrize(("family", "network"), [("sd", "unet"), ("sd3", "transformer")])
def test_a_peft_folder_keeps_its_alphas(make, built, family, network):
    pipeline = stock_pipeline(built(family))
    patterns = {"rank_pattern": {"to_v": 3}, "alpha_pattern": {"to_v": 1}}
    with_peft(pipeline, network, lora_alpha=5, use_rslora=True, **patterns).save_pretrained("adapter")
    run = train(going_on(make, family, "adapter", train=FROZEN))
    assert_same_image(stock_image(load_export(built(family), run / "export")), stock_image(pipeline))


def test_training_goes_on_from_a_diffusers_lora_and_resumes(make, built):
    pipeline = stock_pipeline(built("sd"))
    layers = peft.get_peft_model_state_dict(with_peft(pipeline, "unet", lora_alpha=2))
    pipeline.save_lora_weights("lora", {name.removeprefix("base_model.model."): x for name, x in layers.items()})
    raw = make("sft", load={"path": "lora"}, sample={"steps": 4})  # with rank 2, and alpha 6
    start = build(raw | {"load": None}).parameters
    run = train(raw, train={"max_steps": 1})
    assert len(weights(run)) == len(layers) == len(start) // 2
    assert distance(weights(run), weights(run, "start")) > 1e-3
    assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))

    assert main(["export", "run", "--output", "start", "--scale", "0"]) == 0
    assert_same_image(stock_image(load_export(built("sd"), Path("start"))), stock_image(pipeline))
    with pytest.raises(InputError, match=r"has rank 2 on \d+ layers; leave out unet\.lora\.rank"):
        train(raw, output_dir="other", unet={"lora": {"rank": 8}})
    with pytest.raises(InputError, match="is a LoRA, which cannot be resumed"):
        train(raw, output_dir="other", load={"resume": True})


def test_a_blend_of_a_lora_of_mixed_ranks_and_alphas(make, built):
    """A stock pipeline gives all attention layers of a kohya file one alpha, so this is checked by hand."""
    path = write_kohya(stock_pipeline(built("sd")), "sd", attention_alphas=3)
    train(going_on(make, "sd", path, train=FROZEN))
    assert main(["export", "run", "--output", "half", "--scale", "0.5"]) == 0
    expected = stock_image(merged_by_hand(stock_pipeline(built("sd")), "sd", path))
    assert_same_image(stock_image(load_export(built("sd"), Path("half"))), expected)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("lora_unet_conv_in.dora_scale", "cannot be used, such as lora_unet_conv_in.dora_scale"),
        ("lora_unet_conv_in.hada_w1_a", "hada_w1_a"),
        ("something_else", "such as .*something_else|made for another model"),
    ],
)
def test_a_key_that_is_not_used_is_an_error(make, built, extra, message):
    tensors = load_file(write_kohya(stock_pipeline(built("sd")), "sd"))
    save_file(tensors | {extra: torch.ones(2)}, "more.safetensors")
    with pytest.raises(InputError, match=message):
        train(going_on(make, "sd", "more.safetensors"))


def test_a_lora_of_another_model_is_refused(make, built):
    with pytest.raises(InputError, match="made for another model"):
        train(going_on(make, "sd", write_kohya(stock_pipeline(built("sdxl")), "sdxl")))


@pytest.mark.parametrize("lora", [{"rank": 2}, None], ids=["lora", "whole"])
@pytest.mark.slow
def test_a_frozen_lora_lies_under_what_is_trained(make, built, lora):
    path = write_kohya(pipeline := stock_pipeline(built("sd")), "sd")
    pipeline.load_lora_weights(load_file(path), adapter_name="theirs")
    pipeline.set_adapters("theirs", 0.6)
    raw = make("sft", model={"loras": [{"path": path, "scale": 0.6}]}, unet={"lora": lora}, sample={"steps": 4})
    assert_same_image(our_image(build(raw).model, parse(raw).sample), stock_image(pipeline))
    export = train(raw) / "export"
    assert_same_image(our_image(*open_model("run")), stock_image(card_pipeline(export, built("sd"))))
    assert_same_image(our_image(*open_model("run")), our_image(*open_model(export)))


def test_embeddings_of_automatic1111_load_under_their_files_names(make, built):
    torch.manual_seed(0)
    blurry, ugly = torch.randn(3, 8), torch.randn(2, 8)
    save_file({"emb_params": blurry}, "BlurryBag.safetensors")
    torch.save({"string_to_token": {"*": 265}, "string_to_param": {"*": ugly}, "name": "old", "step": 9}, "ugly.pt")
    raw = make("ddpo", model={"embeddings": ["BlurryBag.safetensors", "ugly.pt"]}, sample={"steps": 4})
    pipeline = stock_pipeline(built("sd"))
    pipeline.load_textual_inversion([{"blurrybag": blurry}, {"ugly": ugly}])
    ours = our_image(build(raw).model, parse(raw).sample, "a BlurryBag, ugly")
    assert_same_image(ours, stock_image(pipeline, "a blurrybag, ugly"))


def test_an_sdxl_embedding_answers_to_its_name_with_and_without_brackets(make):
    for name in ("style", "cat"):
        save_file({"clip_l": torch.ones(2, 8), "clip_g": torch.ones(2, 8)}, f"{name}.safetensors")
    model = build(make("ddpo", "sdxl", model={"embeddings": ["style.safetensors", "cat.safetensors"]})).model
    assert (
        model.text["text_encoder"].expand("style <style> cat <cat>") == "style style_1 style style_1 cat <cat> <cat>_1"
    )


def test_a_pickle_with_code_in_it_is_not_run(make):
    class Trap:
        def __reduce__(self):
            return Path("ran").touch, ()

    torch.save({"string_to_param": {"*": Trap()}}, "trap.pt")
    for section in ({"model": {"embeddings": ["trap.pt"]}}, {"load": {"path": "trap.pt"}}):
        with pytest.raises(InputError, match=r"cannot load trap\.pt"):
            train(make("sft", **section))
    assert not Path("ran").exists()
