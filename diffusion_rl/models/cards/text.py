"""Users' text as an export may show it: with no secret or absolute path, and never as markup or code."""

import html
import re

from diffusion_rl.config.data import ImagesConfig
from diffusion_rl.config.locations import shareable
from diffusion_rl.config.stage import Sections
from diffusion_rl.models.weights.delta import Weights, is_token
from diffusion_rl.redaction import redact

_MARKDOWN_SIGNS = re.compile(r"[\\`*_\[\]()#|~!$:]")


def public(text: str) -> str:
    """One line that may be shown to anyone."""
    return " ".join(redact(shareable(text)).split())


def markdown(text: str) -> str:
    return html.escape(_MARKDOWN_SIGNS.sub(r"\\\g<0>", text), quote=False)


def python(text: str) -> str:
    """A string literal with no backtick, which could end the block of code around it."""
    return repr(text).replace("`", r"\x60")


def trigger_words(config: Sections, delta: Weights) -> list[str]:
    """The caption that all training pictures shared, and the placeholders that it does not hold."""
    caption = (config.data.caption or "") if isinstance(config.data, ImagesConfig) else ""
    placeholders = sorted({name.split(".", 2)[2] for name in delta if is_token(name)})
    words = [caption, *(placeholder for placeholder in placeholders if placeholder not in caption)]
    return [public(word) for word in words if word]
