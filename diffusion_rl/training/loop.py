"""The training loop, which every trainer runs on: update, hold the budget, look, save."""

import math
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from diffusion_rl import redaction
from diffusion_rl.errors import DivergedError, InputError, OutOfMemory, RunError, is_out_of_memory
from diffusion_rl.parallel.processes import PeerError, Processes
from diffusion_rl.parallel.signals import Stopped, handling_signals, interruptible, received_signal
from diffusion_rl.trainers.base import Update, accumulate
from diffusion_rl.training.exports import Exports
from diffusion_rl.training.looks import Looks
from diffusion_rl.training.memory import agree_on_shortage
from diffusion_rl.training.recorder import Recorder
from diffusion_rl.training.state import TrainingState
from diffusion_rl.training.timetable import Timetable

log = redaction.logger(__name__)

MAX_BAD_UPDATES = 5
_EARLIER_ARE_INTACT = "Earlier checkpoints are intact"


@dataclass
class Loop:
    """Trains to the end, and exports. A signal or a failure saves the last finished update."""

    state: TrainingState
    timetable: Timetable
    looks: Looks
    exports: Exports
    recorder: Recorder
    processes: Processes
    bad_updates: int = 0
    """How many of the latest updates were not finite."""

    def run(self) -> None:
        self.state.mark_finished()
        with self.recorder.recording(self.state.progress, self.timetable.total):
            with handling_signals(), saving_on_failure(self.state, self.recorder, self.processes):
                self._train()
            self.exports.hand_over()
        self.processes.wait()

    def _train(self) -> None:
        progress = self.state.progress
        updates = self.state.trainer.updates(progress.step)
        self._finish_first_step()
        while progress.step < self.timetable.last_step:
            update = self._update(updates)
            if update is None:  # the trainer has no more
                self.timetable.stop_at(progress.step)
                progress.assessed = False
                self._look_and_save()
                break
            self._hold_budget(update.histograms)
            self._check_bad_updates(MAX_BAD_UPDATES)
            self._look_and_save()

        self._check_bad_updates(1)
        self.state.check_health(with_gradient=True)  # no later update will show whether these weights can train
        self.recorder.save(self.state)
        if signal := self.processes.first(received_signal()):  # or the next stage would start
            raise Stopped(signal)

    def _finish_first_step(self) -> None:
        """Look at the starting model, or finish the step at which a resumed run was broken off."""
        progress = self.state.progress
        self.looks.stop_if_over_limit(progress.step, self.recorder.looks)
        if progress.pending:
            self._hold_budget({})
        has_become_the_last = progress.step >= self.timetable.last_step and self.looks.is_unjudged(progress.step)
        if not progress.assessed or has_become_the_last:
            progress.assessed = False
            self._look_and_save()

    def _update(self, updates: Iterator[Update]) -> Update | None:
        """Take one optimiser step."""
        state, progress = self.state, self.state.progress
        started = time.perf_counter()
        with interruptible():
            update = next(updates, None)
            if update is None:
                return None
            own_terms = accumulate(state.trainer, update, state.optimizer.backward)
        metrics = self.processes.sum(own_terms)
        loss_is_finite = math.isfinite(metrics["loss"])

        lr = self.timetable.lr(progress.step) * state.trainer.lr_factor()
        if state.budget:
            lr *= state.budget.controller.lr_factor
        with state.changing():
            step = state.optimizer.step(lr, loss_is_finite)
            metrics |= {"lr": lr, "grad_norm": step.gradient_norm} | update.metrics
            if step.was_applied:
                metrics |= state.trainer.after_step(lr) or {}
            state.pulled = None
            progress.step += 1
            progress.seconds += time.perf_counter() - started
            progress.pending = {"metrics": metrics, "was_applied": step.was_applied}
            progress.assessed = False

        if step.was_applied:
            self.bad_updates = 0
            self.recorder.prune_checkpoints()
        elif not (loss_is_finite and state.optimizer.is_finding_scale):
            self.bad_updates += 1
            log.warning("update %d was not finite, and is skipped", progress.step)
        return update

    def _hold_budget(self, histograms: dict[str, list[float]]) -> None:
        """Pull the weights back if they are over the budget, let the EMA follow them, and log the update."""
        state, progress, budget = self.state, self.state.progress, self.state.budget
        assert progress.pending
        metrics, was_applied = progress.pending["metrics"], progress.pending["was_applied"]
        started = time.perf_counter()
        # Drawing may run out of memory, so it comes before anything changes.
        check = None
        if budget and was_applied and budget.is_due(state.optimizer.updates_applied):
            check = budget.check()

        with state.changing():
            if budget and was_applied:
                metrics |= budget.hold(check)
            state.trainer.end_update(progress.step)
            if state.ema and was_applied:
                metrics["ema_decay"] = state.ema.update(state.optimizer.updates_applied)
            progress.seconds += time.perf_counter() - started
            progress.pending = None
        self.recorder.log(progress, metrics, histograms)

    def _check_bad_updates(self, limit: int) -> None:
        if self.bad_updates >= limit:
            when = "the last update" if self.bad_updates == 1 else f"{self.bad_updates} updates in a row"
            raise DivergedError(f"the loss or gradient was not finite in {when}")

    def _look_and_save(self) -> None:
        """Do whatever is due at this step. None of it changes how training goes on."""
        state, progress = self.state, self.state.progress
        due = self.timetable.due(progress.step)
        save_is_overdue = self.timetable.saves_by_the_clock and self.processes.from_main(self.recorder.saving.is_due)
        if not (due or save_is_overdue):
            self.recorder.write_report()
            return

        with interruptible():
            scores = self._hold_result()
            with state.showing_result(), torch.no_grad():
                look = self.looks.look(progress.step, due)
        self.processes.wait()
        progress.assessed = True
        if look.is_best:
            progress.best_step = progress.step
        if scores or look.scores:
            self.recorder.log(progress, scores | look.scores)

        is_last = progress.step >= self.timetable.last_step
        is_previewed = self.timetable.keeps_previewed_steps and self.timetable.is_due("preview", progress.step)
        if "save" in due or look.is_best or is_previewed or save_is_overdue:
            self.recorder.save(state, is_extra=not ("save" in due or is_last), is_previewed=is_previewed)
        if "snapshot" in due:
            self.exports.snapshot()
        if not is_last:
            self.recorder.write_report()

    def _hold_result(self) -> dict[str, float]:
        """Bring the weights that are shown and saved within the budget, unless this step's own check has done so."""
        state, budget = self.state, self.state.budget
        if budget is None or state.progress.step == 0 or (budget.has_checked and not state.ema):
            return {}
        check = budget.check(state.ema)
        state.pulled = check.pulled
        return {"drift": budget.drift(check.held)}


