"""All that stored runs of earlier releases need. They are upgraded as they are read."""

import re
from copy import deepcopy
from pathlib import Path
from typing import Any

from diffusion_rl.config.base import EXPORT_MANIFEST, Section, is_resumable
from diffusion_rl.config.data import ImagesConfig, Splits
from diffusion_rl.config.model import ModelConfig
from diffusion_rl.config.rewards import ClassifierConfig
from diffusion_rl.config.sections import EvaluationSampler
from diffusion_rl.config.stage import RunConfig, Stage
from diffusion_rl.config.train import TrainConfig
from diffusion_rl.config.trainers import CriticConfig, RewardBackpropConfig
from diffusion_rl.runs.layout import (
    CHECKPOINT_INDEX,
    COMPONENT,
    FILES,
    IN_FOLDERS,
    LEDGER,
    checkpoint_files,
    json_object,
    named_like_a_runs,
)

_CHANGED_DEFAULTS: dict[type[Section], tuple[str, ...]] = {
    TrainConfig: ("lr",),
    ModelConfig: ("few_steps", "ends_clean"),
    RewardBackpropConfig: ("normalize_gradient", "random_step"),
    CriticConfig: ("first_scores", "strength"),
    ClassifierConfig: ("score",),
    EvaluationSampler: ("eta",),
    ImagesConfig: ("layout", "crop_sources"),
    Splits: ("by",),
}


def upgrade_index(index: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's index in the present format."""
    if index["format_version"] >= 3:
        return index
    index = deepcopy(index)
    upgrade_config(index["config"])
    if index["format_version"] == 1:
        return _from_format_1(index)
    return _with_stored_pool(index) if index["config"]["trainer"]["type"] == "critic" else index


def _with_stored_pool(index: dict[str, Any]) -> dict[str, Any]:
    """Such a critic kept features and latents in the place of its pictures. One that had ratings has the pictures."""
    old = index["state"]["trainer"]
    stored = old["pool"] | {"rollouts": old["rollouts"], "scores_asked": old["scores_asked"]}
    stored["recipe"] = {"noise_share": 0.2, "has_late_blocks": False}
    has_scores = bool(stored["prompts"]) and "absorbed" not in old
    pool = stored if has_scores else None
    index["state"]["trainer"] = {"has_had_signal": old["has_had_signal"], "chosen_strength": None, "stored_pool": pool}
    return index


def _from_format_1(index: dict[str, Any]) -> dict[str, Any]:
    state = index["state"]
    for name in ("best_score", "best_by_watch", "drift"):  # which are read from the metrics now
        state["progress"].pop(name, None)
    if index["config"]["trainer"].get("drift_budget"):
        state["budget"] = state["trainer"].pop("budget", None)
    if "rewards" in index["config"]["trainer"]:
        state["trainer"]["has_had_signal"] = True
    return index


def upgrade_config(saved: dict[str, Any]) -> None:
    """Write into a saved config what its run did before there was a key for it."""
    if (saved.get("model") or {}).get("pretrained"):
        saved["model"]["few_steps"] = saved["model"].get("few_steps") or False
    if saved.get("model"):
        saved["model"].setdefault("ends_clean", False)
    if (evaluate := saved.get("evaluate")) and "sample" not in evaluate:
        evaluate["sample"] = {"eta": saved["sample"].get("eta", 1.0)}
    if (data := saved.get("data")) and data["type"] == "folder":
        data.setdefault("layout", "plain")
    if data and data["type"] != "prompts":
        data.setdefault("crop_sources", True)
    if data and data.get("splits"):
        data["splits"].setdefault("by", "order")


def with_stored_behaviour(stage: Stage, saved: RunConfig) -> Stage:
    """`stage`, with the saved values of the keys that it leaves out and whose default may have changed."""
    if saved.model.few_steps and stage.model.few_steps is None:  # it was recognised, and given its makers' settings
        stage = stage.with_value("sample.sampler", stage.sample.sampler or saved.sample.sampler)
        stage = stage.with_value("sample.timesteps", stage.sample.timesteps or saved.sample.timesteps)
        stage = stage.with_value("scheduler.shift", stage.scheduler.shift or saved.scheduler.shift)
    return _inheriting(stage, saved)


def _inheriting(own: Any, saved: Any) -> Any:
    if isinstance(own, list) and isinstance(saved, list) and len(own) == len(saved):
        return list(map(_inheriting, own, saved))
    if not (isinstance(own, Section) and isinstance(saved, Section)):
        return own
    changed_defaults = [name for kind, names in _CHANGED_DEFAULTS.items() if isinstance(own, kind) for name in names]
    changes = {}
    for name, value in own:
        is_left_out = own.leaves_out(name) or (value is None and not is_resumable(type(own), name))
        if is_left_out and name in changed_defaults and type(saved) is type(own):
            changes[name] = getattr(saved, name)
        elif (inherited := _inheriting(value, getattr(saved, name, None))) != value:
            changes[name] = inherited
    return own.model_copy(update=changes) if changes else own


def with_stored_end(stage: Stage, saved: RunConfig, checkpoint: Path, index: dict[str, Any]) -> Stage:
    """A run on ratings with a checkpoint of format 2 ended when they were used up, and stays finished."""
    is_rated = isinstance(saved.trainer, CriticConfig) and saved.trainer.asks_a_person and index["format_version"] == 2
    has_ended = json_object(checkpoint.parents[1] / "export" / EXPORT_MANIFEST).get("step") == index["step"]
    if not (is_rated and has_ended and stage.train.max_steps == saved.train.max_steps):
        return stage
    return stage.with_value("train.max_steps", index["step"]).with_value("train.lr_schedule", saved.train.lr_schedule)


def upgrade_row(row: dict[str, Any]) -> dict[str, Any]:
    """A row of metrics. Before `eval/variety` was logged, `eval/drift` was the KID from the starting model."""
    if "eval/drift" in row and "eval/variety" not in row:
        row["eval/kid_mean"] = row.pop("eval/drift")
    return row


def unrecorded_run_files(folder: Path) -> set[Path]:
    """The files of a run from before runs kept a record. A folder that holds no such run has none."""
    checkpoints = checkpoint_files(folder)
    config = json_object(folder / "config.json")
    is_resolved = {"output_dir", "load"} <= config.keys() and ("stages" in config or "tracker" in config)
    if not (is_resolved and (checkpoints or "torch" in json_object(folder / "versions.json"))):
        return checkpoints
    return {file for file in named_like_a_runs(folder) if _could_be_the_runs(file, folder)}


def _could_be_the_runs(file: Path, folder: Path) -> bool:
    name = file.relative_to(folder).as_posix()
    match = IN_FOLDERS.fullmatch(name)
    if match is None:
        return name in FILES and name not in (LEDGER, "watch.jsonl")  # which no such run wrote
    if file.is_symlink():
        return False
    if name.startswith("checkpoints/step-"):  # which were written whole, with their index
        return file.with_name(CHECKPOINT_INDEX).exists()
    if match["export"] is None:
        return True
    is_of_a_pipeline = re.fullmatch(COMPONENT, file.parent.name) and file.parent.name != "scheduler"
    if is_of_a_pipeline and not (folder / match["export"] / "model_index.json").exists():
        return False
    # An export has one `learned_embeds.safetensors` or several with longer names, and never both.
    is_a_copy = file.name.startswith("learned_embeds-") and file.with_name("learned_embeds.safetensors").exists()
    return (folder / match["export"] / EXPORT_MANIFEST).exists() and not is_a_copy
