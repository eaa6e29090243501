"""TensorBoard's event files, in the run folder."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL.Image import Image

from diffusion_rl.errors import InputError
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.tracking.base import Tracker

_FLUSH_SECONDS = 10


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
