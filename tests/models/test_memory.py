"""Quantised bases, weights in their files' dtype, other optimisers, and trials."""

import logging
import re
import sys
from pathlib import Path

import accelerate
import diffusers
import pytest
import torch
from huggingface_hub import utils as hub
from huggingface_hub.errors import GatedRepoError
from torch.testing import assert_close

from diffusion_rl import InputError
from diffusion_rl.cli import main
from diffusion_rl.commands.trial import trial
from diffusion_rl.io import messages
from diffusion_rl.models import codecs
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.placement import EightBitLinear
from diffusion_rl.parallel import launch, precision
from diffusion_rl.training.budget import DriftBudget
from diffusion_rl.training.environment import launched
from tests.support.helpers import (
    assert_same,
    assert_same_image,
    assert_same_run,
    build,
    column,
    first_batch,
    open_model,
    our_image,
    parse,
    stock_pipeline,
    train,
    weights,
    write_config,
)

pytestmark = pytest.mark.long


def gradients(raw, change=lambda network: None):
    prepared = build(raw)
    change(prepared.model.denoiser.network)
    loss = prepared.trainer.loss(first_batch(prepared.trainer))["loss"].sum()
    return torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(prepared.parameters.values()))])


def narrow_layers(raw):
    layers = build(raw).model.denoiser.network.named_modules()
    return [name for name, x in layers if isinstance(x, torch.nn.Linear) and x.weight.element_size() == 1]


@pytest.mark.parametrize(("family", "kind", "checkpointing"), [("sd", "int8", True), ("flux", "fp8", False)])
def test_a_lora_over_8_bits_has_the_gradients_of_one_over_the_rounded_weights(make, family, kind, checkpointing):
    raw = make("sft", family, unet={"gradient_checkpointing": checkpointing})
    quantized = raw | {"model": raw["model"] | {"quantize": kind}}
    names = narrow_layers(quantized)

    def rounded(network):
        for matrix in (network.get_submodule(name).weight for name in names):
            step = matrix.abs().amax(1, keepdim=True) / {"int8": 127, "fp8": 448}[kind]
            steps = (matrix / step).round() if kind == "int8" else (matrix / step).to(torch.float8_e4m3fn)
            matrix.copy_(steps.float() * step)

    assert any(".base_layer" in name for name in names)
    assert not any("lora_" in name for name in names)
    assert_close(gradients(quantized), gradients(raw, rounded))
    assert not torch.allclose(gradients(quantized), gradients(raw))


@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize(("dtype", "largest"), [(torch.bfloat16, 1e6), (torch.float16, 1e3)])
def test_8_bit_layers_bear_outliers_and_empty_rows(kind, dtype, largest):
    layer, x = torch.nn.Linear(64, 8, bias=False).requires_grad_(False), torch.ones(1, 64)
    layer.weight[0], x[0, 0] = 0, largest
    layer.weight[1:, 0] = 0.1
    assert_close(EightBitLinear(layer, kind, dtype)(x.to(dtype)).float(), layer(x), rtol=0.08, atol=0)


@pytest.mark.parametrize("family", ["flux", "z_image", "qwen_image"])
def test_an_offloaded_text_encoder_gives_the_same_states(make, family):
    (encoder,) = load_model(parse(make("sft", family))).conditioner.language.values()
    expected = encoder.encode(["a cat", "a small dog"])
    accelerate.cpu_offload(encoder.network, torch.device("cpu"))
    assert_close(encoder.encode(["a cat", "a small dog"]), expected)


@pytest.mark.parametrize("kind", ["fp8", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("int8", "nf4"))])
def test_a_quantised_run_follows_the_plain_one_and_resumes_exactly(make, kind):
    plain = make("ddpo", "flux", sample={"steps": 2}, unet={"gradient_checkpointing": True}, train={"max_steps": 2})
    raw = plain | {"model": plain["model"] | {"quantize": kind}}
    assert narrow_layers(raw)
    assert torch.cosine_similarity(gradients(raw), gradients(plain), dim=0) > 0.9
    train(raw, train={"max_steps": 1})
    assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8", "int8", "nf4"])
def test_a_quantised_base_trains_on_cuda(make, kind):
    raw = make("sft", "qwen_image", unet={"gradient_checkpointing": True}, train={"precision": "auto"})
    plain, quantized = train(raw), train(raw, output_dir="quantized", model={"quantize": kind})
    assert column(quantized, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=0.3)


