"""Images as tensors. Between modules they are floats [B, 3, H, W] in [0, 1]."""

import io
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from diffusion_rl.io.files import atomic


class Size(NamedTuple):
    """An image's size in pixels."""

    height: int
    width: int


def to_uint8(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (images * 255).round().clamp(0, 255).to(torch.uint8)


def to_pil(images: Tensor) -> list[Image.Image]:
    return [Image.fromarray(pixels) for pixels in to_uint8(images).permute(0, 2, 3, 1).contiguous().cpu().numpy()]


def encode(image: Image.Image, format: str, **options: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def grid(images: Tensor, columns: int = 8) -> Image.Image:
    """One picture of all the images. Small ones are enlarged to at least 96 px, with no smoothing."""
    height, width = (side * max(1, -(-96 // images.shape[-1])) for side in images.shape[-2:])
    columns = min(columns, len(images))
    sheet = Image.new("RGB", (columns * (width + 2) + 2, -(-len(images) // columns) * (height + 2) + 2), "white")
    for index, image in enumerate(to_pil(images)):
        corner = (2 + index % columns * (width + 2), 2 + index // columns * (height + 2))
        sheet.paste(image.resize((width, height), Image.Resampling.NEAREST), corner)
    return sheet


def labelled(rows: dict[str, Image.Image]) -> Image.Image:
    """Pictures one above the other, each under its label."""
    size = max(14, max(image.width for image in rows.values()) // 60)
    sheet = Image.new(
        "RGB", (max(x.width for x in rows.values()), sum(x.height + 2 * size for x in rows.values())), "white"
    )
    top = 0
    for label, image in rows.items():
        ImageDraw.Draw(sheet).text((2, top + size // 2), label, "black", font_size=size)
        sheet.paste(image, (0, top + 2 * size))
        top += image.height + 2 * size
    return sheet


def save_png(image: Image.Image, path: Path) -> None:
    with atomic(path, durable=False) as partial:
        image.save(partial, "PNG")
