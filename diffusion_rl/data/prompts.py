"""Prompt lists: the DDPO paper's (Black et al. 2023), and users' files."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffusion_rl import limits, redaction
from diffusion_rl.config.data import PromptsConfig
from diffusion_rl.config.messages import nearest
from diffusion_rl.data import tables
from diffusion_rl.data.sources import check_no_source_is_lost, listed_sources, read_source, sources_for
from diffusion_rl.data.tables import local_copy, training_files
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import check_prompt, clean_line, read_text
from diffusion_rl.models.editing import Prompt, with_source
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.vision import imagenet_labels

log = redaction.logger(__name__)

SIMPLE_ANIMALS = """cat dog horse monkey rabbit zebra spider bird sheep deer cow goat lion tiger bear raccoon fox wolf
lizard beetle ant butterfly fish shark whale dolphin squirrel mouse rat snake turtle frog chicken duck goose bee pig
turkey fly llama camel bat gorilla hedgehog kangaroo""".split()  # noqa: SIM905
ACTIVITIES = ["washing the dishes", "riding a bike", "playing chess"]

_IMAGENET = {"imagenet_animals": slice(398), "imagenet_dogs": slice(151, 269), "imagenet_all": slice(1000)}
BUILT_IN = ["simple_animals", "nouns_activities", *_IMAGENET]
_TEXT_SUFFIXES = ("", ".txt", ".text", ".list", ".lst", ".prompt", ".prompts")
_PROMPT_COLUMNS = ("prompt", "text", "caption", "prompts", "captions")


def load_prompts(config: PromptsConfig, model: DiffusionModel | None = None) -> list[str]:
    """A table's prompts come with their source pictures, if the `model` edits."""
    if config.source is None:
        return list(config.prompts or [])
    if config.column and config.source in BUILT_IN:
        raise InputError(f"data.column has no effect, because {config.source} is a built-in list")
    if config.source == "simple_animals":
        return SIMPLE_ANIMALS
    if config.source in _IMAGENET:
        return imagenet_labels()[_IMAGENET[config.source]]
    if config.source == "nouns_activities":
        nouns = read_lines(config.nouns) if config.nouns else SIMPLE_ANIMALS
        activities = read_lines(config.activities) if config.activities else ACTIVITIES
        subjects = [with_article(noun) for noun in nouns]
        return [f"{subject} {activity}" for subject in subjects for activity in activities]
    files = _prompt_files(config.source)
    if len(files) > 1 or files[0] != Path(config.source):
        log.info("%s: prompts are read from %s", config.source, ", ".join(file.name for file in files[:5]))
    return [prompt for file in files for prompt in _read_prompt_file(file, config.column, model)]


def _prompt_files(source: str) -> list[Path]:
    path = local_copy(source)
    if not path.exists():
        raise InputError(f"data.source: {source} is neither a file nor a built-in list{nearest(source, BUILT_IN)}")
    files = training_files(path, [*tables.SUFFIXES, ".txt"]) if path.is_dir() else [path]
    if not files:
        raise InputError(f"data.source: {source} is a folder with no table of prompts")
    texts = [file for file in files if file.suffix.lower() not in tables.COLUMNAR]
    if sum(file.stat().st_size for file in texts) > limits.PROMPT_FILE_BYTES:
        raise InputError(f"data.source: {source} is larger than the limit of {limits.PROMPT_FILE_BYTES:,} bytes")
    return files


def check_prompt_files(config: PromptsConfig, model: DiffusionModel) -> None:
    """Refuse markup, comments or options that would be trained on as words, and sources that would be left out."""
    files = [Path(name) for name in (config.nouns, config.activities) if name]
    if config.source and config.source not in BUILT_IN:
        files = _prompt_files(config.source)
    for file in files:
        if file.suffix.lower() not in tables.SUFFIXES:
            _check_list(file)
            continue
        prompts = _read_prompt_file(file, config.column, None)
        rows = tables.read_rows(file, (config.column,) if config.column else _PROMPT_COLUMNS)
        check_no_source_is_lost([(file, row) for row in rows], sources_for(model))
        if file.suffix.lower() in (*tables.DELIMITED, ".json"):  # which people write by hand
            for prompt, row in zip(prompts, rows, strict=True):
                check_prompt(prompt, row.where)


def _check_list(file: Path) -> None:
    if file.suffix.lower() not in _TEXT_SUFFIXES:
        raise InputError(f"{file}: a {file.suffix} file is not a list of prompts; save it as plain text, in a .txt")
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        check_prompt(line, f"{file}, line {number}")
        if line.strip().startswith(("#", "{\\rtf")):
            raise InputError(
                f"{file}, line {number}: {line.strip():.80} looks like a comment or markup, and would be trained on as "
                "words. Delete it. Prompts in a .jsonl file are read as they are"
            )


def _read_prompt_file(path: Path, column: str | None, model: DiffusionModel | None) -> Sequence[str]:
    wanted = (column,) if column else _PROMPT_COLUMNS
    if path.suffix.lower() not in tables.SUFFIXES:
        if column:
            raise InputError(f"data.column has no effect, because {path} is read as one prompt a line")
        return read_lines(path)
    try:
        rows = tables.read_rows(path, wanted)
    except tables.NoHeaderError as error:
        raise InputError(f"{error}; data.column names another, and a .txt file is read as one prompt a line") from None
    if not rows:
        raise InputError(f"{path} holds no prompts")
    # One column serves the whole file, so that a `text` field never stands in for one row's missing `prompt`.
    columns = dict.fromkeys(name for row in rows if isinstance(row.cells, dict) for name in row.cells)
    prompt_key = tables.find_column(columns, wanted) or wanted[0]
    prompts = [_prompt_of(row.cells, prompt_key, row.where) for row in rows]
    files = listed_sources([(path, row) for row in rows], sources_for(model)) if model else []
    if not (model and files):
        return prompts
    model.start_editing()
    sources = {file: read_source(file, model.default_size) for file in dict.fromkeys(files)}
    return [with_source(prompt, sources[file]) for prompt, file in zip(prompts, files, strict=True)]


def _prompt_of(row: Any, prompt_key: str, where: str) -> Prompt:
    fields = dict(row) if isinstance(row, dict) else {prompt_key: row}
    if prompt_key not in fields:
        raise InputError(
            f'{where}: needs the key "{prompt_key}", but has {", ".join(fields) or "none"}; data.column names another'
        )
    text = fields.pop(prompt_key)
    if not isinstance(text, str):
        raise InputError(f"{where}: the prompt {json.dumps(text, default=str):.80} is not text")
    if not (text := clean_line(text, where)):
        raise InputError(f"{where}: the prompt is empty")
    return Prompt(text, json.loads(json.dumps(fields, default=str)))  # a parquet file may hold dates


def read_lines(path: str | Path) -> list[str]:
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
