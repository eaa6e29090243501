"""Short runs of every released trainer, recorded with the releases 436457a and b329789.

Each folder of fixtures/golden holds a run that was stopped after update 3, and the weights and log of the same run
at update 6. They were written by `python -m tests.support.golden` at their release, and must never be written again.

The folders of `CRITIC_RUNS` were written by 97661f5, whose critic had another method. So they hold only the run.
"""

import shutil
import sys
import zlib
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import load_file, save_file

import diffusion_rl
from diffusion_rl.config.stage import merge
from tests.support import tiny
from tests.support.helpers import ROOT, write_pairs, write_pictures

FOLDER = ROOT / "tests/fixtures/golden"
STOP, END = 3, 6
MODELS = ("pixel", "sd", "sdxl", "sd3", "classifier")

# With its usual epsilon, Adam turns the rounding noise of a tiny gradient into a full step, which differs by CPU.
ADAM = {"optimizer": {"type": "AdamW", "eps": 0.01}, "lr": 0.01}
SGD = {"optimizer": "SGD", "lr": 0.05}
LORA = {"lora": {"rank": 1, "alpha": 3, "targets": ["to_v", "to_out.0"]}}
PROMPTS = {"type": "prompts", "prompts": ["a cat", "a dog", "a bird"]}
FOLDER_DATA = {"type": "folder", "path": "pictures"}
BRIGHTNESS = {"type": "tests.plugins:brightness"}
DDPO = {"type": "ddpo", "rewards": [BRIGHTNESS], "samples_per_epoch": 8, "clip_range": 0.01}
TOKEN = {"type": "textual_inversion", "tokens": [{"placeholder": "<x>", "initializer": "dog"}], "templates": "object"}
BLOCKS = {"widths": [8], "heads": 2}

FIRST_RELEASE = {
    "ddpo": {
        "model": {"pretrained": "sd"},
        "unet": LORA,
        "data": PROMPTS,
        "trainer": DDPO | {"per_prompt_stats": {"min_count": 2}, "inner_epochs": 2, "timestep_fraction": 0.7},
        "train": ADAM,
    },
    "ddpo-window": {
        "model": {"pretrained": "sd3"},
        "unet": LORA,
        "sample": {"steps": 6, "eta": 0.7, "guidance_scale": 2.0},
        "data": PROMPTS,
        "trainer": DDPO | {"group_size": 4, "window": {"size": 2, "tail_steps": 2}, "kl_weight": 0.5},
        "train": ADAM | {"ema": True},
    },
    "ddpo-pixel": {
        "model": {"pretrained": "pixel"},
        "unet": LORA,
        "scheduler": {"prediction_type": "v_prediction"},
        "sample": {"size": 8},
        "trainer": DDPO
        | {"rewards": [BRIGHTNESS, {"type": "tests.plugins:redness", "weight": 2}], "normalize_rewards": True},
        "train": SGD | {"lr": 0.5},
        "evaluate": {"samples": 4, "metrics": [], "every_steps": 1},
    },
    "sft": {
        "model": {"pretrained": "sd"},
        "unet": LORA,
        "data": FOLDER_DATA | {"splits": {"train": 0.8, "val": 0.2}},
        "trainer": {
            "type": "sft",
            "offset_noise": 0.1,
            "input_perturbation": 0.1,
            "caption_dropout": 0.3,
            "prior": {"prompt": "a dog", "path": "class", "images": 3, "weight": 0.5},
        },
        "train": ADAM | {"ema": True, "max_grad_norm": 0.05},
    },
    "sft-flow": {
        "model": {"pretrained": "sd3"},
        "unet": LORA,
        "data": FOLDER_DATA | {"preprocessing": [{"type": "RandomResizedCrop", "size": 16}]},
        "trainer": {"type": "sft", "train_text_encoder": True},
        "train": SGD | {"lr_schedule": {"type": "constant_with_warmup", "warmup_steps": 2}},
    },
    "sft-cascade": {
        "unet": {
            "architecture": {
                "type": "cascade",
                "unets": [BLOCKS, BLOCKS],
                "image_sizes": [4, 8],
                "embedding_dim": 8,
                "image_encoder": "classifier",
            }
        },
        "scheduler": {"num_train_timesteps": 2},
        "sample": {"steps": 2},
        "data": FOLDER_DATA,
        "trainer": {"type": "sft", "timestep_sampling": "loss_aware"},
        "train": SGD | {"batch_size": 8},
    },
    "textual_inversion": {
        "model": {"pretrained": "sdxl"},
        "data": FOLDER_DATA,
        "trainer": TOKEN | {"vector_dropout": 0.3, "vector_shuffle": True},
        "train": ADAM | {"lr_schedule": "constant"},
    },
}

