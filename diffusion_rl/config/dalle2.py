"""Convert a config of DALLE2-pytorch's `train_decoder`. Nothing that the file names is run or opened."""

import re
from pathlib import Path
from typing import Any

from diffusion_rl import limits
from diffusion_rl.config.loading import validate
from diffusion_rl.config.parsing import read_json, whole_numbers
from diffusion_rl.config.stage import Config
from diffusion_rl.errors import InputError
from diffusion_rl.trees import without_nulls

_ENDLESS = 9999999  # the source's default for end_shard
_STAND_IN_SHARDS = 1000
_DEFAULT_SPLITS = {"train": 0.75, "val": 0.15, "test": 0.1}
_TRANSFORM_KEYS = {"RandomResizedCrop": ("size", "scale", "ratio"), "RandomHorizontalFlip": ("p",)}

# Why a field is not carried over, by the end of its path.
_WHY_NOT = {
    "attn_dim_head": "a head's width is its level's width divided by the number of heads",
    "device": "the launcher chooses the device; use CUDA_VISIBLE_DEVICES",
    "reduction": "LPIPS is always a mean",
    "save_latest": "the latest checkpoint is always kept",
    "ToTensor": "images always become tensors",
    **dict.fromkeys(("wandb_entity", "wandb_project", "verbose"), "the tracker is not wandb"),
    **dict.fromkeys(("load.run_path", "load.file_path", "load.resume"), "load.source does not use it"),
    "IS.feature": "the Inception Score is computed from the logits, and of the generated images",
}


class _Fields:
    """The source's fields by dotted path. Each is taken once, so that those left over can be reported."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.raw = raw
        self.left = _flatten(raw)
        self.notes: list[str] = []

    def take(self, path: str, default: Any = None) -> Any:
        value = self.left.pop(path, None)
        return default if value is None or value == "" else value

    def has(self, path: str) -> bool:
        """Say whether a section is switched on. An empty one counts as taken."""
        is_switched_on = self.take(path) not in (None, False)
        return is_switched_on or any(name.startswith(f"{path}.") for name in self.left)

    def note(self, path: str, text: str) -> None:
        self.notes.append(f"{path}: {text}")


def _flatten(node: Any, path: str = "") -> dict[str, Any]:
    """Return the values by dotted path. Of the lists, only `unets` is opened."""
    if path == "unets":
        node = dict(enumerate(node))
    if not isinstance(node, dict) or not node:
        return {path: whole_numbers(node)}
    values = {}
    for name, child in node.items():
        values.update(_flatten(child, f"{path}.{name}" if path else name))
    return values


def convert(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Return our config, and a note for each field that was changed or left out."""
    raw = read_json(path, max_bytes=limits.CONFIG_BYTES)
    if "unets" not in raw and isinstance(raw.get("decoder"), dict) and "unets" in raw["decoder"]:
        raw["unets"] = raw["decoder"].pop("unets")
    if not (isinstance(raw.get("unets"), list) and raw["unets"] and isinstance(raw.get("data"), dict)):
        raise InputError(f"{path}: not a DALLE2-pytorch decoder config, which has unets and data")
    fields = _Fields(raw)
    try:
        config = without_nulls(_config(fields))
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path}: a field has an unexpected type or value: {error}") from None
    for name in fields.left:
        fields.note(name, f"not carried over: {_why_not(name)}")
    validate(Config, config, f"{path}, converted")
    return config, fields.notes


def _why_not(path: str) -> str:
    for ending, reason in _WHY_NOT.items():
        if path.endswith(ending):
            return reason
    return "it has no counterpart here"


def _is_remote(url: str) -> bool:
    return re.match(r"pipe:|\w+://", url) is not None


