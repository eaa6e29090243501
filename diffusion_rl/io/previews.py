"""Taking single pictures out of a preview grid. The grid's PNG notes where they are, and their prompts."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from diffusion_rl.io.images import Box

_NOTE = "diffusion_rl.drawn"


class Sample(NamedTuple):
    prompt: str
    image: Image.Image


def drawn_note(prompts: Sequence[str], boxes: Sequence[Box]) -> PngInfo:
    """The note for a grid in which the model drew these boxes. Its other cells may be training pictures."""
    note = PngInfo()
    note.add_text(_NOTE, json.dumps(list(zip(prompts, boxes, strict=True))))
    return note


def read_samples(preview: Path) -> list[Sample]:
    """The pictures that the grid's note lists. A grid that is missing, damaged or has no note gives none."""
    try:
        with Image.open(preview) as sheet:
            return [Sample(prompt, sheet.crop(box)) for prompt, box in json.loads(sheet.info.get(_NOTE, "[]"))]
    except (OSError, SyntaxError, ValueError):  # Pillow raises all three on a damaged PNG
        return []
