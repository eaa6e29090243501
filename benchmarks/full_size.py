"""The starters' models at their real shapes with random weights, and the starters cut down to a few passes."""

import json
import string
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from accelerate import init_empty_weights
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from diffusion_rl import Config, load_config, reward
from diffusion_rl.config.stage import as_json, merge
from diffusion_rl.models import loading
from diffusion_rl.models.source import Source
from diffusion_rl.models.text import clip_tokenizer

SHAPES = json.loads(Path(__file__).with_name("shapes.json").read_text())
STARTERS = [
    *("ddpo_aesthetic", "ddpo_aesthetic_fast", "ddpo_aesthetic_full", "ddpo_compressibility", "ddpo_alignment"),
    *("reward_backprop_aesthetic", "sft_lora", "sft_vpred", "dreambooth", "textual_inversion", "dpo_pickapic"),
    *("critic_sd15", "critic_sdxl", "critic_klein", "critic_klein_edit", "sft_kontext"),
    *("rl_aesthetic", "rl_sdxl", "sft_sdxl", "ddpo_sdxl", "ddpo_sd3", "nft_sd3"),
    *(f"{kind}_{family}" for family in ("klein", "z_image", "flux", "qwen_image") for kind in ("rl", "sft")),
]
_SHARED_FROM = 2e9


@dataclass(frozen=True)
class RandomSource(Source):
    """`name` is a key of shapes.json's "models"."""

    def index(self):
        return SHAPES["models"][self.name]

    def listed(self, component):
        return SHAPES["parts"][self.index()[component]]["_class_name"] if component in self.index() else None

    def scheduler(self):
        return SHAPES["parts"][self.index()["scheduler"]]

    def config_of(self, component):
        return SHAPES["parts"][self.index()[component]]

    def matrix_dtypes(self, kind, subfolder):
        return {"BF16"}

    def load(self, kind, subfolder, dtype=torch.float32):
        shape = SHAPES["parts"][self.index()[subfolder]]
        return random_network(kind, shape, torch.bfloat16 if dtype == "auto" else dtype)

    def tokenizer(self, kind, subfolder=""):
        encoder = self.listed(subfolder.replace("tokenizer", "text_encoder"))
        if encoder.startswith("CLIP"):
            return clip_tokenizer(77)
        if encoder.startswith("T5"):
            pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
            return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
        vocab = {letter: index for index, letter in enumerate(sorted(ByteLevel.alphabet()))}
        return transformers.Qwen2Tokenizer(vocab=vocab, merges=[], chat_template="user: {{ messages[0].content }}")


def random_network(kind, shape, dtype):
    """In the largest networks, weights of one shape are one tensor on the host. On a GPU each gets its own memory."""
    settings = {name: value for name, value in shape.items() if name != "_class_name"}
    with init_empty_weights():
        network = kind(kind.config_class(**settings)) if hasattr(kind, "config_class") else kind(**settings)
    make = cache(random_matrix) if network.num_parameters() > _SHARED_FROM else random_matrix
    weights = {}
    for name, weight in network.named_parameters(remove_duplicate=False):
        is_a_gain = weight.ndim == 1 and not name.endswith("bias")
        weights[name] = torch.ones(weight.shape, dtype=dtype) if is_a_gain else make(weight.shape, dtype)
    network.load_state_dict(weights, strict=False, assign=True)
    return network.eval().requires_grad_(False)


def random_matrix(shape, dtype):
    """As torch's own layers start."""
    bound = shape[1:].numel() ** -0.5 if len(shape) > 1 else 0.01
    return torch.empty(shape, dtype=dtype).uniform_(-bound, bound)


@contextmanager
def random_models():
    def open_source(config):
        return RandomSource(config.pretrained)

    with patch.object(loading, "open_source", open_source), patch.object(loading, "_fingerprints", lambda *_: {}):
        yield


