"""Models that were distilled to a few steps, against their stock pipelines."""

import re
from contextlib import chdir

import numpy as np
import pytest
import torch

from diffusion_rl import InputError
from diffusion_rl.cli import main
from diffusion_rl.config.public import shareable
from diffusion_rl.io.images import to_pil
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.loading import fitted_to_model, load_model
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import Sampler, generate
from diffusion_rl.runs.results import open_result
from tests.support.helpers import build, column, first_batch, open_model, parse, train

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
