import json
import math
from itertools import islice

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from diffusion_rl import InputError
from diffusion_rl.data import tables
from diffusion_rl.functional.losses import dpo_loss, preference_margin, ranked_rightly
from tests.support.datasets import write_table
from tests.support.helpers import (
    assert_same,
    build,
    column,
    distance,
    first_batch,
    picture,
    train,
    weights,
    write_pairs,
)


def test_the_loss_is_the_papers():
    errors, reference = torch.rand(2, 2, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    (won, lost), (won_before, lost_before) = errors, reference
    inside = -7 / 2 * ((won - won_before) - (lost - lost_before))
    margin = preference_margin(errors, reference)
    assert_close(dpo_loss(margin, 7), -torch.log(1 / (1 + torch.exp(-inside))))
    assert ranked_rightly(margin).tolist() == (inside > 0).double().tolist()


def test_a_pair_shares_its_time_noise_and_crop(make):
    folder = write_pairs("pairs", 1)
    picture(0, (48, 32)).save(folder / "0-chosen.png")
    picture(0, (96, 64)).save(folder / "0-rejected.png")
    crops = [{"type": "RandomCrop", "size": 16}, {"type": "RandomHorizontalFlip"}]
    (sample,) = first_batch(build(make("dpo", "pixel", data={"path": "pairs", "preprocessing": crops})).trainer).samples
    assert_close(*sample.t.chunk(2))
    assert_close(*sample.noise.chunk(2))
    assert_close(*sample.x0.chunk(2), atol=0.06, rtol=0)
    assert len(set(sample.t.tolist())) == 4
    assert (sample.x0[0] - sample.x0[1]).abs().max() > 0.3


@pytest.mark.slow
def test_it_learns_to_rank_held_out_pairs(make):
    data = {"path": str(write_pairs("pairs", 40)), "splits": {"train": 0.5, "val": 0.5}}
    run = train(
        make("dpo", "pixel", data=data, unet={"lora": None}, train={"max_steps": 12, "lr": 1e-3, "batch_size": 8})
    )
    assert column(run, "loss")[0] == pytest.approx(math.log(2)) == column(run, "validation/loss")[0]
    assert column(run, "validation/accuracy")[0] == 0.5
    assert column(run, "validation/accuracy")[-1] > 0.8
    assert len(column(run, "accuracy")) == 12


def test_batch_sizes_change_nothing(make):
    raw = make("dpo", train={"optimizer": "SGD", "lr": 0.1})
    split = train(raw, output_dir="split", train={"micro_batch_size": 3})
    assert_same(weights(split), weights(train(raw)), 1e-5)
    assert distance(weights(split), weights(split, "start")) > 1e-3


def test_the_reference_is_only_a_copy_of_the_lora(make):
    prepared = build(make("dpo"))
    assert prepared.trainer.reference.values.keys() == prepared.parameters.keys()


def test_pick_a_pics_columns_are_read_a_row_group_at_a_time_without_ties(make, caplog):
    write_table("data/train-0.parquet", [1.0, 0.0, 0.5] * 12)
    data = build(make("dpo", data={"path": "data"})).trainer.data
    assert "24 pairs, and 12 ties that are left out" in caplog.text
    tables.forget_cells()
    first, second = islice(data.batches(0, 24), 2)
    found = {int(pair.caption): (pair.pixels[0, 0, 0], pair.rejected.pixels[0, 0, 0]) for pair in first}
    assert found == {n: (n, 100 + n) if n % 3 == 0 else (100 + n, n) for n in range(36) if n % 3 < 2}
    assert [pair.caption for pair in first] != [pair.caption for pair in second]
    assert tables._column.cache_info().misses <= 2 * 12 * 2  # epochs, groups and columns


def test_a_folder_counts_its_ties_and_names_what_is_missing(make, caplog):
    folder = write_pairs("pairs", 3)
    with (folder / "metadata.jsonl").open("a") as table:
        for rejected in ("./0-Chosen.png", "gone.png"):
            print(json.dumps({"prompt": "a cat", "chosen": "0-chosen.png", "rejected": rejected}), file=table)
    (pair, *_) = build(make("dpo", data={"path": "pairs", "shuffle": False})).trainer.data.read("train")
    assert "3 pairs, and 1 ties" in caplog.text
    assert "line 5: gone.png does not exist" in caplog.text
    assert np.mean(pair.pixels) > np.mean(pair.rejected.pixels)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: write_table("data/a.parquet", [1.0], jpg_1=None), "has no column jpg_1"),
        (lambda: write_table("data/a.parquet", [0.7]), "row 1: label_0 is 0.7"),
        (lambda: write_table("data/a.parquet", [0.5]), "no usable pair; 1 are ties"),
        (lambda: write_table("data/a.parquet", [1.0], jpg_0=["a.jpg"]), "does not hold a picture's bytes"),
        (lambda: (write_pairs("data", 1) / "metadata.jsonl").write_text('{"chosen": "a"}'), "line 1: needs the texts"),
        (lambda: (write_pairs("data", 1) / "metadata.jsonl").unlink(), "neither a metadata.jsonl"),
    ],
    ids=range(6),
)
def test_bad_pairs_are_named(make, write, message):
    write()
    with pytest.raises(InputError, match=message):
        train(make("dpo", "pixel", data={"path": "data"}))


@pytest.mark.slow
def test_it_is_a_stage_between_sft_and_a_reward(make):
    kinds = ("sft", "dpo", "nft")
    stages = [{"name": kind, **{key: make(kind)[key] for key in ("data", "trainer")}} for kind in kinds]
    run = train(make("sft", train={"max_steps": 2}), data=None, trainer=None, stages=stages)
    assert column(run / "dpo", "loss")[0] == pytest.approx(math.log(2))
    for earlier, later in (kinds[:2], kinds[1:]):
        trained, start = weights(run / earlier), weights(run / later, "start")
        assert_same(trained, {name: start[name] for name in trained})
        assert distance(weights(run / later), start) > 1e-3
