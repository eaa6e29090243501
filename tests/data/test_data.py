import io
import json
import os
import pickle
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pydantic import TypeAdapter
from torchvision.transforms import v2

from diffusion_rl import InputError, limits
from diffusion_rl.cli import main
from diffusion_rl.config.data import FolderConfig, PairsConfig, PromptsConfig, Transform
from diffusion_rl.data.examples import Example, ExampleLoader, Position
from diffusion_rl.data.images import Buckets
from diffusion_rl.data.listed.dataset import ListedData, indexed_once
from diffusion_rl.data.listed.folder import scan_folder
from diffusion_rl.data.listed.pairs import read_pairs
from diffusion_rl.data.prompts import ACTIVITIES, SIMPLE_ANIMALS, load_prompts, with_article
from diffusion_rl.functional.randomness import seeded
from diffusion_rl.io.images import Size, decode_image
from diffusion_rl.parallel.processes import Processes
from tests.support.datasets import PNG, captions, stream, take, write_table
from tests.support.helpers import (
    picture,
    saved,
    serve,
    train,
    write_config,
    write_pairs,
    write_pictures,
    write_shards,
    write_tar,
)


def test_pictures_load_as_a_viewer_shows_them():
    upright, turned = picture(0, (16, 8)), Image.Exif()
    turned[0x0112] = 6
    grey = np.asarray(upright.convert("L"))
    cases = [
        (saved(upright.transpose(Image.Transpose.ROTATE_90), exif=turned), upright, 0),
        (saved(Image.fromarray(grey.astype(np.uint16) * 257)), upright.convert("L").convert("RGB"), 0),
        (saved(Image.new("RGBA", (16, 8))), Image.new("RGB", (16, 8), "white"), 0),
        (saved(upright.convert("CMYK"), "JPEG", quality=100), upright, 3),
        (saved(upright, "HEIF", quality=-1, chroma=444), upright, 3),
    ]
    for content, shown, tolerance in cases:
        assert np.abs(np.asarray(decode_image(content, "x"), int) - np.asarray(shown)).max() <= tolerance


@pytest.mark.parametrize("white", [1, 255, 65535])
def test_float_tiffs_of_any_usual_range(white):
    grey = np.asarray(picture(0).convert("L"))
    content = saved(Image.fromarray(grey.astype(np.float32) / 255 * white), "TIFF")
    assert (np.asarray(decode_image(content, "x"))[..., 0] == grey).all()


def test_decoding_leaves_the_warning_filters_alone(monkeypatch):
    filters = warnings.filters
    seen = []
    open_image = Image.open

    def watched(*arguments, **options):
        seen.append(warnings.filters)
        return open_image(*arguments, **options)

    monkeypatch.setattr(Image, "open", watched)
    decode_image(PNG, "x")
    assert seen[0] is filters


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_picture_is_refused_before_it_is_decoded():
    with pytest.raises(InputError, match=r"big\.ppm: more pixels than the limit"):
        decode_image(b"P5 12000 12000 255 ", "big.ppm")


def test_folders_as_people_leave_them(caplog):
    folder = write_pictures("own", 0)
    for name in ("a.PNG", "b.v2.png", "c.jpg", "d.png", "e.png"):
        (folder / name).write_bytes(PNG)
    files = {
        "a.TXT": "\ufeffa café\r\n".encode(),
        "b.v2.txt": "a café".encode("utf-16"),
        "c.jpg.txt": "a  cafe\u0301\n".encode(),
        "d.txt": "a café".encode("cp1252"),
        "._a.PNG": b"junk",
        "Thumbs.db": b"junk",
        "cut.png": PNG[:60],
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    assert captions() == dict.fromkeys(["a.PNG", "b.v2.png", "c.jpg", "d.png"], "a café") | {"e.png": None}
    assert "5 images, 4 with captions, 1 skipped" in caplog.text
    assert "skipped own/cut.png" in caplog.text
    with pytest.raises(InputError, match=r"data\.max_broken"):
        captions(max_broken=0)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.jsonl", '\ufeff{"file_name": "./000.png", "text": "a, b"}\r\n\r\n'),
        ("metadata.csv", 'file_name,text\r\n000.png,"a, b"\r\n,\r\n'),
        ("metadata.csv", "sep=;\nFile Name;Caption;\n000.PNG;a, b;\n"),
        ("metadata.csv", "My pictures, by file_name\n\nfile_name;text;size, px\n000.png;a, b;16\n"),
        ("metadata.jsonl", '{"file_name": "000.png", "text": "a, b \\ud83d"}'),
    ],
)
def test_metadata_files(name, text):
    (write_pictures("own", 1) / name).write_bytes(text.encode())
    assert captions() == {"000.png": "a, b"}


