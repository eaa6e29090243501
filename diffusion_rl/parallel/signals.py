"""Requests to stop. A signal breaks off work that can be redone, and waits for work that must not be torn."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Stopped(BaseException):
    """Raised by a signal. Like KeyboardInterrupt, it passes the `except Exception` of rewards and libraries."""

    def __init__(self, name: str) -> None:
        super().__init__(f"stopped by {name}")


def was_stopped(error: BaseException | None) -> bool:
    """Whether a signal is what led to the error."""
    return error is not None and (isinstance(error, Stopped | KeyboardInterrupt) or was_stopped(error.__cause__))


@dataclass
class _Requests:
    received: str | None = None
    may_interrupt: bool = False


_requests = _Requests()


def received_signal() -> str | None:
    return _requests.received


@contextmanager
def handling_signals() -> Iterator[None]:
    """Catch SIGINT and SIGTERM, and SIGHUP unless it is ignored, as it is under nohup."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, _handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _requests.received = None


def _handle(number: int, _frame: object) -> None:
    # A second Ctrl-C stops at once, except under a launcher, which repeats the first.
    if _requests.received and number == signal.SIGINT and "RANK" not in os.environ:
        raise KeyboardInterrupt
    _requests.received = _requests.received or signal.Signals(number).name
    _stop_if_allowed()


def _stop_if_allowed() -> None:
    if _requests.received and _requests.may_interrupt:
        _requests.may_interrupt = False  # the cleaning up that follows is not interrupted
        raise Stopped(_requests.received)


@contextmanager
def interruptible() -> Iterator[None]:
    """A signal raises Stopped anywhere in this block, and one that came earlier raises it at the start."""
    try:
        _requests.may_interrupt = True
        _stop_if_allowed()
        yield
    finally:
        _requests.may_interrupt = False


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Inside an interruptible block, let a signal wait until this one has ended."""
    may_interrupt = _requests.may_interrupt
    _requests.may_interrupt = False
    yield
    _requests.may_interrupt = may_interrupt
    _stop_if_allowed()
