"""A run replaces and deletes only what a run wrote."""

import json
import os
import random
import shutil
import stat
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest

from diffusion_rl import InputError
from diffusion_rl.cli import main
from diffusion_rl.config.stage import merge
from tests.support.helpers import ROOT, column, picture, saved, train, tree, write_config, write_pictures, write_shards

pytestmark = pytest.mark.long


@pytest.fixture
def quick(make):
    busy = {"max_steps": 2, "save_every_steps": 1, "keep_checkpoints": 1, "export_every_steps": 1}
    return make("sft", train=busy, sample={"steps": 1, "previews": 1})


def plant(path, content=b"mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def assert_refused_untouched(raw, flags, message, capsys):
    config = write_config(raw, "../config.json")
    before = tree()
    assert main(["train", "--config", config, *flags]) == 2
    assert message in capsys.readouterr().err
    assert tree() == before


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--resume"]], ids=str)
def test_a_folder_that_is_no_run_is_left_alone(quick, capsys, flags):
    write_pictures("run/samples", 2), write_pictures("run/checkpoints", 2)
    assert_refused_untouched(merge(quick, {"data": {"path": "run/samples"}}), flags, "data.path is inside", capsys)
    assert_refused_untouched(quick, flags, "run/checkpoints/000.png was not written by a run", capsys)
    shutil.rmtree("run")
    plant("run/export/model.bin")
    write_config(quick, "run/config.json")
    assert_refused_untouched(quick, flags, "run/config.json was not written by a run", capsys)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"pretrained": "run/export"}}, "model.pretrained is inside"),
        ({"model": {"embeddings": ["run/export/x.safetensors"]}}, "model.embeddings is inside"),
        ({"data": {"path": "link"}}, "data.path is inside"),
        ({"data": {"path": "."}}, "output_dir is inside data.path"),
        ({"data": {"cache_dir": "run/checkpoints/latents"}}, "data.cache_dir is inside"),
        ({"data": {"cache_dir": "run/mine.txt"}}, "must be a folder"),
        ({"data": {"type": "webdataset", "urls": "run/{samples,x}/*.tar"}}, "data.urls is inside"),
        ({"trainer": {"prior": {"prompt": "a", "path": "run/samples"}}}, "trainer.prior.path is inside"),
        ({"evaluate": {"features": "run/snapshots/judge"}}, "evaluate.features is inside"),
        ({"load": {"path": "run/export"}}, "load.path is inside"),
        ({"load": {"path": "run"}}, "load.path is inside"),
    ],
)
def test_no_input_may_lie_where_the_run_writes(quick, capsys, finished, sections, message):
    shutil.copytree(finished, "run")
    plant("run/mine.txt")
    plant("run/export/x.safetensors")
    os.symlink("run/samples", "link")
    assert_refused_untouched(merge(quick, sections), ["--overwrite"], message, capsys)


@pytest.fixture(scope="module")
def _finished_once():
    return {}


@pytest.fixture
def finished(quick, _finished_once, tmp_path_factory):
    """A finished run of `quick`, to copy."""
    if not _finished_once:
        _finished_once["run"] = train(quick, output_dir=str(tmp_path_factory.mktemp("finished")))
    return _finished_once["run"]


def test_a_run_that_cannot_start_leaves_no_folder(quick, capsys):
    assert_refused_untouched(merge(quick, {"output_dir": "a/b", "data": {"path": "no"}}), [], "does not exist", capsys)


def test_a_finished_run_without_checkpoints_is_not_trained_again(quick, finished, capsys):
    shutil.copytree(finished, "run")
    shutil.rmtree("run/checkpoints")
    assert_refused_untouched(quick, ["--resume"], "has an export but no checkpoint", capsys)


def test_resuming_with_nothing_to_train_keeps_the_exports_readme(quick, finished):
    shutil.copytree(finished, "run")
    plant("run/export/README.md")
    before = tree("run/export")
    train(quick, resume=True)
    assert Path("run/export/README.edited.md").read_bytes() == b"mine"
    after = tree("run/export")
    # ComfyUI's file takes the name of the run's folder, and this run is a copy.
    assert [path.name[:4] for path in after if path.parent.name == "comfyui"] == ["run-"]
    kept = {path for path in before if path.parent.name != "comfyui"}
    assert {path for path in after if path.parent.name != "comfyui"} == {*kept, Path("run/export/README.edited.md")}


