"""Grids of previews. Each holds a note of its cells and their prompts, so that reports and cards can cut them out."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl.io.images import cell, grid, labelled
from diffusion_rl.runs.folder import RunFolder

_COLUMNS = 8
_DAMAGED = (OSError, SyntaxError, ValueError)  # Pillow raises all three on a damaged PNG


class Sample(NamedTuple):
    prompt: str
    image: Image.Image


def captioned_grid(images: Tensor, prompts: Sequence[str], real: Tensor | None = None) -> tuple[Image.Image, PngInfo]:
    """The grid, and the note of its first rows. Each row of `real` images stands above the row drawn from them."""
    columns = min(_COLUMNS, len(images))
    shown = images if real is None else _below(real, images, columns)
    note = PngInfo()
    for row, kind in enumerate(["drawn"] if real is None else ["real", "drawn"]):
        cells = [(prompts[column], cell(shown, row, column)) for column in range(columns)]
        note.add_text(f"diffusion_rl.{kind}", json.dumps(cells))
    return grid(shown, columns), note


def _below(real: Tensor, drawn: Tensor, columns: int) -> Tensor:
    """Each row of real images, followed by the row that was drawn from their inputs."""
    padding = torch.ones(-len(drawn) % columns, *drawn.shape[1:])
    real_rows = torch.cat([real, padding]).split(columns)
    drawn_rows = torch.cat([drawn, padding]).split(columns)
    return torch.cat([row for pair in zip(real_rows, drawn_rows, strict=True) for row in pair])


def read_samples(preview: Path, kind: Literal["drawn", "real", "before"] = "drawn") -> list[Sample]:
    """The pictures that the grid's note lists. A grid that is missing, damaged or has no note gives none."""
    with suppress(*_DAMAGED), Image.open(preview) as sheet:
        cells = json.loads(sheet.info.get(f"diffusion_rl.{kind}", "[]"))
        return [Sample(prompt, sheet.crop(box)) for prompt, box in cells]
    return []


def read_whole(preview: Path) -> list[Sample]:
    """A grid as one picture, unless it is damaged."""
    with suppress(*_DAMAGED), Image.open(preview) as sheet:
        return [Sample("", sheet.convert("RGB"))]
    return []


def write_before_and_after(folder: RunFolder, step: int) -> None:
    """Put the first preview above that of the exported step, if both are there."""
    previews = read_whole(folder.preview(0)) + read_whole(folder.preview(step))
    if step and len(previews) == 2:
        before, after = previews
        folder.write_picture(
            folder.comparison, labelled({"before": before.image, f"after {step} updates": after.image})
        )


def before_and_after(before: list[Sample], after: list[Sample]) -> tuple[Image.Image, PngInfo]:
    """Two rows of pictures with one size, and the note of both."""
    pixels = torch.stack([pil_to_tensor(sample.image.convert("RGB")) for sample in (*before, *after)])
    note = PngInfo()
    for row, kind in enumerate(("before", "drawn")):
        cells = [(sample.prompt, cell(pixels, row, column)) for column, sample in enumerate(after)]
        note.add_text(f"diffusion_rl.{kind}", json.dumps(cells))
    return grid(pixels, len(after)), note
