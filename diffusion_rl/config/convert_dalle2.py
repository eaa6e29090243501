"""Convert a config of DALLE2-pytorch's `train_decoder`. Nothing that the file names is run or opened."""

import re
from pathlib import Path
from typing import Any

from diffusion_rl.config.loading import validate
from diffusion_rl.config.parsing import read_json
from diffusion_rl.config.root import Config
from diffusion_rl.errors import InputError

_ENDLESS = 9999999
_STAND_IN_SHARDS = 1000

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
        self.raw, self.notes = raw, list[str]()
        self.left = dict(self._flatten(raw, ""))

    def _flatten(self, node: Any, path: str) -> list[tuple[str, Any]]:
        items = enumerate(node) if path == "unets" else node.items() if isinstance(node, dict) and node else None
        if items is None:
            return [(path, node)]
        return [pair for name, value in items for pair in self._flatten(value, f"{path}.{name}".lstrip("."))]

    def take(self, path: str, default: Any = None) -> Any:
        value = self.left.pop(path, None)
        return default if value is None or value == "" else value

    def has(self, path: str) -> bool:
        """Whether a section is switched on. An empty one counts as taken."""
        return self.take(path) not in (None, False) or any(name.startswith(f"{path}.") for name in self.left)

    def note(self, path: str, text: str) -> None:
        self.notes.append(f"{path}: {text}")


def convert(path: Path) -> tuple[dict[str, Any], list[str]]:
    """Our config, and a note for each field that was changed or left out."""
    raw = read_json(path)
    if "unets" not in raw and isinstance(raw.get("decoder"), dict) and "unets" in raw["decoder"]:
        raw["unets"] = raw["decoder"].pop("unets")
    if not (isinstance(raw.get("unets"), list) and raw["unets"] and isinstance(raw.get("data"), dict)):
        raise InputError(f"{path}: not a DALLE2-pytorch decoder config, which has unets and data")
    fields = _Fields(raw)
    try:
        config = _without_nulls(_config(fields))
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path}: a field has an unexpected type or value: {error}") from None
    for name in fields.left:
        why = next((text for end, text in _WHY_NOT.items() if name.endswith(end)), "it has no counterpart here")
        fields.note(name, f"not carried over: {why}")
    validate(Config, config, f"{path}, converted")
    return config, fields.notes


def _config(fields: _Fields) -> dict[str, Any]:
    take, data = fields.take, _data(fields)
    levels, betas = take("decoder.timesteps", 1000), take("decoder.beta_schedule", "cosine")
    scheduler = {"num_train_timesteps": levels, "beta_schedule": betas}
    if betas in ("linear", "quadratic", "sigmoid"):  # the source scales these to the number of timesteps
        scheduler |= {"beta_start": 0.1 / levels, "beta_end": min(20 / levels, 0.999)}
    fields.note("decoder.timesteps", "sampling visits at most 50 of them, without guidance; see the sample section")
    return {
        "seed": take("seed"),
        "output_dir": take("tracker.data_path", "runs/decoder"),
        "unet": {"architecture": _architecture(fields), "train_mask": take("train.unet_training_mask")},
        "scheduler": scheduler,
        "sample": {"steps": min(50, levels), "guidance_scale": 1.0, "previews": take("train.n_sample_images", 6)},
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
    take, unets = fields.take, []
    channels = take("decoder.channels", 3)
    for index in range(len(fields.raw["unets"])):
        at = f"unets.{index}"
        if (dim := take(f"{at}.dim")) is None:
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
    url, width = fields.take("data.webdataset_base_url", ""), fields.take("data.shard_width", 6)
    first, last = fields.take("data.start_shard", 0), fields.take("data.end_shard", _ENDLESS)
    if "{}" not in url:
        raise ValueError("data.webdataset_base_url needs {} for the shard's number")
    if last == _ENDLESS and not re.match(r"pipe:|\w+://", url):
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
    return url.replace("{}", f"{{{first:0{width}}..{last:0{width}}}}")


def _data(fields: _Fields) -> dict[str, Any]:
    take, transforms = fields.take, []
    for name, value in (fields.raw["data"].get("preprocessing") or {}).items():
        at = f"data.preprocessing.{name}"
        if name in ("RandomResizedCrop", "RandomHorizontalFlip") and fields.has(at):
            known = ("size", "scale", "ratio") if name == "RandomResizedCrop" else ("p",)
            transforms.append({"type": name, **{key: take(f"{at}.{key}") for key in known if value is not True}})
    splits = {
        name: take(f"data.splits.{name}", share) for name, share in {"train": 0.75, "val": 0.15, "test": 0.1}.items()
    }
    urls, epoch_samples = _urls(fields), take("train.epoch_samples")
    if not epoch_samples and re.match(r"pipe:|\w+://", urls):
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
        "preprocessing": transforms,
    }


def _train(fields: _Fields) -> dict[str, Any]:
    take = fields.take
    batch_size = take("data.batch_size", 64)
    fields.note("data.batch_size", "is now the batch over all processes, not of each")
    for name in ("lr", "wd"):
        if isinstance(values := fields.left.get(f"train.{name}"), list):
            fields.left[f"train.{name}"] = values[0]
            fields.note(f"train.{name}", "all UNets take the first value")
    return {
        "epochs": take("train.epochs", 20),
        "batch_size": batch_size,
        "micro_batch_size": batch_size,
        "lr": take("train.lr", 1e-4),
        "weight_decay": take("train.wd", 0.01),
        "max_grad_norm": take("train.max_grad_norm", 0.5),
        "precision": "auto" if take("train.amp") else "fp32",
        "ema": take("train.use_ema", True) and {"decay": take("train.ema_beta", 0.99)},
        "save_every_samples": take("train.save_every_n_samples", 100000),
        "keep_checkpoints": "all" if take("train.save_all") else None,
        "keep_best": take("train.save_best"),
        "validate_every_epochs": 1 if fields.raw["data"].get("splits", {}).get("val", 1) else None,
    }


def _evaluate(fields: _Fields) -> dict[str, Any] | None:
    take = fields.take
    if not (metrics := [name.lower() for name in ("FID", "KID", "IS", "LPIPS") if fields.has(f"evaluate.{name}")]):
        return None
    layers = [layer for name in ("FID", "KID") if (layer := take(f"evaluate.{name}.feature"))]
    if len(set(layers)) > 1:
        fields.note("evaluate.KID.feature", "not carried over: KID uses FID's layer")
    return {
        "every_epochs": 1,
        "samples": take("evaluate.n_evaluation_samples", 1000),
        "metrics": metrics,
        "inception_layer": layers[0] if layers else None,
        "kid_subsets": take("evaluate.KID.subsets"),
        "kid_subset_size": take("evaluate.KID.subset_size"),
        "is_splits": take("evaluate.IS.splits"),
        "lpips_net": take("evaluate.LPIPS.net_type"),
    }


def _tracker(fields: _Fields) -> dict[str, Any]:
    take = fields.take
    if (kind := take("tracker.tracker_type", "console")) != "wandb":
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
    if not (source := fields.take("load.source")):
        return None
    fields.note("load", "must name a run of diffusion_rl; DALLE2-pytorch's checkpoints cannot be loaded")
    path = fields.take("load.run_path" if source == "wandb" else "load.file_path")
    return {"source": "file" if source == "local" else source, "path": path, "resume": fields.take("load.resume")}


def _without_nulls(node: Any) -> Any:
    if isinstance(node, dict):
        return {name: _without_nulls(value) for name, value in node.items() if value is not None}
    return [_without_nulls(item) for item in node] if isinstance(node, list) else node
