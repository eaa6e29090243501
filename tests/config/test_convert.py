import json

import pytest

from diffusion_rl.cli import main
from tests.support.helpers import parse, write_config


@pytest.fixture
def convert(capsys):
    def run(**changes):
        raw = {
            "unets": [{"dim": 16, "dim_mults": [1, 2], "image_embed_dim": 6, "attn_heads": 2, "attn_dim_head": 8}],
            "decoder": {"image_size": 16, "beta_schedule": "quadratic", "timesteps": 500, "loss_type": "huber"},
            "data": {"webdataset_base_url": "data/{}.tar", "start_shard": 2, "end_shard": 11, "shard_width": 3},
            "train": {"wd": 0.5, "ema_beta": 0.9, "save_all": True, "device": "cuda:0"},
            "evaluate": {"KID": {"subset_size": 7}, "LPIPS": {"net_type": "vgg"}},
        }
        merged = {name: {**raw.get(name, {}), **values} for name, values in changes.items()}
        code, printed = main(["convert", write_config(raw | merged)]), capsys.readouterr()
        return parse(json.loads(printed.out)) if code == 0 else code, printed.err

    return run


def test_fields_are_mapped_or_reported(convert):
    config, notes = convert(train={"novelty": 1}, data={"preprocessing": {"RandomHorizontalFlip": True, "Odd": True}})
    assert config.unet.architecture.unets[0].widths == [16, 32]
    assert config.data.urls == "data/{002..011}.tar"
    assert (config.scheduler.beta_start, config.scheduler.beta_end, config.trainer.loss) == (2e-4, 0.04, "huber")
    assert (config.train.weight_decay, config.train.ema.decay, config.train.keep_checkpoints) == (0.5, 0.9, "all")
    assert (config.evaluate.metrics, config.evaluate.kid_subset_size) == (["kid", "lpips"], 7)
    assert [step.type for step in config.data.preprocessing] == ["RandomHorizontalFlip"]
    for name in ("train.novelty", "train.device", "data.preprocessing.Odd", "unets.0.attn_dim_head"):
        assert f"{name}: not carried over" in notes


def test_remote_locations_are_carried_over_unopened(convert, tmp_path):
    config, notes = convert(data={"webdataset_base_url": "pipe:touch {}", "embeddings_url": "s3://bucket/path/"})
    assert (config.data.urls, config.data.embeddings.path) == ("pipe:touch {002..011}", "s3://bucket/path/")
    assert "--allow-pipe" in notes
    assert len(list(tmp_path.iterdir())) == 1


def test_a_bad_source_is_an_input_error(convert):
    code, message = convert(decoder={"image_sizes": [16]})
    assert code == 2
    assert "exclude each other" in message