def test_quantising_needs_frozen_weights_and_names_a_missing_package(make, monkeypatch):
    with pytest.raises(InputError, match=r"add unet\.lora"):
        build(make("sft", unet={"lora": None}, model={"quantize": "fp8"}))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match="pip install bitsandbytes"):
        build(make("sft", model={"quantize": "nf4"}))


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "whole"])
def test_half_precision_files_are_not_widened_until_they_must_be(make, built, lora):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(built("z_image")).to(torch.bfloat16)
    pipeline.save_pretrained("narrow", max_shard_size="50KB")
    pipeline.to(torch.float32).save_pretrained("wide")
    raw = make("sft", "z_image", unet={"lora": lora}, model={"pretrained": "narrow"}, train={"max_steps": 2})
    networks = load_model(parse(raw)).networks
    assert {x.dtype for name in ("transformer", "text_encoder") for x in networks[name].parameters()} == {
        torch.bfloat16
    }
    narrow, wide = train(raw), train(raw, output_dir="from-wide", model={"pretrained": "wide"})
    assert {x.dtype for x in weights(narrow).values()} == {torch.float32}
    assert column(narrow, "loss") == pytest.approx(column(wide, "loss"), rel=1e-3)
    if lora is None:
        assert_same(weights(narrow), weights(wide))


def test_the_vae_takes_a_few_images_at_a_time(make, monkeypatch):
    model, batches = load_model(parse(make("sft"))), []
    x0 = model.encode(images := torch.rand(5, 3, 16, 16)).mean
    whole = model.decode(x0)
    monkeypatch.setattr(codecs, "_PIXELS_A_PASS", 2 * 16 * 16)
    for part in (model.codec.network.encoder, model.codec.network.decoder):
        part.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    assert_close(model.decode(model.encode(images).mean), whole)
    assert batches == [2, 2, 1] * 2


def test_a_vae_with_no_checkpointing_of_its_own_is_recomputed_whole(make):
    model, passes = load_model(parse(make("sft", "qwen_image"))), []
    x0 = torch.randn(1, *model.latent_shape, requires_grad=True)
    expected = torch.autograd.grad(model.decode(x0).sum(), x0)
    model.codec.enable_gradient_checkpointing()
    model.codec.network.decoder.register_forward_pre_hook(lambda *_: passes.append(1))
    assert_close(torch.autograd.grad(model.decode(x0).sum(), x0), expected)
    assert len(passes) == 2


def test_tiles_are_the_stock_vaes(make, built):
    vae, latents = stock_pipeline(built("sd")).vae, torch.randn(1, 4, 24, 24)
    vae.enable_tiling()
    tiled, plain = (load_model(parse(make("sft", model={"tile_vae": on}))).decode(latents) for on in (True, False))
    assert_same_image(tiled, (vae.decode(latents / 0.7).sample / 2 + 0.5).clamp(0, 1))
    assert not torch.allclose(tiled, plain)


@pytest.mark.parametrize(
    "optimizer",
    [
        {"type": "prodigyopt.Prodigy"},
        pytest.param({"type": "bitsandbytes.optim:AdamW8bit", "options": {"min_8bit_size": 8}}, marks=pytest.mark.slow),
    ],
    ids=["prodigy", "8-bit"],
)
def test_an_optimiser_by_its_path_resumes_exactly(make, optimizer):
    raw = make("sft", "sd3", train={"optimizer": optimizer, "lr": 1.0 if "Prodigy" in optimizer["type"] else 0.01})
    train(raw, train={"max_steps": 4})
    longer = {"train": {"max_steps": 6}}
    assert_same_run(train(raw, resume=True, **longer), train(raw, output_dir="unbroken", **longer))


def test_a_class_that_is_no_optimiser_is_refused(make):
    with pytest.raises(InputError, match="not a subclass"):
        train(make("sft", "pixel", train={"optimizer": "pathlib:Path"}))


@pytest.mark.slow
def test_compiled_blocks_train_like_plain_ones(make):
    raw = make("ddpo", "sd3", train={"optimizer": "SGD", "lr": 0.1}, trainer={"clip_range": 10, "kl_weight": 0.1})
    compiled = train(raw, train={"compile": True})
    assert_same(weights(compiled), weights(train(raw, output_dir="plain")), 1e-5)
    assert_same_image(our_image(*open_model(compiled)), our_image(*open_model("plain")))


