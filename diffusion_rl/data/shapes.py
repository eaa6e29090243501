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
        (x * a, y * b)
        for (x, y), turn in zip([(1, 1), (-1, 1), (-1, -1), (1, -1)], [1, -1, 1, -1], strict=True)
        for a, b in [(1, 0.3), (0.3, 0.3), (0.3, 1)][::turn]
    ],
}
_CANVAS = 96


def draw_shapes(config: ShapesConfig, seed: int) -> list[Example]:
    """Each picture has one shape, of random size and place, on a random dark grey."""
    examples = []
    for index in range(config.count):
        shape = config.shapes[index % len(config.shapes)]
        color = config.colors[index // len(config.shapes) % len(config.colors)]
        size, across, down, grey = torch.rand(4, generator=generator(seed, "shapes", index)).tolist()
        radius = _CANVAS * (0.26 + 0.14 * size)
        x, y = (radius + share * (_CANVAS - 2 * radius) for share in (across, down))
        image = Image.new("RGB", (_CANVAS, _CANVAS), (int(20 + 50 * grey),) * 3)
        if shape == "circle":
            ImageDraw.Draw(image).circle((x, y), radius, _COLORS[color])
        else:
            ImageDraw.Draw(image).polygon(
                [(x + radius * a, y + radius * b) for a, b in _CORNERS[shape]], _COLORS[color]
            )
        content = encode(image, "PNG", compress_level=1)
        caption = f"a {color} {shape}" if config.caption is None else config.caption
        examples.append(Example(f"shape {index}", content, caption, digest=hashlib.sha256(content).hexdigest()))
    return examples
