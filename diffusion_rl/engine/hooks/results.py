"""Hooks that write what users take away: exports and the report."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from diffusion_rl import redaction
from diffusion_rl.config.stage import Stage
from diffusion_rl.engine.checkpoints import Checkpoint, TrainedWeights
from diffusion_rl.engine.hooks.base import Assessment, Hook
from diffusion_rl.engine.recorder import Recorder
from diffusion_rl.engine.sharing import shared_scratch
from diffusion_rl.engine.state import Progress, TrainingState
from diffusion_rl.engine.timetable import Timetable
from diffusion_rl.errors import RunError
from diffusion_rl.io.previews import read_samples
from diffusion_rl.models.cards.card import write_card
from diffusion_rl.models.export import write_export
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.parallel.processes import Processes

log = redaction.logger(__name__)


@dataclass
class Exports(Hook):
    """Snapshots on a schedule, and at the end the last or the best model."""

    config: Stage
    model: DiffusionModel
    state: TrainingState
    timetable: Timetable
    recorder: Recorder
    processes: Processes

    def publish(self, assessment: Assessment) -> None:
        step = assessment.progress.step
        if self.timetable.is_due("snapshot", step):
            self.state.check_health()
            self._write_present(self.recorder.folder.snapshot(step), step)

    def finish(self, progress: Progress) -> None:
        if not self.config.exports_best:
            self._write_present(self.recorder.folder.export, progress.step)
        elif self.processes.is_main:
            best = self._best(progress)
            log.info("the best checkpoint is that of step %d", best.step)
            self._write(self.recorder.folder.export, best.trained_weights(), best.step)

    def _best(self, progress: Progress) -> Checkpoint:
        checkpoints = self.recorder.checkpoints
        if progress.best_step is None or progress.best_step not in checkpoints.steps():
            raise RunError(
                "no best checkpoint exists to export; resume without train.export_best and evaluate.max_drift"
            )
        return Checkpoint.open(checkpoints.path(progress.best_step))

    def _write_present(self, folder: Path, step: int) -> None:
        held, whole = self.state.weights(), self.state.optimizer.parallel.whole_weights
        with shared_scratch(self.recorder.folder.export, self.processes) as spare:
            raw = whole(held.raw, spare / "raw.safetensors")
            average = whole(held.average, spare / "average.safetensors") if held.average else None
            if self.processes.is_main:
                self._write(folder, TrainedWeights(raw, average), step)

    def _write(self, folder: Path, weights: TrainedWeights, step: int) -> None:
        raw = weights.raw if weights.average else None
        delta = self.recorder.checkpoints.start() | weights.result
        run = self.recorder.folder
        with run.ledger.writing(folder) as partial:
            write_export(partial, self.config, self.model, delta, step, raw)
            write_card(partial, self.config, self.model, delta, run.read_metrics(), read_samples(run.preview(step)))


@dataclass
class Report(Hook):
    """Rewrites the report whenever it has something new to show. Only the first process has this hook."""

    write: Callable[[], object]
    timetable: Timetable

    def publish(self, assessment: Assessment) -> None:
        if assessment.scores or self.timetable.is_due_or_an_end("preview", assessment.progress.step):
            self.write()

    def finish(self, progress: Progress) -> None:
        self.write()
