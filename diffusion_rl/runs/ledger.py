"""The record of the files that runs wrote in a folder. Whatever is not in it is never replaced or deleted."""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path

from diffusion_rl import redaction
from diffusion_rl.config.base import EXPORT_MANIFEST
from diffusion_rl.errors import InputError, RunError
from diffusion_rl.io.files import atomic, files_under, publish, rename, scratch
from diffusion_rl.runs import layout, legacy

log = redaction.logger(__name__)


FORMAT_VERSION = 1
_STAMPED_BYTES = 2**20


@dataclass(frozen=True)
class Record:
    files: list[str] = field(default_factory=list)
    stamps: dict[str, str] = field(default_factory=dict)
    """Checksums of exported files, which users may edit or replace, and which are then theirs."""
    stages: list[str] = field(default_factory=list)
    """The subfolders that have been stages of this run. Each has its own ledger."""


class Ledger:
    """A file is recorded before it appears and forgotten after it is gone, so a crash leaves none unrecorded."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / layout.LEDGER

    def read(self) -> Record | None:
        """None if the folder has no ledger. A file of that name that is no ledger is then someone else's."""
        try:
            content = json.loads(self.path.read_text())
            is_newer = content.pop("format_version") > FORMAT_VERSION
            record = None if is_newer else Record(**content)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None
        if is_newer:
            raise InputError(f"{self.path} was written by a later diffusion_rl; upgrade it")
        return record

    def _write(self, record: Record) -> None:
        if record != self.read():
            with atomic(self.path) as partial:
                partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}, indent=1))

    def _name(self, file: Path) -> str:
        return file.relative_to(self.folder).as_posix()

    def owned(self) -> set[Path]:
        """The files that a run wrote. Folders from before there were ledgers are known by their layout."""
        record = self.read()
        if record is None:
            return legacy.unrecorded_run_files(self.folder)
        owned = {self.path, *(self.folder / name for name in record.files)}
        # Anyone may rewrite the report while the run goes on, so it is known by its mark and needs no entry.
        report = self.folder / layout.REPORT
        return owned | {report} if layout.is_page(report) else owned

    def edited(self) -> set[Path]:
        """The exported files that have changed since a run wrote them."""
        stamps = {self.folder / name: stamp for name, stamp in (self.read() or Record()).stamps.items()}
        return {file for file, stamp in stamps.items() if file.is_file() and _stamp(file) != stamp}

    def record(self, files: Iterable[Path], stamps: Mapping[Path, str | None] | None = None) -> None:
        """Make these the run's files. They keep their stamps, except those in `stamps`."""
        old = self.read() or Record()
        names = {self._name(file) for file in files if file != self.path}
        merged = old.stamps | {self._name(file): stamp for file, stamp in (stamps or {}).items()}
        kept = {name: stamp for name, stamp in merged.items() if stamp and name in names}
        self._write(replace(old, files=sorted(names), stamps=kept))

    def record_stages(self, names: Iterable[str]) -> None:
        self._write(replace(self.read() or Record(), stages=sorted(set(names))))

    @contextmanager
    def writing(self, path: Path, durable: bool = True) -> Iterator[Path]:
        """Yield a hidden path at which to write a file or a folder, which then replaces the run's files at `path`."""
        with scratch(path) as partial:
            yield partial
            is_export = (partial / EXPORT_MANIFEST).exists()
            if is_export:
                self._set_users_card_aside(path)
            owned = self.owned()
            targets = {file: path / file.relative_to(partial) for file in files_under(partial)}
            present = set(files_under(path))
            new = set(targets.values())
            if in_the_way := {file for file in new - (present & owned) if os.path.lexists(file)}:
                raise RunError(f"{min(in_the_way)} was not written by a run, so it is not replaced; move it away")
            stamps = {target: _stamp(file) for file, target in targets.items() if is_export}
            self.record(owned | new, dict.fromkeys(new))
            for file in targets:
                with suppress(OSError):  # some file systems have no modes
                    shutil.copymode(self.path, file)  # safetensors makes files that only their owner can read

            if present <= owned and not path.is_symlink():
                publish(partial, path, durable)
            else:
                _delete_one_by_one(present & owned)
                _move_one_by_one(targets)
            self.record((owned - present) | new, stamps)

    def _set_users_card_aside(self, export: Path) -> None:
        """The card's files that a user wrote or edited describe an earlier export, so they get other names."""
        present = {export / name for name in layout.CARD_FILES if os.path.lexists(export / name)}
        for file in sorted(present - (self.owned() - self.edited())):
            names = (
                file.with_stem(f"{file.stem}.edited" + (f"-{number}" if number > 1 else "")) for number in count(1)
            )
            kept = next(name for name in names if not os.path.lexists(name))
            rename(file, kept)
            log.warning("%s was written or edited by hand, so it is kept as %s", file, kept.name)

    def remove(self, path: Path) -> None:
        """Delete the run's files at or under `path`, and the folders that this leaves empty."""
        owned = self.owned()
        present = set(files_under(path))
        if not present & owned:
            return
        self.record(owned)
        if present <= owned and not path.is_symlink():
            with scratch(path) as hidden:  # so that it is never seen half deleted
                rename(path, hidden)
        else:
            _delete_one_by_one(present & owned)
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


def _stamp(file: Path) -> str:
    """The size and a checksum of both ends, which is quick however large the weights are."""
    size = file.stat().st_size
    with file.open("rb") as content:
        start = content.read(_STAMPED_BYTES)
        content.seek(max(0, size - _STAMPED_BYTES))
        return f"{size} {zlib.crc32(start + content.read()):x}"


def _delete_one_by_one(files: set[Path]) -> None:
    """The index goes first, so that the folder is never taken for complete."""
    for file in sorted(files, key=layout.is_index, reverse=True):
        file.unlink()


def _move_one_by_one(targets: dict[Path, Path]) -> None:
    """The index comes last."""
    for file in sorted(targets, key=layout.is_index):
        targets[file].parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, targets[file])


def _remove_emptied_folders(files: set[Path], top: Path) -> None:
    folders = {folder for file in files for folder in file.parents if folder.is_relative_to(top)}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):  # it holds something else
            folder.rmdir()
