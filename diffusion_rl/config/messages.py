"""Turn pydantic's errors into lines that name the key, the value and the nearest valid name."""

import json
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError


def explain(error: ValidationError, raw: Any, model: type[BaseModel], prefix: str = "") -> list[str]:
    """One line for each bad key of `raw`. The complaints of a union's members about one key are joined."""
    problems: dict[str, list[str]] = {}
    values: dict[str, str] = {}
    for item in error.errors(include_url=False):
        kind, value = item["type"], item["input"]
        path = _written_path(item["loc"], raw, missing=kind == "missing")
        message = item["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if kind == "extra_forbidden":
            message = "unknown key" + _suggest_key(item["loc"], model)
        elif kind == "missing":
            message = "this key is required"
        elif kind == "union_tag_not_found" and isinstance(value, dict):
            path, message = [*path, "type"], "this key is required"
        elif kind in ("union_tag_not_found", "model_type", "model_attributes_type"):
            message = "should be an object"
        elif kind == "union_tag_invalid":
            path, value = [*path, "type"], value.get("type")
            message = f"should be one of {item['ctx']['expected_tags']}"
        if kind in ("literal_error", "union_tag_invalid"):
            message = message.replace("False", "false") + nearest(str(value), re.findall(r"'([^']+)'", message))
        where = ".".join(filter(None, [prefix, *path]))
        problems.setdefault(where, []).append(message)
        if not isinstance(value, dict) and kind != "missing" and not where.endswith(".url"):  # it may hold a password
            values[where] = f" = {json.dumps(value, ensure_ascii=False, default=repr)[:80]}"
    # An object with a bad key inside it is not also reported for not being `false`.
    for where, messages in problems.items():
        if len(messages) > 1 or any(other.startswith(f"{where}.") for other in problems):
            messages[:] = [m for m in messages if m != "should be false" or where in values]
    return [
        (f"{where}{values.get(where, '')}: " if where else "") + ", or ".join(dict.fromkeys(messages))
        for where, messages in problems.items()
        if messages
    ]


def nearest(word: str, names: Iterable[str]) -> str:
    close = get_close_matches(word.lower().strip()[:100], list(names), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""


def _written_path(location: tuple[Any, ...], raw: Any, missing: bool) -> list[str]:
    """Where the key stands in the file: without union tags, and at the top level when a stage inherited it."""

    def walk(steps: tuple[Any, ...], node: Any) -> list[str]:
        path = []
        for index, step in enumerate(steps):
            last = index == len(steps) - 1
            tag = isinstance(node, dict) and not last and node.get("type") == step
            if not tag and (step in node if isinstance(node, dict) else isinstance(node, list) and type(step) is int):
                path.append(str(step))
                node = node[step]
            elif last and missing:
                path.append(str(step))
        return path

    own = walk(location, raw)
    if location[:1] == ("stages",) and not missing:
        inherited = walk(location[2:], raw)
        return inherited if len(inherited) > len(own[2:]) else own
    return own


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)


def _all_keys(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        yield name
        if name != "stages":
            yield from (f"{name}.{path}" for inner in _models(field.annotation) for path in _all_keys(inner))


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


def _suggest_key(location: tuple[Any, ...], model: type[BaseModel]) -> str:
    candidates = [model]
    for step in location[:-1]:
        tagged = [
            m for m in candidates if "type" in m.model_fields and step in get_args(m.model_fields["type"].annotation)
        ]
        inner = [x for m in candidates if step in m.model_fields for x in _models(m.model_fields[step].annotation)]
        candidates = tagged or inner or candidates
    name = _OTHER_NAMES.get(location[-1], str(location[-1]))
    siblings = dict.fromkeys(key for candidate in candidates for key in candidate.model_fields)
    elsewhere = [path for path in _all_keys(model) if path.endswith(f".{name}")]
    if elsewhere and name not in siblings and not nearest(name, siblings):
        return f'; did you mean "{elsewhere[0]}"?'
    return nearest(name, siblings) or f"; the keys here are {', '.join(siblings)}"
