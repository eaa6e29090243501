"""Checkpoints: safetensors and JSON, written atomically and checked against their hashes.

docs/runs.md describes the format.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.loading import validate
from diffusion_rl.config.stage import Config
from diffusion_rl.errors import InputError
from diffusion_rl.io.files import scratch, sha256
from diffusion_rl.models.weights.delta import Weights
from diffusion_rl.parallel.processes import Processes, join, split
from diffusion_rl.parallel.strategy import Parallel, save_tensors
from diffusion_rl.runs import legacy
from diffusion_rl.runs.layout import CHECKPOINT_INDEX
from diffusion_rl.runs.ledger import Ledger

log = redaction.logger(__name__)


FORMAT_VERSION = 3
INDEX = CHECKPOINT_INDEX
START = "start.safetensors"
_FILES = (INDEX, "weights.safetensors", "average.safetensors", "state.safetensors")


class DamagedCheckpointError(InputError):
    pass


class TrainedWeights(NamedTuple):
    raw: Weights
    average: Weights | None
    """The EMA, or weights that were pulled back within the drift budget."""

    @property
    def result(self) -> Weights:
        """What is evaluated and exported."""
        return self.average or self.raw


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint whose files match their hashes."""

    path: Path
    index: dict[str, Any]

    @classmethod
    def open(cls, path: Path, verify: bool = True) -> "Checkpoint":
        """Hashing a large model is slow, so leave `verify` to one process."""
        index = _read_index(path)
        for name, digest in index["files"].items() if verify else ():
            if not (path / name).is_file() or sha256(path / name) != digest:
                raise DamagedCheckpointError(f"{path} is damaged: {name} is missing, truncated or altered")
        return cls(path, index)

    @property
    def step(self) -> int:
        return self.index["step"]

    @property
    def best_step(self) -> int | None:
        return self.index["best_step"]

    @property
    def fingerprints(self) -> dict[str, str]:
        """Hashes of the data and the base weights that it was trained with. Older checkpoints have none."""
        return self.index.get("fingerprints", {})

    def config(self) -> Config:
        return validate(Config, self.index["config"], str(self.path / INDEX))

    def start(self) -> Weights:
        """The weight delta with which the run began. Like the trained weights, it is mapped from its file."""
        return load_file(self.path / ".." / START)

    def trained_weights(self) -> TrainedWeights:
        has_average = "average.safetensors" in self.index["files"]
        average = load_file(self.path / "average.safetensors") if has_average else None
        return TrainedWeights(load_file(self.path / "weights.safetensors"), average)

    def result(self) -> Weights:
        """The whole weight delta, averaged where there is an average."""
        return self.start() | self.trained_weights().result

    def state(self, mapped: bool = False) -> dict[str, Any]:
        tensors = load_file(self.path / "state.safetensors")
        return join(self.index["state"], tensors if mapped else _copied(tensors))


