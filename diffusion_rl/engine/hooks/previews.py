"""Image grids from fixed seeds."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from diffusion_rl.config.stage import Stage
from diffusion_rl.engine.hooks.base import Assessment, Hook
from diffusion_rl.engine.recorder import Recorder
from diffusion_rl.engine.state import Progress
from diffusion_rl.engine.timetable import Timetable
from diffusion_rl.functional.randomness import seeds
from diffusion_rl.io.images import cell, grid, labelled, to_pil
from diffusion_rl.io.previews import drawn_note
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.models.model import DiffusionModel
from diffusion_rl.parallel.processes import Processes
from diffusion_rl.sampling.images import generate
from diffusion_rl.trainers.base import Trainer

_COLUMNS = 8


def preview_inputs(config: Stage, trainer: Trainer) -> Inputs:
    count = config.sample.previews
    if prompts := config.sample.preview_prompts:
        return Inputs([prompts[index % len(prompts)] for index in range(count)])
    return Inputs.joined(list(trainer.held_out(count)))


@dataclass
class Previews(Hook):
    config: Stage
    model: DiffusionModel
    inputs: Inputs
    timetable: Timetable
    recorder: Recorder
    processes: Processes

    def assess(self, assessment: Assessment) -> None:
        step = assessment.progress.step
        may_be_exported = assessment.is_best and self.config.exports_best
        if not (may_be_exported or self.timetable.is_due_or_an_end("preview", step)):
            return
        images = self._draw()
        if self.processes.is_main:
            self._write_grid(images, step)
            self.recorder.tracker.log_images(step, to_pil(images), self.inputs.prompts)

    def _write_grid(self, images: Tensor, step: int) -> None:
        columns = min(_COLUMNS, len(images))
        real = self.inputs.images
        shown = images if real is None else _below(real, images, columns)
        first_drawn_row = 0 if real is None else 1
        boxes = [cell(shown, first_drawn_row, column) for column in range(columns)]
        note = drawn_note(self.inputs.prompts[:columns], boxes)
        self.recorder.folder.write_picture(grid(shown, columns), self.recorder.folder.preview(step), note)

    def _draw(self) -> Tensor:
        own = torch.empty(0)
        if rows := self.processes.shard(range(len(self.inputs))):
            generators = seeds(rows, self.config.seed, "preview")
            own = generate(self.model, self.config.evaluation_sample, self.inputs[rows], generators)
        return self.processes.gather(own)

    def finish(self, progress: Progress) -> None:
        """Put the first preview above that of the exported step."""
        folder = self.recorder.folder
        step = progress.best_step if self.config.exports_best else progress.step
        if not (self.processes.is_main and step):
            return
        # Either preview may be missing or damaged.
        with (
            suppress(OSError, SyntaxError),
            Image.open(folder.preview(0)) as before,
            Image.open(folder.preview(step)) as after,
        ):
            folder.write_picture(labelled({"before": before, f"after {step} updates": after}), folder.comparison)


def _below(real: Tensor, drawn: Tensor, columns: int) -> Tensor:
    """Each row of real images, followed by the row that was drawn from their inputs."""
    padding = torch.ones(-len(drawn) % columns, *drawn.shape[1:])
    real_rows = torch.cat([real, padding]).split(columns)
    drawn_rows = torch.cat([drawn, padding]).split(columns)
    return torch.cat([row for pair in zip(real_rows, drawn_rows, strict=True) for row in pair])
