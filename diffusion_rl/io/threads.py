"""Background work that cannot keep the program from ending."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any

_Job = tuple[Future[Any], Callable[[], Any]]


class DaemonPool(Executor):
    """Like ThreadPoolExecutor, whose threads Python waits for at exit however long they hang."""

    def __init__(self, threads: int, initializer: Callable[[], object] | None = None) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        for _ in range(threads):
            threading.Thread(target=_work, args=(self._jobs, initializer), daemon=True).start()
            weakref.finalize(self, self._jobs.put, None)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, partial(function, *arguments, **options)))
        return future


def _work(jobs: "queue.SimpleQueue[_Job | None]", initializer: Callable[[], object] | None) -> None:
    if initializer:
        initializer()
    while job := jobs.get():
        _run(*job)
        del job  # or its networks would stay alive while the thread waits


def _run(future: Future[Any], function: Callable[[], Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
