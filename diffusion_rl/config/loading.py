"""From a file or a dict to a validated config, and to its plan."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from diffusion_rl import limits
from diffusion_rl.config.messages import explain
from diffusion_rl.config.parsing import apply_override, read_json
from diffusion_rl.config.stage import Config, Stage, every_stage_sets
from diffusion_rl.config.starters import starter_file
from diffusion_rl.errors import InputError
from diffusion_rl.plugins import IN_MEMORY

_SAVED_CONFIGS = ("config.json", "steer.json", "teach.json")
Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], raw: Any, source: str, prefix: str = "", is_new: bool = False) -> Model:
    """Validate `raw`, or raise InputError with one line for each problem. Unless it `is_new`, a run stored it."""
    try:
        return model.model_validate(raw, context={"is_new": is_new})
    except ValidationError as error:
        raise InputError("\n".join(f"{source}: {line}" for line in explain(error, raw, model, prefix))) from None


def overridden(config: Config, overrides: Iterable[str], settable: Sequence[str], purpose: str) -> Config:
    """`config` with KEY.PATH=VALUE applied. Each changed section is validated alone, and not against the others."""
    for assignment in overrides:
        key = assignment.partition("=")[0]
        if not any(f"{key}.".startswith(f"{allowed}.") for allowed in settable) or "." not in key:
            raise InputError(f"--set {key}: only {', '.join(settable)} apply to {purpose}")
        name = assignment.partition(".")[0]
        section = getattr(config, name)
        raw = {name: section.model_dump(mode="json", exclude_unset=True)}
        apply_override(raw, assignment)
        changed = validate(type(section), raw[name], "--set", name, is_new=True)
        # Validation gave the keys that are left out their general defaults, and a trainer may have its own.
        config = config.with_value(name, changed.with_defaults(**dict(section)))
    return config


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read and validate a JSON config, or a starter config by its bare name. `overrides` are KEY.PATH=VALUE."""
    is_a_name = str(path).isidentifier() and not Path(path).is_file()
    file = starter_file(str(path)) if is_a_name else os.path.expanduser(path)
    is_saved = belongs_to_its_folder(Path(file))
    raw = read_json(file, max_bytes=limits.TEXT_FILE_BYTES if is_saved else limits.CONFIG_BYTES)
    raw.pop("$schema", None)
    if is_saved:
        raw["output_dir"] = str(Path(file).parent)
    for assignment in overrides:
        apply_override(raw, assignment)
        key = assignment.partition("=")[0].strip()
        if every_stage_sets(raw, key):
            raise InputError(f"--set {key}: has no effect, because every stage has its own; set stages.NAME.{key}")
    is_new = not (is_saved and Path(file).name == "config.json")
    return validate(Config, raw, str(path), is_new=is_new).located_in(Path(file).absolute().parent)


def is_our_schema(path: str) -> bool:
    """It lies among the configs, so that `configs/*.json` names it too."""
    with suppress(InputError):
        raw = read_json(path)
        return "json-schema.org" in str(raw.get("$schema")) and "TrainConfig" in raw.get("$defs", {})
    return False


def belongs_to_its_folder(file: Path) -> bool:
    """A config that a command wrote into a run's folder acts on that folder, wherever it was moved or copied."""
    return file.name in _SAVED_CONFIGS and file.with_name("versions.json").is_file()


class Separated(NamedTuple):
    config: Any
    objects: dict[str, object]
    """By the references that stand in their place."""


def separate_rewards(raw: Any) -> Separated:
    """Take the functions and objects out of every list of rewards. `raw` is left as it is."""
    objects: dict[str, object] = {}
    # The trainers' come first, so that they keep their names when a resumed run changes the others.
    for section in ("trainer", "evaluate", "watch"):
        raw = _with_references(raw, section, objects)
    return Separated(raw, objects)


