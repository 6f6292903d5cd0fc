"""Sending later what a call has not waited for."""

from __future__ import annotations

import threading
from collections.abc import Callable

import ray

from shmreplay.common.arguments import Deadline
from shmreplay.common.log import logger
from shmreplay.common.threads import Wakeup, start_thread

_LONGEST_DEFERRAL = 0.05


class Courier:
    """A thread that runs while there is something to deliver, even if the handle is not used again.

    The process's exit waits for it, but for no longer than `patience`.
    """

    def __init__(self, cargo: str, patience: float) -> None:
        self._cargo, self._patience = cargo, patience
        self._lock = threading.RLock()
        self._runs = self._has_more = False
        self._wakeup = Wakeup()
        self.hurry = self._wakeup.notify

    def send_for(self, deliver: Callable[[], bool]) -> None:
        """Has `deliver` called soon, and again until it returns True."""
        with self._lock:
            self._has_more = True
            if not self._runs:
                start_thread(
                    lambda: threading.Thread(target=self._run, args=[deliver], daemon=False)
                )
                self._runs = True

    def _run(self, deliver: Callable[[], bool]) -> None:
        leaving = Deadline(self._patience)
        is_done = False
        try:
            while not is_done and ray.is_initialized() and not leaving.passed():
                self._wakeup.wait(_LONGEST_DEFERRAL)
                self._has_more = False
                is_done = ray.is_initialized() and deliver()
                with self._lock:
                    is_done = is_done and not self._has_more
                    self._runs = not is_done
                if threading.main_thread().is_alive():
                    leaving = Deadline(self._patience)
        finally:
            if not is_done:
                self._runs = False
                logger().warning(
                    "this process has left Ray, and may not have delivered %s", self._cargo
                )
