"""The training loop, which every trainer runs on."""

import math
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import torch

from diffusion_rl import redaction
from diffusion_rl.errors import DivergedError, InputError, RunError
from diffusion_rl.parallel.processes import PeerError, Processes
from diffusion_rl.parallel.signals import Stopped, handling_signals, interruptible, received_signal
from diffusion_rl.trainers.base import Update, accumulate
from diffusion_rl.training.looks import Assessment, Hook
from diffusion_rl.training.state import Recorder, TrainingState
from diffusion_rl.training.timetable import Timetable

log = redaction.logger(__name__)


MAX_BAD_UPDATES = 5


@dataclass
class Loop:
    """Updates the weights. All that only looks at the model is in the hooks."""

    state: TrainingState
    timetable: Timetable
    recorder: Recorder
    hooks: Sequence[Hook]
    processes: Processes
    bad_updates: int = 0
    """How many of the latest updates were not finite."""

    def run(self) -> None:
        """Train to the end, and let the hooks finish. A signal or a failure saves the last finished update."""
        for hook in self.hooks:
            hook.start(self.state.progress)
        try:
            self.state.mark_finished()
        except Exception as error:  # a plug-in may have no state yet
            log.info("the trainer has no state to save until its first update has ended (%r)", error)
        with self.recorder.tracking(self.state.progress, self.timetable.total):
            with handling_signals(), saving_on_failure(self.state, self.recorder, self.processes):
                self._train()
            for hook in self.hooks:
                hook.finish(self.state.progress)
        self.processes.wait()

    def _train(self) -> None:
        updates = self.state.trainer.updates(self.state.progress.step)
        if not self.state.progress.assessed:
            self._assess()
        while self.state.progress.step < self.timetable.last_step:
            self._update(updates)
            self._check_bad_updates(MAX_BAD_UPDATES)
            self._assess()
        self._check_bad_updates(1)
        self.state.check_health(with_gradient=True)  # no later update will show whether these weights can train
        self.recorder.save(self.state)
        self.recorder.trust_latest_checkpoint()
        if signal := self.processes.first(received_signal()):  # or the next stage would start
            raise Stopped(signal)

    def _update(self, updates: Iterator[Update]) -> None:
        started = time.perf_counter()
        with interruptible():
            update = next(updates)
            own_terms = accumulate(self.state.trainer, update, self.state.optimizer.backward)
        metrics = self.processes.sum(own_terms)

        with self.state.changing():
            metrics |= self._apply(loss_is_finite=math.isfinite(metrics["loss"]))
            self.state.progress.advance(time.perf_counter() - started)
        self.recorder.log(self.state.progress, metrics | update.metrics, update.histograms)
        if math.isfinite(metrics["loss"] + metrics["grad_norm"]):
            self.recorder.trust_latest_checkpoint()

    def _apply(self, loss_is_finite: bool) -> dict[str, float]:
        state = self.state
        lr = self.timetable.lr(state.progress.step) * state.trainer.lr_factor()
        step = state.optimizer.step(lr, loss_is_finite)
        metrics = {"lr": lr, "grad_norm": step.gradient_norm}
        if step.was_applied:
            self.bad_updates = 0
            if isinstance(logged := state.trainer.after_step(lr), dict):
                metrics |= logged
            if state.ema:
                metrics["ema_decay"] = state.ema.update(state.optimizer.updates_applied)
        elif not (loss_is_finite and state.optimizer.is_finding_scale):
            self.bad_updates += 1
            log.warning("update %d was not finite, and is skipped", state.progress.step + 1)
        return metrics

    def _check_bad_updates(self, limit: int) -> None:
        if self.bad_updates >= limit:
            when = "the last update" if self.bad_updates == 1 else f"{self.bad_updates} updates in a row"
            raise DivergedError(f"the loss or gradient was not finite in {when}")

    def _assess(self) -> None:
        """The hooks see the averaged weights and draw from derived seeds, so they change no result."""
        # They work on a copy of the progress, so that an assessment that is broken off leaves no trace.
        assessment = Assessment(replace(self.state.progress, assessed=True))
        with self.state.averaged(), torch.no_grad(), interruptible():
            for hook in self.hooks:
                hook.assess(assessment)
        self.processes.wait()

        self.state.progress = assessment.progress
        if assessment.scores:
            self.recorder.log(assessment.progress, assessment.scores)
        step = assessment.progress.step
        if self.timetable.is_due("save", step):
            self.recorder.save(self.state)
        elif assessment.is_best:
            is_extra = assessment.progress.best_by_watch and step < self.timetable.last_step
            self.recorder.save(self.state, is_extra)
        for hook in self.hooks:
            hook.publish(assessment)


@contextmanager
def saving_on_failure(state: TrainingState, recorder: Recorder, processes: Processes) -> Iterator[None]:
    try:
        yield
    except DivergedError as error:  # which every process finds at once
        raise DivergedError(f"{error}. {_advice_after_divergence(recorder)}") from None
    except (Exception, Stopped) as error:
        was_bad_from_the_start = isinstance(error, InputError) and state.progress.step == 0
        if was_bad_from_the_start or not state.can_roll_back or state.optimizer.parallel.is_broken:
            raise
        _free_activations(error)
        if not isinstance(error, PeerError):
            with suppress(RuntimeError):  # a process that was killed cannot be told
                processes.announce_failure(str(error))
        outcome = _save(state, recorder)
        if isinstance(error, InputError | RunError | Stopped):
            kind = InputError if isinstance(error, InputError) else RunError
            raise kind(f"{error}. {outcome}") from error
        log.warning("%s", outcome)
        raise


def _free_activations(error: BaseException | None) -> None:
    """The failed calls' frames hold them, and memory may be what ran out."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _save(state: TrainingState, recorder: Recorder) -> str:
    state.roll_back()
    try:
        return f"Saved {recorder.save(state)}; continue with --resume"
    except DivergedError as error:
        return f"Nothing was saved, because {error}. {_advice_after_divergence(recorder)}"
    except Exception as error:  # the first failure is the one to report
        return f"Saving failed too ({error}); earlier checkpoints are intact"


def _advice_after_divergence(recorder: Recorder) -> str:
    remedy = "a lower train.lr, or train.precision bf16 or fp32"
    healthy = recorder.set_aside_unproven()
    if healthy is None:
        return f"It was not exported; start again with {remedy}"
    advice = f"It was not exported; --resume continues from {healthy}, for example with {remedy}"
    earlier = [path for path in map(recorder.checkpoints.path, recorder.checkpoints.steps()) if path < healthy]
    if earlier:
        advice += f". To go further back, set load.path to {earlier[-1]} and load.resume to true"
    return advice
