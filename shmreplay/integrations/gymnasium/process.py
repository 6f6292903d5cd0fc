"""One worker process, from the collector's side. It cannot outlive the process that started it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import threading
from multiprocessing.connection import Connection, Pipe

from shmreplay.coordinator.interpreter import start_interpreter
from shmreplay.integrations.gymnasium.messages import Counters
from shmreplay.storage.descriptors import fill_standard_descriptors

_WORKER_MODULE = "shmreplay.integrations.gymnasium"

# A forked child, such as a DataLoader worker, must not keep these open: each side learns of the
# other's death from their closing.
private_ends: set[Connection[object, object]] = set()
_fork_lock = threading.RLock()


def _close_private_ends() -> None:
    while private_ends:
        private_ends.pop().close()
    global _fork_lock
    _fork_lock = threading.RLock()


os.register_at_fork(
    before=lambda: _fork_lock.acquire(),
    after_in_parent=lambda: _fork_lock.release(),
    after_in_child=_close_private_ends,
)


class WorkerProcess:
    """Starts a worker in a process group of its own.

    It is a new interpreter, so the user's script is not run again.
    """

    def __init__(self, counters: Counters) -> None:
        environment = {"OMP_NUM_THREADS": "1"} | os.environ.copy()
        fill_standard_descriptors()
        with _fork_lock:
            self.connection, theirs = Pipe()
            watched, self._death_pipe = Pipe(duplex=False)
            with theirs, watched:
                descriptors = (theirs.fileno(), counters.file.fileno(), watched.fileno())
                self._process = start_interpreter(
                    _WORKER_MODULE, descriptors=descriptors, environment=environment
                )
                self.pid = self._process.pid
                _kill_group_when_closed(watched.fileno(), self.pid)
            private_ends.update((self.connection, self._death_pipe))

    def terminate(self) -> None:
        """Asks it to close its stream and its environment."""
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()

    def reap(self, patience: float) -> str:
        """Waits for its end, removes the processes that it left, and says how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        status = self._process.wait()
        with _fork_lock:
            for end in (self.connection, self._death_pipe):
                private_ends.discard(end)
                end.close()
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _kill_group_when_closed(read_end: int, group: int) -> None:
    """Has the kernel kill the process group when the pipe's last writer closes it.

    See F_SETSIG in fcntl(2). It needs no thread in the worker, which an environment that holds the
    GIL would starve.
    """
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
