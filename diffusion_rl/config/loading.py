"""From a file to a validated config."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from diffusion_rl.config.messages import explain, nearest
from diffusion_rl.config.parsing import apply_override, read_json
from diffusion_rl.config.root import Config, every_stage_sets
from diffusion_rl.errors import InputError

Model = TypeVar("Model", bound=BaseModel)

_IN_WHEEL = Path(__file__).parents[1] / "configs"
STARTER_CONFIGS = _IN_WHEEL if _IN_WHEEL.is_dir() else Path(__file__).parents[2] / "configs"


def validate(model: type[Model], raw: Any, source: str, prefix: str = "") -> Model:
    """Validate `raw`, or raise InputError with one line for each problem."""
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        raise InputError("\n".join(f"{source}: {line}" for line in explain(error, raw, model, prefix))) from None


def overridden(config: Config, overrides: Iterable[str]) -> Config:
    """`config` with KEY.PATH=VALUE applied. Each changed section is validated alone, and not against the others."""
    for assignment in overrides:
        name = assignment.partition(".")[0]
        section = getattr(config, name)
        raw = {name: section.model_dump(mode="json", exclude_unset=True)}
        apply_override(raw, assignment)
        config = config.model_copy(update={name: validate(type(section), raw[name], "--set", name)})
    return config


def load_config(path: str | Path, overrides: Iterable[str] = ()) -> Config:
    """Read and validate a JSON config, or a starter config by its bare name. `overrides` are KEY.PATH=VALUE."""
    is_a_name = str(path).isidentifier() and not Path(path).is_file()
    file = starter_file(str(path)) if is_a_name else os.path.expanduser(path)
    raw = read_json(file)
    raw.pop("$schema", None)
    for assignment in overrides:
        apply_override(raw, assignment)
        key = assignment.partition("=")[0].strip()
        if every_stage_sets(raw, key):
            raise InputError(f"--set {key}: has no effect, because every stage has its own; set stages.NAME.{key}")
    return validate(Config, raw, str(path)).located_in(Path(file).absolute().parent)


def starter_names() -> list[str]:
    return sorted(file.stem for file in STARTER_CONFIGS.glob("*.json") if file.stem != "schema")


def starter_file(name: str) -> Path:
    if name not in starter_names():
        advice = nearest(name, starter_names()) or "; `diffusion-rl starter` lists them"
        raise InputError(f"{name}: no such file or starter config{advice}")
    return STARTER_CONFIGS / f"{name}.json"