def _config(fields: _Fields) -> dict[str, Any]:
    take = fields.take
    data = _data(fields)
    timesteps = take("decoder.timesteps", 1000)
    betas = take("decoder.beta_schedule", "cosine")
    scheduler = {"num_train_timesteps": timesteps, "beta_schedule": betas}
    if betas in ("linear", "quadratic", "sigmoid"):  # the source scales these to the number of timesteps
        scheduler |= {"beta_start": 0.1 / timesteps, "beta_end": min(20 / timesteps, 0.999)}
    fields.note("decoder.timesteps", "sampling visits at most 50 of them, without guidance; see the sample section")
    return {
        "seed": take("seed"),
        "output_dir": take("tracker.data_path", "runs/decoder"),
        "unet": {"architecture": _architecture(fields), "train_mask": take("train.unet_training_mask")},
        "scheduler": scheduler,
        "sample": {"steps": min(50, timesteps), "guidance_scale": 1.0, "previews": take("train.n_sample_images", 6)},
        "data": data,
        "trainer": {
            "type": "sft",
            "loss": take("decoder.loss_type", "l2"),
            "min_snr_gamma": False,
            "caption_dropout": take("decoder.image_cond_drop_prob", 0.1),
        },
        "train": _train(fields),
        "evaluate": _evaluate(fields),
        "tracker": _tracker(fields),
        "load": _load(fields),
    }


def _architecture(fields: _Fields) -> dict[str, Any]:
    take = fields.take
    channels = take("decoder.channels", 3)
    unets = []
    for index in range(len(fields.raw["unets"])):
        at = f"unets.{index}"
        dim = take(f"{at}.dim")
        if dim is None:
            raise ValueError(f"{at}.dim is missing")
        if take(f"{at}.channels", channels) != channels:
            fields.note(f"{at}.channels", "not carried over: all UNets have decoder.channels")
        widths = [dim * factor for factor in take(f"{at}.dim_mults", [1, 2, 4, 8])]
        unets.append({"widths": widths, "layers_per_block": 2, "heads": take(f"{at}.attn_heads", 8)})
    unets[0]["condition_dim"] = take("unets.0.cond_dim")
    fields.note("unets", "built from diffusers' blocks, so DALLE2-pytorch's checkpoints cannot be loaded")
    return {
        "type": "cascade",
        "unets": unets,
        "image_size": take("decoder.image_size"),
        "image_sizes": take("decoder.image_sizes"),
        "channels": channels,
        "embedding_dim": take("unets.0.image_embed_dim"),
        "learned_variance": take("decoder.learned_variance", True),
    }


def _urls(fields: _Fields) -> str:
    url = fields.take("data.webdataset_base_url", "")
    width = fields.take("data.shard_width", 6)
    first = fields.take("data.start_shard", 0)
    last = fields.take("data.end_shard", _ENDLESS)
    if "{}" not in url:
        raise ValueError("data.webdataset_base_url needs {} for the shard's number")
    if last == _ENDLESS and not _is_remote(url):
        fields.note("data.end_shard", "all the shards that exist are used")
        if first:
            fields.note("data.start_shard", "not carried over: to leave shards out, write a range in data.urls")
        return url.replace("{}", "[0-9]" * width)
    if last == _ENDLESS:
        last = first + _STAND_IN_SHARDS - 1
        fields.note(
            "data.end_shard", f"remote shards cannot be listed; {last} stands in: set the true end in data.urls"
        )
    if url.startswith("pipe:"):
        fields.note("data.webdataset_base_url", "runs a command, so training needs --allow-pipe")
    numbers = f"{first:0{width}}..{last:0{width}}"
    return url.replace("{}", "{" + numbers + "}")


def _preprocessing(fields: _Fields) -> list[dict[str, Any]]:
    transforms = []
    for name in fields.raw["data"].get("preprocessing") or {}:
        at = f"data.preprocessing.{name}"
        if name in _TRANSFORM_KEYS and fields.has(at):
            arguments = {key: fields.take(f"{at}.{key}") for key in _TRANSFORM_KEYS[name]}
            transforms.append({"type": name, **arguments})
    return transforms


