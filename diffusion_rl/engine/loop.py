"""The training loop, which every trainer runs on."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from torch import Tensor

from diffusion_rl.config.root import as_json
from diffusion_rl.engine.checkpoints import START, Checkpoint, Checkpoints
from diffusion_rl.engine.optimizer import Optimizer
from diffusion_rl.engine.previews import preview_inputs, save_comparison, save_preview
from diffusion_rl.engine.signals import stop_requests
from diffusion_rl.engine.timetable import Timetable
from diffusion_rl.errors import RewardError, RunError
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.models.export import write_export
from diffusion_rl.tracking.base import Tracker
from diffusion_rl.trainers.base import Trainer, Update

log = logging.getLogger(__name__)

MAX_BAD_UPDATES = 5


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    """Spent on rollouts, rewards, data and updates; not on previews, evaluation or saving."""
    best_step: int | None = None
    best_score: float | None = None
    drift: float | None = None
    assessed: bool = False
    """Whether this step's validation, evaluation and preview are done."""
    tracker_id: str | None = None


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        optimizer: Optimizer,
        tracker: Tracker,
        evaluate: Callable[[int], dict[str, float]] | None,
    ) -> None:
        self.trainer, self.optimizer, self.tracker = trainer, optimizer, tracker
        self.evaluate = evaluate
        self.config, self.processes = trainer.config, trainer.processes
        self.folder = RunFolder(self.config.output_dir)
        self.checkpoints = Checkpoints(self.folder.checkpoints)
        self.timetable = Timetable(self.config, trainer)
        self.previews = preview_inputs(trainer) if self.config.sample.previews else None
        self.progress = Progress()
        self.saved_step: int | None = None
        self.bad_updates = 0

    def restore(self, checkpoint: Checkpoint) -> None:
        state = checkpoint.state()
        self.optimizer.load(checkpoint.weights("weights") or {}, checkpoint.weights("average"), state["optimizer"])
        self.trainer.load_state_dict(state["trainer"])
        self.progress = Progress(**state["progress"])
        self.saved_step = checkpoint.step

    def run(self, report: Callable[[], None]) -> None:
        """Train to the end, then export. A signal or a failed reward saves, and raises RunError."""
        self.report = report
        self.tracker.start(self.progress.step, self.timetable.total, self.progress.tracker_id)
        self.progress.tracker_id = self.tracker.run_id
        try:
            with stop_requests() as signals:
                self._train(signals)
        except RewardError as error:
            raise RunError(f"{error}. {self._save_to_resume()}") from error
        finally:
            self.tracker.close()
        self._export_result()

    def _train(self, signals: list[str]) -> None:
        updates = self.trainer.updates(self.progress.step)
        if not self.progress.assessed:
            self._after_update()
        while not self._finished():
            started = time.perf_counter()
            update = next(updates)
            metrics, stop = self._update(update, signals)
            self.progress.step += 1
            self.progress.seconds += time.perf_counter() - started
            self.progress.assessed = False
            self._log(metrics | update.metrics, update.histograms)
            if self.bad_updates >= MAX_BAD_UPDATES:
                raise RunError(
                    f"the loss or gradient was not finite in {MAX_BAD_UPDATES} updates in a row, none of which was "
                    "applied. The last checkpoint is intact; try a lower train.lr, or train.precision bf16 or fp32"
                )
            if stop:
                raise RunError(f"stopped by {stop}. {self._save_to_resume()}")
            self._after_update()
        self._save()
        if late := next(filter(None, self.processes.gather_objects(signals)), None):  # or the next stage would start
            raise RunError(f"stopped by {late[0]}. {self._save_to_resume()}")

    def _finished(self) -> bool:
        return self.progress.step >= self.timetable.total or (self._over_drift() and self._stops_on_drift())

    def _over_drift(self) -> bool:
        limit = self.config.evaluate and self.config.evaluate.max_drift
        return bool(limit and self.progress.drift is not None and not self.progress.drift <= limit)

    def _stops_on_drift(self) -> bool:
        return bool(self.config.evaluate and self.config.evaluate.stop_on_drift)

    def _accumulate(self, update: Update, signals: list[str]) -> tuple[dict[str, float], str | None]:
        """The mean of each loss term over all processes, and any signal that one of them has received."""
        sums: dict[str, Tensor | float] = defaultdict(float)
        for batch in update.batches:
            terms = {name: values.sum() / update.size for name, values in self.trainer.loss(batch).items()}
            if torch.is_grad_enabled():
                self.optimizer.backward(terms["loss"])
            for name, value in terms.items():
                sums[name] += value.detach()
        parts = self.processes.gather_objects(({name: float(x) for name, x in sums.items()}, signals[:1]))
        means = {name: sum(part.get(name, 0.0) for part, _ in parts) for part, _ in parts for name in part}
        return means, next((name for _, names in parts for name in names), None)

    def _update(self, update: Update, signals: list[str]) -> tuple[dict[str, float], str | None]:
        metrics, stop = self._accumulate(update, signals)
        lr, applied = self.timetable.lr(self.progress.step), self.optimizer.updates_applied
        loss_is_finite = math.isfinite(metrics["loss"])
        metrics |= {"lr": lr, "grad_norm": self.optimizer.step(lr, loss_is_finite)}
        if self.optimizer.updates_applied > applied:
            self.bad_updates = 0
            self.trainer.after_step(lr)
            metrics |= self.optimizer.update_average()
        elif not (loss_is_finite and self.optimizer.is_finding_scale):
            self.bad_updates += 1
            log.warning("update %d was not finite, and is skipped", self.progress.step + 1)
        return metrics, stop

    def _after_update(self) -> None:
        """All that looks at the model uses the averaged weights and derived seeds, so it changes no result."""
        step, progress = self.progress.step, self.progress

        def due(event: str) -> bool:
            return step == 0 or self._finished() or self.timetable.due(event, step)

        scores: dict[str, float] = {}
        with self.optimizer.averaged():
            if self.evaluate and due("evaluate"):
                scores |= {f"eval/{name}": value for name, value in self.evaluate(step).items()}
                progress.drift = scores.get("eval/drift")
            if due("validate") and (validation := self.trainer.validation()):
                scores["validation/loss"] = self._accumulate(validation, [])[0]["loss"]
            is_best = self._note_best(scores)
            if self.previews and (due("preview") or (is_best and self.config.exports_best)):
                save_preview(self.trainer, self.previews, step, self.folder.preview(step), self.tracker)
        if scores:
            self._log(scores, {})
        progress.assessed = True
        if self.saved_step == step:  # resumed from a save that came before the assessment
            self.saved_step = None
        if is_best or (step and self.timetable.due("save", step)):
            self._save()
        if self.processes.is_main and step and self.timetable.due("snapshot", step):
            self._export(self.folder.snapshots / f"step-{step:08}", None)
        if self.processes.is_main and (scores or due("preview")):
            self.report()

    def _note_best(self, scores: dict[str, float]) -> bool:
        progress = self.progress
        score = -scores["validation/loss"] if "validation/loss" in scores else scores.get("eval/reward")
        if score is None or not self.config.train.keep_best or self._over_drift():
            return False
        if not math.isfinite(score) or (progress.best_score is not None and score <= progress.best_score):
            return False
        progress.best_step, progress.best_score = progress.step, score
        return True

    def _log(self, metrics: dict[str, float], histograms: Mapping[str, list[float]]) -> None:
        if self.processes.is_main:
            metrics = {"seconds": round(self.progress.seconds, 3), **metrics}
            self.folder.append_metrics(self.progress.step, metrics)
            self.tracker.log(self.progress.step, metrics, histograms)

    def _save_to_resume(self) -> str:
        self._save()
        return f"Saved {self.checkpoints.path(self.progress.step)}; continue with --resume"

    def _save(self) -> None:
        progress = self.progress
        if self.saved_step == progress.step:
            return
        state = {
            "progress": asdict(progress),
            "optimizer": self.optimizer.state_dict(),
            "trainer": self.trainer.state_dict(),
        }
        self.saved_step = progress.step
        if self.processes.is_main:
            index = {"step": progress.step, "best_step": progress.best_step, "config": as_json(self.config)}
            path = self.checkpoints.save(index, *self.optimizer.weights(), state)
            if (keep := self.config.train.keep_checkpoints) != "all":
                self.checkpoints.rotate(keep)
            files = [*path.iterdir(), self.folder.checkpoints / START]
            self.tracker.log_checkpoint(progress.step, {x.relative_to(self.folder.path).as_posix(): x for x in files})

    def _export_result(self) -> None:
        progress, best = self.progress, None
        if self._over_drift():
            log.warning("at step %d the drift, %.4g, is over evaluate.max_drift", progress.step, progress.drift)
        if self.processes.is_main:
            if self.config.exports_best and progress.best_step in self.checkpoints.steps():
                best = Checkpoint.open(self.checkpoints.path(progress.best_step))
                log.info("the best checkpoint is that of step %d", best.step)
            elif self.config.exports_best:
                raise RunError(
                    "no best checkpoint exists to export; resume without train.export_best and evaluate.max_drift"
                )
            self._export(self.folder.export, best)
            save_comparison(self.folder, best.step if best else progress.step)
            self.report()
        self.processes.wait()

    def _export(self, folder: Path, source: Checkpoint | None) -> None:
        """Export a checkpoint's weights, or the current ones."""
        raw, average = (
            (source.weights("weights") or {}, source.weights("average")) if source else self.optimizer.weights()
        )
        weights = self.checkpoints.start() | {name: x.cpu() for name, x in (average or raw).items()}
        unaveraged = {name: x.cpu() for name, x in raw.items()} if average else None
        step = source.step if source else self.progress.step
        write_export(folder, self.config, self.trainer.model, weights, step, unaveraged)
