"""The files of a run folder, apart from what is in its checkpoints and exports."""

import json
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from diffusion_rl.config.stage import Config
from diffusion_rl.critic.store import RATINGS, SCORED
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic, files_under, remove_leftovers
from diffusion_rl.runs import layout, legacy
from diffusion_rl.runs.ledger import Ledger

_LIBRARIES = "diffusion_rl torch torchvision diffusers transformers peft accelerate pydantic webdataset open_clip_torch"


_LOCK = ".lock"
_SECONDS_FOR_A_READER = 0.3  # which tries the lock to see whether a run is alive
_PLUGIN_NOTE = "plugin_folders"
_DEEPEST = 3  # RUN/STAGE/checkpoints/step-N


class RunFolder:
    """Everything is written and deleted through the ledger, which protects what no run wrote."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.ledger = Ledger(self.path)
        self.config = self.path / "config.json"
        self.versions = self.path / "versions.json"
        self.notes = self.path / "notes.json"
        self.metrics = self.path / "metrics.jsonl"
        self.looks = self.path / "watch.jsonl"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.samples = self.path / "samples"
        self.snapshots = self.path / "snapshots"
        self.export = self.path / "export"
        self.tensorboard = self.path / "tensorboard"

    def run_files(self) -> set[Path]:
        """The files that are here and that a run wrote."""
        written = (self.ledger.owned() - self.ledger.edited()) | layout.checkpoint_files(self.path)
        return written & layout.reserved_files(self.path)

    @property
    def holds_a_run(self) -> bool:
        return bool(self.run_files() - {self.ledger.path})

    @property
    def is_a_run(self) -> bool:
        """As `holds_a_run`, without looking through a folder that has no run's files at its top."""
        return (self.ledger.path.is_file() or self.versions.is_file()) and self.holds_a_run

    @property
    def whole_run(self) -> "RunFolder":
        """The run of which this folder is a stage, or else itself."""
        parent = RunFolder(self.path.parent if self.path.name not in ("", "..") else self.path.resolve().parent)
        return parent if self.path.resolve().name in [stage.path.name for stage in parent.stages()] else self

    @property
    def resume_command(self) -> str:
        return f"diffusion-rl resume {shlex.quote(str(self.whole_run.path))}"

    def check_no_foreign_files(self) -> None:
        """A run's folder may hold other files, except under a run's own names. Any other folder must keep clear."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output_dir: {self.path} is a file")
        written = self.run_files()
        foreign = (layout.named_like_a_runs if written else layout.reserved_files)(self.path) - written
        if foreign:
            raise InputError(
                f"output_dir: {min(foreign)} was not written by a run, or was changed since, and lies where this one "
                "would write; move it, or choose another folder"
            )

    def claim(self) -> None:
        """Bring the ledger up to date with what is here."""
        self.ledger.record(self.run_files())
        self.ledger.record_stages(stage.path.name for stage in self.all_stages())

    def all_stages(self) -> list["RunFolder"]:
        """The folders of the saved config's stages, and of those that an earlier config had."""
        record = self.ledger.read()
        earlier = [RunFolder(self.path / name) for name in (record.stages if record else [])]
        return [*self.stages(), *(stage for stage in earlier if stage.holds_a_run)]

    def stages(self) -> list["RunFolder"]:
        """The folders of the stages that the saved config names."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            names = [stage["name"] for stage in json.loads(self.config.read_text())["stages"]]
            return [RunFolder(self.path / name) for name in names if re.fullmatch(r"[\w-]+", name)]
        return []

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system releases the lock however the process ends. A run that never starts leaves nothing.

        The folder of a stage has the lock of the whole run.
        """
        if self.whole_run is not self:
            with self.whole_run.locked():
                yield
            return
        lock = self.path / _LOCK
        new_paths = [path for path in (lock, self.path, *self.path.parents) if not path.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(lock).acquire(timeout=_SECONDS_FOR_A_READER)
        except Timeout:
            raise InputError(f"output_dir: another run is using {self.path}") from None
        except OSError as error:
            raise InputError(f"output_dir: cannot write to {self.path}: {error.strerror}") from None
        try:
            with held:
                yield
        except InputError:
            if lock in new_paths:
                lock.unlink(missing_ok=True)
            for path in new_paths:
                with suppress(OSError):
                    path.rmdir()
            raise

    def status(self) -> str:
        """Whether the run is running, stopped, failed or finished. One that was killed has lost its lock."""
        status = self.read_notes().get("status") or ("finished" if self.export.exists() else "stopped")
        if status == "running" and not self.is_locked():
            return "stopped"
        return status

    def is_locked(self) -> bool:
        """Whether a run is using this folder."""
        lock = self.whole_run.path / _LOCK
        try:
            if lock.exists():
                FileLock(lock).acquire(timeout=0).lock.release()
        except OSError as error:  # any other is from a folder that cannot be written in
            return isinstance(error, Timeout)
        return False

    def clear(self) -> None:
        """Delete a run, and nothing else that the folder holds."""
        if not self.holds_a_run:
            return
        self.claim()
        for name in (*layout.FOLDERS, *layout.FILES):
            if name != layout.LEDGER:
                self.ledger.remove(self.path / name)
        if files_under(self.path) == [self.ledger.path]:
            self.ledger.path.unlink()
            with suppress(OSError):
                self.path.rmdir()

    def write_config(self, config: dict[str, Any]) -> None:
        for path, content in ((self.config, config), (self.versions, _library_versions())):
            with self.ledger.writing(path) as partial:
                partial.write_text(json.dumps(content, indent=2) + "\n")

    def read_config(self) -> dict[str, Any]:
        return json.loads(self.config.read_text())

    def write_notes(self, notes: dict[str, Any]) -> None:
        """Add what later commands need and no other file holds, such as the previews' prompts."""
        with self.ledger.writing(self.notes) as partial:
            partial.write_text(json.dumps(self.read_notes() | notes, indent=2) + "\n")

    def read_notes(self) -> dict[str, Any]:
        return layout.json_object(self.notes)

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, and whatever a crash left half written."""
        for folder in (self.path, self.checkpoints, self.samples, self.snapshots, self.path / SCORED):
            remove_leftovers(folder)
        for at, path in [*self.previews().items(), *_by_step(self.snapshots, "").items()]:
            if at > step:
                self.ledger.remove(path)
        self._rewind_log(self.metrics, step)
        if self.looks in self.ledger.owned():
            self._rewind_log(self.looks, step)

    def copy_history(self, other: "RunFolder", step: int) -> None:
        """Take the logs and previews, up to `step`, of the run that this one goes on from."""
        if other.path.resolve() == self.path.resolve():
            return
        previews = [(path, self.preview(at)) for at, path in other.previews().items() if at <= step]
        for source, target in [(other.metrics, self.metrics), (other.looks, self.looks), *previews]:
            if source.exists():
                with self.ledger.writing(target, durable=False) as partial:
                    shutil.copyfile(source, partial)
        self.rewind(step)

    def take_inputs(self, earlier: "RunFolder") -> None:
        """Have the scored pictures, the ratings and the written captions of the run that this one goes on from."""
        for name, writing in ((SCORED, self.ledger.writing), (RATINGS, atomic), ("captions", atomic)):
            if (earlier.path / name).is_dir() and not (self.path / name).exists():
                with writing(self.path / name) as partial:
                    shutil.copytree(earlier.path / name, partial)

    def forget_looks(self) -> None:
        """Leave only the start's, so that no step so far can be chosen for the export."""
        rows = [row for row in self.read_metrics() if row["step"] == 0 or "loss" in row]
        with self.ledger.writing(self.metrics) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def _rewind_log(self, path: Path, step: int) -> None:
        with self.ledger.writing(path) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in _read_log(path) if row["step"] <= step))

    def write_picture(self, path: Path, image: Image.Image, note: PngInfo | None = None) -> None:
        with self.ledger.writing(path, durable=False) as partial:
            image.save(partial, "PNG", pnginfo=note)

    def append_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        _append(self.metrics, {"step": step, **metrics})

    def read_metrics(self) -> list[dict[str, Any]]:
        return [legacy.upgrade_row(row) for row in _read_log(self.metrics)]

    def append_look(self, step: int, look: Mapping[str, Any]) -> None:
        """Record what the watch saw of each prompt."""
        if not self.looks.exists():
            self._rewind_log(self.looks, step)  # which enters it in the ledger
        _append(self.looks, {"step": step, **look})

    def read_looks(self) -> dict[int, dict[str, Any]]:
        return {row["step"]: row for row in _read_log(self.looks)}

    @property
    def comparison(self) -> Path:
        return self.samples / "before-after.png"

    @property
    def scored(self) -> Path:
        return self.samples / "scores.png"

    def preview(self, step: int) -> Path:
        return self.samples / f"step-{step:08}.png"

    def previews(self) -> dict[int, Path]:
        return _by_step(self.samples, ".png")

    def snapshot(self, step: int) -> Path:
        return self.snapshots / f"step-{step:08}"


