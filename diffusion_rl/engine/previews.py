"""Image grids from fixed seeds."""

from pathlib import Path

import torch
from PIL import Image

from diffusion_rl.io.images import grid, labelled, save_png, to_pil
from diffusion_rl.io.run_folder import RunFolder
from diffusion_rl.models.inputs import Inputs
from diffusion_rl.sampling import generate, seeds
from diffusion_rl.tracking.base import Tracker
from diffusion_rl.trainers.base import Trainer

_COLUMNS = 8


def preview_inputs(trainer: Trainer) -> Inputs:
    settings = trainer.config.sample
    if prompts := settings.preview_prompts:
        return Inputs([prompts[index % len(prompts)] for index in range(settings.previews)])
    return Inputs.joined(list(trainer.held_out(settings.previews)))


def save_preview(trainer: Trainer, inputs: Inputs, step: int, path: Path, tracker: Tracker) -> None:
    """Where there are real images, each row of them stands above the images drawn from their inputs."""
    config, processes, size = trainer.config, trainer.processes, trainer.model.size
    images = torch.empty(0, 3, size, size)
    if rows := processes.shard(range(len(inputs))):
        images = generate(trainer.model, config.sample, inputs[rows], seeds(rows, config.seed, "preview"))
    shown = images = processes.gather(images)
    if not processes.is_main:
        return
    columns = min(_COLUMNS, len(images))
    if inputs.images is not None:
        blank = torch.ones(-len(images) % columns, 3, size, size)
        pairs = zip(*(torch.cat([part, blank]).split(columns) for part in (inputs.images, images)), strict=True)
        shown = torch.cat([row for pair in pairs for row in pair])
    save_png(grid(shown, columns), path)
    tracker.log_images(step, to_pil(images), inputs.prompts)


def save_comparison(folder: RunFolder, step: int) -> None:
    """The first preview above that of `step`, if both exist."""
    if step and folder.preview(0).exists() and folder.preview(step).exists():
        with Image.open(folder.preview(0)) as before, Image.open(folder.preview(step)) as after:
            save_png(labelled({"before": before, f"after {step} updates": after}), folder.comparison)
