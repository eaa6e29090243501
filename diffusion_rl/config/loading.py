"""From a file to a validated config."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from diffusion_rl.config.messages import explain
from diffusion_rl.config.parsing import apply_override, read_json
from diffusion_rl.config.root import Config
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
    starter = STARTER_CONFIGS / f"{path}.json"
    is_starter = str(path).isidentifier() and starter.is_file() and not Path(path).is_file()
    file = starter if is_starter else os.path.expanduser(path)
    raw = read_json(file)
    raw.pop("$schema", None)
    for assignment in overrides:
        apply_override(raw, assignment)
    return validate(Config, raw, str(path)).located_in(Path(file).absolute().parent)
