"""Models that were distilled to a few steps, against their stock pipelines."""

import json
import re
from contextlib import chdir, nullcontext
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from diffusion_rl import InputError
from diffusion_rl.cli import main
from diffusion_rl.config.public import shareable
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.io.images import to_pil
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import fitted_to_model, load_model
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import Sampler, generate
from diffusion_rl.runs.results import open_result
from tests.support.helpers import assert_same_image, build, column, first_batch, open_model, parse, train

pytestmark = pytest.mark.long

OWN_STEPS = {"steps": None}


@pytest.mark.parametrize(
    ("family", "model", "sampler"),
    [
        ("lcm", {}, "LCMScheduler"),
        ("guided_lcm", {}, "LCMScheduler"),
        ("tcd", {}, "TCDScheduler"),
        ("turbo", {}, "EulerAncestralDiscreteScheduler"),
        ("sdxl", {"few_steps": 4}, "EulerDiscreteScheduler"),
    ],
)
def test_the_cards_stock_pipeline_draws_our_picture_with_the_models_own_sampler(make, built, family, model, sampler):
    run = train(make("branch", family, model=model, sample=OWN_STEPS, watch=False, train={"max_steps": 1}))
    (code,) = re.findall(r"```python\n(.*?)```", (run / "export/README.md").read_text(), re.DOTALL)
    assert f"diffusers.{sampler}" in code
    assert f"num_inference_steps=4, guidance_scale={8.0 if family == 'guided_lcm' else 1.0}" in code
    code = code.replace(repr(shareable(built(family))), repr(built(family)))
    with chdir(run / "export"):
        exec(code.replace("image = pipeline(", "torch.manual_seed(0); image = pipeline("), names := {})
    trained, _ = open_model(run)
    settings = open_result(run).config.evaluation_sample
    (ours,) = to_pil(generate(trained, settings, Inputs(["a cat"]), [torch.Generator().manual_seed(0)]))
    assert np.abs(np.asarray(names["image"], int) - np.asarray(ours, int)).max() <= 1


@pytest.mark.parametrize(
    ("family", "steps"),
    [("schnell", 4), ("distilled_klein", 4), ("z_image_turbo", 8), ("z_image", None), ("flux", None), ("sdxl", None)],
)
def test_the_checkpoint_says_whether_it_takes_few_steps(make, family, steps):
    stage = fitted_to_model(parse(make("critic", family, sample=OWN_STEPS)))
    model = load_model(stage)
    assert (model.few_steps, stage.sample.steps) == (steps, steps or 20)
    assert (model.family.guidance.scale(stage.sample) == 1) == bool(steps)


@pytest.mark.parametrize("kind", ["ddpo", "branch", "reward_backprop", "critic"])
def test_a_reward_trains_it_only_at_states_that_its_sampler_has_reached(make, monkeypatch, kind):
    trainer = build(make(kind, "lcm", sample={"steps": 4}, trainer={"anchor_weight": 0})).trainer
    reached, trained, step, forward = [], [], Sampler.step, DiffusionModel.forward
    monkeypatch.setattr(Sampler, "step", lambda self, predict, x, *at: reached.extend(x) or step(self, predict, x, *at))
    monkeypatch.setattr(
        Sampler, "follow", lambda *given, follow=Sampler.follow: reached.extend(x := follow(*given)) or x
    )
    batch = first_batch(trainer)
    known = torch.stack(reached)
    monkeypatch.setattr(DiffusionModel, "forward", lambda self, x, *rest: trained.extend(x) or forward(self, x, *rest))
    trainer.loss(batch)
    assert trained
    assert all((known == x).flatten(1).all(1).any() for x in trained)


def test_what_would_blur_it_is_refused_or_said(make, caplog):
    with pytest.raises(InputError, match=r"distilled to 4 steps.*use branch or critic"):
        train(make("nft", "lcm"))
    with pytest.raises(InputError, match=r"leave out trainer\.sample\.steps"):
        train(make("branch", "lcm", trainer={"sample": {"steps": 2}}))
    train(make("sft", "lcm", train={"max_steps": 1}))
    assert "Train on the model that it was distilled from" in caplog.text


