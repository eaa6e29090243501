"""Every training that went into a model: earlier stages, runs that it was loaded from, and its own."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from diffusion_rl.config.base import EXPORT_MANIFEST
from diffusion_rl.config.trainers import SubjectConfig
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.layout import json_object


class Training(NamedTuple):
    trainer: str
    rewards: list[str]
    words: list[str]
    """What to put in a prompt to call it up."""


def training_of(config: dict[str, Any]) -> Training:
    """`config` is that of one stage, as it is saved."""
    trainer = {"type": ""} | config["trainer"]
    if ":" in trainer["type"]:  # a plug-in's keys mean what it likes
        trainer = {"type": trainer["type"]}
    rewards = [own.get("name") or own["type"].rpartition(":")[2] for own in trainer.get("rewards") or []]
    caption = (config.get("data") or {}).get("caption") or ""
    if subject := trainer.get("subject"):
        caption = SubjectConfig.model_construct(**subject).prompt
    placeholders = [token["placeholder"] for token in trainer.get("tokens") or []]
    words = [caption, *(placeholder for placeholder in placeholders if placeholder not in caption)]
    return Training(trainer["type"], rewards, list(filter(None, words)))


def trainings_in(path: Path) -> list[Training]:
    """Those of an export, or of the run that `path` is or lies in."""
    if manifest := json_object(path / EXPORT_MANIFEST):
        return [Training(**own) for own in manifest.get("trainings", [])] or [training_of(manifest["config"])]
    run = next((run for run in map(RunFolder, [path, *path.parents[:2]]) if run.is_a_run), None)
    started = [stage for stage in run.stages() or [run] if stage.config.exists()] if run else []
    return [*earlier_trainings(started[-1]), training_of(started[-1].read_config())] if started else []


def earlier_trainings(stage: RunFolder) -> list[Training]:
    """Those before a stage's own. A run notes them as it starts, because what it loads may be moved later."""
    whole = stage.whole_run
    names = [own.path.name for own in whole.stages()]
    before = whole.stages()[: names.index(stage.path.resolve().name)] if whole is not stage else []
    loaded = [Training(**own) for own in whole.read_notes().get("loaded_trainings", [])]
    return [*loaded, *(training_of(own.read_config()) for own in before if own.config.exists())]


def trigger_words(trainings: Iterable[Training]) -> list[str]:
    return list(dict.fromkeys(word for training in trainings for word in training.words))
