"""Progress bars on a terminal, plain lines elsewhere."""

import logging
import time
from collections.abc import Mapping
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from diffusion_rl.tracking.base import Tracker

log = logging.getLogger(__name__)

_SHOWN = {"loss": "loss", "reward/mean": "reward", "kl": "kl"}
_SECONDS_BETWEEN_LINES = 10


class ConsoleTracker(Tracker):
    def __init__(self, label: str) -> None:
        self.label = label
        self.bar: Progress | None = None
        self.latest: dict[str, float] = {}

    def start(self, step: int, total: int, run_id: str | None) -> None:
        self.first_step, self.total, self.run_id = step, total, run_id
        self.started, self.last_line = time.monotonic(), -float("inf")
        if (console := Console()).is_terminal:
            status = TextColumn("{task.description}", markup=False)
            label = TextColumn(self.label, markup=False)
            self.bar = Progress(
                label, BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), status, console=console
            )
            self.task = self.bar.add_task("", total=total, completed=step)
            self.bar.start()

    def log(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, list[float]]) -> None:
        if "loss" not in metrics:
            scores = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items() if name != "seconds")
            return log.info("step %d  %s", step, scores)
        self.latest |= {shown: metrics[name] for name, shown in _SHOWN.items() if name in metrics}
        now = time.monotonic()
        left = timedelta(seconds=round((now - self.started) / (step - self.first_step) * (self.total - step)))
        status = "  ".join([*(f"{name} {value:.4g}" for name, value in self.latest.items()), f"{left} left"])
        if self.bar:
            self.bar.update(self.task, completed=step, description=status)
        elif now - self.last_line > _SECONDS_BETWEEN_LINES or step == self.total:
            self.last_line = now
            log.info("%s %d/%d  %s", self.label, step, self.total, status)

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
