"""A picture's caption, which may have been saved as several lines or as a list."""

from dataclasses import replace
from typing import Any

from diffusion_rl import redaction
from diffusion_rl.data.examples import Example
from diffusion_rl.errors import InputError
from diffusion_rl.io.text import clean_line

log = redaction.logger(__name__)

Lines = tuple[str, ...]


def caption_columns(chosen: str | None) -> tuple[str, ...]:
    return (chosen,) if chosen else ("text", "caption", "prompt")


def caption_lines(value: Any, where: str) -> Lines:
    """The lines of a text, or the texts of a list, that are not blank."""
    if isinstance(value, str):
        value = value.split("\n")
    elif value is None:
        value = []
    if not isinstance(value, list) or not all(isinstance(line, str) for line in value):
        raise InputError(f"{where}: the caption {value!r:.80} is not text")
    return tuple(filter(None, (clean_line(line, where) for line in value)))


class Captioner:
    """Gives an example its caption, as `data.caption_lines` says."""

    def __init__(self, choice: str | None) -> None:
        self.choice = choice

    def __call__(self, example: Example, lines: Lines | None) -> Example:
        if lines is None:
            return example
        if len(lines) > 1 and self.choice is None:
            self.choice = "join"
            log.warning(
                'captions of several lines, such as that of %s, are joined. Set data.caption_lines to "random" to '
                'draw one each time, as OneTrainer does, or to "first", as kohya\'s scripts do',
                example.name,
            )
        if len(lines) > 1 and self.choice != "join":
            return replace(example, caption=lines[0], alternatives=lines if self.choice == "random" else ())
        return replace(example, caption=clean_line(" ".join(lines), example.name))
