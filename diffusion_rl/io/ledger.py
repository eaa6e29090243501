"""The record of the files that runs wrote in a folder. Whatever is not in it is never replaced or deleted."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from diffusion_rl.errors import RunError
from diffusion_rl.io import layout
from diffusion_rl.io.files import atomic, files_under, publish, scratch

FORMAT_VERSION = 1


class Ledger:
    """A file is recorded before it appears and forgotten after it is gone, so a crash leaves none unrecorded."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / layout.LEDGER

    def recorded(self) -> set[Path] | None:
        """The files in the record, or None if the folder has no record."""
        try:
            content = json.loads(self.path.read_text())
            return {self.folder / name for name in content["files"]} if content["format_version"] else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def owned(self) -> set[Path]:
        """The files that a run wrote. Folders from before there were records are known by their layout."""
        recorded = self.recorded()
        return layout.unrecorded_run_files(self.folder) if recorded is None else recorded | {self.path}

    def record(self, files: Iterable[Path]) -> None:
        """Make these files the whole record."""
        files = set(files) - {self.path}
        if files != self.recorded():
            names = sorted(file.relative_to(self.folder).as_posix() for file in files)
            with atomic(self.path) as partial:
                partial.write_text(json.dumps({"format_version": FORMAT_VERSION, "files": names}, indent=1))

    @contextmanager
    def writing(self, path: Path, durable: bool = True) -> Iterator[Path]:
        """Yield a hidden path at which to write a file or a folder, which then replaces the run's files at `path`."""
        with scratch(path) as partial:
            yield partial
            targets = {file: path / file.relative_to(partial) for file in files_under(partial)}
            owned = self.owned()
            present = set(files_under(path))
            if in_the_way := (present - owned) & set(targets.values()):
                raise RunError(f"{min(in_the_way)} was not written by a run, so it is not replaced; move it away")
            self.record(owned | set(targets.values()))
            for file in targets:
                with suppress(OSError):  # some file systems have no modes
                    shutil.copymode(self.path, file)  # safetensors makes files that only their owner can read

            if present <= owned and not path.is_symlink():
                publish(partial, path, durable)
            else:
                self._replace_one_by_one(present & owned, targets)
            self.record((owned - present) | set(targets.values()))

    def _replace_one_by_one(self, old: set[Path], targets: dict[Path, Path]) -> None:
        """Leaves other files where they are. The index that marks a folder complete goes first and comes last."""
        for file in sorted(old, key=layout.is_index, reverse=True):
            file.unlink()
        for file in sorted(targets, key=layout.is_index):
            targets[file].parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, targets[file])

    def remove(self, path: Path) -> None:
        """Delete the run's files at or under `path`, and the folders that this leaves empty."""
        owned = self.owned()
        present = set(files_under(path))
        if not present & owned:
            return
        self.record(owned)
        if present <= owned and not path.is_symlink():
            with scratch(path) as hidden:  # so that it is never seen half deleted
                path.replace(hidden)
        else:
            self._replace_one_by_one(present & owned, {})
            _remove_emptied_folders(present & owned, path)
        self.record(owned - present)

    def move(self, folder: Path, target: Path) -> None:
        """Move the run's files from one folder to another, in place of the run's files there."""
        with self.writing(target) as partial:
            self.link_files(folder, partial)
        self.remove(folder)

    def link_files(self, folder: Path, target: Path) -> None:
        """Make a new folder that holds the run's files of `folder`, as hard links where that is possible."""
        target.mkdir()
        for file in self.owned().intersection(files_under(folder)):
            link = target / file.relative_to(folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(file, link)
            except OSError:
                shutil.copy2(file, link)


def _remove_emptied_folders(files: set[Path], top: Path) -> None:
    folders = {folder for file in files for folder in file.parents if folder.is_relative_to(top)}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):  # it holds something else
            folder.rmdir()
