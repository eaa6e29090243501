"""What of a config may leave the machine in an export or a report, and how the rest is found again."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffusion_rl.config.base import ELSEWHERE, EXPORT_MANIFEST
from diffusion_rl.io.files import atomic, cache_folder
from diffusion_rl.redaction import MARK, redact, without_addresses
from diffusion_rl.trees import KeyPath, leaves, map_leaves

FREE_FORM_KEYS = {"options", "extra"}
"""The sections whose keys the user names. Nothing is known of their values, so none is published."""
_ACCOUNT_KEYS = {"entity", "api_key_env"}


def publishable(config: dict[str, Any]) -> dict[str, Any]:
    """A saved config with only the values of this package's own keys, and with no URL or absolute path in those."""
    has_own_trainer = ":" in (config.get("trainer") or {}).get("type", "")

    def published(path: KeyPath, value: Any) -> Any:
        is_plugins_key = has_own_trainer and path[0] == "trainer" and path != ("trainer", "type")
        if value is not None and (is_plugins_key or (FREE_FORM_KEYS | _ACCOUNT_KEYS).intersection(path)):
            return MARK
        return shareable(value) if isinstance(value, str) else value

    return map_leaves(published, config)


def shareable(text: str) -> str:
    """`text` with no URL. A path is relative to the working or the home folder, or else only its name."""
    path = Path(text.removeprefix("file://").removeprefix("local-dir:"))
    # A prompt may start with a slash too, but not with a folder that exists.
    if not (path.is_absolute() and path.name and os.path.isdir(Path(*path.parts[:2]))):
        return without_addresses(text)
    for folder, prefix in ((Path.cwd(), ""), (Path.home(), "~/")):
        if path.is_relative_to(folder) and folder != folder.parent:
            return prefix + path.relative_to(folder).as_posix()
    return ELSEWHERE + path.name


def public(text: str) -> str:
    """One line that may be shown to anyone."""
    return " ".join(redact(shareable(text)).split())


def shareable_values(settings: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(lambda _, value: shareable(value) if isinstance(value, str) else value, settings)


def remember_origin(export: Path, config: dict[str, Any]) -> None:
    """Keep an export's whole config in this user's cache, so that the export works here wherever it lies."""
    with suppress(OSError), atomic(_origin_file(export), durable=False) as partial:
        partial.write_text(json.dumps(config))


def _origin_file(export: Path) -> Path:
    return cache_folder() / "exports" / hashlib.sha256((export / EXPORT_MANIFEST).read_bytes()).hexdigest()


def restored(recorded: dict[str, Any], export: Path) -> dict[str, Any]:
    """Part of an export's config, with what was withheld put back from the run around it, or from the cache."""
    origins = [dict(leaves(origin)) for origin in _origins(export)]

    def whole(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        ending = "/" + value.removeprefix(ELSEWHERE).removeprefix("~/")
        for own in [origin[path] for origin in origins if path in origin]:
            is_its_path = isinstance(own, str) and Path(own).is_absolute() and Path(own).as_posix().endswith(ending)
            if is_its_path or MARK in value:
                return own
        return value

    return map_leaves(whole, recorded)


def _origins(export: Path) -> list[dict[str, Any]]:
    with suppress(OSError, ValueError):
        return [json.loads(_origin_file(export).read_text())]
    folder = export.resolve().parent
    run = folder.parent if folder.name == "snapshots" else folder
    with suppress(OSError, ValueError, AttributeError):  # the export may lie outside any run
        saved = json.loads((run / "config.json").read_text())
        return list(reversed(saved.get("stages") or [saved]))
    return []
