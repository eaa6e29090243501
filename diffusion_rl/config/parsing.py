"""JSON as editors save it, and `--set`."""

import json
import math
import re
from pathlib import Path
from typing import Any

from diffusion_rl import limits
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import read_text

# Each pattern matches strings first, so that nothing inside one is touched. An unclosed string or comment
# runs to the end, which keeps the scan linear.
_STRING = r'"(?:[^"\\]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING}|[\[{{,]\s*+,)|,(?=\s*+[\]}}])", re.DOTALL)
_BRACKET = re.compile(rf"{_STRING}|[\[\]{{}}]", re.DOTALL)
_WRONG_QUOTES = tuple("'\u201c\u201d\u2018\u2019")


def parse_json(text: str) -> Any:
    """Parse JSON with comments and trailing commas. Repeated keys, NaN and deep nesting raise ValueError."""
    for pattern in (_COMMENT, _TRAILING_COMMA):
        text = pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
    depth = 0
    for match in _BRACKET.finditer(text):
        depth += {"[": 1, "{": 1, "]": -1, "}": -1}.get(match[0], 0)
        if depth > limits.CONFIG_DEPTH:
            raise ValueError(f"nested deeper than the limit of {limits.CONFIG_DEPTH}")
    return json.loads(text, object_pairs_hook=_unique_keys, parse_float=_number, parse_constant=_number)


def read_json(path: str | Path) -> dict[str, Any]:
    text = read_text(path, limits.CONFIG_BYTES)
    try:
        raw = parse_json(text)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20].partition("\n")[0]
        hint = "; JSON needs straight double quotes" if found[:1] in _WRONG_QUOTES else ""
        hint = "; write a backslash as \\\\ or /" if "escape" in error.msg else hint
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path}: {where}: {error.msg}, found {found or 'the end'!r}{hint}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(raw, dict):
        raise InputError(f"{path}: must hold one JSON object")
    return raw


def apply_override(raw: dict[str, Any], assignment: str) -> None:
    """Apply KEY.PATH=VALUE in place. The value is JSON, else a string; a list's entries go by index or name."""
    path, equals, text = assignment.partition("=")
    names = path.strip().split(".")
    if not equals or not all(names) or len(names) > limits.CONFIG_DEPTH:
        raise InputError(f"--set {assignment}: expected KEY.PATH=VALUE")
    try:
        # Only an object or a list may have comments: `runs//a` and `3//x` are strings.
        value = parse_json(text) if text.lstrip()[:1] in ("{", "[", '"') or "/" not in text else text
    except json.JSONDecodeError:
        value = text
    except ValueError as error:
        raise InputError(f"--set {path}: {error}") from None
    node: Any = raw
    for depth, name in enumerate(names, start=1):
        slot: Any = name
        if isinstance(node, list):
            found = (i for i, x in enumerate(node) if name == str(i) or (isinstance(x, dict) and x.get("name") == name))
            if (slot := next(found, None)) is None:
                raise InputError(f"--set {path}: {'.'.join(names[: depth - 1])} has no entry {name}")
        elif not isinstance(node, dict):
            raise InputError(f"--set {path}: {'.'.join(names[: depth - 1])} is {json.dumps(node)}, not a section")
        if depth == len(names):
            node[slot] = value
        elif isinstance(node, dict) and (node.get(slot) is None or node[slot] is False):
            node[slot] = {}
        node = node[slot]


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for name, value in pairs:
        if name in seen:
            raise ValueError(f'the key "{name}" appears twice in one object')
        seen[name] = value
    return seen


def _number(text: str) -> int | float:
    """A whole number is an int however it is written, so that `1e5` can count steps."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return int(number) if number.is_integer() and abs(number) < 2**53 else number