class Checkpoints:
    """The `checkpoints` folder of a run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ledger = Ledger(folder.parent)
        self._start_digest: str | None = None

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """A folder that is left with only other people's files in it is no checkpoint."""
        steps = []
        for path in self.folder.glob("step-*"):
            match = re.fullmatch(r"step-(\d{8,})", path.name)
            if match and any((path / name).exists() for name in _FILES):
                steps.append(int(match[1]))
        return sorted(steps)

    def latest(self) -> Checkpoint | None:
        """The newest intact checkpoint, or None if there is none at all."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return Checkpoint.open(self.path(step))
            except DamagedCheckpointError as error:
                if step == steps[0]:
                    raise InputError(f"{error}, and no earlier checkpoint is intact") from None
                log.warning("%s; falling back to the one before", error)
        return None

    def start(self) -> Weights:
        return load_file(self.folder / START)

    def save_start(self, weights: Weights) -> None:
        with self.ledger.writing(self.folder / START) as partial:
            save_tensors(weights, partial)

    def copy_in(self, checkpoint: Checkpoint) -> None:
        """Copy in a checkpoint of another folder, with its starting weights and the best one that it names."""
        other = Checkpoints(checkpoint.path.parent)
        if other.folder.resolve() == self.folder.resolve():
            return
        with self.ledger.writing(self.folder / START) as partial:
            shutil.copyfile(other.folder / START, partial)
        sources = {checkpoint.step: checkpoint.path}
        if checkpoint.best_step in other.steps():
            sources.setdefault(checkpoint.best_step, other.path(checkpoint.best_step))
        for step, source in sorted(sources.items()):
            with self.ledger.writing(self.path(step)) as partial:
                partial.mkdir()
                for name in _FILES:
                    if (source / name).exists():
                        shutil.copyfile(source / name, partial / name)

    def save(self, index: dict[str, Any], weights: TrainedWeights, state: dict[str, Any], parallel: Parallel) -> None:
        """Every process calls it. `index` holds the step, the best step, the config and the fingerprints."""
        # Unless it is sharded, the first process saves alone, so that it still can when another was killed.
        if not (parallel.is_sharded or parallel.processes.is_main):
            return
        writers = parallel.processes if parallel.is_sharded else Processes()
        tensors: dict[str, Tensor] = {}
        index = {"format_version": FORMAT_VERSION, **index, "state": split(state, tensors)}
        with shared_folder(self.ledger.writing(self.path(index["step"])), writers) as partial:
            for name, content in {"weights": weights.raw, "average": weights.average, "state": tensors}.items():
                if content is not None:
                    parallel.save(content, partial / f"{name}.safetensors")
            if parallel.processes.is_main:
                self._write_index(index, partial)

    def _write_index(self, index: dict[str, Any], folder: Path) -> None:
        self._start_digest = self._start_digest or sha256(self.folder / START)
        files = {name: sha256(folder / name) for name in _FILES if (folder / name).exists()}
        index = index | {"files": files | {f"../{START}": self._start_digest}}
        (folder / INDEX).write_text(json.dumps({**index, "sha256": _digest(index)}))

    def rotate(self, keep: int | Literal["all"] | None, spare_bests: int = 0, also: int | None = None) -> None:
        """Delete all checkpoints but the `keep` latest regular ones, the very latest, and the bests that these name.

        The step `also` stays too, and so do the latest `spare_bests` of those that were the best when they were saved.
        With no `keep`, two stay, and those that were saved for their previews.
        """
        indices = self.indices()
        regular = [step for step, index in indices.items() if not index.get("is_extra")]
        kept = {*(regular if keep == "all" else regular[-(keep or 2) :]), *list(indices)[-1:]}
        bests = {indices[step].get("best_step") for step in kept}
        if keep is None:
            kept |= {step for step, index in indices.items() if index.get("is_previewed")}
        former_bests = [step for step, index in reversed(indices.items()) if index.get("best_step") == step]
        for step in indices.keys() - kept - bests - {also, *former_bests[:spare_bests]}:
            self.ledger.remove(self.path(step))

    def indices(self) -> dict[int, dict[str, Any]]:
        """Each checkpoint's index, by step. That of a damaged one is empty."""
        indices: dict[int, dict[str, Any]] = {step: {} for step in self.steps()}
        for step in indices:
            with suppress(DamagedCheckpointError):
                indices[step] = _read_index(self.path(step))
        return indices

    def set_aside_after(self, step: int) -> None:
        """Later checkpoints are damaged or belong to a history that is being rewritten; they keep their files."""
        for later in self.steps():
            if later > step:
                self.ledger.move(self.path(later), self.path(later).with_suffix(".superseded"))


def _read_index(path: Path) -> dict[str, Any]:
    try:
        index = json.loads((path / INDEX).read_text())
        if index["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has checkpoint format {index['format_version']}, and this diffusion_rl reads up to "
                f"{FORMAT_VERSION}; upgrade it"
            )
        if index.pop("sha256") == _digest(index):
            return legacy.upgrade_index(index)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        pass
    raise DamagedCheckpointError(f"{path} is damaged: {INDEX} is missing, truncated or altered")


def _digest(index: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(json.loads(json.dumps(index)), sort_keys=True).encode()).hexdigest()


def _copied(tensors: Weights) -> Weights:
    """A file that stays mapped into memory cannot be deleted on Windows or NFS."""
    return {name: tensor.clone() for name, tensor in tensors.items()}


@contextmanager
def shared_folder(place: AbstractContextManager[Path], processes: Processes) -> Iterator[Path]:
    """The first process enters `place`, and makes a folder at the path that it gives. All processes get that folder."""
    with place if processes.is_main else nullcontext() as path:
        if path:
            path.mkdir()
        yield Path(processes.from_main(str(path)))
        processes.wait()


def shared_scratch(beside: Path, processes: Processes) -> AbstractContextManager[Path]:
    """A hidden folder, which is deleted afterwards."""
    return shared_folder(scratch(beside), processes)
