"""Every trainer on every family, against the stock pipelines."""

import json
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from diffusion_rl import InputError
from diffusion_rl.cli import main
from diffusion_rl.config.stage import merge
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.models.loading import load_model
from tests.support.helpers import (
    ANY_STEP,
    assert_same_image,
    build,
    distance,
    first_batch,
    load_export,
    open_model,
    our_image,
    pairs,
    parse,
    stock_image,
    stock_pipeline,
    train,
    weights,
    write_pictures,
)

pytestmark = pytest.mark.long

STOCK = ["pixel", "sd", "sdxl", "sd3"]
FOUR_STEPS = {"steps": 4}
PAIRS = [
    *pairs(["ddpo", "reward_backprop", "nft", "dpo", "sft", "branch", "critic"], STOCK),
    *(("textual_inversion", family) for family in ("sd", "sdxl")),
]


@pytest.mark.parametrize(("trainer", "family"), PAIRS)
def test_the_export_gives_the_trainers_image_in_a_stock_pipeline(make, built, trainer, family):
    raw = make(trainer, family, sample=FOUR_STEPS, train=ANY_STEP | {"max_steps": 2, "lr": 0.05})
    if trainer == "nft" and family != "pixel":
        raw["sample"]["guidance_scale"] = 5.0  # as in the stock image
    prompt = "a <x>" if trainer == "textual_inversion" else "a cat"
    before = our_image(build(raw).trainer.model, parse(raw).sample, prompt)
    if trainer != "textual_inversion":
        assert_same_image(before, stock_image(stock_pipeline(built(family))))
    after = our_image(*open_model(run := train(raw)), prompt)
    assert (after - before).abs().max() > 0.01
    assert_same_image(after, stock_image(load_export(built(family), run / "export"), prompt))
    assert_same_image(after, our_image(*open_model(run / "export"), prompt))


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3"])
@pytest.mark.parametrize("lora", [{"rank": 2, "alpha": 6}, None], ids=["lora", "whole"])
@pytest.mark.slow
def test_text_encoders_train_and_export(make, built, family, lora):
    sections = {"trainer": {"train_text_encoder": True}, "unet": {"lora": lora}, "sample": FOUR_STEPS}
    run = train(raw := make("sft", family, **sections), train={"max_steps": 2})
    text = {name: x.detach() for name, x in build(raw).parameters.items() if name.startswith("text_encoder")}
    assert distance(text, weights(run)) > 1e-3
    assert_same_image(our_image(*open_model(run)), stock_image(load_export(built(family), run / "export")))


