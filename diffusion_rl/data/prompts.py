"""Prompt lists: the DDPO paper's (Black et al. 2023), and users' files."""

import json
from pathlib import Path
from typing import Any

from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.messages import nearest
from diffusion_rl.config.parsing import parse_json
from diffusion_rl.data.metadata import json_lines
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import clean_line, read_text
from diffusion_rl.vision.loading import imagenet_labels

SIMPLE_ANIMALS = """cat dog horse monkey rabbit zebra spider bird sheep deer cow goat lion tiger bear raccoon fox wolf
lizard beetle ant butterfly fish shark whale dolphin squirrel mouse rat snake turtle frog chicken duck goose bee pig
turkey fly llama camel bat gorilla hedgehog kangaroo""".split()  # noqa: SIM905
ACTIVITIES = ["washing the dishes", "riding a bike", "playing chess"]

_IMAGENET = {"imagenet_animals": slice(398), "imagenet_dogs": slice(151, 269), "imagenet_all": slice(1000)}
_PROMPT_KEYS = ("prompt", "text", "caption")
_FORMATS = "a .json file holds one list of prompts, and a .jsonl file one object a line"


class PromptWithFields(str):
    """A prompt that carries the other keys of its row to the rewards. To everything else it is plain text."""

    fields: dict[str, Any]


def load_prompts(config: PromptsConfig) -> list[str]:
    if config.source is None:
        return list(config.prompts or [])
    if config.source == "simple_animals":
        return SIMPLE_ANIMALS
    if config.source in _IMAGENET:
        return imagenet_labels()[_IMAGENET[config.source]]
    if config.source == "nouns_activities":
        nouns = read_lines(config.nouns) if config.nouns else SIMPLE_ANIMALS
        activities = read_lines(config.activities) if config.activities else ACTIVITIES
        subjects = [with_article(noun) for noun in nouns]
        return [f"{subject} {activity}" for subject in subjects for activity in activities]
    if not Path(config.source).exists():
        hint = nearest(config.source, ["simple_animals", "nouns_activities", *_IMAGENET])
        raise InputError(f"data.source: {config.source} is neither a file nor a built-in list{hint}")
    return _read_prompt_file(config.source)


def _read_prompt_file(path: str) -> list[str]:
    suffix = Path(path).suffix.lower()
    if suffix not in (".jsonl", ".json"):
        return read_lines(path)
    rows = json_lines(Path(path)) if suffix == ".jsonl" else _json_rows(path)
    if not rows:
        raise InputError(f"{path} holds no prompts")
    prompt_key = _prompt_key(list(rows.values()))
    return [_prompt_of(row, prompt_key, where) for where, row in rows.items()]


def _json_rows(path: str) -> dict[str, Any]:
    """Return each row under its place in the file, as messages name it."""
    text = read_text(path)
    try:
        entries = parse_json(text, finite=False)
    except ValueError as error:
        raise InputError(f"{path}: {error}; {_FORMATS}") from None
    if not isinstance(entries, list):
        raise InputError(f"{path} is not a list; {_FORMATS}")
    return {f"{path}, entry {number}": entry for number, entry in enumerate(entries, start=1)}


def _prompt_key(rows: list[Any]) -> str:
    """Choose one key for the whole file, so that a `text` field never stands in for one row's missing `prompt`."""
    names = dict.fromkeys(name for row in rows if isinstance(row, dict) for name in row)
    for wanted in _PROMPT_KEYS:
        for name in names:
            if name.lower() == wanted:
                return name
    return _PROMPT_KEYS[0]


def _prompt_of(row: Any, prompt_key: str, where: str) -> PromptWithFields:
    fields = dict(row) if isinstance(row, dict) else {prompt_key: row}
    if prompt_key not in fields:
        raise InputError(f'{where}: needs the key "{prompt_key}", but has {", ".join(fields) or "none"}')
    text = fields.pop(prompt_key)
    if not isinstance(text, str):
        raise InputError(f"{where}: the prompt {json.dumps(text):.80} is not text")
    prompt = PromptWithFields(clean_line(text, where))
    if not prompt:
        raise InputError(f"{where}: the prompt is empty")
    prompt.fields = fields
    return prompt


def read_lines(path: str) -> list[str]:
    """Return the lines of a file that are not blank."""
    lines = read_text(path).split("\n")
    cleaned = [clean_line(line, f"{path}, line {number}") for number, line in enumerate(lines, start=1)]
    entries = [line for line in cleaned if line]
    if not entries:
        raise InputError(f"{path} is empty; it should hold one entry a line")
    return entries


def with_article(noun: str) -> str:
    """Put "a" or "an" before a noun. A noun that has an article keeps it."""
    if noun.lower().startswith(("a ", "an ", "the ")):
        return noun
    import inflect  # slow to import

    return inflect.engine().a(noun)
