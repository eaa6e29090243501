"""Grids of previews. Each holds a note of its cells and their prompts, so that reports and cards can cut them out."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from diffusion_rl.io.images import Size, cell, grid, labelled
from diffusion_rl.models.editing import SourcePicture, source_images, source_of, with_source
from diffusion_rl.runs.folder import RunFolder

_COLUMNS = 8
_DAMAGED = (OSError, SyntaxError, ValueError)  # Pillow raises all three on a damaged PNG


class Sample(NamedTuple):
    prompt: str
    image: Image.Image
    source: Image.Image | None = None

    def request(self, size: Size) -> str:
        """The prompt with its source, from which it is drawn again. A grid may have enlarged the source."""
        if self.source is None:
            return self.prompt
        source = self.source.resize((size.width, size.height), Image.Resampling.NEAREST)
        return with_source(self.prompt, SourcePicture.of(source))


def captioned_grid(images: Tensor, prompts: Sequence[str], real: Tensor | None = None) -> tuple[Image.Image, PngInfo]:
    """The grid, and the note of its first rows. Sources and `real` images stand above the row drawn for them."""
    columns = min(_COLUMNS, len(images))
    sources = source_images(prompts) if source_of(prompts[0]) else None
    layers = {"source": sources, "real": real, "drawn": images}
    present = {kind: layer for kind, layer in layers.items() if layer is not None}
    shown = _interleaved(list(present.values()), columns) if len(present) > 1 else images
    note = PngInfo()
    for row, kind in enumerate(present):
        cells = [(prompts[column], cell(shown, row, column)) for column in range(columns)]
        note.add_text(f"diffusion_rl.{kind}", json.dumps(cells))
    return grid(shown, columns), note


def _interleaved(layers: list[Tensor], columns: int) -> Tensor:
    """The first row of each layer, then the second of each, and so on."""
    padding = torch.ones(-len(layers[0]) % columns, *layers[0].shape[1:])
    rows = [torch.cat([layer, padding]).split(columns) for layer in layers]
    return torch.cat([row for together in zip(*rows, strict=True) for row in together])


def read_samples(preview: Path, kind: Literal["drawn", "real", "before", "source"] = "drawn") -> list[Sample]:
    """The pictures that the grid's note lists. A grid that is missing, damaged or has no note gives none."""
    with suppress(*_DAMAGED), Image.open(preview) as sheet:
        cells = json.loads(sheet.info.get(f"diffusion_rl.{kind}", "[]"))
        sources = [sheet.crop(box) for _, box in json.loads(sheet.info.get("diffusion_rl.source", "[]"))]
        padded = chain(sources, repeat(None))
        return [Sample(prompt, sheet.crop(box), next(padded)) for prompt, box in cells]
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


def before_and_after(before: list[Image.Image], after: list[Sample]) -> tuple[Image.Image, PngInfo]:
    """Rows of pictures with one size, under their sources if they have any, and the note of all."""
    sources = [sample.source for sample in after if sample.source]
    rows = ({"source": sources} if sources else {}) | {"before": before, "drawn": [sample.image for sample in after]}
    pixels = torch.stack([pil_to_tensor(image.convert("RGB")) for row in rows.values() for image in row])
    note = PngInfo()
    for row, kind in enumerate(rows):
        cells = [(sample.prompt, cell(pixels, row, column)) for column, sample in enumerate(after)]
        note.add_text(f"diffusion_rl.{kind}", json.dumps(cells))
    return grid(pixels, len(after)), note
