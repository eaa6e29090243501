"""`diffusion-rl teach`, and the keys that it is made of."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file

from diffusion_rl import InputError
from diffusion_rl.cli import main
from diffusion_rl.config.trainers import SubjectConfig
from diffusion_rl.data.subject import with_word, without_word
from diffusion_rl.evaluation import probe
from diffusion_rl.evaluation.subject import SubjectWatch
from diffusion_rl.functional.losses import clean_picture_weights
from diffusion_rl.functional.schedules import DiscreteSchedule, FlowSchedule
from diffusion_rl.io.images import save_png, to_pil
from diffusion_rl.models.weights.delta import trained_weights
from diffusion_rl.runs.folder import RunFolder
from tests.support.helpers import assert_same_run, build, column, first_batch, picture, train, tree
from tests.support.tiny import LARGE_FLOWS

pytestmark = pytest.mark.long

DOG = {"word": "ohwx", "kind": "dog"}
FEW = "--set=trainer.subject.anchor_pictures=6"
SHORT = ["--set=train.max_steps=2", "--set=sample.steps=2", "--set=sample.previews=2", "--set=watch.seeds=2"]


@pytest.fixture
def photos():
    Path("photos/more").mkdir(parents=True)
    for number, name in enumerate(["a.png", "b.jpg", "more/a.png"]):
        picture(number).save(f"photos/{name}")
    Path("photos/b.txt").write_text("A brown dog on a sofa")
    return "photos"


@pytest.mark.parametrize(
    ("caption", "subject", "expected"),
    [
        ("", DOG, "a ohwx dog"),
        ("", {"word": "ohwx", "kind": "a guide dog"}, "a ohwx guide dog"),
        ("A brown Dog, asleep", DOG, "A brown ohwx Dog, asleep"),
        ("a hotdog stand", DOG, "a ohwx dog, a hotdog stand"),
        ("OHWX on a sofa", DOG, "OHWX on a sofa"),
        ("a lake.", {"word": "<z\\1>", "style": True}, "a lake, in <z\\1> style"),
    ],
)
def test_the_word_is_put_in_once_and_can_be_taken_out(caption, subject, expected):
    subject = SubjectConfig(**subject)
    assert with_word(caption, subject) == with_word(expected, subject) == expected
    assert subject.word not in without_word(expected, subject).lower()


@pytest.mark.parametrize(
    "family", ["sd", *(pytest.param(name, marks=pytest.mark.long) for name in ["sdxl", "sd3", *LARGE_FLOWS])]
)
def test_a_folder_and_a_word_are_enough(built, photos, caplog, family):
    before = tree(photos)
    size = ["--set=sample.size=16"]
    assert (
        main(["teach", built(family), photos, "--word", "ohwx", "--kind", "dog", "--output=run", *SHORT, *size, FEW])
        == 0
    )
    assert tree(photos) == before
    written = {file.relative_to("run/captions").as_posix(): file.read_text() for file in Path("run").rglob("*.txt")}
    assert written == {"a.png.txt": "a ohwx dog\n", "more/a.png.txt": "a ohwx dog\n"}
    assert caplog.records[-1].getMessage() == "Prompt: a ohwx dog"
    assert "instance_prompt: a ohwx dog" in Path("run/export/README.md").read_text()
    with safe_open("run/export/pytorch_lora_weights.safetensors", "pt") as file:
        assert file.metadata()["modelspec.trigger_phrase"] == "a ohwx dog"
    assert Image.open("run/samples/pictures.png").width > 3 * 256
    assert [row["prompt"] for row in RunFolder("run").read_looks()[2]["prompts"]][1] == "a dog"
    assert column("run", "anchor")[-1] > 0


def test_an_edited_caption_is_kept_and_trained_on_and_a_run_resumes_exactly(make, photos):
    raw = make("sft", data={"path": photos}, trainer={"subject": DOG | {"anchor_pictures": 6}})
    whole = train(raw, output_dir="whole")
    train(raw, train={"max_steps": 2})
    assert_same_run(train(raw, resume=True), whole)
    Path("run/captions/a.png.txt").write_text("a dog in the snow")
    with pytest.raises(InputError, match="the written captions changed"):
        train(raw, resume=True)
    train(raw, overwrite=True, train={"max_steps": 1})
    captions = set(first_batch(build(raw).trainer).images.inputs.prompts)
    assert captions == {"a ohwx dog in the snow", "A brown ohwx dog on a sofa", "a ohwx dog"}


@pytest.mark.parametrize(
    ("answer", "caption"),
    [
        ("A dog runs. It is fast.", "A ohwx dog runs"),
        ("In this image we can see a dog on grass.", "a ohwx dog on grass"),
    ],
)
def test_a_captioner_writes_the_missing_captions(make, built, photos, monkeypatch, answer, caption):
    monkeypatch.setattr("diffusion_rl.rewards.captioners.LocalModel.__call__", lambda *_: [answer])
    subject = DOG | {"captioner": {"model": built("vlm")}, "anchor_weight": 0}
    prior = {"prompt": "a dog", "path": "class", "images": 2}
    train(make("sft", data={"path": photos}, trainer={"subject": subject, "prior": prior}, train={"max_steps": 1}))
    assert Path("run/captions/a.png.txt").read_text() == caption + "\n"
    assert column("run", "prior_loss")


def test_duplicates_and_far_too_small_pictures_are_named(make, photos, caplog):
    picture(0, (32, 32)).save("photos/copy.png")
    picture(7, (6, 6)).save("photos/small.png")
    build(make("sft", data={"path": photos}, trainer={"subject": DOG | {"anchor_weight": 0}}))
    warnings = [record.getMessage() for record in caplog.records if "duplicate" in record.msg or "small" in record.msg]
    assert [text.split(",")[0] for text in warnings] == [
        "photos/small.png is far too small",
        "photos/copy.png is a duplicate of photos/a.png",
    ]


def test_the_anchor_holds_prompts_without_the_word(make, photos):
    def moved(weight):
        subject = DOG | {"anchor_weight": weight, "as_drawn": True, "anchor_pictures": 6}
        raw = make(
            "sft", data={"path": photos}, trainer={"subject": subject}, train={"max_steps": 8}, sample={"steps": 2}
        )
        return sum(column(train(raw, overwrite=True), "anchor")[-4:])

    assert moved(1e3) < 0.5 * moved(1e-6)
    anchor = build(make("sft", data={"path": photos}, trainer={"subject": DOG}, sample={"steps": 1})).trainer.anchor
    assert {"", "a dog", "A brown dog on a sofa"} < set(anchor.prompts)
    assert len(set(anchor.prompts)) > 60
    assert not any("ohwx" in prompt for prompt in anchor.prompts)


def test_the_weights_of_a_clean_picture_have_their_closed_forms():
    diffusion, flow = DiscreteSchedule(torch.linspace(0.9, 0.1, 5)), FlowSchedule(5)
    alpha, sigma = diffusion.levels(diffusion.training_timesteps())
    torch.testing.assert_close(clean_picture_weights(diffusion), sigma / alpha)
    alpha, sigma = flow.levels(flow.training_timesteps())
    torch.testing.assert_close(clean_picture_weights(flow), alpha * sigma)


@pytest.mark.parametrize(("leaks", "copies"), [(False, False), (True, True)])
def test_the_watch_says_how_far_the_subject_came_and_whether_it_leaked_or_was_copied(
    make, monkeypatch, caplog, leaks, copies
):
    def red(source):
        return 0.3 * torch.rand(3, 16, 16, generator=source) + torch.tensor([0.7, 0, 0]).view(3, 1, 1)

    def drawn(model, settings, inputs, generators):
        has_trained = any(weight.any() for name, weight in trained_weights(model).items() if "lora_B" in name)
        images = [0.3 * torch.rand(3, 16, 16, generator=source) for source in generators]
        for row, prompt in enumerate(inputs.prompts):
            if has_trained and ("ohwx" in prompt or (leaks and prompt == "a dog")):
                images[row] = red(torch.Generator().manual_seed(row % 4) if copies else generators[row])
        return torch.stack(images)

    for seed in range(4):
        save_png(to_pil(red(torch.Generator().manual_seed(seed))[None])[0], Path(f"red/{seed}.png"))
    monkeypatch.setattr(probe, "generate", drawn)
    subject = DOG | {"anchor_weight": 0}
    run = train(make("sft", data={"path": "red"}, trainer={"subject": subject}, watch={"seeds": 4}))
    assert column(run, "watch/subject_closed")[-1] > 0.9
    assert "The model is better at the subject" in caplog.text
    assert ('At step 3 the subject has leaked into "a dog"' in caplog.text) == leaks
    assert ("are mere copies" in (run / "report.html").read_text()) == copies


def test_pictures_with_all_sorts_of_captions_are_not_judged_as_one_subject(make):
    for seed, caption in enumerate(["a dog", "a cat", "a lake", "a bag"]):
        save_png(Image.new("RGB", (16, 16), (255, seed, 0)), Path(f"mixed/{seed}.png"))
        Path(f"mixed/{seed}.txt").write_text(caption)
    run = train(make("sft", data={"path": "mixed"}, watch={"seeds": 8}))
    assert column(run, "watch/copied")
    assert not column(run, "watch/subject_closed")
    assert "subject" not in (run / "export/README.md").read_text()


def test_a_kind_that_always_looked_like_the_subject_has_not_leaked():
    source = torch.Generator().manual_seed(0)
    alike = SimpleNamespace(thumbnails=lambda model: torch.rand(2, 6, 3, 4, 4, generator=source))
    for _ in range(20):
        real = torch.rand(12, 3, 4, 4, generator=source)
        watch = SubjectWatch(None, alike, ["a ohwx dog", "a dog"], real, has_subject=True)
        watch.set_reference()
        assert not watch.look().warnings


def test_steer_goes_on_from_a_taught_run_into_one_file(built, photos, caplog):
    assert main(["teach", built("sd"), photos, "--word", "ohwx", "--style", "--output=taught", *SHORT, FEW]) == 0
    few = ["--set=trainer.first_scores=4", "--set=trainer.samples_per_epoch=4", "--set=trainer.rounds=0"]
    still = ["--set=trainer.strength=1", "--set=train.lr=1e-30", "--set=trainer.sample.steps=2"]
    assert main(["steer", "taught", "--liked", photos, "--output=run", *SHORT, *few, *still]) == 0
    assert json.loads(Path("run/steer.json").read_text())["data"]["prompts"] == ["a picture in ohwx style"]
    assert caplog.records[-1].getMessage() == "Prompt: a picture in ohwx style"
    taught, steered = (load_file(f"{run}/export/pytorch_lora_weights.safetensors") for run in ("taught", "run"))
    torch.testing.assert_close(steered, taught)


def test_what_cannot_be_taught_is_refused_by_name(built, photos, capsys):
    for arguments, words in [
        ([built("sd"), photos], "either --kind"),
        ([built("sd"), "nowhere", "--style"], "nowhere is not a folder"),
        ([built("pixel"), photos, "--style"], "reads no text"),
    ]:
        assert main(["teach", *arguments, "--word", "ohwx"]) == 2
        assert words in capsys.readouterr().err
    assert not Path("runs").exists()
