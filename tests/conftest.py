import functools
import gc
import logging
import os
import shutil
import signal
import socket
from contextlib import ExitStack

import huggingface_hub.constants
import pytest
import torch
from hypothesis import settings

from tests.support import tiny
from tests.support.helpers import ROOT, train, write_pairs, write_pictures

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may have been started under nohup


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
    gc.set_threshold(50_000)
    gc.freeze()  # or every full collection would walk all of the libraries' objects


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, monkeypatch, caplog):
    """Each test works in its own folder, on the CPU unless it is marked gpu, and offline unless it is marked slow."""
    from accelerate import PartialState

    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "diffusion_rl")
    environment = {
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "HF_HOME": huggingface_hub.constants.HF_HOME,
        "PYTHONPATH": os.fspath(ROOT),
        "OMP_NUM_THREADS": "1",
        "ACCELERATE_USE_CPU": str("gpu" not in request.keywords),
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }
    if "slow" not in request.keywords:
        environment["HF_HUB_OFFLINE"] = "1"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # a killed process loses nothing without it
    PartialState._reset_state()


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The folder of a tiny model with random weights, by its name in `tiny`."""

    @functools.cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            getattr(tiny, name)(folder)
        return str(folder)

    return build


@pytest.fixture
def free_ports():
    def find(count):
        with ExitStack() as stack:
            held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
            return [str(own.getsockname()[1]) for own in held]

    return find


@pytest.fixture
def free_port(free_ports):
    return free_ports(1)[0]


@pytest.fixture
def editable(built, tmp_path):
    return lambda name: shutil.copytree(built(name), tmp_path / f"own-{name}")


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_pairs(folder / "pairs", 10)  # where `tiny.config` looks for them
    return str(write_pictures(folder / "pictures", 10))


@pytest.fixture
def make(built, pictures):
    """A short run's config for a trainer and a model family, as a dict, with sections merged over it."""
    return functools.partial(tiny.config, built, pictures)


@pytest.fixture(scope="session")
def _trained_once():
    return {}


@pytest.fixture
def three_stages(make, built, _trained_once, tmp_path_factory):
    """A finished run that tests only read: a LoRA (`a`), a token (`b`), and the same LoRA on a reward (`c`)."""
    if not _trained_once:
        lora = {"unet": {"lora": {"kohya_export": True}}}
        scored = {"samples": 4, "every_steps": 1, "metrics": ["kid"], "features": built("classifier")}
        every_step = {"max_steps": 2, "save_every_steps": 1, "keep_checkpoints": "all", "lr": 0.05}
        stages = {
            "a": make("sft", train={"max_steps": 2, "lr": 0.05, "ema": True}, data={"caption": "a sks"}, **lora),
            "b": make("textual_inversion", train={"max_steps": 2}),
            "c": make("ddpo", data={"prompts": ["a <x>"]}, train=every_step, evaluate=scored, **lora),
        }
        own = ("unet", "data", "trainer", "train", "evaluate", "watch")
        raw = {
            "output_dir": str(tmp_path_factory.mktemp("three-stages")),
            "model": {"pretrained": built("sd")},
            "sample": {"steps": 2, "previews": 2},
            "stages": [{"name": name} | {key: x[key] for key in own if key in x} for name, x in stages.items()],
        }
        _trained_once["run"] = train(raw)
    return _trained_once["run"]
