"""The files of a run folder, apart from what is in its checkpoints and exports."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from diffusion_rl.errors import InputError
from diffusion_rl.io.files import atomic, remove

_LIBRARIES = "diffusion_rl torch torchvision diffusers transformers peft accelerate pydantic webdataset open_clip_torch"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.json"
        self.versions = self.path / "versions.json"
        self.notes = self.path / "notes.json"
        self.metrics = self.path / "metrics.jsonl"
        self.report = self.path / "report.html"
        self.checkpoints = self.path / "checkpoints"
        self.samples = self.path / "samples"
        self.snapshots = self.path / "snapshots"
        self.export = self.path / "export"

    def contents(self) -> list[Path]:
        """Those of a run's own files and folders that exist."""
        return [path for name, path in vars(self).items() if name != "path" and path.exists()]

    def stages(self) -> list["RunFolder"]:
        """The folders of the stages that the saved config names."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            names = [stage["name"] for stage in json.loads(self.config.read_text())["stages"]]
            return [RunFolder(self.path / name) for name in names if re.fullmatch(r"[\w-]+", name)]
        return []

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The operating system releases the lock however the process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise InputError(f"output_dir: another run is using {self.path}") from None
        except OSError as error:
            raise InputError(f"output_dir: cannot write to {self.path}: {error.strerror}") from None
        with held:
            yield

    def clear(self) -> None:
        """Delete a run, and nothing else that the folder holds."""
        for stage in self.stages():
            stage.clear()
        for path in self.contents():
            remove(path)

    def write_config(self, config: dict[str, Any]) -> None:
        versions = {}
        for name in _LIBRARIES.split():
            with suppress(PackageNotFoundError):
                versions[name] = version(name)
        for path, content in ((self.config, config), (self.versions, versions)):
            with atomic(path) as partial:
                partial.write_text(json.dumps(content, indent=2) + "\n")

    def write_notes(self, notes: dict[str, Any]) -> None:
        """What the report needs that is in no other file: the previews' prompts and the evaluation's method."""
        with atomic(self.notes) as partial:
            partial.write_text(json.dumps(notes, indent=2) + "\n")

    def read_notes(self) -> dict[str, Any]:
        return json.loads(self.notes.read_text()) if self.notes.exists() else {}

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, and whatever a crash left half written."""
        for folder in (self.path, self.checkpoints, self.samples, self.snapshots):
            for path in list(folder.glob(".partial-*")):
                remove(path)
        for at, path in [*self.previews().items(), *_by_step(self.snapshots, "").items()]:
            if at > step:
                remove(path)
        with atomic(self.metrics) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in self.read_metrics() if row["step"] <= step))

    def append_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {"step": step, **{name: value if math.isfinite(value) else None for name, value in metrics.items()}}
        with self.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with suppress(ValueError):  # the line that a crash tore
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and "step" in row]

    @property
    def comparison(self) -> Path:
        return self.samples / "before-after.png"

    def preview(self, step: int) -> Path:
        return self.samples / f"step-{step:08}.png"

    def previews(self) -> dict[int, Path]:
        return _by_step(self.samples, ".png")

    def snapshot(self, step: int) -> Path:
        return self.snapshots / f"step-{step:08}"


def _by_step(folder: Path, suffix: str) -> dict[int, Path]:
    found = {}
    for path in sorted(folder.glob("step-*")):
        if match := re.fullmatch(rf"step-(\d+){re.escape(suffix)}", path.name):
            found[int(match[1])] = path
    return found
