"""Looking at the model between updates."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from diffusion_rl import redaction
from diffusion_rl.config.stage import Stage
from diffusion_rl.errors import RunError
from diffusion_rl.functional.randomness import generators_for
from diffusion_rl.io.images import cell, grid, labelled, to_pil
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.models.sampler import generate
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.runs.checkpoints import Checkpoint, TrainedWeights, shared_scratch
from diffusion_rl.runs.export.card import write_card
from diffusion_rl.runs.export.files import write_export
from diffusion_rl.runs.folder import drawn_note, read_samples
from diffusion_rl.runs.history import EVALUATION, WATCH
from diffusion_rl.trainers.base import Trainer, accumulate
from diffusion_rl.training.state import Progress, Recorder, TrainingState
from diffusion_rl.training.timetable import Timetable

log = redaction.logger(__name__)


_COLUMNS = 8


@dataclass
class Assessment:
    """What the hooks have found out about one step. Each sees what those before it have added."""

    progress: Progress
    scores: dict[str, float] = field(default_factory=dict)
    may_be_best: bool = True
    is_best: bool = False


class Hook:
    """Every process calls every method, in the order of the loop's list of hooks."""

    def start(self, progress: Progress) -> None:
        """Called once, after any checkpoint has been restored."""

    def assess(self, assessment: Assessment) -> None:
        """Called at step 0 and after each update, with the averaged weights and without gradients."""

    def publish(self, assessment: Assessment) -> None:
        """Called once the assessment has been logged, and any checkpoint saved."""

    def finish(self, progress: Progress) -> None:
        """Called after the last checkpoint of a run that reached its end."""


@dataclass
class Evaluation(Hook):
    evaluate: Callable[[int], dict[str, float]]
    timetable: Timetable

    def assess(self, assessment: Assessment) -> None:
        progress = assessment.progress
        if self.timetable.is_due_or_an_end("evaluate", progress.step):
            scores = self.evaluate(progress.step)
            assessment.scores |= {f"eval/{name}": value for name, value in scores.items()}
            progress.drift = scores.get("drift")


@dataclass
class Watching(Hook):
    look: Callable[[int], dict[str, float]]
    timetable: Timetable

    def assess(self, assessment: Assessment) -> None:
        if not self.timetable.is_due_or_an_end("watch", assessment.progress.step):
            return
        scores = self.look(assessment.progress.step)
        assessment.scores |= {f"watch/{name}": value for name, value in scores.items()}


@dataclass
class DriftGuard(Hook):
    """A model that has drifted past the limit is never the best, and with `stops` it ends the run."""

    max_drift: float
    stops: bool
    timetable: Timetable

    def _is_over(self, progress: Progress) -> bool:
        return progress.drift is not None and not progress.drift <= self.max_drift  # NaN is over too

    def start(self, progress: Progress) -> None:
        if self.stops and self._is_over(progress):
            self.timetable.stop_at(progress.step)

    def assess(self, assessment: Assessment) -> None:
        if self._is_over(assessment.progress):
            assessment.may_be_best = False
            if self.stops:
                self.timetable.stop_at(assessment.progress.step)

    def finish(self, progress: Progress) -> None:
        if self._is_over(progress):
            log.warning("at step %d the drift, %.4g, is over evaluate.max_drift", progress.step, progress.drift)


@dataclass
class Validation(Hook):
    trainer: Trainer
    timetable: Timetable
    processes: Processes

    def assess(self, assessment: Assessment) -> None:
        if not self.timetable.is_due_or_an_end("validate", assessment.progress.step):
            return
        if batches := self.trainer.validation():
            terms = self.processes.sum(accumulate(self.trainer, batches))
            assessment.scores |= {f"validation/{name}": mean for name, mean in terms.items()}


