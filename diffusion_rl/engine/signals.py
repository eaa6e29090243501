"""Turn a request to stop into a flag that the loop reads between updates."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

log = logging.getLogger(__name__)


@dataclass
class StopRequest:
    signal: str | None = None
    """The name of the first signal that was received."""


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """A second Ctrl-C stops at once, except under a launcher, which repeats the first."""
    request = StopRequest()

    def handle(number: int, _frame: object) -> None:
        if request.signal is None:
            request.signal = signal.Signals(number).name
            log.warning("%s: saving and stopping after this update", request.signal)
        elif number == signal.SIGINT and "RANK" not in os.environ:
            raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