def test_a_trial_takes_every_step_of_a_run_and_leaves_nothing(make, capsys, caplog):
    raw = make("ddpo", "pixel", output_dir="runs/run", train={"max_steps": 1000}, sample={"previews": 1}, watch=False)
    assert main(["train", "--config", write_config(raw), "--trial"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"peak memory: +\d", printed)
    assert "for 1000 updates" in printed
    assert "6 rounds" in printed
    assert list(Path("runs").iterdir()) == []


def test_a_trial_times_whole_rollouts_and_finds_what_check_cannot(make, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr(DiffusionModel, "decode", lambda _, x: clock.__setitem__(0, clock[0] + len(x)) or x.sigmoid())
    (measured,) = trial(parse(make("ddpo", "pixel", train={"max_steps": 50})))
    assert (measured.seconds_an_update, measured.updates) == (4, 50)  # a second for each of an update's four images
    config = write_config(make("sft", data={"path": "missing"}))
    assert [main(["train", "--config", config, flag]) for flag in ("--check", "--trial")] == [0, 2]


@pytest.mark.parametrize(
    ("kind", "sections", "has_bf16", "needs_range", "expected"),
    [
        ("ddpo", {}, True, False, torch.float16),
        ("ddpo", {"train": {"batch_size": 8}}, True, False, torch.bfloat16),
        ("ddpo", {}, True, True, torch.float32),
        ("sft", {}, True, False, torch.bfloat16),
        ("sft", {}, False, False, torch.float16),
        ("sft", {}, False, True, torch.float32),
    ],
)
def test_the_precision_that_a_gpu_gets(make, monkeypatch, kind, sections, has_bf16, needs_range, expected):
    config = parse(make(kind, **sections))
    monkeypatch.setattr(precision, "has_bf16", lambda _: has_bf16)
    needs_digits = config.trainer.avoids_bf16(config, has_fp16=not needs_range)
    assert precision.choose_dtype("auto", torch.device("cuda"), needs_range, needs_digits) == expected


@pytest.mark.parametrize("batch_size", [4, 8], ids=["two updates", "one update"])
def test_rounding_is_warned_of_or_cannot_clip(make, monkeypatch, caplog, batch_size):
    forward = DiffusionModel.forward
    monkeypatch.setattr(DiffusionModel, "forward", lambda *x: forward(*x) + 0.02 * torch.is_grad_enabled())
    run = train(make("ddpo", "pixel", train={"batch_size": batch_size, "max_steps": 2}))
    assert column(run, "ratio_deviation")[0] > 1e-4
    assert (
        (column(run, "clip_fraction")[0] > 0.1) == ("probably because of rounding" in caplog.text) == (batch_size == 4)
    )


def test_a_gpu_that_torch_cannot_use_is_loud(monkeypatch, caplog):
    monkeypatch.setattr(launch.shutil, "which", lambda name: f"/bin/{name}")
    launch.warn_of_an_unusable_gpu(torch.device("cpu"))
    assert not caplog.text
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    launch.warn_of_an_unusable_gpu(torch.device("cpu"))
    assert caplog.records[0].levelno == logging.WARNING
    assert "whl/cu126" in caplog.text


def test_downloads_and_rollouts_show_progress(make, monkeypatch, caplog):
    monkeypatch.setattr(sys.modules["huggingface_hub.utils.tqdm"], "HF_HUB_DISABLE_PROGRESS_BARS", None)
    hub.enable_progress_bars()
    with launched():
        assert not hub.are_progress_bars_disabled()
    monkeypatch.setattr(messages, "SECONDS_BETWEEN_LINES", 0)
    train(make("ddpo", "pixel", sample={"batch_size": 4}, train={"max_steps": 1}))
    assert "rollout 1, images of this process: 4 of 8" in caplog.text


def test_a_gated_model_says_how_to_log_in(make, monkeypatch):
    def refuse(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("diffusion_rl.io.hub.hf_hub_download", refuse)
    with pytest.raises(InputError, match="hf auth login"):
        build(make("sft", model={"pretrained": "owner/gated"}))


def test_a_trial_of_a_run_with_a_budget_times_its_checks(make, monkeypatch):
    clock, check = [0.0], DriftBudget.check
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr(DriftBudget, "check", lambda *arguments: clock.append(clock.pop() + 10) or check(*arguments))
    raw = make("branch", "pixel", trainer={"drift_budget": 1}, train={"max_steps": 10**9, "batch_size": 8, "lr": 1e-6})
    (measured,) = trial(parse(raw))
    assert measured.seconds_an_update == 10 / 5
