import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from diffusion_rl import InputError
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.trainers import sft
from tests.support.helpers import assert_same, build, column, first_batch, picture, train, tree, weights, write_pictures

SGD = {"optimizer": "SGD", "lr": 0.1, "max_grad_norm": False}
SPLIT = {"splits": {"train": 0.7, "val": 0.3}}


def first_losses(trainer, step=0):
    return torch.cat([trainer.loss(batch)["loss"] for batch in next(trainer.updates(step)).batches]).detach()


@pytest.mark.parametrize("family", ["new", "new_flow", "cascade"])
def test_the_validation_loss_falls(make, family):
    run = train(make("sft", family, data=SPLIT, train={"max_steps": 15, "lr": 3e-3}))
    assert column(run, "validation/loss")[-1] < 0.9 * column(run, "validation/loss")[0]


@pytest.mark.parametrize("kind", ["sft", "textual_inversion"])
def test_a_short_last_micro_batch_is_weighted_by_its_count(make, kind):
    raw = make(kind, trainer={"offset_noise": 0.1, "input_perturbation": 0.1}, train=SGD)
    assert_same(weights(train(raw, output_dir="three", train={"micro_batch_size": 3})), weights(train(raw)), 1e-6)


def test_validation_repeats_exactly_and_has_no_augmentation(make):
    raw = make("sft", data=SPLIT, train={"lr": 1e-30, "max_steps": 1})
    augmented = {"data": {"preprocessing": [{"type": "RandomVerticalFlip", "p": 1}]}, "trainer": {"caption_dropout": 1}}
    losses = [column(run, "validation/loss") for run in (train(raw), train(raw, output_dir="b", **augmented))]
    assert len({*losses[0], *losses[1]}) == 1
    assert column("run", "loss") != column("b", "loss")


def test_noise_options_reach_the_input_and_the_target(make, monkeypatch):
    def noises(**options):
        def record(schedule, output, sample, *rest):
            alpha, sigma = schedule.coefficients(sample.t, sample.x)
            seen.extend([sample.noise, (sample.x - alpha * sample.x0) / sigma])
            return output.mean((1, 2, 3))

        seen = []
        monkeypatch.setattr(sft, "denoising_loss", record)
        first_losses(build(make("sft", "pixel", trainer=options)).trainer)
        return seen

    plain, _ = noises()
    target, mixed = noises(input_perturbation=0.1)
    assert torch.equal(target, plain)
    assert (mixed - target).std() == pytest.approx(0.1, rel=0.1)
    target, mixed = noises(offset_noise=0.1)
    assert_close(mixed, target, atol=1e-4, rtol=0)
    assert (target - plain).std((2, 3)).max() < 1e-6 < (target - plain).abs().min()


def test_min_snr_is_on_by_default(make):
    default, five, off = (
        first_losses(build(make("sft", "pixel", trainer=options, train={"batch_size": 64})).trainer)
        for options in ({}, {"min_snr_gamma": 5}, {"min_snr_gamma": False})
    )
    assert torch.equal(default, five)
    assert (five <= off).all()
    assert (five < off).any()


def test_loss_aware_sampling_is_importance_weighted(make):
    aware = build(make("sft", "pixel", trainer={"timestep_sampling": "loss_aware"})).trainer
    plain = build(make("sft", "pixel")).trainer
    aware.load_state_dict({"data": {}, "loss_history": torch.ones(1000, 10) * (torch.arange(1000) == 700)[:, None]})
    batch = first_batch(aware)
    assert batch.timestep_indices.tolist() == [700] * 4
    probability = 0.999 + 0.001 / 1000
    assert_close(aware.loss(batch)["loss"] * 1000 * probability, plain.loss(batch)["loss"])


def test_class_images_are_drawn_once_and_trained_on_with_their_prompt(make):
    picture(0).save(write_pictures("class", 0) / "mine.png")

    def losses(**changes):
        prior = {"prompt": "a dog", "path": "class", "images": 3} | changes
        trainer = build(make("sft", trainer={"prior": prior})).trainer
        return trainer.loss(first_batch(trainer))

    once = losses()
    written = {path: path.stat().st_mtime_ns for path in Path("class").iterdir()}
    assert_close(losses(weight=3)["loss"] - once["loss"], 2 * once["prior_loss"])
    assert len(written) == 3
    assert written == {path: path.stat().st_mtime_ns for path in Path("class").iterdir()}
    own = str(write_pictures("other", 3, first=5))
    dogs, birds = losses(path=own), losses(path=own, prompt="a bird")
    for one, other in ((once, dogs), (dogs, birds)):
        assert not torch.allclose(other["prior_loss"], one["prior_loss"])
        assert_close(other["loss"] - other["prior_loss"], one["loss"] - one["prior_loss"])
    with pytest.raises(InputError, match='for "a dog", and not for "a bird"'):
        losses(prompt="a bird")


def test_the_latent_cache_is_keyed_on_content_and_settings(make):
    raw = make("sft", data={"path": str(write_pictures("own", 4)), "cache_dir": "latents"})

    def losses_and_encodings(raw):
        trainer, calls = build(raw).trainer, []
        trainer.model.codec.network.encoder.register_forward_hook(lambda *_: calls.append(1))
        return first_losses(trainer).tolist(), len(calls)

    cold, encodings = losses_and_encodings(raw)
    assert encodings == 4
    assert losses_and_encodings(raw) == (cold, 0)
    picture(99).save("own/000.png")
    edited, encodings = losses_and_encodings(raw)
    assert encodings == 1
    assert edited != cold
    raw["data"]["preprocessing"] = [{"type": "CenterCrop", "size": 8}]
    assert losses_and_encodings(raw)[1] == 4


def test_a_dropped_embedding_reaches_the_output_by_no_route(make):
    def losses(dropout, embedding):
        trainer = build(make("sft", "cascade", trainer={"caption_dropout": dropout})).trainer
        trainer.model.with_embeddings = lambda x: Inputs(x.prompts, embedding.expand(len(x), -1), x.images)
        return first_losses(trainer)

    a, b = torch.eye(8)[:2]
    assert torch.equal(losses(1, a), losses(1, b))
    assert not torch.equal(losses(0, a), losses(0, b))


def test_the_mask_chooses_which_unets_train(make):
    run = train(make("sft", "cascade", unet={"train_mask": [False, True]}))
    assert {name.partition(".")[0] for name in weights(run)} == {"unet_1"}
    assert (run / "export/unet_0").is_dir()


def test_scale_v_loss_needs_a_v_model(make):
    with pytest.raises(InputError, match="needs a v-prediction model"):
        train(make("sft", trainer={"scale_v_loss": True}))


def test_class_images_that_are_missing_on_a_resume_are_drawn_by_the_starting_model(make):
    raw = make("sft", trainer={"prior": {"prompt": "a dog", "path": "class", "images": 2}}, train={"lr": 0.1})
    train(raw)
    drawn = tree("class")
    shutil.rmtree("class")
    train(raw, resume=True, train={"max_steps": 4})
    assert tree("class") == drawn