@reward(differentiable=True)
class StandIn(torch.nn.Module):
    """A CLIP image tower in fp32, with spare weights that bring it to the size of the reward that it stands for."""

    def __init__(self, tower, gib):
        super().__init__()
        self.tower = random_network(transformers.CLIPVisionModel, SHAPES["parts"][tower], torch.float32)
        spare = max(0, int(gib * 2**30) - 4 * self.tower.num_parameters())
        self.register_buffer("spare", torch.empty(spare, dtype=torch.uint8))

    def forward(self, images, prompts):
        side = self.tower.config.image_size
        return self.tower(torch.nn.functional.interpolate(images, side)).pooler_output[:, 0]


def shortened(starter, folder, small=False, overrides=()):
    """The starter with its own sizes of images and batches, but few steps and samples, and made-up data in `folder`."""
    raw = as_json(load_config(starter, overrides))
    trainer, train = raw["trainer"], raw["train"]
    changes = {
        "output_dir": str(folder / "run"),
        "sample": {"steps": 4, "previews": min(raw["sample"]["previews"], raw["sample"]["batch_size"])},
        "train": {"batch_size": train["micro_batch_size"], "export_best": False, "validate_every_steps": None},
        "trainer": {},
        "evaluate": None,
    }
    if "rewards" in trainer:
        rewards = [_stand_in(entry, small) for entry in trainer["rewards"]]
        changes |= {"trainer": {"rewards": rewards, "sample": None}, "watch": False}
        if starter.endswith("_edit"):
            changes["data"] = {"source": str(_pictures(folder / "data") / "edits.csv")}
    else:
        changes["data"] = {"path": str(_pictures(folder / "data")), "splits": None, "cache_dir": None, "workers": 0}
        if raw["data"].get("source_path"):
            changes["data"]["source_path"] = str(_pictures(folder / "sources"))
    if trainer["type"] == "critic":
        scores = max(4, raw["sample"]["batch_size"])
        changes["trainer"] |= {"first_scores": scores, "samples_per_epoch": scores, "rounds": 1, "strength": 3}
    elif "samples_per_epoch" in trainer:
        batch = max(2 * train["micro_batch_size"], raw["sample"]["batch_size"])
        updates = 1 if trainer["samples_per_epoch"] == train["batch_size"] else 2
        changes["train"]["batch_size"] = batch
        changes["trainer"] |= {"samples_per_epoch": updates * batch, "group_size": trainer["group_size"] and 2}
    if trainer.get("window"):
        changes["trainer"]["window"] = {"earliest": 0, "latest": 0, "tail_steps": 1}
    if trainer["type"] == "branch":
        changes["trainer"] |= {"latest": 0, "tail_steps": 1}
    if trainer.get("drift_budget"):  # whose probes are slow, and need no more memory than a rollout
        changes["trainer"] |= {"drift_budget": None, "anchor_weight": 0.1}
    if trainer.get("prior"):
        changes["trainer"]["prior"] = {"path": str(folder / "class"), "images": 2}
    if small:
        changes |= {"model": {"pretrained": "small"}, "sample": changes["sample"] | {"size": 16}}
    return merge(raw, changes)


def _stand_in(entry, small):
    if entry["type"] not in SHAPES["rewards"]:
        return entry
    options = {"tower": "small tower", "gib": 0} if small else SHAPES["rewards"][entry["type"]]
    kind = "benchmarks.full_size:StandIn"
    return {"type": kind, "name": entry["type"], "options": options, "offload": entry["offload"]}


def _pictures(folder):
    """A folder of captioned pictures that is one of pairs and of sources too."""
    folder.mkdir()
    for number in range(8):
        Image.effect_noise((64, 64), 64).save(folder / f"{number}.png")
    rows = [
        {"file_name": f"{n}.png", "prompt": "a picture", "chosen": f"{n}.png", "rejected": "0.png"} for n in range(8)
    ]
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "edits.csv").write_text("prompt,source\nmake it blue,0.png\n")
    return folder


def validated(raw, **sections):
    return Config.model_validate(merge(raw, sections))
