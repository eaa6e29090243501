"""Images as tensors. Between modules they are floats [B, 3, H, W] in [0, 1]."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from diffusion_rl.io.files import atomic

_SMALLEST_CELL = 96
_GAP = 2


class Size(NamedTuple):
    """An image's size in pixels."""

    height: int
    width: int

    @classmethod
    def of(cls, sides: int | Sequence[int]) -> "Size":
        return cls(sides, sides) if isinstance(sides, int) else cls(*sides)


class Box(NamedTuple):
    """A part of a picture, as Pillow crops it."""

    left: int
    top: int
    right: int
    bottom: int


def to_uint8(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    return (images * 255).round().clamp(0, 255).to(torch.uint8)


def to_pil(images: Tensor) -> list[Image.Image]:
    channels_last = to_uint8(images).permute(0, 2, 3, 1).contiguous()
    return [Image.fromarray(pixels) for pixels in channels_last.cpu().numpy()]


def _shown_size(images: Tensor) -> Size:
    zoom = math.ceil(_SMALLEST_CELL / images.shape[-1])
    return Size(zoom * images.shape[-2], zoom * images.shape[-1])


def enlarged(images: Tensor) -> list[Image.Image]:
    """The images to look at. Small ones are enlarged, with no smoothing."""
    height, width = _shown_size(images)
    return [image.resize((width, height), Image.Resampling.NEAREST) for image in to_pil(images)]


def cell(images: Tensor, row: int, column: int) -> Box:
    """Where a grid of these images has that row and column."""
    height, width = _shown_size(images)
    left = _GAP + column * (width + _GAP)
    top = _GAP + row * (height + _GAP)
    return Box(left, top, left + width, top + height)


def grid(images: Tensor, columns: int = 8) -> Image.Image:
    """Lay the images out in one picture."""
    columns = min(columns, len(images))
    rows = math.ceil(len(images) / columns)
    last = cell(images, rows - 1, columns - 1)

    sheet = Image.new("RGB", (last.right + _GAP, last.bottom + _GAP), "white")
    for index, image in enumerate(enlarged(images)):
        sheet.paste(image, cell(images, *divmod(index, columns)))
    return sheet


def labelled(rows: dict[str, Image.Image]) -> Image.Image:
    """Stack pictures one above the other, each under its label."""
    width = max(image.width for image in rows.values())
    font_size = max(14, width // 60)
    label_height = 2 * font_size
    height = sum(label_height + image.height for image in rows.values())

    sheet = Image.new("RGB", (width, height), "white")
    top = 0
    for label, image in rows.items():
        ImageDraw.Draw(sheet).text((_GAP, top + font_size // 2), label, "black", font_size=font_size)
        sheet.paste(image, (0, top + label_height))
        top += label_height + image.height
    return sheet


def headed(sheet: Image.Image, headings: Sequence[str]) -> Image.Image:
    """Write each heading above its equal share of the sheet's width."""
    width = sheet.width // len(headings)
    font_size = max(12, min(width // 20, sheet.width // 60))
    wrapped = [textwrap.wrap(text, int(1.8 * width / font_size), max_lines=4, placeholder="...") for text in headings]
    top = round(1.3 * font_size * max(map(len, wrapped))) + 2 * _GAP
    whole = ImageOps.expand(sheet, (0, top, 0, 0), "white")
    for column, lines in enumerate(wrapped):
        ImageDraw.Draw(whole).text((_GAP + column * width, _GAP), "\n".join(lines), "black", font_size=font_size)
    return whole


def save_png(image: Image.Image, path: Path, **texts: str) -> None:
    """PIL gives `texts` back in the image's `info`."""
    notes = PngInfo()
    for name, text in texts.items():
        notes.add_text(name, text)
    with atomic(path, durable=False) as partial:
        image.save(partial, "PNG", pnginfo=notes)
