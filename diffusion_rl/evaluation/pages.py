"""What the report and the comparison share. Each is one HTML file, with no script and no network."""

import base64
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from diffusion_rl import redaction
from diffusion_rl.io.images import encode

log = redaction.logger(__name__)

_MARK = b'<meta name="generator" content="diffusion_rl">'
_HEAD_BYTES = 512
_COLORS = ("#2563c9", "#d9730d", "#15803d", "#9333b8", "#0e8f9e", "#8a5a2b", "#d6338a", "#566070")
_MAX_PICTURE_WIDTH = 2048
_MAX_PNG_WIDTH = 1200  # wider pictures are stored as JPEG


class Picture(NamedTuple):
    title: str
    data_url: str


def render(page: str, **values: Any) -> str:
    return _environment().get_template(f"{page}.html.jinja").render(values)


def is_page(path: Path) -> bool:
    """Whether `render` made this file."""
    with path.open("rb") as file:
        return _MARK in file.read(_HEAD_BYTES)


def data_url(path: Path) -> str | None:
    """The picture as a page holds it, or None if it is damaged."""
    try:
        with Image.open(path) as image:
            image.thumbnail((_MAX_PICTURE_WIDTH, 4 * _MAX_PICTURE_WIDTH))
            kind = "png" if image.width < _MAX_PNG_WIDTH else "jpeg"
            content = encode(image, kind, quality=90)
    except (OSError, SyntaxError, ValueError):  # Pillow raises all three on a damaged PNG
        log.warning("%s is damaged, so the report leaves it out", path)
        return None
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["colors"] = _COLORS
    return environment