@contextmanager
def saving_on_failure(state: TrainingState, recorder: Recorder, processes: Processes) -> Iterator[None]:
    try:
        yield
    except DivergedError as error:  # which every process finds at once
        raise DivergedError(f"{error}. {_advice_after_divergence(recorder)}") from None
    except (Exception, Stopped) as error:
        if is_out_of_memory(error) and not state.optimizer.parallel.is_broken:
            _free_activations(error)
            shortage = agree_on_shortage(error, processes, state.can_roll_back)
            outcome = _save(state, recorder) if shortage.can_save else _EARLIER_ARE_INTACT
            raise OutOfMemory(shortage.in_a_micro_batch, outcome) from error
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
        return f"Saved {recorder.save(state)}; continue with `{recorder.folder.resume_command}`"
    except DivergedError as error:
        return f"Nothing was saved, because {error}. {_advice_after_divergence(recorder)}"
    except Exception as error:  # the first failure is the one to report
        return f"Saving failed too ({error}); earlier checkpoints are intact"


def _advice_after_divergence(recorder: Recorder) -> str:
    remedy = "a lower train.lr, or train.precision bf16 or fp32"
    healthy = recorder.set_aside_unproven()
    if healthy is None:
        return f"It was not exported; start again with {remedy}"
    advice = (
        f"It was not exported; `{recorder.folder.resume_command}` continues from {healthy}, for example with {remedy}"
    )
    earlier = [step for step in recorder.checkpoints.steps() if recorder.checkpoints.path(step) < healthy]
    if earlier:
        advice += f". To go further back, add --from {earlier[-1]} --output DIR"
    return advice