def _append(path: Path, row: dict[str, Any]) -> None:
    finite = json.loads(json.dumps(row), parse_constant=lambda _: None)  # JSON has no NaN
    with path.open("a") as file:
        file.write(json.dumps(finite) + "\n")


def _read_log(path: Path) -> list[dict[str, Any]]:
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # the line that a crash tore
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "step" in row]


@cache
def _library_versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES.split():
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _by_step(folder: Path, suffix: str) -> dict[int, Path]:
    found = {}
    for path in sorted(folder.glob("step-*")):
        if match := re.fullmatch(rf"step-(\d{{8,}}){re.escape(suffix)}", path.name):
            found[int(match[1])] = path
    return found


def training_plugin_folders(config: Config) -> list[str]:
    """The folder of the config's file, and those of the run that it may go on from."""
    folders = [config.plugin_folder] if config.plugin_folder else []
    folders += recorded_plugin_folders(Path(config.output_dir))
    if config.load and config.load.path and config.load.resume:
        folders += recorded_plugin_folders(Path(config.load.path))
    return list(dict.fromkeys(folders))


def recorded_plugin_folders(path: Path) -> list[str]:
    """Those of the run that `path` is, or of which it is a stage, a checkpoint or an export."""
    path = path.resolve()
    for folder in map(RunFolder, [path, *path.parents[:_DEEPEST]]):
        recorded = folder.read_notes().get(_PLUGIN_NOTE)
        if recorded and folder.notes in folder.ledger.owned():
            return recorded
    return []


def record_plugin_folders(folder: RunFolder, plugin_folders: list[str]) -> None:
    if plugin_folders:
        folder.write_notes({_PLUGIN_NOTE: plugin_folders})
