"""The package's messages and progress lines on stderr."""

import logging
import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.highlighter import NullHighlighter
from rich.logging import RichHandler

from diffusion_rl import redaction

log = redaction.logger(__name__)


terminal = Console(stderr=True)
"""Messages and the progress bar share this console, so that messages scroll above the bar."""

SECONDS_BETWEEN_LINES = 10
_BAR_WIDTH = 20


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        return f"warning: {message}" if record.levelno >= logging.WARNING else message


def on_terminal() -> bool:
    return sys.stderr.isatty()


def show_messages(is_main: bool) -> None:
    """Print messages unless the program has set up logging itself. Other processes show only warnings."""
    logger = logging.getLogger("diffusion_rl")
    logger.setLevel(logging.INFO if is_main else logging.WARNING)
    if not logger.hasHandlers():
        handler = _handler()
        handler.setFormatter(_Formatter())
        logger.addHandler(handler)
        logger.propagate = False


def _handler() -> logging.Handler:
    if not on_terminal():
        return logging.StreamHandler()  # rich would wrap the lines of a log file
    return RichHandler(
        console=terminal,
        show_time=False,
        show_level=False,
        show_path=False,
        markup=False,
        highlighter=NullHighlighter(),
        keywords=[],
    )


class Counter:
    """A progress bar, as a line now and then. Work that ends sooner than the first line is due prints nothing."""

    def __init__(self, label: str, total: int) -> None:
        self.label = label
        self.total = total
        self.done = 0
        self.started = self.last_line_time = time.monotonic()

    def add(self, count: int) -> None:
        self.done += count
        now = time.monotonic()
        if now - self.last_line_time >= SECONDS_BETWEEN_LINES:
            self.last_line_time = now
            bar = ("#" * (_BAR_WIDTH * self.done // self.total)).ljust(_BAR_WIDTH, "-")
            left = timedelta(seconds=round((now - self.started) * (self.total / self.done - 1)))
            log.info("%s: %d of %d [%s] %s left", self.label, self.done, self.total, bar, left)
