"""Turn pydantic's errors into lines that name the key, the value and the nearest valid name."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from diffusion_rl.config.base import SECTION
from diffusion_rl.redaction import redact_config

Location = tuple[int | str, ...]

_MAX_ERRORS = 200

# What other trainers call our keys.
_OTHER_NAMES = {
    "learning_rate": "lr",
    "num_epochs": "epochs",
    "num_steps": "steps",
    "num_inference_steps": "steps",
    "mixed_precision": "precision",
    "gradient_accumulation_steps": "micro_batch_size",
    "r": "rank",
}


@dataclass(frozen=True)
class _Problem:
    key: str
    message: str
    value: str | None  # as JSON, or None if it is not shown


def explain(error: ValidationError, raw: Any, model: type[BaseModel], prefix: str = "") -> list[str]:
    """Return one line for each bad key of `raw`. The complaints of a union's members about one key are joined."""
    errors = error.errors(include_url=False)
    problems = [_problem(details, raw, model, prefix) for details in errors[:_MAX_ERRORS]]

    by_key: dict[str, list[_Problem]] = {}
    for problem in problems:
        if not _is_redundant(problem, problems):
            by_key.setdefault(problem.key, []).append(problem)

    lines = [_line(key, group) for key, group in by_key.items()]
    if len(errors) > _MAX_ERRORS:
        lines.append(f"and {len(errors) - _MAX_ERRORS:,} more problems")
    return lines


def nearest(word: str, names: Iterable[str]) -> str:
    """Return a clause that suggests the name closest to `word`, or an empty string if none is close."""
    close = get_close_matches(word.lower().strip()[:100], list(names), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def _problem(details: ErrorDetails, raw: Any, model: type[BaseModel], prefix: str) -> _Problem:
    kind = details["type"]
    value = details["input"]
    path = _written_path(details["loc"], raw, missing=kind == "missing")
    message = details["msg"].removeprefix("Value error, ").removeprefix("Input ")

    if kind == "extra_forbidden":
        message = "unknown key" + _suggest_key(details["loc"], model)
    elif kind == "missing":
        message = "this key is required"
    elif kind == "union_tag_not_found" and isinstance(value, dict):
        path.append("type")
        message = "this key is required"
    elif kind in ("union_tag_not_found", "model_type", "model_attributes_type"):
        message = "should be an object"
    elif kind == "string_type" and not isinstance(value, list | None):
        message += "; put it in quotes"
    elif kind == "union_tag_invalid":
        path.append("type")
        value = value.get("type")
        message = f"should be one of {details['ctx']['expected_tags']}"
    if kind in ("literal_error", "union_tag_invalid"):
        choices = re.findall(r"'([^']+)'", message)
        message = message.replace("False", "false") + nearest(str(value), choices)

    key = ".".join(part for part in [prefix, *path] if part)
    message = message.replace(SECTION, key)
    if isinstance(value, dict) or kind == "missing":
        return _Problem(key, message, None)
    name = key.rpartition(".")[2]
    shown = redact_config({name: value})[name]
    return _Problem(key, message, json.dumps(shown, ensure_ascii=False, default=repr)[:80])


def _is_redundant(problem: _Problem, problems: list[_Problem]) -> bool:
    """An object that has another problem is not also reported for not being `false`."""
    if problem.message != "should be false" or problem.value is not None:
        return False
    others = (other.key for other in problems if other.message != problem.message)
    return any(key == problem.key or key.startswith(f"{problem.key}.") for key in others)


def _line(key: str, problems: list[_Problem]) -> str:
    messages = ", or ".join(dict.fromkeys(problem.message for problem in problems))
    values = [problem.value for problem in problems if problem.value is not None]
    if not key:
        return messages
    if not values:
        return f"{key}: {messages}"
    return f"{key} = {values[-1]}: {messages}"


def _written_path(location: Location, raw: Any, missing: bool) -> list[str]:
    """Find where the key stands in the file. That is the top level if a stage inherited it."""
    own = _follow(location, raw, missing)
    if missing or location[:1] != ("stages",):
        return own
    inherited = _follow(location[2:], raw, missing)
    return inherited if len(inherited) > len(own[2:]) else own


def _follow(location: Location, node: Any, missing: bool) -> list[str]:
    """Keep the steps of `location` that exist in `node`, which leaves out pydantic's names for union members."""
    path = []
    for index, step in enumerate(location):
        is_last = index == len(location) - 1
        if isinstance(node, dict):
            # A section's type may also be the name of one of its keys, which then follows it.
            is_union_tag = node.get("type") == step and location[index - 1] != step
            exists = step in node and not is_union_tag
        else:
            exists = isinstance(node, list) and isinstance(step, int)

        if exists:
            path.append(str(step))
            node = node[step]
        elif is_last and missing:
            path.append(str(step))
    return path


def _suggest_key(location: Location, model: type[BaseModel]) -> str:
    """Suggest a close key of the same section, else the same key in another section, else list the section's keys."""
    written = str(location[-1])
    name = _OTHER_NAMES.get(written, written)
    sections = _sections_at(location[:-1], model)
    siblings = dict.fromkeys(key for section in sections for key in section.model_fields)

    suggestion = nearest(name, siblings)
    if suggestion:
        return suggestion
    # The key may belong to another type of this very section, and then its path is no help.
    section_name = next((step for step in location if step != "stages" and isinstance(step, str)), "")
    for path in _all_keys(model):
        if path.endswith(f".{name}") and path != f"{section_name}.{name}":
            return f'; did you mean "{path}"?'
    return f"; the keys here are {', '.join(siblings)}"


def _sections_at(location: Location, model: type[BaseModel]) -> list[type[BaseModel]]:
    """Return the models that may stand at `location`."""
    sections = [model]
    for step in location:
        tagged = [section for section in sections if step in _type_names(section)]
        fields = [section.model_fields[str(step)] for section in sections if step in section.model_fields]
        nested = [inner for field in fields for inner in _models_in(field.annotation)]
        sections = tagged or nested or sections
    return sections


def _type_names(section: type[BaseModel]) -> tuple[str, ...]:
    field = section.model_fields.get("type")
    return get_args(field.annotation) if field else ()


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)


@cache
def _all_keys(model: type[BaseModel]) -> list[str]:
    """List the dotted path of every key. Those under `stages` only repeat the top level's."""
    paths = []
    for name, field in model.model_fields.items():
        paths.append(name)
        if name != "stages":
            for inner in _models_in(field.annotation):
                paths += [f"{name}.{path}" for path in _all_keys(inner)]
    return paths