@pytest.mark.parametrize("family", ["sd", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sdxl", "sd3"))])
def test_a_lora_on_all_layers_resumes_and_loads_in_a_stock_pipeline(make, built, family):
    lora = {"targets": "all", "kohya_export": family != "sd3"}
    raw = make("sft", family, unet={"lora": lora}, sample=FOUR_STEPS, train={"max_steps": 1, "lr": 1e-3})
    train(raw)
    run = train(raw, resume=True, train={"max_steps": 2})
    pipeline = stock_pipeline(built(family))
    denoiser = pipeline.transformer if family == "sd3" else pipeline.unet
    layers = [layer for layer in denoiser.modules() if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)]
    assert len(load_file(run / "export/pytorch_lora_weights.safetensors")) == 2 * len(layers)

    ours = our_image(*open_model(run))
    assert (ours - stock_image(pipeline)).abs().max() > 0.01
    assert_same_image(ours, stock_image(load_export(built(family), run / "export")))
    if lora["kohya_export"]:
        pipeline.load_lora_weights(load_file(run / "export/kohya/lora.safetensors"))
        assert_same_image(ours, stock_image(pipeline))
        under = merge(raw, {"model": {"loras": [str(run / "export/kohya/lora.safetensors")]}})
        assert_same_image(ours, our_image(load_model(parse(under)), parse(under).sample))


@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_the_kohya_export_has_the_same_effect(make, built, family):
    sections = {"trainer": {"train_text_encoder": True}, "unet": {"lora": {"kohya_export": True}}}
    run = train(make("sft", family, sample=FOUR_STEPS, **sections))
    pipeline = stock_pipeline(built(family))
    pipeline.load_lora_weights(tensors := load_file(run / "export/kohya/lora.safetensors"))
    assert_same_image(our_image(*open_model(run)), stock_image(pipeline))
    assert tensors["lora_unet_down_blocks_1_attentions_0_transformer_blocks_0_attn1_to_out_0.alpha"] == 6


def test_a_changed_schedule_reaches_the_export(make, built):
    scheduler = {"prediction_type": "v_prediction", "zero_terminal_snr": True}
    run = train(make("sft", scheduler=scheduler, unet={"lora": None}, sample=FOUR_STEPS))
    pipeline = stock_pipeline(run / "export")
    assert pipeline.scheduler.config.prediction_type == "v_prediction"
    assert pipeline.scheduler.alphas_cumprod[-1] == 0
    assert_same_image(our_image(*open_model(run)), stock_image(pipeline))


def test_sd3_without_t5(make, built):
    config, pipeline = parse(make("sft", "sd3", model={"t5": False}, sample=FOUR_STEPS)), stock_pipeline(built("sd3"))
    pipeline.text_encoder_3 = None
    assert_same_image(our_image(load_model(config), config.sample), stock_image(pipeline))


def test_sd3_with_a_shorter_t5_sequence(make, built):
    config = parse(make("sft", "sd3", model={"t5_tokens": 4}, sample=FOUR_STEPS))
    stock = stock_image(stock_pipeline(built("sd3")), max_sequence_length=4)
    assert_same_image(our_image(load_model(config), config.sample), stock)


@pytest.mark.parametrize("family", ["new", "new_text", "new_flow", "cascade"])
def test_new_models_sample_alike_from_the_run_and_the_export(make, pictures, family):
    run = train(make("sft", family, sample={"previews": 2}, train={"max_steps": 2, "ema": True}))
    given = {"new_text": ["--prompt", "a cat"], "cascade": ["--image", f"{pictures}/000.png"]}.get(family, [])
    for source, output in ((run, "a"), (run / "export", "b")):
        assert main(["sample", str(source), "--count", "2", "--output", output, *given]) == 0
    first, second = ([Image.open(path).tobytes() for path in sorted(Path(x).glob("*.png"))] for x in "ab")
    assert first == second
    assert len(set(first)) > 1


def test_an_unsupported_family_is_refused_by_name(make):
    Path("sana").mkdir()
    Path("sana/model_index.json").write_text(json.dumps({"_class_name": "SanaPipeline"}))
    with pytest.raises(InputError, match="SanaPipeline, which is not supported"):
        train(make("sft", model={"pretrained": "sana"}))


def test_missing_weights_are_an_error(make, editable):
    tensors = load_file(path := (folder := editable("sd")) / "text_encoder/model.safetensors")
    save_file(dict(list(tensors.items())[1:]), path)
    with pytest.raises(InputError, match="lacks 1 weights"):
        train(make("sft", model={"pretrained": str(folder)}))


def test_gradient_checkpointing_keeps_the_gradients(make):
    def gradients(on):
        built = build(make("sft", unet={"gradient_checkpointing": on}))
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            loss = built.trainer.loss(first_batch(built.trainer))["loss"].sum()
        return torch.autograd.grad(loss, list(built.parameters.values())), len(kept)

    (plain, many), (checkpointed, few) = gradients(False), gradients(True)
    assert_close(plain, checkpointed)
    assert any(x.any() for x in checkpointed)
    assert few < many / 2


def with_scheduler(folder, **changes):
    path = folder / "scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return {"pretrained": str(folder)}


def test_a_flow_checkpoint_stays_a_flow_or_is_refused(make, built, editable):
    folder, usual = editable("sd3"), parse(make("sft", "sd3"))
    heun = parse(make("sft", model=with_scheduler(folder, _class_name="FlowMatchHeunDiscreteScheduler")))
    assert_same_image(our_image(load_model(heun), heun.sample), our_image(load_model(usual), usual.sample))
    with pytest.raises(InputError, match="FlowMatchLCMScheduler, which is not supported"):
        train(make("sft", model=with_scheduler(folder, _class_name="FlowMatchLCMScheduler")))
    with pytest.raises(InputError, match="use_flow_sigmas"):
        train(make("sft", model=with_scheduler(folder, _class_name="UniPCMultistepScheduler", use_flow_sigmas=True)))


@pytest.mark.parametrize("family", ["pixel", "sd", "sd3"])
def test_a_whole_export_draws_at_the_size_that_it_was_trained_at(make, family):
    run = train(make("sft", family, unet={"lora": None}, sample=FOUR_STEPS | {"size": 8}, train={"max_steps": 1}))
    latents = {} if family == "pixel" else {"latents": None, "generator": generators_for([0], "test")}
    assert_same_image(our_image(*open_model(run)), stock_image(stock_pipeline(run / "export"), **latents))


def test_sdxl_is_told_the_size_and_crop_of_each_picture(make):
    trainer, seen = build(make("sft", "sdxl", data={"path": str(write_pictures("wide", 1, size=(96, 32)))})).trainer, []
    trainer.model.denoiser.network.register_forward_pre_hook(
        lambda _, __, options: seen.append(options["added_cond_kwargs"]["time_ids"]), with_kwargs=True
    )
    trainer.loss(first_batch(trainer))
    assert seen[0].tolist() == [[32, 96, 0, 16, 16, 16]] * 4
