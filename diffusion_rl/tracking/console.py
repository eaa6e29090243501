"""A progress bar on a terminal, and plain lines elsewhere."""

import math
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from diffusion_rl import redaction
from diffusion_rl.io.progress import SECONDS_BETWEEN_LINES
from diffusion_rl.tracking.base import Tracker
from diffusion_rl.tracking.messages import on_terminal, terminal

log = redaction.logger(__name__)

# The metrics that the progress line shows, in this order, with their labels.
_LABELS = {"reward/mean": "reward", "loss": "loss", "kl": "kl"}


class ConsoleTracker(Tracker):
    def __init__(self, label: str) -> None:
        self.label = label
        self.latest: dict[str, float] = {}
        self.last_line_time = -math.inf
        self.progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=terminal,
            disable=not on_terminal(),
            redirect_stdout=sys.stdout.isatty(),
            speed_estimate_period=math.inf,  # one rollout can outlast rich's default of 30 seconds
        )
        self.progress.add_task(label, start=False, status="")
        self.task = self.progress.tasks[0]

    def start(self, step: int, total: int, run_id: str | None) -> None:
        self.run_id = run_id
        self.progress.reset(self.task.id, total=total, completed=step)
        self.progress.start()

    def log(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, list[float]]) -> None:
        if "loss" not in metrics:  # an evaluation, not an update
            scores = {name: value for name, value in metrics.items() if name != "seconds"}
            log.info("step %d  %s", step, _listed(scores))
            return

        self.latest.update(metrics)
        status = _listed({label: self.latest[name] for name, label in _LABELS.items() if name in self.latest})
        self.progress.update(self.task.id, completed=step, status=status)
        if self.progress.disable:
            self._print_line(step, status)

    def _print_line(self, step: int, status: str) -> None:
        now = time.monotonic()
        if now - self.last_line_time < SECONDS_BETWEEN_LINES and not self.task.finished:
            return
        self.last_line_time = now
        if self.task.time_remaining is not None:
            status += f"  {timedelta(seconds=self.task.time_remaining)} left"
        log.info("%s %d/%d  %s", self.label, step, self.task.total, status)

    def close(self, failed: bool = False) -> None:
        if not self.progress.disable:
            with suppress(OSError):  # the terminal may have hung up
                self.progress.stop()


def _listed(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
