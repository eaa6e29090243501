"""What a run writes as it trains: its metrics and its checkpoints."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from diffusion_rl.config.root import as_json
from diffusion_rl.config.stage import Stage
from diffusion_rl.engine.checkpoints import START, Checkpoints
from diffusion_rl.engine.state import Progress, TrainingState
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.tracking.base import Tracker


class Recorder:
    """Every process calls it, and the first one writes."""

    def __init__(
        self, config: Stage, folder: RunFolder, tracker: Tracker, fingerprints: dict[str, str], processes: Processes
    ) -> None:
        self.config = config
        self.folder = folder
        self.checkpoints = Checkpoints(folder.checkpoints)
        self.tracker = tracker
        self.fingerprints = fingerprints
        self.processes = processes
        self._saved: Progress | None = None
        self._trusted_step: int | None = None
        self._latest_is_trusted = False

    def resumed_from(self, progress: Progress) -> None:
        self._saved = replace(progress)
        self._trusted_step = progress.step

    @contextmanager
    def tracking(self, progress: Progress, total: int) -> Iterator[None]:
        self.tracker.start(progress.step, total, progress.tracker_id)
        progress.tracker_id = self.tracker.run_id
        try:
            yield
        except BaseException:
            self.tracker.close(failed=True)
            raise
        self.tracker.close()

    def log(
        self, progress: Progress, metrics: Mapping[str, float], histograms: Mapping[str, list[float]] | None = None
    ) -> None:
        if self.processes.is_main:
            row = {"seconds": round(progress.seconds, 3), **metrics}
            self.folder.append_metrics(progress.step, row)
            self.tracker.log(progress.step, row, histograms or {})

    def save(self, state: TrainingState, is_extra: bool = False) -> Path:
        """Write a checkpoint, unless this very state has one, and return its path. A diverged model is refused.

        An extra one is kept only while it is the best or the latest.
        """
        state.check_health()
        progress = state.progress
        path = self.checkpoints.path(progress.step)
        if self._saved and (self._saved.step, self._saved.assessed) == (progress.step, progress.assessed):
            return path
        index = {"step": progress.step, "best_step": progress.best_step, "config": as_json(self.config)}
        index |= {"fingerprints": self.fingerprints, "is_extra": is_extra}
        self.checkpoints.save(index, state.weights(), state.state_dict(), state.optimizer.parallel)
        if self.processes.is_main:
            files = [*self.folder.ledger.owned().intersection(path.iterdir()), self.folder.checkpoints / START]
            by_name = {file.relative_to(self.folder.path).as_posix(): file for file in files}
            self.tracker.log_checkpoint(progress.step, by_name)
        self.processes.wait()  # the others learn here if the writing failed
        self._saved = replace(progress)
        self._latest_is_trusted = False
        return path

    def trust_latest_checkpoint(self) -> None:
        """Training has gone on from it with finite values, or has ended there. Only now may older ones go."""
        if self._saved is None or self._latest_is_trusted:
            return
        self._trusted_step = self._saved.step
        self._latest_is_trusted = True
        if self.processes.is_main:
            self.checkpoints.rotate(self.config.train.keep_checkpoints)

    def set_aside_unproven(self) -> Path | None:
        """After a divergence, let resuming find the last trusted checkpoint, and return the one that it will find."""
        if self._trusted_step is None:
            return self.checkpoints.path(self._saved.step) if self._saved else None
        if self.processes.is_main:
            self.checkpoints.set_aside_after(self._trusted_step)
        return self.checkpoints.path(self._trusted_step)