def test_it_resumes_from_its_saved_config(make):
    raw = make("critic", "lcm", sample=OWN_STEPS, watch=False)
    train(raw, train={"max_steps": 1})
    assert main(["resume", "run", "--set", "train.max_steps=3"]) == 0
    assert len(column("run", "loss")) == 3


def named_lora(make, family, name, **metadata):
    """Somebody's LoRA file for the tiny model."""
    export = train(make("sft", family, output_dir="made", train={"max_steps": 1, "lr": 0.1}), overwrite=True) / "export"
    Path(name).parent.mkdir(exist_ok=True)
    save_file(load_file(export / "pytorch_lora_weights.safetensors"), name, metadata)
    return name


def like_real_sdxl(editable):
    folder = editable("sdxl")
    path = folder / "scheduler/scheduler_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"set_alpha_to_one": False}))
    return str(folder)


def assert_draws(run, pipeline, **options):
    """Our picture, that of the card's code and that of `pipeline` are one."""
    config = open_result(run).config
    ours = generate(open_model(run)[0], config.evaluation_sample, Inputs(["a cat"]), generators_for([0], "test"))
    theirs = pipeline(prompt="a cat", generator=generators_for([0], "test")[0], output_type="pt", **options).images
    assert_same_image(ours, theirs)
    (code,) = re.findall(r"```python\n(.*?)\nimage.save", (run / "export/README.md").read_text(), re.DOTALL)
    code = code.replace('export = "."', f"export = {str(run / 'export')!r}")
    code = code.replace(repr(shareable(config.model.pretrained)), repr(config.model.pretrained))
    code = code.replace("'a photo'", "'a cat'").replace(
        ").images[0]", ", generator=generator, output_type='pt').images"
    )
    exec(code, names := {"generator": generators_for([0], "test")[0]})
    assert_same_image(ours, names["image"])


UNCHANGED = {"max_steps": 1, "lr": 1e-30}
TRAILING = {"timestep_spacing": "trailing"}


@pytest.mark.parametrize(
    ("name", "scheduler", "changes", "options"),
    [
        ("sdxl_lightning_4step_lora", "EulerDiscreteScheduler", TRAILING, {"num_inference_steps": 4}),
        ("dmd2_sdxl_4step_lora_fp16", "LCMScheduler", {}, {"timesteps": [999, 749, 499, 249]}),
        ("dmd2_sdxl_1step_lora", "LCMScheduler", {}, {"timesteps": [399]}),
        ("Hyper-SDXL-2steps-lora", "DDIMScheduler", TRAILING | {"set_alpha_to_one": True}, {"num_inference_steps": 2}),
        ("lcm-lora-sdxl/pytorch_lora_weights", "LCMScheduler", {}, {"num_inference_steps": 4}),
    ],
)
def test_a_published_lora_is_drawn_with_its_makers_settings(make, editable, caplog, name, scheduler, changes, options):
    base, lora = like_real_sdxl(editable), named_lora(make, "sdxl", f"{name}.safetensors")
    raw = make("sft", "sdxl", model={"pretrained": base, "loras": [lora]}, sample=OWN_STEPS, train=UNCHANGED)
    run = train(raw)
    assert "is taken for a model that was distilled" in caplog.text
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base)
    pipeline.load_lora_weights(lora)
    unclipped = {"clip_sample": False} if scheduler == "DDIMScheduler" else {}
    pipeline.scheduler = getattr(diffusers, scheduler).from_config(pipeline.scheduler.config, **changes, **unclipped)
    assert_draws(run, pipeline, guidance_scale=0, **options)
    train(raw, resume=True, train={"max_steps": 2})


