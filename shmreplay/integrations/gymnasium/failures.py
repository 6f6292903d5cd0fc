"""Bringing a worker's failure to a learner that may be blocked, or busy with something else."""

from __future__ import annotations

import contextlib
import pickle
import signal
import threading
import weakref

from shmreplay.errors import ReplayError
from shmreplay.handle.table_handle import TableHandle
from shmreplay.integrations.gymnasium.messages import Failure

# Nothing in Python, glibc or the common frameworks uses the middle of the real-time range.
_SIGNAL = signal.SIGRTMIN + 11


class WorkerError(ReplayError, RuntimeError):
    """A worker raised, or kept dying. Its exception is the `__cause__`, if it can be unpickled."""


def error_from(worker: int, failure: Failure) -> WorkerError:
    error = WorkerError(f"collector worker {worker} failed:\n\n{failure.traceback}")
    with contextlib.suppress(Exception):
        error.__cause__ = pickle.loads(failure.error)
    return error


class Alarm:
    """Holds a collector's first failure, and raises it in the main thread as Ctrl-C would.

    Only the main thread can be interrupted. For a collector made on another one, the table is
    finished instead, which ends any wait for items that will never come.
    """

    def __init__(self, handle: TableHandle) -> None:
        self._handle = handle
        self._errors: list[WorkerError] = []
        self._seen = self._muted = False
        self._interrupts = threading.current_thread() is threading.main_thread()
        if self._interrupts:
            signal.signal(_SIGNAL, _on_signal)
            _alarms.add(self)

    def ring(self, error: WorkerError) -> None:
        """For any thread."""
        self._errors.append(error)
        if self._errors[0] is not error or self._muted:
            return
        if self._interrupts:
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
        else:
            with contextlib.suppress(ReplayError):
                self._handle.finish()

    def mute(self) -> None:
        self._muted = True

    def check(self) -> None:
        if self._errors:
            self._seen = True
            raise self._errors[0]

    def check_unseen(self) -> None:
        if not self._seen:
            self.check()


_alarms: weakref.WeakSet[Alarm] = weakref.WeakSet()


def _on_signal(*_: object) -> None:
    for alarm in list(_alarms):
        if not alarm._muted:
            alarm.check_unseen()
