"""Reading JSON and YAML as editors save them, and applying `--set`."""

import json
import math
import re
from itertools import islice
from pathlib import Path
from typing import Any

import rapidjson
from ruamel.yaml import YAML, YAMLError

from diffusion_rl import limits
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import read_text
from diffusion_rl.trees import leaves

_WRONG_QUOTES = tuple("'\u201c\u201d\u2018\u2019")
BACKSLASH_ADVICE = "in double quotes a backslash starts an escape, so write a path with /, or in YAML's single quotes"
_TOO_DEEP = f"nested deeper than the limit of {limits.CONFIG_DEPTH}"


class JSONSyntaxError(ValueError):
    """The text is not JSON. The message gives the line and the column."""


class _Decoder(rapidjson.Decoder):
    """Refuses repeated keys. RapidJSON hands over an object as a list of pairs when it is given a list to fill."""

    def start_object(self) -> Any:
        return []

    def end_object(self, pairs: Any) -> dict[str, Any]:
        return unique_keys(pairs)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict of a JSON object's pairs. A repeated key raises ValueError."""
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f'the key "{name}" appears twice in one object')
        members[name] = value
    return members


def parse_json(text: str, finite: bool = True) -> Any:
    """Parse JSON with comments and trailing commas.

    Repeated keys and deep nesting raise ValueError. So do NaN and infinity, unless `finite` is false.
    """
    decoder = _Decoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)
    try:
        value = decoder(text + "\n")  # the newline ends a comment on the last line
        _check_limits(value, finite)
    except rapidjson.JSONDecodeError as error:
        raise JSONSyntaxError(_describe_syntax_error(error, text)) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    return value


def read_json(path: str | Path, finite: bool = True, max_bytes: int = limits.TEXT_FILE_BYTES) -> dict[str, Any]:
    """Read one object from a JSON or YAML file. diffusers' configs may hold -Infinity, so are not `finite`."""
    text = read_text(path, max_bytes, may_be_a_pipe=True)
    try:
        content = _parse_yaml(text) if Path(path).suffix.lower() in (".yaml", ".yml") else parse_json(text, finite)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold one JSON object")
    return content


def _parse_yaml(text: str) -> Any:
    """In YAML 1.2, which this library reads, `1e-4` is a number and `no` is a word."""
    try:
        content = YAML(typ="safe", pure=True).load(text)
        if next(islice(leaves(content), limits.CONFIG_BYTES // 2, None), None):
            raise ValueError("its aliases make it larger than a config may be")
        _check_limits(content, finite=True)
    except YAMLError as error:
        advice = f"; {BACKSLASH_ADVICE}" if "escape" in str(error) else ""
        raise ValueError(" ".join(str(error).split())[:400] + advice) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    return content


def whole_numbers(value: Any) -> Any:
    """Turn a float such as `1e5` into an int, alone or in a list. Anything else is returned as it is."""
    if isinstance(value, list):
        return [whole_numbers(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _check_limits(content: Any, finite: bool) -> None:
    for path, value in leaves(content):
        if len(path) > limits.CONFIG_DEPTH:
            raise ValueError(_TOO_DEEP)
        if finite and isinstance(value, float) and not math.isfinite(value):
            raise ValueError(f"{json.dumps(value)} is not a finite number")


def _describe_syntax_error(error: Exception, text: str) -> str:
    """Turn RapidJSON's byte offset into a line and a column, and name the usual causes."""
    match = re.match(r"Parse error at offset (\d+): (.*?)\.?$", str(error))
    if match is None:
        return str(error)
    problem = match[2]
    before = text.encode()[: int(match[1])].decode(errors="ignore")
    lines = before.split("\n")
    found = text[len(before) :][:20].partition("\n")[0]

    where = f"line {len(lines)}, column {len(lines[-1]) + 1}"
    if not found:
        return f"{where}: {problem}, at the end of the line"
    message = f"{where}: {problem}, found {found!r}"
    if "escape" in problem and found.startswith("\\"):
        return f"{message}; write a backslash as \\\\ or /"
    if found.startswith(_WRONG_QUOTES):
        return f"{message}; JSON needs straight double quotes"
    return message


def apply_override(raw: dict[str, Any], assignment: str) -> None:
    """Apply KEY.PATH=VALUE in place. The value is JSON, else a string. A list's entries go by index or by name."""
    path, equals, text = assignment.partition("=")
    names = path.strip().split(".")
    if not equals or not all(names) or len(names) > limits.CONFIG_DEPTH:
        raise InputError(f"--set {assignment}: expected KEY.PATH=VALUE")
    try:
        _assign(raw, names, _parse_value(text))
    except ValueError as error:
        raise InputError(f"--set {path}: {error}") from None


def _parse_value(text: str) -> Any:
    # Only objects, lists and quoted strings may have comments, so that `3//x` stays a path.
    if "/" in text and not text.lstrip().startswith(("{", "[", '"')):
        return text
    try:
        return parse_json(text)
    except (JSONSyntaxError, UnicodeError):
        return text


def _assign(raw: dict[str, Any], names: list[str], value: Any) -> None:
    node: Any = raw
    for depth, name in enumerate(names[:-1]):
        slot = _slot(node, name, names[:depth])
        if isinstance(node, dict) and (node.get(slot) is None or node[slot] is False):
            node[slot] = {}  # setting a key switches its section on
        node = node[slot]
    node[_slot(node, names[-1], names[:-1])] = value


def _slot(node: Any, name: str, parents: list[str]) -> str | int:
    """Return the key or the index that `name` stands for in `node`."""
    if isinstance(node, dict):
        return name
    if not isinstance(node, list):
        raise ValueError(f"{'.'.join(parents)} is {json.dumps(node)}, not a section")
    for index, entry in enumerate(node):
        if name == str(index) or (isinstance(entry, dict) and entry.get("name") == name):
            return index
    raise ValueError(f"{'.'.join(parents)} has no entry {name}")
