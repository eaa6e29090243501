"""The package's log messages on stderr."""

import logging
import sys
from contextlib import suppress


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up each time, because a progress bar replaces it.
        with suppress(OSError):  # a closed pipe must not end a run
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_messages(is_main: bool) -> None:
    """Print messages unless the program has set up logging itself. Other processes show only warnings."""
    logger = logging.getLogger("diffusion_rl")
    logger.setLevel(logging.INFO if is_main else logging.WARNING)
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
        logger.propagate = False
