"""Checks that a run will not write over, or among, what it reads and what it did not write."""

import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diffusion_rl.config.base import Place, locations
from diffusion_rl.config.stage import Config, RunConfig
from diffusion_rl.data.shards.dataset import expand
from diffusion_rl.data.shards.transfer import is_local
from diffusion_rl.errors import InputError
from diffusion_rl.io.images import is_hidden
from diffusion_rl.redaction import redacted_keys
from diffusion_rl.runs import layout
from diffusion_rl.runs.folder import RunFolder


def run_folders(config: Config) -> list[RunFolder]:
    """The folders that a run writes in or clears: its own, its stages', and those of an earlier run's stages."""
    own = RunFolder(config.output_dir)
    stages = [RunFolder(stage.output_dir) for stage in config.resolved_stages() if stage.name]
    return [own, *stages, *own.all_stages()]


def check_unredacted(config: RunConfig, *unused_sections: str) -> None:
    """Refuse a saved config whose secrets have not been put back."""
    unused: Any = dict.fromkeys(["tracker", *unused_sections], True)
    needed = config.model_dump(mode="json", exclude=unused | {"stages": {"__all__": unused}})
    if keys := redacted_keys(needed):
        raise InputError(f"{keys[0]} may hold a secret, so it was not saved; give it again with --set {keys[0]}=VALUE")


def check_inputs(config: Config) -> None:
    """Refuse an input that lies where the run writes, and files of others that it would write over."""
    folders = run_folders(config)
    for stage in config.resolved_stages():
        for key, location in locations(stage):
            if key not in ("output_dir", "load.path"):
                _check_location(key, location, folders)
    _check_picture_folders(config)
    own = Path(config.output_dir)
    if is_where_a_run_writes(own, [run for run in map(RunFolder, own.resolve().parents) if run.is_a_run]):
        raise InputError(f"output_dir: another run writes its own files in {own}; choose another folder")
    for folder in folders:
        folder.check_no_foreign_files()


def is_where_a_run_writes(path: Path, folders: list[RunFolder]) -> bool:
    """Symbolic links count both where they are and where they lead."""
    spellings = {path.resolve(), *(parent.parent.resolve() / parent.name for parent in (path, *path.parents))}
    reserved = [(folder.path / name).resolve() for folder in folders for name in (*layout.FILES, *layout.FOLDERS)]
    return any(spelling.is_relative_to(place) for spelling in spellings for place in reserved)


def picture_folders(stage: RunConfig) -> list[tuple[str, Place]]:
    """The folders under which every picture is read, with their keys."""
    return [(key, place) for key, place in locations(stage) if place.role.pictures]


def is_read_with(path: Path, pictures: str) -> bool:
    path, folder = path.resolve(), Path(pictures).resolve()
    return path.is_relative_to(folder) and not is_hidden(path.relative_to(folder).as_posix())


def _check_picture_folders(config: Config) -> None:
    stages = config.resolved_stages()
    places = [place for stage in stages for place in picture_folders(stage)]
    for key, folder in places:
        draws = any(stage.sample.previews or stage.trainer_settings.type == "critic" for stage in stages)
        if draws and is_read_with(Path(config.output_dir), folder):
            raise InputError(f"output_dir is inside {key}, so the run's previews would be trained on: {folder}")
        for other_key, other in places:
            are_opposed = folder.role.pictures == other.role.pictures and _last_names(key) != _last_names(other_key)
            if are_opposed and is_read_with(Path(other), folder):
                raise InputError(f"{other_key} is inside {key}, so their pictures would be mixed up: {other}")


def _last_names(key: str) -> list[str]:
    """`trainer.liked` and a reward's `liked` may be one folder."""
    return key.replace(".rewards", "").split(".")[-2:]


def _check_location(key: str, location: Place, folders: list[RunFolder]) -> None:
    for path in _local_paths(key, location):
        if is_where_a_run_writes(path, folders):
            raise InputError(f"{key} is inside output_dir, where this run writes its own files: {path}")
    path = Path(location)
    if location.role.is_made and any(part.is_file() for part in (path, *path.parents)):
        raise InputError(f"{key}: {path} must be a folder, and a file is in its way")


def _local_paths(key: str, location: str) -> Iterator[Path]:
    location = location.removeprefix("file://").removeprefix("local-dir:")
    if not is_local(location):
        return
    if key != "data.urls":
        yield Path(location)
        return
    matches = [match for url in expand([location]) for match in glob.glob(url) or [url]]
    yield from {Path(match).resolve().parent for match in matches}