def test_qwen_lightning_has_its_makers_timesteps_and_any_flow_takes_explicit_ones(make, built):
    lora = named_lora(make, "qwen_image", "Qwen-Image-Lightning-4steps-V1.0.safetensors")
    stage = fitted_to_model(parse(make("sft", "qwen_image", model={"loras": [lora]}, sample=OWN_STEPS)))
    assert Sampler(load_model(stage).schedule, stage.sample).timesteps.tolist() == pytest.approx(
        [1000, 900, 750, 500, 0]
    )
    run = train(make("sft", "flux", sample=OWN_STEPS | {"timesteps": [1000, 800, 300]}, train=UNCHANGED))
    pipeline = diffusers.DiffusionPipeline.from_pretrained(built("flux"))
    pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    assert_draws(run, pipeline, sigmas=[1, 0.8, 0.3], height=16, width=16)


def test_sdxl_ends_clean_as_its_own_sampler_does(make, editable):
    base = like_real_sdxl(editable)
    run = train(make("sft", "sdxl", model={"pretrained": base}, sample={"steps": 4}, train=UNCHANGED))
    assert_draws(run, diffusers.DiffusionPipeline.from_pretrained(base), num_inference_steps=4)
    noisy = load_model(parse(make("sft", "sdxl", model={"pretrained": base, "ends_clean": False})))
    assert noisy.schedule.sampling_timesteps(4)[-1] == 0


@pytest.mark.parametrize(
    ("name", "metadata", "is_suspect"),
    [
        ("RealVisXL_V4.0_Lightning", {}, True),
        ("dreamshaperXL_v21TurboDPMSDE", {}, True),
        ("Hyper-SDXL-8steps-CFG-lora", {}, True),
        ("download", {"modelspec.title": "my LCM mix"}, True),
        ("hyperrealistic-2000steps", {}, False),
        ("HyperRealism", {}, False),
    ],
)
def test_a_mere_suspicion_stops_and_names_the_key(make, name, metadata, is_suspect):
    save_file({"x": torch.ones(1)}, f"{name}.safetensors", metadata)
    raw = make("sft", model={"loras": [f"{name}.safetensors"]})
    if is_suspect:
        with pytest.raises(InputError, match=r"may have been distilled.*model\.few_steps=false"):
            fitted_to_model(parse(raw))
        raw["model"]["few_steps"] = False
    assert fitted_to_model(parse(raw)).model.few_steps is False


@pytest.mark.parametrize(("prediction", "is_suspect"), [("epsilon", True), ("v_prediction", False)])
def test_trailing_euler_steps_alone_are_only_a_suspicion(make, editable, prediction, is_suspect):
    folder = editable("sd")
    diffusers.EulerDiscreteScheduler(prediction_type=prediction, **TRAILING).save_pretrained(folder / "scheduler")
    with pytest.raises(InputError, match="trailing Euler") if is_suspect else nullcontext():
        assert load_model(parse(make("sft", model={"pretrained": str(folder)}))).few_steps is None


def test_a_scheduler_key_changes_neither_the_sampler_nor_what_an_export_is_taken_for(make):
    model = load_model(parse(make("sft", "lcm", scheduler={"beta_end": 0.013})))
    assert model.scheduler_config["_class_name"] == "LCMScheduler"
    run = train(make("sft", "flux", unet={"lora": None}, scheduler={"shift": 2}, train=UNCHANGED))
    assert load_model(parse(make("sft", "flux", model={"pretrained": str(run / "export")}))).few_steps is None


def test_sample_gives_a_run_the_sampler_of_a_lora_that_is_put_under_it(make, caplog):
    lora = named_lora(make, "sd", "lcm-lora-sdv1-5.safetensors")
    assert main(["sample", "made", "--prompt", "a cat", "--count", "1", "--set", f'model.loras=["{lora}"]']) == 0
    assert "it draws in 4 steps of lcm, at guidance 1" in caplog.text
    assert main(["sample", "made", "--prompt", "a cat", "--count", "1", "--set", "sample.timesteps=[900,400]"]) == 0
    assert "drawing 1 pictures in 2 steps" in caplog.text
    assert main(["sample", "made", "--prompt", "a cat", "--set", "sample.timesteps=[1000]"]) == 2
