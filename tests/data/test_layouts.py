"""Prompt tables and sets of pictures, as they are published and as other trainers lay them out."""

import json
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from diffusion_rl import InputError
from diffusion_rl.config.data import FolderConfig, PromptsConfig
from diffusion_rl.data import tables
from diffusion_rl.data.listed.folder import check_layout
from diffusion_rl.data.prompts import load_prompts
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.runs import legacy
from tests.support.datasets import PNG, captions, stream
from tests.support.helpers import build, first_batch, parse, picture, saved, train, write_pictures, write_tar

PROMPTS = ['"Open" on a door, in red', "a boot"]
ROWS = [{"tag": "sign", "prompt": PROMPTS[0]}, {"tag": "one", "prompt": PROMPTS[1]}]


def prompts(source, **options):
    return load_prompts(PromptsConfig(type="prompts", source=str(source), **options))


def write_parquet(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'tag,Prompts\nsign,"""Open"" on a door, in red"\none,a boot\n'),
        ("a.csv", 'sep=;\ntag;text\nsign;"""Open"" on a door, in red"\none;a boot\n'),
        ("a.tsv", 'Prompt\ttag\n"Open" on a door, in red\tsign\na boot\tone\n'),
        ("a.tsv", 'Prompt\ttag\n"""Open"" on a door, in red"\tsign\na boot\tone\n'),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps({"images": [], "annotations": ROWS})),
    ],
)
def test_a_table_of_prompts_is_read_as_a_table(name, text):
    Path(name).write_text(text)
    assert prompts(name) == PROMPTS
    assert [x.fields for x in prompts(name)] == [{"tag": "sign"}, {"tag": "one"}]


def test_a_list_of_prompts_with_no_other_column():
    Path("a.json").write_text(json.dumps(PROMPTS, indent=1))
    Path("header.csv").write_text("\n".join(["prompt", *PROMPTS]))
    Path("bare.csv").write_text("\n".join(PROMPTS))
    assert prompts("a.json") == prompts("header.csv") == PROMPTS
    with pytest.raises(InputError, match=r"bare\.csv: no header.*a \.txt file"):
        prompts("bare.csv")


def test_a_column_of_another_name_must_be_named():
    Path("a.csv").write_text("id,Description\n1,a boot\n")
    with pytest.raises(InputError, match=r"data\.column names another"):
        prompts("a.csv")
    assert prompts("a.csv", column="description") == ["a boot"]


def test_a_data_set_on_the_hub_gives_its_train_split(monkeypatch, make):
    rows = [row | {"image": {"bytes": saved(picture(index)), "path": None}} for index, row in enumerate(ROWS * 2)]
    write_parquet("set/data/train-00000-of-00001.parquet", rows[:3])
    write_parquet("set/data/test-00000-of-00001.parquet", rows[3:])
    asked = []
    monkeypatch.setattr(tables, "snapshot_download", lambda *name, **options: asked.append((name, options)) or "set")
    assert prompts("hf://datasets/some/set@v1/data") == [*PROMPTS, PROMPTS[0]]
    options = {"repo_type": "dataset", "revision": "v1", "allow_patterns": ["data", "data/*"]}
    assert asked == [(("some/set",), options)]

    examples = list(build(make("sft", data={"path": "hf://datasets/some/set"})).trainer.data.read("train"))
    found = {example.pixels.tobytes(): example.caption for example in examples}
    assert found == {picture(index).tobytes(): rows[index]["prompt"] for index in range(3)}


def test_a_data_set_that_was_saved_to_disk():
    table = pyarrow.Table.from_pylist([{"image": {"bytes": PNG}, "caption": ["a", "b"], "label": 3}])
    Path("own").mkdir()
    with pyarrow.ipc.new_stream("own/data-00000-of-00001.arrow", table.schema) as writer:
        writer.write_table(table)
    assert list(captions(caption_lines="first").values()) == ["a"]


def test_an_image_folder_with_splits_and_a_parquet_table():
    for split in ("train", "test"):
        Path("own", split).mkdir(parents=True)
        Path("own", split, f"{split}.png").write_bytes(PNG)
        write_parquet(f"own/{split}/metadata.parquet", [{"file_name": f"{split}.png", "text": split}])
    assert captions() == {"train.png": "train", "test.png": "test"}
    with pytest.raises(InputError, match=r"the pictures in test would be trained on.*data\.layout"):
        check_layout(FolderConfig(type="folder", path="own"))


def test_masks_are_not_pictures(caplog):
    for index in range(4):
        Image.new("L", (16, 16), 255).save(write_pictures("own", 4) / f"{index:03}-masklabel.png")
    assert len(captions()) == 4
    assert "4 masks are not trained on" in caplog.text
    assert len(captions(layout="plain")) == 8