@dataclass
class KeepBest(Hook):
    """The best model has the lowest validation loss, or else the highest held-out reward."""

    by_watch: bool
    """Whether the watch gives that reward, and not the evaluation. A model with a collapsed prompt is then left out."""

    def assess(self, assessment: Assessment) -> None:
        progress = assessment.progress
        score = self._score(assessment.scores)
        if not (assessment.may_be_best and math.isfinite(score)):
            return
        record = 0.0 if self.by_watch else -math.inf  # the starting model's gain, even if it was not watched
        if progress.best_score is not None and progress.best_by_watch == self.by_watch:
            record = progress.best_score
        # The watch draws few images. Where they cannot tell two steps apart, the one that trained longer wins.
        is_a_tie = self.by_watch and score + assessment.scores[WATCH.gain_stderr] >= record
        if score > record or is_a_tie:
            progress.best_step = progress.step
            progress.best_score = max(score, record)
            progress.best_by_watch = self.by_watch
            assessment.is_best = True

    def _score(self, scores: dict[str, float]) -> float:
        if "validation/loss" in scores:
            return -scores["validation/loss"]
        if not self.by_watch:
            return scores.get(EVALUATION.reward, math.nan)
        # The gain stays comparable when a resumed run watches other prompts or seeds.
        return math.nan if scores.get("watch/collapsed_prompts") else scores.get(WATCH.gain, math.nan)


def preview_inputs(config: Stage, trainer: Trainer) -> Inputs:
    count = config.sample.previews
    if prompts := config.sample.preview_prompts:
        return Inputs([prompts[index % len(prompts)] for index in range(count)])
    return Inputs.joined(list(trainer.held_out(count)))


@dataclass
class Previews(Hook):
    config: Stage
    model: DiffusionModel
    inputs: Inputs
    timetable: Timetable
    recorder: Recorder
    processes: Processes

    def assess(self, assessment: Assessment) -> None:
        step = assessment.progress.step
        may_be_exported = assessment.is_best and self.config.exports_best
        if not (may_be_exported or self.timetable.is_due_or_an_end("preview", step)):
            return
        images = self._draw()
        if self.processes.is_main:
            self._write_grid(images, step)
            self.recorder.tracker.log_images(step, to_pil(images), self.inputs.prompts)

    def _write_grid(self, images: Tensor, step: int) -> None:
        columns = min(_COLUMNS, len(images))
        real = self.inputs.images
        shown = images if real is None else _below(real, images, columns)
        first_drawn_row = 0 if real is None else 1
        boxes = [cell(shown, first_drawn_row, column) for column in range(columns)]
        note = drawn_note(self.inputs.prompts[:columns], boxes)
        self.recorder.folder.write_picture(grid(shown, columns), self.recorder.folder.preview(step), note)

    def _draw(self) -> Tensor:
        own = torch.empty(0)
        if rows := self.processes.shard(range(len(self.inputs))):
            generators = generators_for(rows, self.config.seed, "preview")
            own = generate(self.model, self.config.evaluation_sample, self.inputs[rows], generators)
        return self.processes.gather(own)

    def finish(self, progress: Progress) -> None:
        """Put the first preview above that of the exported step."""
        folder = self.recorder.folder
        step = progress.best_step if self.config.exports_best else progress.step
        if not (self.processes.is_main and step):
            return
        # Either preview may be missing or damaged.
        with (
            suppress(OSError, SyntaxError),
            Image.open(folder.preview(0)) as before,
            Image.open(folder.preview(step)) as after,
        ):
            folder.write_picture(labelled({"before": before, f"after {step} updates": after}), folder.comparison)


def _below(real: Tensor, drawn: Tensor, columns: int) -> Tensor:
    """Each row of real images, followed by the row that was drawn from their inputs."""
    padding = torch.ones(-len(drawn) % columns, *drawn.shape[1:])
    real_rows = torch.cat([real, padding]).split(columns)
    drawn_rows = torch.cat([drawn, padding]).split(columns)
    return torch.cat([row for pair in zip(real_rows, drawn_rows, strict=True) for row in pair])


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
