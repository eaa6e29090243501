"""The training loop, which every trainer runs on."""

import logging
import math
import time
from collections.abc import Sequence

import torch

from diffusion_rl.engine.accumulation import mean_terms
from diffusion_rl.engine.hooks.base import Assessment, Hook
from diffusion_rl.engine.recorder import Recorder
from diffusion_rl.engine.signals import StopRequest, stop_requests
from diffusion_rl.engine.state import TrainingState
from diffusion_rl.engine.timetable import Timetable
from diffusion_rl.errors import RewardError, RunError
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.trainers.base import Update

log = logging.getLogger(__name__)

MAX_BAD_UPDATES = 5


class Loop:
    """Updates the weights. All that only looks at the model is in the hooks."""

    def __init__(
        self,
        state: TrainingState,
        timetable: Timetable,
        recorder: Recorder,
        hooks: Sequence[Hook],
        processes: Processes,
    ) -> None:
        self.state = state
        self.timetable = timetable
        self.recorder = recorder
        self.hooks = hooks
        self.processes = processes
        self.bad_updates = 0

    def run(self) -> None:
        """Train to the end, and let the hooks finish. A signal or a failed reward saves, and raises RunError."""
        for hook in self.hooks:
            hook.start(self.state.progress)
        with self.recorder.tracking(self.state.progress, self.timetable.total), stop_requests() as stop:
            try:
                self._train(stop)
            except RewardError as error:
                raise self._saved_failure(str(error)) from error
        for hook in self.hooks:
            hook.finish(self.state.progress)
        self.processes.wait()

    def _train(self, stop: StopRequest) -> None:
        progress = self.state.progress
        updates = self.state.trainer.updates(progress.step)
        if not progress.assessed:
            self._assess()
        while progress.step < self.timetable.last_step:
            started = time.perf_counter()
            update = next(updates)
            metrics = self._update(update)
            progress.advance(time.perf_counter() - started)
            self.recorder.log(progress, metrics | update.metrics, update.histograms)
            if self.bad_updates >= MAX_BAD_UPDATES:
                raise RunError(
                    f"the loss or gradient was not finite in {MAX_BAD_UPDATES} updates in a row, none of which was "
                    "applied. The last checkpoint is intact; try a lower train.lr, or train.precision bf16 or fp32"
                )
            self._stop_if_asked(stop)
            self._assess()
        self.recorder.save(self.state)
        self._stop_if_asked(stop)  # or the next stage would start

    def _update(self, update: Update) -> dict[str, float]:
        trainer, optimizer, ema = self.state.trainer, self.state.optimizer, self.state.ema
        metrics = mean_terms(trainer, update, self.processes, optimizer.backward)
        lr = self.timetable.lr(self.state.progress.step)
        loss_is_finite = math.isfinite(metrics["loss"])
        step = optimizer.step(lr, loss_is_finite)
        metrics |= {"lr": lr, "grad_norm": step.gradient_norm}
        if step.was_applied:
            self.bad_updates = 0
            trainer.after_step(lr)
            if ema:
                metrics["ema_decay"] = ema.update(optimizer.updates_applied)
        elif not (loss_is_finite and optimizer.is_finding_scale):
            self.bad_updates += 1
            log.warning("update %d was not finite, and is skipped", self.state.progress.step + 1)
        return metrics

    def _assess(self) -> None:
        """The hooks see the averaged weights and draw from derived seeds, so they change no result."""
        progress = self.state.progress
        assessment = Assessment(progress)
        with self.state.averaged(), torch.no_grad():
            for hook in self.hooks:
                hook.assess(assessment)
        if assessment.scores:
            self.recorder.log(progress, assessment.scores)
        progress.assessed = True
        if assessment.is_best or self.timetable.is_due("save", progress.step):
            self.recorder.save(self.state)
        for hook in self.hooks:
            hook.publish(assessment)

    def _stop_if_asked(self, stop: StopRequest) -> None:
        if signal := self.processes.first(stop.signal):
            raise self._saved_failure(f"stopped by {signal}")

    def _saved_failure(self, reason: str) -> RunError:
        path = self.recorder.save(self.state)
        return RunError(f"{reason}. Saved {path}; continue with --resume")
