"""Weights & Biases. Its failures are reported and never end training."""

import logging
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb
from PIL.Image import Image

from diffusion_rl.config.root import as_json
from diffusion_rl.config.stage import Stage
from diffusion_rl.config.tracker import WandbConfig
from diffusion_rl.errors import InputError
from diffusion_rl.tracking.base import Tracker

log = logging.getLogger(__name__)


def _without_key(error: Exception) -> str:
    return re.sub(re.escape(os.environ.get("WANDB_API_KEY", "").strip()) or "$^", "***", str(error))


class WandbTracker(Tracker):
    def __init__(self, settings: WandbConfig, config: Stage, console: Tracker) -> None:
        self.settings, self.config, self.console = settings, config, console
        self.run: Any = None
        self._failed: set[str] = set()

    @contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if action not in self._failed:
                self._failed.add(action)
                log.warning("wandb could not %s; training goes on: %s", action, _without_key(error))

    def start(self, step: int, total: int, run_id: str | None) -> None:
        self.run_id, settings = run_id or secrets.token_hex(6), self.settings
        offline = settings.offline or os.environ.get("WANDB_MODE") == "offline"
        name = "/".join(filter(None, [settings.name, self.config.name])) if settings.name else None
        with self._trying("start"):
            self.run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                name=name or Path(self.config.output_dir).name,
                id=self.run_id,
                resume=None if offline else "allow",
                mode="offline" if offline else None,
                dir=self.config.output_dir,
                settings=wandb.Settings(console="off", login_timeout=30),
            )
            self.run.config.update(as_json(self.config) | settings.extra, allow_val_change=True)
            # An axis of our own: wandb drops what is logged to an earlier step, as after a resume.
            self.run.define_metric("*", step_metric="step")
        self.console.start(step, total, run_id)

    def log(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, list[float]]) -> None:
        self.console.log(step, metrics, histograms)
        if self.run:
            with self._trying("log"):
                self.run.log({"step": step, **metrics, **{k: wandb.Histogram(v) for k, v in histograms.items()}})

    def log_images(self, step: int, images: list[Image], captions: list[str]) -> None:
        if self.run:
            with self._trying("log images"):
                shown = [wandb.Image(image, caption=text) for image, text in zip(images, captions, strict=True)]
                self.run.log({"step": step, "samples": shown})

    def log_checkpoint(self, step: int, files: Mapping[str, Path]) -> None:
        if self.run and self.settings.upload_checkpoints:
            with self._trying("upload a checkpoint"):
                artifact = wandb.Artifact(f"checkpoint-{self.run_id}", type="checkpoint", metadata={"step": step})
                for name, path in files.items():
                    artifact.add_file(str(path), name)
                self.run.log_artifact(artifact)

    def close(self) -> None:
        self.console.close()
        if self.run:
            with self._trying("finish"):
                self.run.finish()


def download_run(path: str, folder: Path) -> Path:
    """Fetch the latest checkpoint of ENTITY/PROJECT/RUN_ID, as a run folder under `folder`."""
    project, _, run_id = path.rpartition("/")
    try:
        artifact = wandb.Api().artifact(f"{project}/checkpoint-{run_id}:latest")
        return Path(artifact.download(str(folder / artifact.digest)))
    except Exception as error:
        raise InputError(f"load.path: no checkpoint could be fetched from {path}: {_without_key(error)}") from None
