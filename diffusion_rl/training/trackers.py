"""Where progress is shown: the console, TensorBoard, and Weights & Biases."""

import math
import secrets
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from diffusion_rl import redaction
from diffusion_rl.errors import InputError
from diffusion_rl.io.messages import SECONDS_BETWEEN_LINES, on_terminal, terminal
from diffusion_rl.runs.folder import RunFolder

log = redaction.logger(__name__)


# The metrics that the progress line shows, in this order, with their labels.
_LABELS = {"reward/mean": "reward", "loss": "loss", "kl": "kl", "critic/scores": "scores", "critic/r2": "R2"}

_FLUSH_SECONDS = 10


class Tracker:
    """Shows a run's progress. This base class shows nothing, which suits every process but the main one."""

    run_id: str | None = None
    """It is saved in checkpoints, so that a resumed run continues the same history."""

    def start(self, step: int, total: int, run_id: str | None) -> None:
        """Begin at `step` of `total` updates. A resumed run passes the `run_id` that it saved."""

    def log(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, list[float]]) -> None:
        """Record the metrics of an update or an evaluation."""

    def log_images(self, step: int, images: list[Image], captions: list[str]) -> None:
        """Record preview images."""

    def log_checkpoint(self, step: int, files: Mapping[str, Path]) -> None:
        """Record a checkpoint's files, which are given by their names in the run folder."""

    def close(self, failed: bool = False) -> None:
        """End the run, and say whether it failed."""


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


class TensorBoardTracker(Tracker):
    def __init__(self, folder: RunFolder, console: Tracker) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise InputError("tracker.type: tensorboard is not installed; run: pip install tensorboard") from None
        self.open_writer = SummaryWriter
        self.folder = folder
        self.console = console
        self.writer: Any = None

    def start(self, step: int, total: int, run_id: str | None) -> None:
        self.run_id = run_id or secrets.token_hex(6)
        # A resumed run takes the steps after its checkpoint again, so TensorBoard is told to drop the old ones.
        first_new_step = step + 1 if run_id else 0
        suffix = f".{secrets.token_hex(4)}"
        self.writer = self.open_writer(
            str(self.folder.tensorboard), purge_step=first_new_step, flush_secs=_FLUSH_SECONDS, filename_suffix=suffix
        )
        # The library chooses the rest of the file's name, so the ledger learns of it only now.
        ledger = self.folder.ledger
        ledger.record([*ledger.owned(), *self.folder.tensorboard.glob(f"*{suffix}")])
        self.console.start(step, total, run_id)

    def log(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, list[float]]) -> None:
        self.console.log(step, metrics, histograms)
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        for name, values in histograms.items():
            self.writer.add_histogram(name, np.array(values), step)

    def log_images(self, step: int, images: list[Image], captions: list[str]) -> None:
        for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
            name = f"samples/{index} {caption}".strip()
            self.writer.add_image(name, np.array(image), step, dataformats="HWC")

    def close(self, failed: bool = False) -> None:
        self.console.close(failed)
        self.writer.close()
