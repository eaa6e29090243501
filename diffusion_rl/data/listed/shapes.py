"""Captioned pictures that the package draws."""

import hashlib

import torch
from PIL import Image, ImageDraw

from diffusion_rl.config.data import ShapesConfig
from diffusion_rl.data.examples import Example
from diffusion_rl.functional.randomness import generator
from diffusion_rl.io.images import encode

_COLORS = {"red": (230, 50, 50), "green": (50, 200, 80), "blue": (60, 100, 240), "yellow": (240, 220, 50)}
_CORNERS: dict[str, list[tuple[float, float]]] = {
    "square": [(-0.85, -0.85), (0.85, -0.85), (0.85, 0.85), (-0.85, 0.85)],
    "triangle": [(0, -1), (1, 0.85), (-1, 0.85)],
    "cross": [
        *[(1, 0.3), (0.3, 0.3), (0.3, 1)],
        *[(-0.3, 1), (-0.3, 0.3), (-1, 0.3)],
        *[(-1, -0.3), (-0.3, -0.3), (-0.3, -1)],
        *[(0.3, -1), (0.3, -0.3), (1, -0.3)],
    ],
}
_CANVAS = 96


def draw_shapes(config: ShapesConfig, seed: int) -> list[Example]:
    """Draw the pictures, going through every pair of a shape and a colour in turn."""
    examples = []
    for index in range(config.count):
        lap, shape_index = divmod(index, len(config.shapes))
        shape = config.shapes[shape_index]
        color = config.colors[lap % len(config.colors)]
        image = _draw(shape, color, generator(seed, "shapes", index))
        content = encode(image, "PNG", compress_level=1)
        caption = f"a {color} {shape}" if config.caption is None else config.caption
        examples.append(Example(f"shape {index}", content, caption, digest=hashlib.sha256(content).hexdigest()))
    return examples


def _draw(shape: str, color: str, rng: torch.Generator) -> Image.Image:
    """Draw one shape, of random size and place, on a random dark grey."""
    size, across, down, brightness = torch.rand(4, generator=rng).tolist()
    radius = _CANVAS * (0.26 + 0.14 * size)
    room = _CANVAS - 2 * radius
    x = radius + across * room
    y = radius + down * room
    grey = int(20 + 50 * brightness)

    image = Image.new("RGB", (_CANVAS, _CANVAS), (grey, grey, grey))
    pen = ImageDraw.Draw(image)
    if shape == "circle":
        pen.circle((x, y), radius, _COLORS[color])
    else:
        corners = [(x + radius * dx, y + radius * dy) for dx, dy in _CORNERS[shape]]
        pen.polygon(corners, _COLORS[color])
    return image