@pytest.mark.parametrize("kind", ["folder", "table", "pairs", "pick-a-pic"])
def test_the_first_process_indexes_the_data_for_all(kind):
    own = write_pictures("own/2_cat", 4)
    (own / "cut.png").write_bytes(PNG[:60])
    (own / "000-masklabel.png").write_bytes(PNG)
    (own / "001.txt").write_text("one\ntwo")
    write_pairs("pairs", 3)
    write_table("table/train.parquet", [1.0, 0.0] * 3)
    folder = FolderConfig(type="folder", path="own", masks=True, caption_lines="random", max_broken=0.5)
    index = {
        "folder": lambda: scan_folder(folder, True),
        "table": lambda: scan_folder(FolderConfig(type="folder", path="table"), True),
        "pairs": lambda: read_pairs(PairsConfig(type="pairs", path="pairs"), True),
        "pick-a-pic": lambda: read_pairs(PairsConfig(type="pairs", path="table"), True),
    }[kind]
    sent = []

    class Relayed(Processes):
        def from_main(self, item):
            sent.append(json.dumps(item))
            return json.loads(sent[0])

    assert indexed_once("own", index, Relayed(0, 2)) == index()
    assert indexed_once("own", pytest.fail, Relayed(1, 2)) == index()


def test_an_unquoted_comma_is_named():
    (write_pictures("own", 1) / "metadata.csv").write_text("file_name,text\n000.png,a, b\n")
    with pytest.raises(InputError, match=r"metadata\.csv, line 2: more cells"):
        captions()


def test_no_usable_data_is_an_early_error(make):
    folder = write_pictures("own", 0)
    with pytest.raises(InputError, match=r"own holds no images; looked .* \.jpg"):
        train(make("sft", data={"path": "own"}))
    (folder / "a.png").write_bytes(PNG)
    (folder / "a.txt").write_text("\n")
    with pytest.raises(InputError, match="no image has a caption"):
        train(make("sft", data={"path": "own"}))
    write_tar("empty.tar", {"a.json": b"{}"})
    with pytest.raises(InputError, match=r"empty\.tar: no usable sample"):
        train(make("sft", data={"type": "webdataset", "urls": "empty.tar"}))


def test_each_epoch_has_its_own_seeded_order(pictures):
    config = FolderConfig(type="folder", path=pictures)
    sources = [
        lambda: ListedData(scan_folder(config, True), config, Buckets.only(Size(16, 16)), 0, Processes()),
        lambda: stream(write_shards([4, 6])),
    ]
    for source in sources:
        order = take(source(), 20)
        assert order == take(source(), 20)
        assert order[:10] != order[10:]
        assert len(set(order[:10])) == len(set(order[10:])) == 10


def test_pictures_are_cropped_not_squashed():
    wide = Image.new("RGB", (96, 32), "red")
    wide.paste("blue", (28, 0, 68, 32))
    write_tar("a.tar", {"a.png": saved(wide), "a.txt": b"x"})
    (example,) = stream({"type": "webdataset", "urls": "a.tar"}).read("train")
    assert (example.pixels == [0, 0, 255]).all()
    assert example.geometry == (32, 96, 0, 16)


