"""What a run writes as it trains: its metrics, its checkpoints and its report."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from diffusion_rl.config.stage import Stage, as_json
from diffusion_rl.errors import InputError, RunError
from diffusion_rl.evaluation.best import Row, looks_by_step, with_kid_limit
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.parallel.signals import was_stopped
from diffusion_rl.redaction import redact
from diffusion_rl.runs.checkpoints import START, Checkpoint, Checkpoints
from diffusion_rl.runs.folder import RunFolder
from diffusion_rl.runs.report.pages import write_report
from diffusion_rl.training.state import Progress, TrainingState
from diffusion_rl.training.trackers import Tracker

_LEAST_SECONDS_BETWEEN_SAVES = 60
_MOST_SHARE_OF_TIME = 0.02
# The wide look may find the best step collapsed, so some earlier bests stay until the run has exported.
_SPARE_BESTS = 3


class Chore:
    """Work that is repeated by the clock, and never takes more than a small share of the time."""

    def __init__(self, least_seconds: float = 0.0) -> None:
        self.least_seconds = least_seconds
        self.next_time = time.monotonic() + least_seconds

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self.next_time

    @contextmanager
    def doing(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        ended = time.monotonic()
        self.next_time = ended + max(self.least_seconds, (ended - started) / _MOST_SHARE_OF_TIME)


class Recorder:
    """Writes a stage's files and tells its tracker. Every process calls every method, and the first one writes."""

    def __init__(
        self, config: Stage, folder: RunFolder, tracker: Tracker, fingerprints: dict[str, str], processes: Processes
    ) -> None:
        self.config = config
        self.folder = folder
        self.checkpoints = Checkpoints(folder.checkpoints)
        self.tracker = tracker
        self.fingerprints = fingerprints
        self.processes = processes
        self.looks: list[Row] = []
        """The rows of metrics that steps are judged by."""
        self.on_update: Callable[[int], None] = lambda _step: None
        self.saving = Chore(_LEAST_SECONDS_BETWEEN_SAVES)
        self._reporting = Chore()
        self._saved: Progress | None = None
        self._proven_step: int | None = None
        self._latest_path: Path | None = None
        self._is_pruned = False

    def resumed_from(self, progress: Progress) -> None:
        self._saved = replace(progress)
        self._proven_step = progress.step

    @contextmanager
    def recording(self, progress: Progress, total: int) -> Iterator[None]:
        """Run the tracker, and say in the report how the block ended."""
        stored = self.folder.read_metrics() if self.processes.is_main else []
        self.looks = self.processes.from_main(self.as_looks(stored))
        self._set_status("running", total=total, cause=None)
        self.tracker.start(progress.step, total, progress.tracker_id)
        progress.tracker_id = self.tracker.run_id
        try:
            yield
        except BaseException as error:
            self.tracker.close(failed=True)
            with suppress(OSError):  # the disk may be what failed
                self._set_status("stopped" if was_stopped(error) else "failed", cause=_cause_of(error))
            raise
        self.tracker.close()
        self._set_status("finished")

    def as_looks(self, rows: list[Row]) -> list[Row]:
        return with_kid_limit(looks_by_step(rows).values(), self.config.max_kid)

    def _set_status(self, status: str, **notes: object) -> None:
        if self.processes.is_main:
            self.folder.write_notes({"status": status, **notes})
            self._write_reports()

    def log(
        self, progress: Progress, metrics: Mapping[str, float], histograms: Mapping[str, list[float]] | None = None
    ) -> None:
        row = {"seconds": round(progress.seconds, 3), **metrics}
        self.looks += self.as_looks([{"step": progress.step, **row}])
        if self.processes.is_main:
            self.folder.append_metrics(progress.step, row)
            self.tracker.log(progress.step, row, histograms or {})
        if "loss" in row:
            self.on_update(progress.step)

    def write_report(self) -> None:
        if self.processes.is_main and self._reporting.is_due:
            with self._reporting.doing():
                self._write_reports()

    def _write_reports(self) -> None:
        write_report(self.folder)
        if self.config.name:  # the folder of a stage lies in that of the whole run
            write_report(RunFolder(self.folder.path.parent))

    def latest_saved(self) -> Checkpoint | None:
        """The checkpoint that this recorder has written last."""
        return Checkpoint.open(self._latest_path, verify=False) if self._latest_path else None

    def kept_steps(self) -> list[int]:
        return self.processes.from_main(self.checkpoints.steps())

    def save(self, state: TrainingState, is_extra: bool = False, is_previewed: bool = False) -> Path:
        """Write a checkpoint, unless this very state has one, and return its path. A diverged model is refused.

        An extra checkpoint is kept only while it is the best or the latest, unless it was saved for its preview.
        """
        state.check_health()
        progress = state.progress
        path = self.checkpoints.path(progress.step)
        if self._saved and self._saved.position == progress.position:
            return path
        index = {"step": progress.step, "best_step": progress.best_step, "config": as_json(self.config)}
        index |= {"fingerprints": self.fingerprints, "is_extra": is_extra, "is_previewed": is_previewed}
        with self.saving.doing():
            self.checkpoints.save(index, state.weights(), state.state_dict(), state.optimizer.parallel)
            if self.processes.is_main:
                files = [*self.folder.ledger.owned().intersection(path.iterdir()), self.folder.checkpoints / START]
                by_name = {file.relative_to(self.folder.path).as_posix(): file for file in files}
                self.tracker.log_checkpoint(progress.step, by_name)
            self.processes.wait()  # the others learn here if the writing failed
        self._saved = replace(progress)
        self._latest_path = path
        self._is_pruned = False
        return path

    def prune_checkpoints(self) -> None:
        """Delete old checkpoints. Call it only once a finite update has followed the newest."""
        if self._saved is None or self._is_pruned:
            return
        self._proven_step = self._saved.step
        self._is_pruned = True
        if self.processes.is_main:
            spares = _SPARE_BESTS if self.config.exports_only_sound_steps else 0
            self.checkpoints.rotate(self.config.train.keep_checkpoints, spare_bests=spares)

    def set_aside_unproven(self) -> Path | None:
        """After a divergence, set aside the checkpoints that no finite update followed. Returns the latest left."""
        if self._proven_step is None:
            return self.checkpoints.path(self._saved.step) if self._saved else None
        if self.processes.is_main:
            self.checkpoints.set_aside_after(self._proven_step)
        return self.checkpoints.path(self._proven_step)


def _cause_of(error: BaseException) -> str:
    """Without what the loop has added on saving, which the report says for itself."""
    text = str(error) if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {error}"
    return redact(re.split(r"\. (?:Saved|Saving failed|Nothing was saved)\b", text)[0])