def _with_references(raw: Any, section: str, objects: dict[str, object]) -> Any:
    """A config or a stage, with references in one of its sections. What is malformed is left for validation."""
    if not isinstance(raw, dict):
        return raw
    settings = raw.get(section)
    if isinstance(settings, dict) and isinstance(settings.get("rewards"), list):
        rewards = [_entry(reward, objects) for reward in settings["rewards"]]
        raw = raw | {section: settings | {"rewards": rewards}}
    if isinstance(raw.get("stages"), list):
        raw = raw | {"stages": [_with_references(stage, section, objects) for stage in raw["stages"]]}
    return raw


def _entry(reward: Any, objects: dict[str, object]) -> Any:
    if callable(reward):
        return {"type": _reference(reward, objects)}
    if isinstance(reward, dict) and callable(reward.get("type")):
        return reward | {"type": _reference(reward["type"], objects)}
    return reward


def _reference(scorer: object, objects: dict[str, object]) -> str:
    """Different objects of one name, such as two lambdas, are numbered in order."""
    stem = IN_MEMORY + _name(scorer)
    reference = stem
    number = 1
    while objects.setdefault(reference, scorer) is not scorer:
        number += 1
        reference = f"{stem}_{number}"
    return reference


def _name(scorer: object) -> str:
    if isinstance(scorer, partial):
        return _name(scorer.func)
    own = getattr(scorer, "__name__", type(scorer).__name__)
    identifier = re.search(r"[A-Za-z_]\w*", own, re.ASCII)  # a lambda's name is in angle brackets
    return identifier[0] if identifier else "reward"


def check_process_count(stage: Stage, processes: int) -> None:
    if stage.train.batch_size < processes:
        raise InputError(
            f"train.batch_size ({stage.train.batch_size}) is less than the {processes} processes, over all of which it "
            f"counts; use --set train.batch_size={processes} or more, or fewer processes"
        )


def what_trains(stage: Stage, loaded_rank: int | None = None) -> str:
    if stage.trainer_settings.type == "textual_inversion":
        return "the new tokens alone"
    lora = stage.unet.lora
    if lora and stage.load and not (loaded_rank or "rank" in lora.model_fields_set):
        return "the LoRA that is loaded, or else a new one"
    return f"a LoRA of rank {loaded_rank or lora.rank}" if lora else "the whole weights"


def describe_plan(stage: Stage, processes: int) -> str:
    check_process_count(stage, processes)
    train = stage.train
    samples, passes = stage.trainer_settings.epoch(stage)
    per_process = math.ceil(train.batch_size / processes)
    micro_batch = min(per_process, train.micro_batch_size)
    rows = {
        "trainer": stage.trainer_settings.type,
        "base model": stage.model.pretrained or "new",
        "what trains": f"{what_trains(stage)}, at a learning rate of {train.lr:g}",
        "samples per epoch": getattr(stage.trainer, "samples_per_epoch", samples or "counted when the data is opened"),
        "updates per epoch": f"{samples * passes / train.batch_size:g}" if samples else f"samples / {train.batch_size}",
        "batch per process": f"{per_process} of {train.batch_size}, in micro-batches of {micro_batch}",
        "length": f"{train.max_steps} updates" if train.max_steps else f"{train.epochs} epochs",
        "output": stage.output_dir,
    }
    lines = [f"{name + ':':<19}{value}" for name, value in rows.items()]
    if stage.name:
        lines.insert(0, f"stage {stage.name}")
    return "\n".join(lines)


def check_overwrites_what_it_names(path: str, config: Config) -> None:
    """A saved config may have been edited to name another folder, and must not then delete the run around it."""
    file = Path(os.path.expanduser(path))
    if file.is_file() and file.parent.resolve() == Path(config.output_dir).resolve():
        named = read_json(file).get("output_dir", config.output_dir)
        if Path(named).resolve() != file.parent.resolve():
            raise InputError(
                f"--overwrite: {path} names the output_dir {named}, but lies in the run {file.parent}. Copy it out of "
                "that folder, and name the run to replace in the copy"
            )
