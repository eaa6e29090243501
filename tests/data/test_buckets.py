"""Pictures of many aspect ratios."""

from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from diffusion_rl import InputError
from diffusion_rl.data import examples
from diffusion_rl.data.images import Buckets, cropped_share
from diffusion_rl.data.listed import folder
from diffusion_rl.io.images import Size, decode_image
from tests.support.datasets import BUCKETS, WIDTHS_AND_HEIGHTS, write_mixed
from tests.support.helpers import (
    assert_same,
    assert_same_run,
    build,
    parse,
    picture,
    saved,
    train,
    weights,
    write_pictures,
    write_tar,
)


def test_the_buckets_of_512_are_those_of_kohyas_scripts():
    tall = {(512, 512), (576, 448), (640, 384), (704, 320), (768, 320), (832, 256), (896, 256), (960, 256), (1024, 256)}
    assert set(Buckets.around(Size(512, 512), 8).sizes) == tall | {size[::-1] for size in tall}


@given(st.integers(256, 1024), st.integers(256, 1024), st.sampled_from([8, 16]))
def test_a_bucket_fits_the_model_and_crops_little(height, width, multiple):
    bucket = Buckets.around(Size(1024, 1024), multiple).nearest(Size(height, width))
    assert bucket.height * bucket.width <= 1024**2
    assert bucket.height % multiple == bucket.width % multiple == 0
    assert cropped_share(Size(height, width), bucket) < 0.08


def test_every_epoch_has_every_picture_and_most_batches_have_one_size(make, caplog):
    write_mixed()
    batches = list(islice(build(make("sft", **BUCKETS)).trainer.data.batches(0, 4), 17))
    names = [x.name for batch in batches for x in batch]
    assert all(len(set(names[start : start + 17])) == 17 for start in range(0, 68, 17))
    assert Counter(x.pixels.shape[:2] for batch in batches for x in batch) == {(8, 32): 36, (32, 8): 20, (16, 16): 12}
    assert sum(len({x.size for x in batch}) == 1 for batch in batches) >= 4 * 3  # each epoch can fill three
    assert "8 x 32: 9" in caplog.text


def test_without_buckets_the_crop_is_named(make, caplog):
    write_mixed()
    build(make("sft", data={"path": "mixed"}))
    assert f"takes {14 * 0.75 / 17:.0%} of the pictures away" in caplog.text


@pytest.mark.parametrize("kind", ["folder", "shard"])
@pytest.mark.slow
def test_buckets_resume_exactly_and_do_not_depend_on_micro_batches(make, kind):
    write_mixed()
    write_tar("a.tar", {f"{n}.png": saved(picture(n, size)) for n, size in enumerate(WIDTHS_AND_HEIGHTS)})
    data = {"type": "webdataset", "urls": "a.tar", "buckets": True, "caption": "a cat"}
    if kind == "folder":
        data = BUCKETS["data"] | {"splits": {"train": 0.8, "val": 0.2}}
    raw = make("sft", "sdxl", data=data, sample={"previews": 3, "steps": 1}, train={"max_steps": 5, "optimizer": "SGD"})
    train(raw, train={"max_steps": 2})
    assert_same_run(train(raw, resume=True), train(raw, output_dir="unbroken"))
    assert_same(weights("run"), weights(train(raw, output_dir="alone", train={"micro_batch_size": 1})), 1e-6)


def test_sdxl_is_told_each_pictures_bucket_and_crop(make):
    write_pictures("mixed", 1, size=(160, 32))
    trainer, seen = build(make("sft", "sdxl", **BUCKETS)).trainer, []
    trainer.model.denoiser.network.register_forward_pre_hook(
        lambda _, __, options: seen.append(options["added_cond_kwargs"]["time_ids"]), with_kwargs=True
    )
    trainer.loss(next(iter(next(trainer.updates(0)).batches)))
    assert seen[0].tolist() == [[32, 160, 0, 4, 8, 32]] * 4  # scaled to 8 x 40, of which 4 go on each side


def test_pairs_share_the_chosen_pictures_bucket(make, pictures):
    raw = make("dpo", data={"buckets": True, "path": "mixed"}, train={"max_steps": 1})
    write_mixed()
    with open("mixed/metadata.jsonl", "w") as table:
        for chosen, rejected in (("000", "016"), ("010", "001")):
            print(f'{{"prompt": "a cat", "chosen": "{chosen}.png", "rejected": "{rejected}.png"}}', file=table)
    batches = next(build(raw).trainer.updates(0)).batches
    assert {tuple(batch.samples[0].x.shape) for batch in batches} == {(4, 4, 4, 16), (4, 4, 16, 4)}


def test_indexing_decodes_each_picture_once(make, monkeypatch):
    write_mixed()
    decoded = []
    for module in (folder, examples):
        monkeypatch.setattr(module, "decode_image", lambda x, name: decoded.append(name) or decode_image(x, name))
    build(make("sft", **BUCKETS))
    assert len(decoded) == len(set(decoded)) == len(WIDTHS_AND_HEIGHTS)


def test_buckets_and_a_crop_exclude_each_other(make):
    with pytest.raises(InputError, match="buckets has no effect, because RandomCrop"):
        parse(make("sft", data={"buckets": True, "preprocessing": [{"type": "RandomCrop", "size": 8}]}))
