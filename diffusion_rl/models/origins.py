"""Finding the local folders that an export names without their full paths."""

import os
from collections.abc import Container
from pathlib import Path
from typing import Any

from diffusion_rl.config.loading import load_config
from diffusion_rl.config.locations import ELSEWHERE, locations
from diffusion_rl.io.run_folder import RunFolder


def full_location(key: str, recorded: str, export: Path) -> str:
    """The value of `key` that an export records as `recorded`. The run around the export has it in full."""
    folder = export.resolve().parent
    run = RunFolder(folder.parent if folder.name == "snapshots" else folder)
    if run.config in run.run_files():
        ending = recorded.removeprefix(ELSEWHERE).removeprefix("~/")
        stages = reversed(load_config(run.config).resolved_stages())
        for own in [value for stage in stages for name, value in locations(stage) if name == key]:
            if Path(own).is_absolute() and Path(own).as_posix().endswith(f"/{ending}"):
                return str(own)
    return os.path.expanduser(recorded)


def with_full_locations(node: Any, keys: Container[str], export: Path, key: str = "") -> Any:
    """An export's config, as JSON, with the full location at each of `keys`."""
    if isinstance(node, dict):
        prefix = f"{key}." if key else ""
        return {name: with_full_locations(value, keys, export, prefix + name) for name, value in node.items()}
    if isinstance(node, list):
        return [with_full_locations(item, keys, export, key) for item in node]
    return full_location(key, node, export) if key in keys and isinstance(node, str) else node