def test_an_exported_file_that_was_replaced_is_the_users(quick, finished, capsys):
    shutil.copytree(finished, "run")
    plant("run/export/pytorch_lora_weights.safetensors")
    for flag in ("--resume", "--overwrite"):
        assert_refused_untouched(quick, [flag], "or was changed since", capsys)


def test_nothing_is_written_through_a_link_in_an_export(make, capsys):
    train(raw := make("sft", "new"))
    shutil.move("run/export/unet", "elsewhere")
    os.symlink("../../elsewhere", "run/export/unet")
    assert_refused_untouched(merge(raw, {"train": {"max_steps": 4}}), ["--resume"], "run/export/unet was not", capsys)


def test_overwriting_clears_a_stage_that_was_left_out(make):
    raw = make("sft", "new", train={"max_steps": 1})
    train(raw, stages=[{"name": "a"}, {"name": "b"}])
    train(raw, resume=True, stages=[{"name": "a"}])
    train(raw, overwrite=True, stages=[{"name": "a"}])
    assert not Path("run/b").exists()


def test_a_run_with_no_previews_may_lie_inside_its_data(make):
    assert column(train(make("sft", "new", data={"path": str(write_pictures("own", 2))}), output_dir="own/run"), "loss")


def test_a_released_run_is_resumed_and_overwritten_around_other_files():
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "run")
    raw = json.loads(Path("run/config.json").read_text())
    mine = ["run/checkpoints/mine.safetensors", "run/checkpoints/step-00000003/why.txt", "run/samples/best.png"]
    for path in mine:
        plant(path)
    shutil.copytree("run", "copy")
    train(raw, resume=True, train={"max_steps": 5, "keep_checkpoints": 1, "save_every_steps": 1})
    assert os.listdir("run/checkpoints/step-00000003") == ["why.txt"]
    assert len(column("run", "loss")) == 5
    train(raw, output_dir="copy", overwrite=True, train={"max_steps": 1})
    assert len(column("copy", "loss")) == 1
    assert not Path("copy/checkpoints/step-00000003/checkpoint.json").exists()
    assert all(Path(path.replace("run", run, 1)).read_bytes() == b"mine" for path in mine for run in ("run", "copy"))


def test_checkpoints_that_were_copied_by_hand_resume(quick, finished):
    shutil.copytree(finished / "checkpoints", "run/checkpoints")
    assert len(column(train(quick, resume=True, train={"max_steps": 3}), "loss")) == 1


FOLDERS = ["", "..", "a", "b/export", "checkpoints", "checkpoints/step-00000002", "checkpoints/step-00000003"]
FOLDERS += ["export", "export/unet", "samples", "snapshots", "snapshots/step-00000002", "mine"]
NAMES = ["notes.txt", "README.md", "best.png", ".hidden"] * 6
NAMES += ["config.json", "report.html", "weights.safetensors", "step-00000003.png", "pytorch_lora_weights.safetensors"]
LOADS = [None, {"path": "other"}, {"path": "other", "resume": True}, {"resume": True}, {"path": "run/export"}]


