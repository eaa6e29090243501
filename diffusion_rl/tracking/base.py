"""The tracker interface. The base class shows nothing, which suits all processes but the first."""

from collections.abc import Mapping
from pathlib import Path

from PIL.Image import Image


class Tracker:
    run_id: str | None = None
    """Saved in checkpoints, so that a resumed run continues the same history."""

    def start(self, step: int, total: int, run_id: str | None) -> None:
        pass

    def log(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, list[float]]) -> None:
        pass

    def log_images(self, step: int, images: list[Image], captions: list[str]) -> None:
        pass

    def log_checkpoint(self, step: int, files: Mapping[str, Path]) -> None:
        pass

    def close(self) -> None:
        pass
