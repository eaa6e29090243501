"""Which sampler settings rollouts, evaluation, previews and `sample` use."""

from pathlib import Path

import pytest
import torch
from diffusers import DPMSolverMultistepScheduler
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl import InputError, Inputs
from diffusion_rl.cli import main
from diffusion_rl.config.stage import as_json
from diffusion_rl.functional.randomness import generators_for, normal
from diffusion_rl.io.images import Size
from diffusion_rl.models.loading import load_model
from diffusion_rl.models.sampler import Sampler, generate, guide
from tests import plugins
from tests.support.helpers import (
    assert_same_image,
    build,
    card_pipeline,
    column,
    our_image,
    parse,
    stock_image,
    stock_pipeline,
    train,
)


def test_evaluation_and_sample_show_what_a_stock_pipeline_draws(make, built):
    trainer = {"rewards": [{"type": "tests.plugins:recorded"}], "sample": {"steps": 2, "guidance_scale": 1}}
    raw = make("ddpo", trainer=trainer, data={"prompts": ["a cat"]}, sample={"eta": 1.0, "steps": 4}, watch=False)
    run = train(raw, evaluate={"samples": 2, "metrics": []}, train={"max_steps": 1, "lr": 1e-30})
    pipeline = stock_pipeline(built("sd"))
    assert_same_image(
        plugins.seen[-1][0][:1], stock_image(pipeline, latents=normal(generators_for([0], 0, "evaluate"), (4, 8, 8)))
    )

    assert main(["sample", str(run), "--count", "1"]) == 0
    drawn = pil_to_tensor(Image.open("samples/0001-000.png"))[None] / 255
    stock = stock_image(pipeline, latents=normal(generators_for([0], 0, "preview"), (4, 8, 8)))
    assert (drawn - stock).abs().max() < 1 / 255


def test_rollouts_and_evaluation_have_their_own_steps_and_guidance(make):
    raw = make("ddpo", trainer={"sample": {"steps": 2, "guidance_scale": 1}})
    trainer, rows = build(raw).trainer, []
    trainer.model.denoiser.network.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    next(trainer.updates(0))
    assert rows == [8, 8]

    evaluated = {"samples": 2, "metrics": []}
    raw["train"]["export_best"] = False  # a random model's reward may fall
    usual, same, other = (
        column(train(raw, output_dir=f"run-{index}", evaluate=evaluated | {"sample": changes}), "eval/reward")[0]
        for index, changes in enumerate([{}, {"eta": 0, "guidance_scale": 5}, {"eta": 1}])
    )
    assert usual == same != other


@pytest.mark.parametrize(
    ("kind", "sample", "trained", "shown"),
    [
        ("ddpo", {}, 1, 0),
        ("ddpo", {"eta": 0.7}, 0.7, 0),
        ("reward_backprop", {}, 0, 0),
        ("sft", {}, 1, 0),
        ("sft", {"eta": 1}, 1, 1),
    ],
)
def test_eta_survives_saving(make, kind, sample, trained, shown):
    config = parse(make(kind, sample=sample))
    for version in (config, parse(as_json(config))):
        assert (version.training_sample.eta, version.evaluation_sample.eta) == (trained, shown)


def test_a_setting_that_every_sampler_replaces_is_refused(make):
    with pytest.raises(InputError, match=r"sample\.steps: has no effect"):
        parse(make("ddpo", trainer={"sample": {"steps": 2}}, evaluate={"sample": {"steps": 5}}))


def test_the_evaluations_sampler_cannot_change_on_resume(make):
    train(raw := make("ddpo", "pixel", evaluate={"samples": 2, "metrics": []}))
    with pytest.raises(InputError, match=r"evaluate\.sample\.eta was 0.0, and is now 1"):
        train(raw, resume=True, evaluate={"sample": {"eta": 1}})
    assert Path("run/export").exists()


@pytest.mark.parametrize("family", ["sd", "sdxl", "sd3"])
def test_the_size_travels_with_the_batch(make, built, family):
    model = build(raw := make("sft", family, sample={"steps": 4})).model
    ours = generate(
        model, parse(raw).evaluation_sample, Inputs(["a cat"], size=Size(8, 24)), generators_for([0], "test")
    )
    latents = normal(generators_for([0], "test"), (4, 4, 12))
    assert_same_image(ours, stock_image(stock_pipeline(built(family)), height=8, width=24, latents=latents))
    assert ours.shape == torch.Size([1, 3, 8, 24])
    assert model.latent_shape == (4, 8, 8)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
@pytest.mark.parametrize("steps", [1, 2, 7, 20])
def test_dpm_solver_draws_what_the_stock_scheduler_draws(make, built, prediction, steps):
    raw = make("sft", sample={"sampler": "dpm++2m", "steps": steps}, scheduler={"prediction_type": prediction})
    pipeline = stock_pipeline(built("sd"))
    pipeline.scheduler = DPMSolverMultistepScheduler.from_config(
        pipeline.scheduler.config, timestep_spacing="trailing", prediction_type=prediction
    )
    assert_same_image(our_image(load_model(parse(raw)), parse(raw).sample), stock_image(pipeline, steps=steps))


def test_on_a_flow_dpm_solver_draws_what_the_stock_scheduler_draws(make):
    config = parse(make("sft", "sd3", sample={"sampler": "dpm++2m", "steps": 6}))
    model = load_model(config)
    predict = guide(model, config.sample, Inputs(["a cat"]))
    stock = DPMSolverMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=model.schedule.shift
    )
    stock.set_timesteps(6)
    x = noise = normal(generators_for([0], "test"), model.latent_shape)
    for t, sigma in zip(stock.timesteps, stock.sigmas, strict=False):
        x = stock.step(predict(x, 1000 * sigma[None]), t, x).prev_sample
    torch.testing.assert_close(Sampler(model.schedule, config.sample).draw(predict, noise, []), x, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["sd", "pixel"])
def test_the_cards_code_uses_dpm_solver_too(make, built, family):
    run = train(make("sft", family, sample={"sampler": "dpm++2m"}, train={"max_steps": 1}))
    scheduler = card_pipeline(run / "export", built(family)).scheduler
    assert (type(scheduler), scheduler.config.timestep_spacing) == (DPMSolverMultistepScheduler, "trailing")
