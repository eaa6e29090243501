"""Hooks that score the model, and act on the scores."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from diffusion_rl import redaction
from diffusion_rl.engine.accumulation import accumulate
from diffusion_rl.engine.hooks.base import Assessment, Hook
from diffusion_rl.engine.state import Progress
from diffusion_rl.engine.timetable import Timetable
from diffusion_rl.io.measures import EVALUATION, WATCH
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.trainers.base import Trainer

log = redaction.logger(__name__)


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