ROLLOUTS = {"rewards": [BRIGHTNESS], "samples_per_epoch": 8}
WATCH = {"every_steps": 2, "seeds": 2, "steps": 2}
KID = {"samples": 4, "metrics": ["kid"], "features": "classifier", "every_steps": 2}

# These are whole run folders, with their ledgers.
SECOND_RELEASE = {
    "branch-budget": {
        "model": {"pretrained": "sd"},
        "unet": LORA,
        "data": PROMPTS,
        "trainer": ROLLOUTS | {"type": "branch", "drift_budget": 0.05, "drift_check_every": 2},
        "train": SGD | {"lr": 10.0, "ema": True, "export_best": True},
        "watch": WATCH,
    },
    "nft": {
        "model": {"pretrained": "sd3"},
        "unet": LORA,
        "data": PROMPTS,
        "trainer": ROLLOUTS | {"type": "nft", "group_size": 4, "old_decay_rate": 0.1},
        "train": ADAM,
        "watch": WATCH,
        "evaluate": KID | {"max_drift": 1000.0},
    },
    "reward_backprop": {
        "model": {"pretrained": "sd"},
        "unet": LORA,
        "data": PROMPTS,
        "trainer": {"type": "reward_backprop", "rewards": [{"type": "tests.plugins:smooth_redness"}], "last_steps": 2},
        "train": ADAM,
        "watch": WATCH,
    },
    "dpo": {
        "model": {"pretrained": "sd"},
        "unet": LORA,
        "data": {"type": "pairs", "path": "pairs", "splits": {"train": 0.8, "val": 0.2}},
        "trainer": {"type": "dpo", "beta": 20},
        "train": ADAM,
    },
}
CASES = FIRST_RELEASE | SECOND_RELEASE
# With a function for 4 updates; with 16 clicks on the brighter pictures; and broken off after update 4 of 8.
CRITIC_RUNS = ("critic", "critic-ratings", "critic-broken-off")


def write_inputs(folder):
    """The tiny models, with weights that depend on their names alone, and the pictures."""
    write_pictures(folder / "pictures", 10, size=(24, 16))
    write_pairs(folder / "pairs", 10)
    for name in MODELS:
        getattr(tiny, name)(folder / name)
        for path in (folder / name).rglob("*.safetensors"):
            weights = {key: _pinned(key, array.shape) for key, array in load_file(path).items()}
            save_file(weights, path, {"format": "pt"})


def _pinned(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        return (values / np.prod(shape[1:]) ** 0.5).astype(np.float32)
    centre = 1 if name.endswith("weight") else 0
    return (centre + values / 10).astype(np.float32)


def train(case, steps, resume=False):
    """Run a case in the working directory, which holds the inputs."""
    raw = CASES[case] | {"output_dir": "run"}
    raw["sample"] = {"steps": 4, "previews": 0} | raw.get("sample", {})
    raw["train"] = {"batch_size": 4, "micro_batch_size": 3, "precision": "fp32", "max_steps": steps} | raw["train"]
    if "splits" in raw.get("data", {}) and not resume:  # which a resumed run must know by itself
        raw = merge(raw, {"data": {"splits": {"by": "order"}}})
    diffusion_rl.train(diffusion_rl.Config.model_validate(raw), resume=resume)


def record(case):
    target = FOLDER / case
    target.mkdir()
    train(case, STOP)
    shutil.copytree("run", target / "run", ignore=shutil.ignore_patterns(".lock"))
    train(case, END, resume=True)
    for name in ("weights", "average"):
        for path in Path("run/checkpoints/step-00000006").glob(f"{name}.safetensors"):
            shutil.copy(path, target)
    shutil.copy("run/metrics.jsonl", target)
    shutil.rmtree("run")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, chdir(scratch):
        write_inputs(Path(scratch))
        for name in sys.argv[1:]:
            record(name)