def preprocess(image, transforms, size, index=0):
    loader = ExampleLoader(
        TypeAdapter(list[Transform]).validate_python(transforms), size and Buckets.only(size), seed=(0,)
    )
    return loader.decode(Example("x", saved(image), position=Position(0, index)))


@pytest.mark.parametrize(
    ("transforms", "size", "geometry"),
    [
        ([{"type": "Resize", "size": 32}], Size(64, 64), (200, 400, 0, 32)),
        ([{"type": "Resize", "size": 64}, {"type": "CenterCrop", "size": 64}], Size(64, 64), (200, 400, 0, 32)),
        ([{"type": "CenterCrop", "size": 100}], Size(25, 50), (200, 400, 37, 75)),
        ([{"type": "CenterCrop", "size": 400}], Size(64, 64), (200, 400, 0, 0)),
    ],
)
def test_geometry_is_the_original_size_and_the_whole_crop(transforms, size, geometry):
    assert preprocess(picture(0, (400, 200)), transforms, size).geometry == geometry


@pytest.mark.parametrize("index", range(4))
def test_geometry_follows_a_random_crop_without_changing_it(index):
    original = picture(0, (400, 200))
    transforms = [{"type": "Resize", "size": 80}, {"type": "RandomCrop", "size": 64}]
    example = preprocess(original, transforms, Size(64, 64), index)
    resized = v2.Resize(80)(original)
    with seeded(0, "preprocessing", 0, index):
        assert (example.pixels == np.asarray(v2.RandomCrop(64)(resized))).all()
    height, width, top, left = example.geometry
    assert (height, width) == (200, 400)
    assert (example.pixels == np.asarray(resized)[top : top + 64, left : left + 64]).all()


@pytest.mark.parametrize("sizes", [[2, 7, 3], [8]])
def test_processes_see_disjoint_samples(sizes):
    first, second = (set(take(stream(write_shards(sizes), rank, 2), 40)) for rank in range(2))
    assert not first & second
    assert len(first | second) == sum(sizes)


def test_splits_are_by_whole_shard_and_never_empty():
    data = stream(write_shards([2, 2, 2]), splits={"train": 0.9, "val": 0.05, "test": 0.05})
    assert sorted(x.caption[:5] for name in ("train", "val", "test") for x in islice(data.read(name), 1)) == [
        "00000",
        "00001",
        "00002",
    ]


def test_shards_over_http():
    local = write_shards([3, 3])
    with serve(lambda request, _: (200, Path(request.path[1:]).read_bytes())) as url:
        assert take(stream(local, urls=f"{url}/{local['urls']}"), 9) == take(stream(local), 9)


def test_missing_and_cut_shards_are_named(caplog):
    section = write_shards([2] * 12)
    os.remove("shards/00003.tar")
    os.truncate("shards/00004.tar", 600)
    assert len(set(take(stream(section), 40))) == 20
    assert "1 of 12 shards are missing: shards/00003.tar" in caplog.text
    assert "rest of shards/00004.tar" in caplog.text


def test_home_made_tars_pair_rightly_or_name_the_member():
    members = {
        "./x/a.v1.png": PNG,
        "x/._a.v1.png": b"junk",
        "x/a.v1.txt": b"one",
        "x/a.v2.TXT": b"two",
        "x/a.v2.JPG": PNG,
    }
    write_tar("a.tar", members)
    section = {"type": "webdataset", "urls": "a.tar", "shuffle": False}
    assert take(stream(section), 2) == ["one", "two"]
    write_tar("a.tar", {"a.png": PNG, "b.png": PNG, "a.txt": b"one", "b.txt": b"two"})
    with pytest.raises(InputError, match=r"a\.tar: a: its image and caption are not next to each other"):
        take(stream(section), 2)


def test_a_huge_member_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "TAR_MEMBER_BYTES", 10)
    with pytest.raises(InputError, match=r"000000000\.png is over the limit"):
        take(stream(write_shards([1])), 1)


