"""`diffusion-rl resume`: the config with which a run goes on, from its own folder. It needs no torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diffusion_rl.commands.preflight import check_has_config, checkpoint_of, latest_stage
from diffusion_rl.config.base import locations
from diffusion_rl.config.loading import load_config
from diffusion_rl.config.sections import LoadConfig
from diffusion_rl.config.stage import Config
from diffusion_rl.errors import InputError
from diffusion_rl.runs.layout import json_object


def config_to_resume(run: Path, step: int | None, output: Path | None, overrides: Sequence[str]) -> Config:
    """With a `step` and an `output`, a new run goes on from that step, and the old one stays as it is."""
    if (step is None) != (output is None):
        raise InputError("--from and --output go together: they start a new run from an earlier step")
    if any(assignment.partition("=")[0].strip() == "output_dir" for assignment in overrides):
        raise InputError("--set output_dir: a run goes on in its own folder; --from STEP --output DIR starts another")
    check_has_config(run)
    if step is None or output is None:
        return _with_inputs_found(load_config(run / "config.json", overrides), run)
    if (output / "config.json").exists():
        raise InputError(f"--output {output} already holds a run; choose another folder")
    load = LoadConfig(path=str(checkpoint_of(run, step)), resume=True)
    config = load_config(latest_stage(run) / "config.json", overrides)
    return _with_inputs_found(config.model_copy(update={"output_dir": str(output), "load": load}), run)


def _with_inputs_found(config: Config, run: Path) -> Config:
    """Relative paths are from where the run was started. If they lead nowhere from here, the command moves there."""
    started_in = Path(json_object(run / "notes.json").get("working_folder", "."))
    inputs = [place for stage in config.resolved_stages() for key, place in locations(stage) if key != "output_dir"]
    if not any(not Path(place).exists() and (started_in / place).exists() for place in inputs):
        return config
    changes: dict[str, Any] = {"output_dir": os.path.abspath(config.output_dir)}
    if config.load and config.load.resume and config.load.path and Path(config.load.path).exists():
        changes["load"] = config.load.model_copy(update={"path": os.path.abspath(config.load.path)})
    os.chdir(started_in)
    return config.model_copy(update=changes)
