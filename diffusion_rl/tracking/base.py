"""The tracker interface."""

from collections.abc import Mapping
from pathlib import Path

from PIL.Image import Image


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
