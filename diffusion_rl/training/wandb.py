"""Weights & Biases. Its failures are reported and never end training."""

import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb
from PIL.Image import Image

from diffusion_rl import redaction
from diffusion_rl.config.sections import WandbConfig
from diffusion_rl.config.stage import Stage, as_json
from diffusion_rl.training.trackers import Tracker

log = redaction.logger(__name__)


@contextmanager
def _command_line_hidden() -> Iterator[None]:
    """wandb uploads the arguments, and any `--set` may hold a secret."""
    arguments = sys.argv
    sys.argv = arguments[:1]
    try:
        yield
    finally:
        sys.argv = arguments


class WandbTracker(Tracker):
    def __init__(self, settings: WandbConfig, config: Stage, console: Tracker) -> None:
        self.settings = settings
        self.config = config
        self.console = console
        self.run: Any = None
        self._failed: set[str] = set()

    @contextmanager
    def _trying(self, action: str) -> Iterator[None]:
        """Warn the first time that `action` fails, and go on."""
        try:
            yield
        except Exception as error:
            if action not in self._failed:
                self._failed.add(action)
                log.warning("wandb could not %s; training goes on: %s", action, error)

    def _run_name(self) -> str:
        if not self.settings.name:
            return Path(self.config.output_dir).name
        if self.config.name:
            return f"{self.settings.name}/{self.config.name}"
        return self.settings.name

    def start(self, step: int, total: int, run_id: str | None) -> None:
        self.run_id = run_id or secrets.token_hex(6)
        settings = self.settings
        offline = settings.offline or os.environ.get("WANDB_MODE") == "offline"
        with self._trying("start"), _command_line_hidden():
            self.run = wandb.init(
                project=settings.project,
                entity=settings.entity,
                name=self._run_name(),
                id=self.run_id,
                resume=None if offline else "allow",
                mode="offline" if offline else None,
                dir=self.config.output_dir,
                settings=wandb.Settings(console="off", login_timeout=30),
            )
            config = as_json(self.config)
            self.run.config.update(config | config["tracker"]["extra"], allow_val_change=True)
            # The step is a metric of our own, because wandb drops what a resumed run logs to an earlier step.
            self.run.define_metric("*", step_metric="step")
        self.console.start(step, total, run_id)

    def log(self, step: int, metrics: Mapping[str, float], histograms: Mapping[str, list[float]]) -> None:
        self.console.log(step, metrics, histograms)
        if self.run:
            with self._trying("log"):
                charts = {name: wandb.Histogram(values) for name, values in histograms.items()}
                self.run.log({"step": step, **metrics, **charts})

    def log_images(self, step: int, images: list[Image], captions: list[str]) -> None:
        if self.run:
            with self._trying("log images"):
                samples = [wandb.Image(image, caption=text) for image, text in zip(images, captions, strict=True)]
                self.run.log({"step": step, "samples": samples})

    def log_checkpoint(self, step: int, files: Mapping[str, Path]) -> None:
        if self.run and self.settings.upload_checkpoints:
            with self._trying("upload a checkpoint"):
                artifact = wandb.Artifact(f"checkpoint-{self.run_id}", type="checkpoint", metadata={"step": step})
                for name, path in files.items():
                    artifact.add_file(str(path), name)
                self.run.log_artifact(artifact)

    def close(self, failed: bool = False) -> None:
        self.console.close(failed)
        if self.run:
            with self._trying("finish"):
                self.run.finish(exit_code=1 if failed else 0)
