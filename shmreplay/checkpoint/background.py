"""A thread for a load to read or allocate on, which also works while the interpreter exits.

ThreadPoolExecutor refuses all work once the main thread has ended, and so in `atexit` handlers.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

Result = TypeVar("Result")
_Job = tuple["Future[Any]", Callable[..., Any], tuple[Any, ...]]


class Background:
    """Runs calls in the order of their submission. Leaving its block cancels those that wait."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._cancelled = False
        self._thread = threading.Thread(target=self._run_jobs, daemon=True)

    def __enter__(self) -> Background:
        # Python 3.12 starts no thread at exit. The calls then run as they are submitted.
        with contextlib.suppress(RuntimeError):
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._cancelled = True
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        future: Future[Result] = Future()
        if self._thread.is_alive():
            self._jobs.put((future, function, arguments))
        else:
            future.set_result(function(*arguments))
        return future

    def _run_jobs(self) -> None:
        for future, function, arguments in iter(self._jobs.get, None):
            try:
                if not self._cancelled:
                    future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)