def _data(fields: _Fields) -> dict[str, Any]:
    take = fields.take
    splits = {name: take(f"data.splits.{name}", share) for name, share in _DEFAULT_SPLITS.items()}
    urls = _urls(fields)
    epoch_samples = take("train.epoch_samples")
    if not epoch_samples and _is_remote(urls):
        fields.note("train.epoch_samples", "remote shards are not counted; set data.epoch_samples before training")
    embeddings = take("data.embeddings_url")
    return {
        "type": "webdataset",
        "urls": urls,
        "embeddings": {"path": embeddings, "index_width": take("data.index_width") if embeddings else None},
        "workers": take("data.num_workers", 4),
        "splits": splits,
        "shuffle": take("data.shuffle_train"),
        "resample": take("data.resample_train"),
        "epoch_samples": epoch_samples,
        "validation_samples": take("train.validation_samples") if splits["val"] else None,
        "preprocessing": _preprocessing(fields),
    }


def _train(fields: _Fields) -> dict[str, Any]:
    take = fields.take
    batch_size = take("data.batch_size", 64)
    fields.note("data.batch_size", "is now the batch over all processes, not of each")
    for name in ("lr", "wd"):
        values = fields.left.get(f"train.{name}")
        if isinstance(values, list):
            fields.left[f"train.{name}"] = values[0]
            fields.note(f"train.{name}", "all UNets take the first value")
    ema = {"decay": take("train.ema_beta", 0.99)} if take("train.use_ema", True) else False
    has_validation = fields.raw["data"].get("splits", {}).get("val", _DEFAULT_SPLITS["val"])
    return {
        "epochs": take("train.epochs", 20),
        "batch_size": batch_size,
        "micro_batch_size": batch_size,
        "lr": take("train.lr", 1e-4),
        "weight_decay": take("train.wd", 0.01),
        "max_grad_norm": take("train.max_grad_norm", 0.5),
        "precision": "auto" if take("train.amp") else "fp32",
        "ema": ema,
        "save_every_samples": take("train.save_every_n_samples", 100000),
        "keep_checkpoints": "all" if take("train.save_all") else None,
        "keep_best": take("train.save_best"),
        "validate_every_epochs": 1 if has_validation else None,
    }


def _evaluate(fields: _Fields) -> dict[str, Any] | None:
    take = fields.take
    metrics = [name.lower() for name in ("FID", "KID", "IS", "LPIPS") if fields.has(f"evaluate.{name}")]
    if not metrics:
        return None
    fid_layer = take("evaluate.FID.feature")
    kid_layer = take("evaluate.KID.feature")
    if fid_layer and kid_layer and fid_layer != kid_layer:
        fields.note("evaluate.KID.feature", "not carried over: KID uses FID's layer")
    return {
        "every_epochs": 1,
        "samples": take("evaluate.n_evaluation_samples", 1000),
        "metrics": metrics,
        "inception_layer": fid_layer or kid_layer or None,
        "kid_subsets": take("evaluate.KID.subsets"),
        "kid_subset_size": take("evaluate.KID.subset_size"),
        "is_splits": take("evaluate.IS.splits"),
        "lpips_net": take("evaluate.LPIPS.net_type"),
    }


def _tracker(fields: _Fields) -> dict[str, Any]:
    take = fields.take
    kind = take("tracker.tracker_type", "console")
    if kind != "wandb":
        return {"type": kind}
    prefix = "tracker.init_config."
    return {
        "type": "wandb",
        "entity": take("tracker.wandb_entity"),
        "project": take("tracker.wandb_project"),
        "console": take("tracker.verbose", False),
        "extra": {name.removeprefix(prefix): take(name) for name in list(fields.left) if name.startswith(prefix)},
    }


def _load(fields: _Fields) -> dict[str, Any] | None:
    source = fields.take("load.source")
    if not source:
        return None
    fields.note("load", "must name a run of diffusion_rl; DALLE2-pytorch's checkpoints cannot be loaded")
    path = fields.take("load.run_path" if source == "wandb" else "load.file_path")
    return {"source": "file" if source == "local" else source, "path": path, "resume": fields.take("load.resume")}
