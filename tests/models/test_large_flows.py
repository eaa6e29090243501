"""FLUX.1, FLUX.2 klein, Z-Image and Qwen-Image, against their stock pipelines."""

from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from diffusion_rl import InputError
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.models import text
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.sampler import generate
from tests.support.helpers import (
    ANY_STEP,
    assert_same_image,
    assert_same_run,
    build,
    first_batch,
    open_model,
    our_image,
    pairs,
    parse,
    stock_pipeline,
    train,
    weights,
)
from tests.support.tiny import LARGE_FLOWS

pytestmark = pytest.mark.long
each_family = pytest.mark.parametrize("family", LARGE_FLOWS)


def drawn_by(pipeline, prompt="a cat", size=(16, 16), steps=3, **options):
    sides = {"height": size[0], "width": size[1], "generator": generators_for([0], "test")[0]}
    if isinstance(pipeline, diffusers.QwenImagePipeline):
        options.setdefault("negative_prompt", "")
    return pipeline(prompt=prompt, num_inference_steps=steps, output_type="pt", **sides, **options).images


def drawn_by_the_card(export, base):
    code = (export / "README.md").read_text().split("```python\n")[1].split("\nimage.save")[0]
    code = code.replace('export = "."', f"export = {str(export)!r}").replace(f"'<local>/{base.name}'", repr(str(base)))
    code = code.replace(").images[0]", ", generator=generator, output_type='pt').images")
    exec(code, names := {"generator": generators_for([0], "test")[0]})
    return names["image"]


@pytest.mark.parametrize("size", [[16, 16], [24, 8]], ids=["square", "tall"])
@pytest.mark.parametrize("family", [*LARGE_FLOWS, "schnell", "distilled_klein"])
def test_our_sampler_gives_the_stock_image(make, built, family, size):
    config = parse(make("sft", family, sample={"size": size}))
    model = load_model(config)
    ours = our_image(model, config.sample)
    assert_same_image(ours, drawn_by(stock_pipeline(built(family)), size=size))
    assert (ours - our_image(model, config.sample, "some other words")).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("family", "trainer"), pairs(LARGE_FLOWS, ["ddpo", "reward_backprop", "nft", "dpo", "sft", "branch", "critic"])
)
def test_each_trainer_resumes_exactly_and_exports_our_image(make, built, family, trainer):
    guidance = {"guidance_scale": 2.5} | ({} if family == "flux" else {"negative_prompt": "a dog"})
    raw = make(trainer, family, sample=guidance | {"steps": 2}, train={"max_steps": 2, "batch_size": 2, "lr": 0.05})
    raw["train"] |= ANY_STEP
    if "samples_per_epoch" in raw["trainer"] and trainer != "critic":
        raw["trainer"] |= {"samples_per_epoch": 4, "group_size": 2}
    if "prompts" in raw["data"]:
        raw["data"]["prompts"] = ["a photo"]
    train(raw, train={"max_steps": 1})
    run = train(raw, resume=True)
    assert_same_run(run, train(raw, output_dir="unbroken"))
    after = our_image(*open_model(run), "a photo")
    assert (after - our_image(load_model(parse(raw)), parse(raw).sample, "a photo")).abs().max() > 0.005
    assert_same_image(after, drawn_by_the_card(run / "export", Path(built(family))))


@each_family
def test_an_export_has_the_names_and_the_scale_that_comfyui_reads(make, family):
    """ComfyUI adds B A to the weight called `transformer.NAME`, and reads no metadata."""
    run = train(make("sft", family, train={"max_steps": 1}))
    exported, trained = load_file(run / "export/pytorch_lora_weights.safetensors"), weights(run)
    layers = dict(load_model(parse(make("sft", family))).denoiser.network.named_modules())
    assert exported.keys() == trained.keys()
    for key, factor in exported.items():
        assert isinstance(layers[key.removeprefix("transformer.").partition(".lora_")[0]], torch.nn.Linear)
        assert_close(factor, trained[key] * (6 / 2 if "lora_B" in key else 1))
    assert_same_image(our_image(*open_model(run)), our_image(*open_model(run / "export")))


