"""Checkpoints as people have them, against what stock pipelines make of them."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from diffusion_rl import InputError
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.models.loading import load_model, open_source, will_read_text
from tests.support import tiny
from tests.support.helpers import (
    assert_same,
    assert_same_image,
    card_pipeline,
    open_model,
    our_image,
    parse,
    stock_image,
    stock_pipeline,
    train,
    weights,
)
from tests.support.original_layout import save_single_file, vae_weights

pytestmark = pytest.mark.long


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def image_of(raw):
    config = parse(raw)
    model = load_model(config)
    model.denoiser.network.float()
    return our_image(model, config.sample.model_copy(update={"steps": 4}))


def without_weights(folder):
    return str(shutil.copytree(folder, "configs", ignore=shutil.ignore_patterns("*.safetensors")))


@pytest.mark.parametrize("family", ["sd", "sdxl_of_two_widths"])
def test_a_single_file_trains_to_the_same_weights_as_its_folder(make, built, family):
    raw = make("sft", family, trainer={"train_text_encoder": True}, sample={"steps": 4}, train={"max_steps": 2})
    single = {"pretrained": save_single_file(built(family), "x.safetensors"), "config": without_weights(built(family))}
    run = train(raw, model=single)
    assert_same(weights(run), weights(train(raw, output_dir="folder")))
    assert_same_image(our_image(*open_model(run / "export")), stock_image(card_pipeline(run / "export")))


@pytest.mark.parametrize(
    ("marks", "scheduler"),
    [
        ({"markers": ["v_pred"]}, {"prediction_type": "v_prediction"}),
        ({"metadata": {"modelspec.prediction_type": "v"}}, {"prediction_type": "v_prediction"}),
        ({"markers": ["v_pred", "ztsnr"]}, {"prediction_type": "v_prediction", "zero_terminal_snr": True}),
    ],
)
def test_markers_of_v_prediction_are_honoured(make, built, marks, scheduler):
    model = {"pretrained": save_single_file(built("sd"), "x.safetensors", **marks), "config": built("sd")}
    marked = image_of(make("sft", model=model))
    assert_same_image(marked, image_of(make("sft", scheduler=scheduler)))
    assert (marked - image_of(make("sft"))).abs().max() > 0.05


def test_parts_that_a_single_file_lacks_come_from_its_configs_or_are_named(make, built, caplog):
    tensors = load_file(save_single_file(built("sd"), "whole.safetensors"))
    save_file({name: x for name, x in tensors.items() if name.startswith("model.")}, "unet.safetensors")
    raw = make("sft", model={"pretrained": "unet.safetensors", "config": built("sd")})
    assert_same_image(image_of(raw), image_of(make("sft")))
    assert "unet.safetensors has no vae" in caplog.text

    del tensors["cond_stage_model.transformer.text_model.final_layer_norm.bias"]
    save_file(tensors, "holed.safetensors")
    save_file({"lora_unet_x.alpha": torch.ones(())}, "lora.safetensors")
    Path("old.ckpt").write_bytes(b"x")
    for name, config, message in [
        ("holed.safetensors", built("sd"), "lacks 1 weights"),
        ("whole.safetensors", built("sd3"), "cannot load the|lacks"),
        ("lora.safetensors", None, "is a LoRA"),
        ("absent.safetensors", None, "no such file"),
        ("old.ckpt", None, "convert it first"),
    ]:
        with pytest.raises(InputError, match=message):
            train(make("sft", model={"pretrained": name, "config": config}))


@pytest.mark.parametrize("family", ["pixel", "sd", "sdxl", "sd3", *tiny.LARGE_FLOWS, "new", "new_text", "cascade"])
def test_whether_a_model_reads_text_is_known_before_it_is_loaded(make, family):
    config = parse(make("sft", family))
    assert will_read_text(config) == load_model(config).reads_text


def test_the_guess_about_a_single_file_is_said_once(make, caplog):
    key_of_sdxl = "conditioner.embedders.1.model.transformer.resblocks.9.mlp.c_proj.bias"
    save_file({key_of_sdxl: torch.zeros(1)}, "guessed.safetensors")
    model = parse(make("sft", model={"pretrained": "guessed.safetensors"})).model
    with caplog.at_level("INFO", "diffusion_rl"):
        assert open_source(model).name == open_source(model).name == "stabilityai/stable-diffusion-xl-base-1.0"
    assert caplog.text.count("is taken for a model like") == 1


def test_a_scheduler_config_with_infinity_trains_and_so_does_its_export(make, editable):
    folder = editable("sd")
    diffusers.DPMSolverMultistepScheduler(**tiny.SD_BETAS).save_pretrained(folder / "scheduler")
    edit(folder / "model_index.json", scheduler=["diffusers", "DPMSolverMultistepScheduler"])
    run = train(make("sft", model={"pretrained": str(folder)}, unet={"lora": None}, train={"max_steps": 1}))
    assert "-Infinity" in (run / "export/scheduler/scheduler_config.json").read_text()
    assert weights(train(make("sft", model={"pretrained": "run/export"}, output_dir="again", train={"max_steps": 1})))


def test_an_early_unet_has_the_size_that_stock_draws(make, editable):
    edit((folder := editable("sd")) / "unet/config.json", _diffusers_version="0.4.1")
    pipeline = stock_pipeline(folder)
    side = pipeline.unet.config.sample_size * pipeline.vae_scale_factor
    assert load_model(parse(make("sft", model={"pretrained": str(folder)}))).default_size == (side, side) == (128, 128)


def test_half_precision_files_are_read_when_they_are_asked_for_or_alone(make, editable):
    folder = editable("sd")
    plain = list(folder.glob("*/*.safetensors"))
    for file in plain:
        halved = {name: (x * 1.1).half() for name, x in load_file(file).items()}
        save_file(halved, file.with_suffix(".fp16.safetensors"), {"format": "pt"})
    stock = diffusers.DiffusionPipeline.from_pretrained(folder, variant="fp16", dtype=torch.float32)
    stock.scheduler = stock_pipeline(folder).scheduler
    model = {"pretrained": str(folder)}
    assert_same_image(image_of(make("sft", model=model | {"variant": "fp16"})), stock_image(stock))
    assert_same_image(image_of(make("sft", model=model)), image_of(make("sft")))
    with pytest.raises(InputError, match='has no "fp61" weights'):
        image_of(make("sft", model=model | {"variant": "fp61"}))
    for file in plain:
        file.unlink()
    assert_same_image(image_of(make("sft", model=model)), stock_image(stock))


@pytest.mark.parametrize("name", ["vae", "vae.safetensors"])
def test_a_replacement_vae(make, built, name):
    pipeline = stock_pipeline(built("sd"))
    pipeline.vae = tiny.vae().eval()
    pipeline.vae.save_pretrained("vae")
    save_file(dict(vae_weights(pipeline.vae.state_dict())), "vae.safetensors")
    raw = make("sft", model={"vae": name}, sample={"steps": 4}, train={"max_steps": 1})
    assert_same_image(image_of(raw), stock_image(pipeline))
    run = train(raw)
    assert_same_image(our_image(*open_model(run)), stock_image(card_pipeline(run / "export", built("sd"))))


def test_a_part_of_another_class_is_refused_by_name(make, editable):
    edit((folder := editable("sd")) / "model_index.json", text_encoder=["transformers", "BertModel"])
    with pytest.raises(InputError, match=r"text_encoder of .* is a BertModel"):
        image_of(make("sft", model={"pretrained": str(folder)}))


@pytest.mark.parametrize("family", ["pixel", "sd", "sdxl", "sd3"])
def test_a_size_that_is_not_square_gives_the_stock_image(make, built, family):
    ours = image_of(make("sft", family, sample={"size": [24, 8]}))
    pipeline = stock_pipeline(built(family))
    if family == "pixel":
        pipeline.unet.register_to_config(sample_size=(24, 8))
    assert ours.shape == (1, 3, 24, 8)
    assert_same_image(ours, stock_image(pipeline, height=24, width=8, generator=generators_for([0], "test")))


@pytest.mark.parametrize("kind", list(tiny.TRAINERS))
@pytest.mark.slow
def test_every_trainer_takes_a_size_that_is_not_square(make, built, kind):
    evaluate = {"samples": 2, "metrics": ["kid"], "features": built("classifier")}
    raw = make(kind, sample={"size": [8, 24], "steps": 2, "previews": 1}, train={"max_steps": 1}, evaluate=evaluate)
    raw.pop("watch", None)
    assert our_image(*open_model(train(raw) / "export")).shape == (1, 3, 8, 24)
