"""The names under which a run writes, by which its files are told from others."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffusion_rl.config.base import EXPORT_MANIFEST
from diffusion_rl.io.files import files_under

LEDGER = "written.json"
CHECKPOINT_INDEX = "checkpoint.json"
REPORT = "report.html"
CARD = "README.md"
CARD_PICTURES = tuple(f"sample-{number}.png" for number in range(1, 5))
CARD_COMPARISON = "before-after.png"
CARD_FILES = (CARD, CARD_COMPARISON, *CARD_PICTURES)
"""Users edit model cards and write their own, so a new export sets theirs aside under other names."""

FILES = (LEDGER, "config.json", "versions.json", "notes.json", "metrics.jsonl", "watch.jsonl", REPORT)
FOLDERS = ("export", "snapshots", "samples", "tensorboard", "scored", "checkpoints")

_PAGE_MARK = b'<meta name="generator" content="diffusion_rl">'
_HEAD_BYTES = 512

_CHECKPOINT = r"checkpoint\.json|(weights|average|state)\.safetensors"
_ADAPTER = r"(raw/)?(pytorch_lora_weights|learned_embeds(-[\w-]*)?)\.safetensors|kohya/lora\.safetensors"
_ADAPTER += r"|comfyui/[\w-]+-[0-9a-f]{6}\.safetensors"
COMPONENT = r"(unet|transformer|vae|text_encoder|tokenizer|scheduler)(_\d+)?"
_COMPONENT_FILE = (
    r"(scheduler_|tokenizer_)?config\.json|(tokenizer|vocab|special_tokens_map|added_tokens)\.json|merges\.txt"
    r"|spiece\.model|(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
_EXPORT = rf"(diffusion_rl|model_index)\.json|{_ADAPTER}|{COMPONENT}(/({_COMPONENT_FILE}))?|raw|kohya|comfyui"
IN_FOLDERS = re.compile(
    rf"checkpoints/(start\.safetensors|step-\d{{8,}}(\.superseded)?/({_CHECKPOINT}))"
    r"|samples/(step-\d{8,}|before-after|scores|steered|pictures)\.png"
    r"|scored/round-\d{4,}/(\d+\.png|round\.json)"
    rf"|(?P<export>export|snapshots/step-\d{{8,}})/({_EXPORT})"
)


def is_index(file: Path) -> bool:
    """Whether `file` is the one that marks a checkpoint or an export complete."""
    return file.name in (CHECKPOINT_INDEX, EXPORT_MANIFEST)


def is_page(path: Path) -> bool:
    """Whether `path` is a report or a comparison that this package made."""
    with suppress(OSError), path.open("rb") as file:
        return _PAGE_MARK in file.read(_HEAD_BYTES)
    return False


def is_export_name(name: str) -> bool:
    """Whether an export may have a file or a folder of this name."""
    return name.lower() in map(str.lower, CARD_FILES) or bool(re.fullmatch(_EXPORT, name, re.IGNORECASE))


def reserved_files(folder: Path) -> set[Path]:
    """Everything that lies under one of a run folder's own top-level names, whoever wrote it."""
    return {file for name in (*FILES, *FOLDERS) for file in files_under(folder / name)}


def named_like_a_runs(folder: Path) -> set[Path]:
    """The files that a run would write over or take for its own, whoever wrote them."""
    found = set()
    for file in reserved_files(folder):
        name = file.relative_to(folder).as_posix()
        if name in FOLDERS or name.split("/")[0] in FILES or IN_FOLDERS.fullmatch(name):
            found.add(file)
    return found


def checkpoint_files(folder: Path) -> set[Path]:
    """The files of checkpoints whose index lists them, which shows that a run wrote them, here or elsewhere."""
    found = set()
    for index in folder.glob(f"checkpoints/step-*/{CHECKPOINT_INDEX}"):
        if {"format_version", "files", "sha256"} <= json_object(index).keys():
            found |= {folder / "checkpoints/start.safetensors", *files_under(index.parent)}
    return found & named_like_a_runs(folder)


def json_object(path: Path) -> dict[str, Any]:
    """The file's content. A missing or damaged file is empty."""
    try:
        content = json.loads(path.read_text())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