@each_family
@pytest.mark.slow
def test_whole_weights_export_as_a_stock_pipeline(make, family):
    run = train(make("sft", family, unet={"lora": None}, scheduler={"shift": 2.0}, train={"max_steps": 1}))
    assert_same_image(our_image(*open_model(run)), drawn_by(stock_pipeline(run / "export")))


@pytest.mark.parametrize("family", ["z_image", "qwen_image"])
def test_a_prompt_is_drawn_alike_beside_a_longer_one(make, family):
    config = parse(make("sft", family, sample={"eta": 0}))
    model = load_model(config)
    together = generate(
        model, config.sample, Inputs(["a cat", "a much longer prompt " * 4]), generators_for([0, 1], "test")
    )
    assert_same_image(together[:1], our_image(model, config.sample))


@pytest.mark.parametrize("family", ["klein", "qwen_image"])
def test_pictures_are_encoded_as_the_stock_editing_pipelines_encode_them(make, built, family):
    model, images = load_model(parse(make("sft", family))), torch.rand(1, 3, 16, 24)
    pipeline, pixels = stock_pipeline(built(family)), images * 2 - 1
    if family == "klein":
        stock = pipeline._encode_vae_image(pixels, None)
    else:
        editing = diffusers.QwenImageEditPipeline(**pipeline.components, processor=None)
        stock = editing._encode_vae_image(pixels[:, :, None], None)[:, :, 0]
    assert_close(model.encode(images).mean, stock)


def test_qwen_image_draws_in_one_step(make):
    config = parse(make("sft", "qwen_image", sample={"steps": 1}))
    assert our_image(load_model(config), config.sample).isfinite().all()


@pytest.mark.parametrize(("trainer", "scale"), [("sft", 1.0), ("nft", 3.0), ("ddpo", 3.0)])
def test_flux_trains_on_real_pictures_unguided_and_on_its_own_as_it_drew_them(make, trainer, scale):
    trainer, seen = build(make(trainer, "flux", sample={"guidance_scale": 3})).trainer, set()
    trainer.model.denoiser.network.register_forward_pre_hook(
        lambda _, __, options: seen.update(options["guidance"].tolist()), with_kwargs=True
    )
    trainer.loss(first_batch(trainer))
    assert seen == {scale}


@pytest.mark.parametrize(
    ("trainer", "family", "sections", "message"),
    [
        ("sft", "schnell", {"sample": {"guidance_scale": 3}}, "is distilled"),
        ("sft", "flux", {"sample": {"negative_prompt": "x"}}, "guidance is embedded"),
        ("sft", "z_image", {"train": {"precision": "fp16"}}, "overflows"),
        ("sft", "klein", {"sample": {"size": 18}}, "multiple of 4"),
        ("sft", "z_image", {"trainer": {"train_text_encoder": True}}, "no CLIP text encoder"),
        ("textual_inversion", "flux", {}, "does not apply"),
        ("sft", "sd", {"model": {"offload_text_encoder": False}}, "no large text encoder"),
    ],
)
def test_what_a_family_cannot_do_is_refused(make, trainer, family, sections, message):
    with pytest.raises(InputError, match=message):
        build(make(trainer, family, **sections))


def test_each_prompt_is_encoded_once_until_the_cache_is_full(make, monkeypatch):
    encode, encoded = text.LanguageEncoder._remember, []
    monkeypatch.setattr(text.LanguageEncoder, "_remember", lambda self, x: encoded.extend(x) or encode(self, x))
    run = train(raw := make("ddpo", "z_image"))
    assert sorted(encoded) == ["", "a cat", "a dog", "a picture"]
    monkeypatch.setattr(text, "_CACHE_BYTES", 1)
    assert_same_run(run, train(raw, output_dir="forgetful"))
    assert len(encoded) > 10
