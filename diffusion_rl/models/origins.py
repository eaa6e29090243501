"""Finding the local folders that an export names without their full paths."""

import os
from pathlib import Path

from diffusion_rl.config.loading import load_config
from diffusion_rl.config.locations import ELSEWHERE, locations
from diffusion_rl.io.run_folder import RunFolder


def full_location(key: str, recorded: str, export: Path) -> str:
    """The value of `key` that an export records as `recorded`. The run around the export has it in full."""
    folder = export.resolve().parent
    run = RunFolder(folder.parent if folder.name == "snapshots" else folder)
    if run.config in run.run_files():
        ending = recorded.removeprefix(ELSEWHERE).removeprefix("~/")
        own = dict(locations(load_config(run.config).resolved_stages()[0])).get(key, "")
        if Path(own).is_absolute() and Path(own).as_posix().endswith(f"/{ending}"):
            return own
    return os.path.expanduser(recorded)
