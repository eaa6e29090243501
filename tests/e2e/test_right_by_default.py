"""What an unlucky user does by accident gives the right result, or is refused for its real cause."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import diffusion_rl
from diffusion_rl import InputError, RunError, limits, load_config
from diffusion_rl.cli import main
from diffusion_rl.config.data import PromptsConfig, Splits
from diffusion_rl.config.public import FREE_FORM_KEYS
from diffusion_rl.config.schema import json_schema
from diffusion_rl.config.stage import merge
from diffusion_rl.data.examples import split
from diffusion_rl.data.prompts import load_prompts
from diffusion_rl.functional.randomness import generators_for, normal
from diffusion_rl.io.text import decode
from diffusion_rl.models.loading import load_model
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.training import recorder
from tests.support.helpers import (
    assert_same_image,
    assert_same_run,
    build,
    column,
    first_batch,
    our_image,
    parse,
    picture,
    stock_pipeline,
    train,
    tree,
    write_config,
    write_pairs,
    write_pictures,
)

pytestmark = pytest.mark.long

UNET = "unet/diffusion_pytorch_model.safetensors"
PRIOR = {"prompt": "a dog", "path": "class", "images": 2}


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    return capsys.readouterr().err


def staged(first, second):
    own = ("unet", "data", "trainer", "train")
    stages = [{"name": name} | {key: raw[key] for key in own} for name, raw in (("a", first), ("b", second))]
    return {key: value for key, value in first.items() if key not in own} | {"stages": stages}


@pytest.mark.parametrize("steps", [2, 1000])
def test_a_reward_that_never_varies_fails_the_run_by_name(make, monkeypatch, steps):
    monkeypatch.setattr("diffusion_rl.trainers.rewarded._PATIENT_SCORES", 1)
    trainer = {"rewards": [{"type": "tests.plugins:constant"}]}
    raw = make("branch", "pixel", trainer=trainer, watch=False, train={"max_steps": steps, "batch_size": 8})
    with pytest.raises(RunError, match=f"reward constant gave the same score.* in {min(steps, 20)} rollouts"):
        train(raw)
    assert not Path("run/export").exists()


def test_a_reward_that_is_rarely_given_is_trained_on(make):
    calls = iter(range(99))

    def rare(images, prompts):
        return [next(calls) == 30 for _ in images]

    raw = make("branch", "pixel", trainer={"rewards": [rare]}, watch=False, train={"max_steps": 6, "batch_size": 8})
    assert diffusion_rl.train(raw).exists()


def test_a_none_from_a_reward_names_the_prompt(make):
    def cats_only(images, prompts):
        return [1.0 if "cat" in prompt else None for prompt in prompts]

    with pytest.raises(RunError, match=r'cats_only.*None for the prompt "a dog"'):
        diffusion_rl.train(make("ddpo", trainer={"rewards": [cats_only]}))


def test_a_copy_of_a_run_goes_on_by_itself(make, capsys):
    original = tree(train(make("sft", "new")))
    shutil.copytree("run", "copy")
    assert main(["train", "--config", "copy/config.json", "--resume", "--set", "train.max_steps=5"]) == 0
    assert tree("run") == original
    assert len(column("copy", "loss")) == 5
    shutil.copytree("run", "second")
    assert "lies in the run second" in refusal(capsys, "train", "--config", "second/config.json", "--overwrite")


def test_a_stage_is_not_resumed_while_its_run_is_alive(three_stages, capsys):
    with RunFolder(three_stages).locked():
        assert "another run is using" in refusal(
            capsys, "train", "--config", three_stages / "a/config.json", "--resume"
        )


def test_a_report_leaves_the_ledger_alone(make):
    run = train(make("sft", "new"))
    ledger = (run / "written.json").stat().st_mtime_ns
    (run / "report.html").unlink()
    assert main(["report", "run"]) == 0
    assert (run / "written.json").stat().st_mtime_ns == ledger
    train(make("sft", "new"), overwrite=True)


def test_outputs_keep_out_of_runs_data_and_existing_files(three_stages, make, pictures, capsys):
    other = train(make("sft", "new", train={"max_steps": 1}))
    for output in (three_stages, three_stages / "a", other, other / "samples/x"):
        assert "writes its own files there" in refusal(capsys, "export", three_stages, "--output", output)
    assert "inside data.path" in refusal(capsys, "export", three_stages, "--output", Path(pictures, "out"))
    Path("mine.npz").write_text("mine")
    assert "not replaced" in refusal(capsys, "evaluate", "--real", pictures, "--save-stats", "mine.npz")


def test_another_base_model_is_refused_by_every_command(make, editable, capsys):
    base = editable("sd")
    config = write_config(make("sft", model={"pretrained": str(base)}))
    assert main(["train", "--config", config]) == 0
    before = tree("run")
    save_file({name: 1.01 * x for name, x in load_file(base / UNET).items()}, "changed.safetensors")
    shutil.move("changed.safetensors", base / UNET)
    for command in (
        ["train", "--config", config, "--resume", "--set", "train.max_steps=9"],
        ["sample", "run", "--prompt", "a"],
        ["sample", "run/export", "--prompt", "a"],
        ["export", "run", "--output", "out"],
        ["evaluate", "--run", "run", "--metrics", "jpeg_compressibility", "--samples", "2"],
    ):
        assert "the base model's unet changed" in refusal(capsys, *command)
    assert tree("run") == before


def test_the_same_inputs_at_new_paths_resume_and_other_ones_do_not(make, editable):
    raw = make("sft", data={"path": str(write_pictures("here", 5))})
    train(raw, train={"max_steps": 1})
    moved = {"data": {"path": shutil.move("here", "there")}, "model": {"pretrained": str(editable("sd"))}}
    assert_same_run(train(raw, resume=True, **moved), train(raw, output_dir="unbroken", **moved))
    write_pictures("there", 1, first=5)
    with pytest.raises(InputError, match=r"the pictures and the captions changed.*load\.path"):
        train(raw, resume=True, **moved)


def test_a_pictures_split_depends_on_that_picture_alone():
    names, shares = [f"picture {index}" for index in range(1000)], Splits(train=0.8, val=0.1, test=0.1)
    before, after = (split(items, str, shares, 0, "images") for items in (names, ["added", *names]))
    assert before == {part: [name for name in items if name != "added"] for part, items in after.items()}
    assert [len(before[part]) for part in ("val", "test")] == pytest.approx([100, 100], abs=30)
    assert all(split(names[:3], str, shares, 0, "images").values())


def test_a_change_to_a_finished_stage_is_refused_by_name(make):
    first = make("sft", "pixel", data={"path": str(write_pictures("own", 4))}, train={"max_steps": 1})
    second = make("sft", "pixel", train={"max_steps": 1})
    train(staged(first, second))
    with pytest.raises(InputError, match=r"train\.lr was 0\.01, and is now 0\.5, but stage a has finished"):
        train(staged(merge(first, {"train": {"lr": 0.5}}), second), resume=True)
    write_pictures("own", 1, first=4)
    with pytest.raises(InputError, match="step-00000001: the pictures"):
        train(staged(first, second), resume=True)
    shutil.rmtree("own")
    assert len(column(train(staged(first, merge(second, {"train": {"max_steps": 2}})), resume=True) / "b", "loss")) == 2


def test_a_trial_leaves_no_class_images_and_no_cache(make):
    raw = staged(make("sft", data={"cache_dir": "latents"}), make("sft", trainer={"prior": PRIOR}))
    assert main(["train", "--config", write_config(raw), "--trial"]) == 0
    assert set(os.listdir()) <= {"config.json", "cache"}


def test_class_images_are_kept_apart_and_are_of_their_prompt(make, pictures):
    with pytest.raises(InputError, match=r"trainer\.prior\.path is inside data\.path"):
        train(make("sft", trainer={"prior": PRIOR | {"path": f"{pictures}/class"}}))
    build(make("sft", trainer={"prior": PRIOR}))
    with pytest.raises(InputError, match='drawn for "a dog", and not for "a cow"'):
        train(make("sft", trainer={"prior": PRIOR | {"prompt": "a cow"}}))


def test_cached_latents_are_of_the_bytes_that_were_encoded_and_are_checked(make):
    raw = make("sft", data={"path": str(write_pictures("own", 4)), "cache_dir": "latents"})
    clean = train(raw, output_dir="clean", data={"cache_dir": None})
    trainer = build(raw).trainer
    picture(99).save("own/000.png")
    first_batch(trainer)
    write_pictures("own", 4)
    assert_same_run(train(raw), clean)
    for entry in Path("latents").rglob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:-600] + bytes(600))
    assert_same_run(train(raw, overwrite=True), clean)


def test_a_folders_pictures_are_decoded_to_be_listed_only_once(make, monkeypatch):
    raw = make("sft", data={"path": str(write_pictures("own", 4))})
    fingerprints = build(raw).trainer.fingerprints()
    monkeypatch.setattr("diffusion_rl.data.listed.folder.decode_image", None)
    assert build(raw).trainer.fingerprints() == fingerprints


def published(run):
    return b"".join(path.read_bytes() for path in (run / "export").rglob("*") if path.is_file())


def test_text_from_the_data_is_published_only_if_the_config_has_it(make):
    for caption in write_pictures("own", 4).glob("*.txt"):
        caption.write_text("patient 555-013")
    raw = make("sft", data={"path": "own"}, sample={"previews": 2}, train={"max_steps": 1})
    assert b"555-013" not in published(train(raw))
    assert b"a shown one" in published(train(raw, overwrite=True, sample={"preview_prompts": ["a shown one"]}))
    Path("prompts.txt").write_text("patient 555-013")
    rewarded = make("ddpo", data={"prompts": None, "source": "prompts.txt"}, sample={"previews": 2})
    assert b"555-013" not in published(train(rewarded, overwrite=True))


def test_free_form_options_and_addresses_stay_out_of_the_export_and_the_report(make):
    options = {"passwd": "hush1", "keys": ["hush2"], "pin": 9_182_736, "at": "https://host/hush3/score"}
    trainer = {"rewards": [{"type": "tests.plugins:talkative", "options": options}]}
    run = train(make("ddpo", trainer=trainer, data={"prompts": ["see https://host/hush4"]}, watch=False))
    for content in (published(run), (run / "report.html").read_bytes()):
        assert b"hush" not in content
        assert b"9182736" not in content
    assert main(["evaluate", "--run", "run/export", "--metrics", "talkative", "--samples", "2"]) == 0


def test_every_free_form_section_is_known_as_one():
    sections = json_schema()["$defs"].values()
    keys = {name: key for section in sections for name, key in section.get("properties", {}).items()}
    assert {name for name, key in keys.items() if key.get("additionalProperties") is True} == FREE_FORM_KEYS


def test_a_blend_is_drawn_from_wherever_its_base_model_is(three_stages):
    assert main(["export", str(three_stages), "--output", "weak", "--scale", "0.4"]) == 0
    assert str(three_stages.parent).encode() not in Path("weak/diffusion_rl.json").read_bytes()
    assert main(["sample", "weak", "--count", "1"]) == 0


@pytest.mark.parametrize("scale", [0.0, 0.5])
def test_guidance_of_1_or_less_is_none_as_in_diffusers(make, built, scale):
    config = parse(make("sft", sample={"guidance_scale": scale, "steps": 4}))
    noise = normal(generators_for([0], "test"), (4, 8, 8))
    stock = stock_pipeline(built("sd"))(
        "a cat", num_inference_steps=4, guidance_scale=scale, latents=noise, output_type="pt"
    )
    assert_same_image(our_image(load_model(config), config.sample), stock.images)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "a cat, red\na dog\na shop poster, text, bold\na hen", "line 3: cannot tell whether"),
        ("a.csv", "poster, text, bold\na cat, red, small", "line 1: cannot tell whether"),
        ("a.csv", "x" * 200_000, "line 1: too long"),
        ("a.txt", "# a comment\na bag", "line 1: # a comment looks like"),
        ("a.txt", "a hat\na red bag --n blurry --w 32", "line 2: --n, --w looks like"),
        ("a.txt", r"{\rtf1 a bag}", "markup"),
        ("a.yaml", "- a bag", r"a \.yaml file is not a list"),
    ],
    ids=lambda value: value[:12],
)
def test_a_list_that_would_be_misread_is_refused(make, name, text, message):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=message):
        build(make("ddpo", data={"prompts": None, "source": name}))


def test_one_column_of_a_spreadsheet_loses_its_quotes():
    Path("a.csv").write_text('prompt\n"a cat, red"\na dog\n')
    assert load_prompts(PromptsConfig(type="prompts", source="a.csv")) == ["a cat, red", "a dog"]


def test_western_text_is_read_and_other_old_encodings_are_refused():
    for text in ("un café à côté", "größere Füße", "coração", "hääyö", "¿qué? «Été» — “ñu”"):
        assert decode(text.encode("cp1252"), "a.txt") == text
    others = {"кот": "cp1251", "red сумка": "cp1251", "γάτα": "cp1253", "żółty pies": "cp1250", "红色的包": "gbk"}
    for text, encoding in others.items():
        with pytest.raises(InputError, match="save it as UTF-8"):
            decode(text.encode(encoding), "a.txt")


def test_an_empty_cell_leaves_a_picture_its_caption_file(make):
    (write_pictures("own", 2) / "metadata.csv").write_text("file_name,text\n000.png,\n001.png,listed\n")
    assert build(make("sft", data={"path": "own"})).trainer.data.captions == ["cat 0", "listed"]


def test_pairs_are_read_by_their_tables_name_too(make):
    assert (
        build(make("dpo", data={"path": str(write_pairs("own", 3) / "metadata.jsonl")})).trainer.data.epoch_samples == 3
    )


@pytest.mark.parametrize("key", ["trainer.samples_per_epoch=1e9", "unet.lora.rank=1e8", "sample.size=20000"])
def test_a_size_over_its_limit_is_refused_by_its_key(make, capsys, key):
    assert key.partition("=")[0] in refusal(capsys, "train", "--config", write_config(make("ddpo")), "--set", key)


def test_pipes_and_huge_lists_are_refused_unread(make):
    os.mkfifo(write_pictures("own", 2) / "pipe.png")
    with pytest.raises(InputError, match=r"pipe\.png is a pipe"):
        train(make("sft", "new", data={"path": "own"}))
    with open("huge.txt", "wb") as file:
        file.truncate(570 * 10**6)
    with pytest.raises(InputError, match=r"data\.source: huge\.txt is larger"):
        load_prompts(PromptsConfig(type="prompts", source="huge.txt"))


def test_a_config_whose_saved_copy_is_over_the_limit_trains_and_opens(make):
    prompts = [f"{'я' * 9000} {index}" for index in range(95)]
    raw = make("ddpo", data={"prompts": prompts}, watch=False, train={"max_steps": 1})
    Path("large.json").write_text(json.dumps(raw, ensure_ascii=False), encoding="utf-8")
    assert main(["train", "--config", "large.json"]) == 0
    assert Path("run/config.json").stat().st_size > limits.CONFIG_BYTES
    assert load_config("run/config.json").data.prompts == prompts


def test_reports_take_a_small_share_of_the_time_however_slow_they_are(monkeypatch):
    clock, spent = [0.0], 0
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    chore = recorder.Chore()
    for _ in range(2000):
        clock[0] += 1
        if chore.is_due:
            with chore.doing():
                clock[0] += 4
                spent += 4
    assert 0.01 < spent / clock[0] < 0.025
