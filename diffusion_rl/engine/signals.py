"""Turn a request to stop into a flag that the loop reads between updates."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


@contextmanager
def stop_requests() -> Iterator[list[str]]:
    """Yield the signals received. A second Ctrl-C stops at once, except under a launcher, which repeats the first."""
    received: list[str] = []

    def handle(number: int, _frame: object) -> None:
        if number == signal.SIGINT and "SIGINT" in received and "RANK" not in os.environ:
            raise KeyboardInterrupt
        received.append(signal.Signals(number).name)
        if len(received) == 1:
            log.warning("%s: saving and stopping after this update", received[0])

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