def test_shards_run_no_code_unless_allowed(make, capsys):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("unpickled",)

    write_tar("a.tar", {"a.png": PNG, "a.pkl": pickle.dumps(Trap()), "a.pth": pickle.dumps(Trap())})
    raw = make("sft", "new", data={"type": "webdataset", "urls": "pipe:touch ran; cat a.tar"}, train={"max_steps": 1})
    assert main(command := ["train", "--config", write_config(raw)]) == 2
    assert "--allow-pipe" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert main([*command, "--allow-pipe"]) == 0
    assert Path("ran").exists()
    assert not Path("unpickled").exists()


@pytest.fixture
def embedded():
    """Two shards, and a way to read them with embeddings that spell (1, shard, row)."""
    section = write_shards([3, 3]) | {"embeddings": {"path": "vectors"}}
    Path("vectors").mkdir()
    for shard in range(2):
        np.save(f"vectors/img_emb_{shard:03}.npy", np.array([[1, shard, row] for row in range(3)], np.float16))
    return lambda: {x.caption: x.embedding.tolist() for x in stream(section, dimension=3).read("train")}


def test_embeddings_line_up_and_zero_rows_are_skipped(embedded, caplog):
    np.save("vectors/img_emb_000.npy", np.array([[1, 0, 0], [0, 0, 0], [1, 0, 2]]))
    found = embedded()
    assert len(found) == 5
    assert all(vector == [1, int(key[:5]), int(key[5:])] for key, vector in found.items())
    assert "row 1 of" in caplog.text


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.ones((3, 4)), r"has the shape \(3, 4\)"),
        (np.ones((2, 3)), "needs row 2 .* which has 2 rows"),
        (np.array([{}]), "not a readable .npy"),
        (None, "no file PREFIX_1.npy"),
    ],
)
def test_embeddings_that_do_not_fit_are_named(embedded, table, message):
    os.remove("vectors/img_emb_001.npy")
    if table is not None:
        np.save("vectors/img_emb_001.npy", table)
    with pytest.raises(InputError, match=message):
        embedded()


def test_embeddings_inside_the_tar():
    np.save(member := io.BytesIO(), np.array([[1.0, 2.0]]))
    write_tar("a.tar", {"a.png": PNG, "a.txt": b"x", "a.npy": member.getvalue()})
    (example,) = stream({"type": "webdataset", "urls": "a.tar", "embeddings": {}}, dimension=2).read("train")
    assert example.embedding.tolist() == [1, 2]


def test_articles():
    nouns = ["an onerous task", "an unidentified bird", "a ewe", "an hourglass"]
    assert [with_article(noun.partition(" ")[2]) for noun in nouns] == nouns
    assert with_article("the Moon") == "the Moon"
    subjects = ["an ant" if animal == "ant" else f"a {animal}" for animal in SIMPLE_ANIMALS]
    expected = [f"{subject} {activity}" for subject in subjects for activity in ACTIVITIES]
    assert load_prompts(PromptsConfig(type="prompts", source="nouns_activities")) == expected


def test_prompt_lists():
    def prompts(source, **options):
        return load_prompts(PromptsConfig(type="prompts", source=source, **options))

    sizes = {"simple_animals": 45, "imagenet_animals": 398, "imagenet_dogs": 118, "imagenet_all": 1000}
    assert {name: len(prompts(name)) for name in sizes} == sizes
    assert prompts("imagenet_animals")[0] == "tench, Tinca tinca"
    assert prompts("imagenet_dogs")[0] == "Chihuahua"
    Path("nouns.txt").write_bytes("owl \r\n\r\nunicorn\r\n".encode("utf-16"))
    assert prompts("nouns.txt") == ["owl", "unicorn"]
    assert prompts("nouns_activities", nouns="nouns.txt")[2:4] == [
        "an owl playing chess",
        "a unicorn washing the dishes",
    ]
    Path("long.txt").write_text("a\n" + "b" * (limits.TEXT_CHARACTERS + 1))
    with pytest.raises(InputError, match=r"long\.txt, line 2: text longer"):
        prompts("long.txt")