def random_layout(quick, finished, chance):
    """Lay out a run or none, with inputs and other files in and around it. Returns a config, and those files."""
    shutil.rmtree("run", ignore_errors=True)
    start = chance.choice(["no run", "run", "run", "released run"])
    if start != "no run":
        shutil.copytree(finished, "run")
    if start == "released run":
        os.remove("run/written.json")

    raw = merge(quick, {"train": {"max_steps": 3}, "stages": [{"name": "a"}] if chance.random() < 0.2 else None})
    place = Path("run", chance.choice(["mine", "mine", "a/mine", "../mine", "../mine", "samples", "export"]))
    inputs = write_pictures(os.path.normpath(place / "inputs"), 2)
    raw = merge(raw, {"data": {chance.choice(["path", "cache_dir", "cache_dir"]): str(inputs)}})
    foreign = {path: content for path, content in (tree(inputs) | tree("other")).items() if content}
    for _ in range(4):
        path = Path(os.path.normpath(Path("run", chance.choice(FOLDERS), chance.choice(NAMES))))
        if not path.exists():
            foreign[path] = chance.randbytes(8)
            plant(path, foreign[path])
    return raw, foreign


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_foreign_files_survive_every_mix_of_flags(quick, finished, seed):
    chance, trained = random.Random(seed), set()
    shutil.copytree(finished, "other")
    for resume, overwrite, load in product([False, True], [False, True], LOADS):
        mix = (resume, overwrite, str(load))
        for _ in range(6):  # most layouts are refused, which is quick
            raw, foreign = random_layout(quick, finished, chance)
            with suppress(InputError):
                train(raw, resume=resume, overwrite=overwrite, load=load)
                trained.add(mix)
            assert {path: path.is_file() and path.read_bytes() for path in foreign} == foreign
            if mix in trained:
                break
    assert {mix[:2] for mix in trained} >= {(True, False), (False, True)}
    assert len(trained) >= 6


def test_a_linked_checkpoints_folder_stays_a_link(quick):
    Path("scratch").mkdir(), Path("run").mkdir()
    os.symlink("../scratch", "run/checkpoints")
    train(quick)
    train(quick, overwrite=True, train={"max_steps": 1})
    assert Path("run/checkpoints").is_symlink()
    assert sorted(os.listdir("scratch")) == [
        "start.safetensors",
        "step-00000001",
    ]


def test_the_report_command_does_not_write_in_a_folder_that_is_no_run(capsys):
    plant("site/config.json", b"{}"), plant("site/report.html")
    assert main(["report", "site"]) == 2
    assert Path("site/report.html").read_bytes() == b"mine"


def test_exports_are_as_readable_as_any_other_file(make):
    mask = os.umask(0o027)
    try:
        run = train(make("sft", "pixel", train={"max_steps": 1}))
    finally:
        os.umask(mask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.rglob("*.safetensors")} == {0o640}


def test_a_tilde_is_the_home_folder(quick, monkeypatch):
    monkeypatch.setenv("HOME", str(home := Path("home").resolve()))
    write_pictures(home / "pictures", 2)
    train(quick, output_dir="~/run", data={"path": "~/pictures"})
    assert main(["sample", "~/run/export", "--prompt", "a", "--count", "1", "--output", "~/out"]) == 0
    assert (home / "out/0001-000.png").exists()
    assert not Path("~").exists()


def test_a_samples_grid_is_not_one_of_its_images(finished, built, capsys):
    assert main(["sample", str(finished), "--prompt", "a cat", "--count", "4"]) == 0
    plant("samples/0002-grid.png", saved(picture(0)))  # the user's own: it has no images beside it
    capsys.readouterr()
    assert (
        main(["evaluate", "--real", "samples", "--fake", "samples", "--features", built("classifier"), "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["fake_samples"] == 5


@pytest.mark.parametrize("change", ["pictures", "captions", "shards", "prompts", "unet"])
def test_resuming_names_what_changed(make, editable, change):
    Path("prompts.txt").write_text("a cat")
    raw = make("sft", "pixel" if change == "unet" else "sd", data={"path": str(write_pictures("own", 2))})
    if change == "shards":
        raw["data"] = write_shards([2])
    if change == "prompts":
        raw = make("ddpo", data={"prompts": None, "source": "prompts.txt"})
    if change == "unet":
        raw["model"]["pretrained"] = str(editable("pixel"))
    train(raw, train={"max_steps": 1})
    train(raw, resume=True, train={"max_steps": 1})

    if change == "pictures":
        picture(99).save("own/000.png")
    elif change == "captions":
        Path("own/000.txt").write_text("a bird")
    elif change == "prompts":
        Path("prompts.txt").write_text("a dog")
    elif change == "shards":
        Path("shards/00000.tar").write_bytes(Path("shards/00000.tar").read_bytes().replace(b"{}", b"[]"))
    else:
        path = Path(raw["model"]["pretrained"], "unet/diffusion_pytorch_model.safetensors")
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    name = "the base model's unet" if change == "unet" else f"the {change}"
    with pytest.raises(InputError, match=f": {name} changed since"):
        train(raw, resume=True, train={"max_steps": 2})
