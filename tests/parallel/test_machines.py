"""Windows, Macs, small cards and clusters, as far as they can be acted out here."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import diffusers
import huggingface_hub.constants
import pytest
import torch

from benchmarks import full_size
from diffusion_rl import InputError, load_config
from diffusion_rl.cli import main
from diffusion_rl.data.shards.dataset import expand
from diffusion_rl.functional.critic import cell_means
from diffusion_rl.io import files
from diffusion_rl.io.hub import Repository
from diffusion_rl.models import placement, presets
from diffusion_rl.parallel import launch
from diffusion_rl.parallel.precision import choose_dtype, store_frozen_layers, widen_when_used
from tests.support.helpers import train, write_config

CUDA, MPS = torch.device("cuda"), torch.device("mps")
KLEIN, Z_IMAGE = "black-forest-labs/FLUX.2-klein-base-4B", "Tongyi-MAI/Z-Image"
FLUX, QWEN = "black-forest-labs/FLUX.1-dev", "Qwen/Qwen-Image"


@pytest.fixture
def card(monkeypatch):
    def of_size(gib):
        monkeypatch.setattr(presets, "memory_of", lambda device: 0.98 * gib * 2**30)

    monkeypatch.setattr(placement, "find_spec", lambda name: True)
    return of_size


@pytest.mark.parametrize(
    ("model", "gib", "device", "kind"),
    [
        (KLEIN, 16, CUDA, None),
        (KLEIN, 12, CUDA, "fp8"),
        (Z_IMAGE, 12, CUDA, "fp8"),
        (FLUX, 12, CUDA, "nf4"),
        (FLUX, 24, MPS, "int8"),
        (FLUX, 80, CUDA, None),
        ("stabilityai/stable-diffusion-xl-base-1.0", 8, CUDA, None),
    ],
)
def test_quantisation_follows_from_the_weights_and_the_card(card, model, gib, device, kind):
    card(gib)
    assert presets.preset(full_size.RandomSource(model), "steer", device)["model"].get("quantize") == kind


@pytest.mark.parametrize("starter", ["sft_klein", "sft_z_image", "sft_flux", "sft_qwen_image"])
def test_the_starters_are_what_teach_chooses_for_24_gb(card, starter):
    card(24)
    config = load_config(starter)
    chosen = presets.preset(full_size.RandomSource(config.model.pretrained), "teach", CUDA)
    assert (chosen["model"].get("quantize"), chosen["train"]["lr"]) == (config.model.quantize, config.train.lr)


def test_a_missing_library_is_found_before_any_weights_are_fetched(card, monkeypatch, make):
    card(24)
    monkeypatch.setattr(placement, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install bitsandbytes"):
        presets.preset(full_size.RandomSource(QWEN), "steer", CUDA)
    monkeypatch.setattr(Repository, "network", lambda *_, **__: pytest.fail("weights were read"))
    with pytest.raises(InputError, match="pip install bitsandbytes"):
        train(make("sft", model={"quantize": "nf4"}))


def test_frozen_weights_stay_in_half_precision_where_fp32_is_computed_in():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8)).bfloat16().requires_grad_(False)
    x = torch.randn(3, 8)
    expected = network[1].float()(x @ network[0].weight.float().T + network[0].bias.float())
    widen_when_used(network)
    store_frozen_layers(network, torch.float32)
    assert network[0].weight.dtype == torch.bfloat16
    torch.testing.assert_close(network(x), expected)


def test_a_mac_gets_what_it_has(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: True)
    assert choose_dtype("auto", MPS) == torch.bfloat16
    monkeypatch.setattr(placement, "connect", lambda: SimpleNamespace(device=MPS))
    with pytest.raises(InputError, match='use "int8"'):
        placement.check_can_quantize("fp8")
    for shape in [(7, 9), (1, 1), (8, 3)]:
        maps = torch.randn(2, 3, *shape)
        torch.testing.assert_close(cell_means(maps), torch.nn.functional.adaptive_avg_pool2d(maps, 2).flatten(2))


@pytest.mark.parametrize(
    ("build", "capability", "words"),
    [
        (None, None, "a build for the CPU alone.*cu130"),
        ("13.0", None, "cannot use it.*cu126"),
        ("13.0", (6, 1), "TOO OLD.*cu126"),
        ("12.6", (12, 0), "TOO NEW.*cu130"),
    ],
)
def test_a_torch_that_cannot_use_the_card_is_named_with_its_remedy(monkeypatch, caplog, build, capability, words):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(launch.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    launch.warn_of_an_unusable_gpu(CUDA if capability else torch.device("cpu"))
    assert re.search(words, caplog.text)


def test_a_rename_waits_for_a_virus_scanner(monkeypatch):
    refusals = [5, 32]

    def replace(path, target, own=os.replace):
        if refusals:
            error = PermissionError(13, "in use")
            error.winerror = refusals.pop()
            raise error
        return own(path, target)

    monkeypatch.setattr(os, "replace", replace)
    with files.atomic(Path("file")) as partial:
        partial.write_text("whole")
    assert (Path("file").read_text(), refusals) == ("whole", [])


def test_windows_paths_to_shards_keep_their_backslashes():
    assert expand([r"D:\data\{00..01}.tar", r"D:\a.tar"]) == [r"D:\data\00.tar", r"D:\data\01.tar", r"D:\a.tar"]


def test_a_cached_model_loads_while_the_hub_is_down(built, monkeypatch):
    class Cached(diffusers.UNet2DModel):
        @staticmethod
        def from_pretrained(name, local_files_only, **options):
            if not local_files_only:
                raise ConnectionError("the hub is down")
            return diffusers.UNet2DModel.from_pretrained(built("pixel"), **options)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    assert Repository("owner/model").network(Cached, "unet").config.sample_size == 16


def test_tasks_that_are_not_connected_all_stop(make, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    assert main(["train", write_config(make("sft"))]) == 2
    assert "torchrun" in capsys.readouterr().err
    assert not Path("run").exists()
