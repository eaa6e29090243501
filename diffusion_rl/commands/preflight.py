"""Mistakes in paths, found before torch is imported, which takes many seconds."""

import re
from collections.abc import Sequence
from pathlib import Path

from diffusion_rl import limits
from diffusion_rl.config.base import is_safetensors, locations
from diffusion_rl.config.stage import Config
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import check_prompt
from diffusion_rl.runs.layout import CHECKPOINT_INDEX, json_object

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def check_model(location: str, key: str = "model.pretrained") -> None:
    may_be_on_the_hub = _HUB_ID.fullmatch(location) and not is_safetensors(location)
    if not (may_be_on_the_hub or Path(location).exists()):
        raise InputError(
            f"{key}: there is no {location}, and that is no hub id. Name your model's folder, file or id"
            + (" with --set model.pretrained=MODEL" if key == "model.pretrained" else "")
        )


def check_files(config: Config) -> None:
    """The inputs of the stages that have not exported yet."""
    for stage in config.resolved_stages():
        if stage.name and Path(stage.output_dir, "export").exists():
            continue
        if stage.model.pretrained:
            check_model(stage.model.pretrained)
        for key, location in locations(stage):
            is_a_file = key == "data.source" and bool(Path(location).suffix)
            if (location.role.must_exist or is_a_file) and "://" not in location and not Path(location).exists():
                raise InputError(f"{key}: {location} does not exist; give its place with --set {key}=PATH")
    is_fresh = not Path(config.output_dir).exists()
    if config.load and config.load.source == "file" and config.load.path and is_fresh:
        is_own = Path(config.load.path).resolve() == Path(config.output_dir).resolve()
        if not (is_own or Path(config.load.path).exists()):
            raise InputError(f"load.path: {config.load.path} does not exist")


def check_sampling(prompts: Sequence[str], count: int | None, pictures: int) -> None:
    for prompt in prompts:
        check_prompt(prompt, "--prompt")
    if count and not 0 < count * max(1, len(prompts)) * max(1, pictures) <= limits.IMAGES:
        raise InputError(f"--count {count}: from 1 to {limits.IMAGES:,} images can be drawn in all")


def check_run(path: Path, steps: Sequence[int | str] = ()) -> None:
    if not path.is_dir():
        raise InputError(f"{path} is not a run, checkpoint or export folder")
    for step in steps:
        if isinstance(step, int) and latest_stage(path).joinpath("checkpoints").is_dir():
            checkpoint_of(path, step)


def check_has_config(run: Path) -> None:
    if not (run / "config.json").is_file():
        raise InputError(f"{run} is not a run folder: it has no config.json")


def latest_stage(run: Path) -> Path:
    """The folder of the last stage that has a checkpoint, or else the run's own."""
    names = [str(stage.get("name")) for stage in json_object(run / "config.json").get("stages") or []]
    return next((run / name for name in reversed(names) if _kept_steps(run / name)), run)


def checkpoint_of(run: Path, step: int) -> Path:
    stage = latest_stage(run)
    kept = _kept_steps(stage)
    if step not in kept:
        holds = f"{stage / 'checkpoints'} holds these steps: {', '.join(map(str, sorted(kept))) or 'none'}"
        raise InputError(f"step {step} was not kept; {holds}")
    return kept[step]


def _kept_steps(run: Path) -> dict[int, Path]:
    folders = [index.parent for index in run.glob(f"checkpoints/step-*/{CHECKPOINT_INDEX}")]
    return {int(folder.name[5:]): folder for folder in folders if folder.name[5:].isdecimal()}