@pytest.mark.parametrize("kind", ["folder", "flipped", "shard"])
def test_a_mask_weights_the_loss(make, kind):
    mask = Image.new("L", (32, 32))
    mask.paste(255, (0, 0, 16, 32))
    mask.save(write_pictures("own", 1) / "000-masklabel.png")
    write_tar("a.tar", {"0.mask.png": saved(mask), "0.png": PNG, "0.txt": b"a cat"})
    data = {"type": "webdataset", "urls": "a.tar"} if kind == "shard" else {"path": "own"}
    if kind == "flipped":
        data["preprocessing"] = [{"type": "RandomHorizontalFlip", "p": 1}, {"type": "ColorJitter", "brightness": 0.5}]
    trainer = build(make("sft", data=data | {"masks": True, "unmasked_weight": 0.25}, trainer={"loss": "l1"})).trainer

    outputs = []
    trainer.model.denoiser.network.register_forward_hook(lambda _, __, output: outputs.append(output.sample))
    loss = trainer.loss(first_batch(trainer))["loss"].sum()
    slopes = torch.autograd.grad(loss, outputs)[0].abs()[0, 0, 0]
    expected = torch.tensor([1, 1, 1, 0.25, 0.25, 0.25])
    assert_close(slopes[[0, 1, 2, 5, 6, 7]] / slopes.max(), expected.flip(0) if kind == "flipped" else expected)


def test_counts_in_the_names_of_folders_repeat_their_pictures(make, caplog):
    for caption in write_pictures("own/5_zwx bag", 2).glob("*.txt"):
        caption.unlink()
    for caption in write_pictures("own/1_boot", 6, first=2).glob("*.txt"):
        caption.rename(caption.with_suffix(".caption")).write_text("a boot")
    data = build(make("sft", data={"path": "own"})).trainer.data
    assert Counter(x.caption for x in next(data.batches(0, data.epoch_samples))) == {"zwx bag": 10, "a boot": 6}

    held_out = build(make("sft", data={"path": "own", "splits": {"train": 0.5, "val": 0.5}})).trainer.data
    assert not {x.name for x in held_out.read("val")} & {x.name for x in next(held_out.batches(0, 20))}
    write_pictures("own/2024_holiday", 1)
    with pytest.raises(InputError, match="not every picture's folder has one"):
        build(make("sft", data={"path": "own"}))
    assert build(make("sft", data={"path": "own", "layout": "plain"})).trainer.data.epoch_samples == 9


def test_a_run_from_before_layouts_goes_on_reading_its_folder_plainly(make):
    legacy.upgrade_config(stored := make("sft"))
    assert legacy.with_stored_behaviour(parse(make("sft")).resolved_stages()[0], parse(stored)).data.layout == "plain"
    write_pictures("own/3_cat", 2)
    train(raw := make("sft", data={"path": "own"}), train={"max_steps": 1})
    assert json.loads((train(raw, resume=True) / "config.json").read_text())["data"]["layout"] == "auto"


def test_lines_of_a_caption(make, caplog):
    (write_pictures("own", 1) / "000.txt").write_text("bag, red\na red bag\n\na handbag\n")
    assert captions() == {"000.png": "bag, red a red bag a handbag"}
    assert "data.caption_lines" in caplog.text
    assert captions(caption_lines="first") == {"000.png": "bag, red"}
    trainer = build(make("sft", data={"path": "own", "caption_lines": "random"})).trainer
    drawn = trainer.captioned(next(trainer.data.batches(0, 30)), generators_for(range(30)))
    assert {x.caption for x in drawn} == {"bag, red", "a red bag", "a handbag"}


@pytest.mark.parametrize(
    ("members", "options"),
    [
        ({"json": b'{"caption": "a red bag"}', "png": PNG}, {}),
        ({"json": b'{"long": "a red bag"}', "png": PNG, "txt": b"bag"}, {"caption_column": "long"}),
        ({"mask.png": saved(picture(1)), "png": PNG, "txt": b"a red bag"}, {}),
        ({"depth.png": saved(picture(1)), "json": b"{}", "png": PNG, "seg.png": b"", "txt": b"a red bag"}, {}),
        ({"caption.txt": b"a red bag", "image.png": PNG}, {}),
        ({"a.png": PNG, "a.txt": b"a red bag"}, {}),
    ],
)
def test_members_of_a_shard_mean_what_they_do_in_webdataset(members, options):
    write_tar("a.tar", {f"{index:03}.{kind}": content for index in range(10) for kind, content in members.items()})
    data = stream({"type": "webdataset", "urls": "a.tar"}, **options)
    examples = list(data.read("train"))
    assert len(examples) == data.epoch_samples == 10
    assert {(x.caption, x.pixels.tobytes()) for x in examples} == {("a red bag", picture(0).tobytes())}


def test_pictures_whose_names_differ_after_a_dot_stay_apart():
    names = ["mr", "mr.jones", "mr.smith"]
    write_tar("a.tar", {f"{x}.{kind}": PNG if kind == "png" else x.encode() for x in names for kind in ("png", "txt")})
    assert [x.caption for x in stream({"type": "webdataset", "urls": "a.tar"}).read("train")] == names
