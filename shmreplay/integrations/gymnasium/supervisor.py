"""A thread for each worker, which starts it, answers it, and replaces it if it dies."""

from __future__ import annotations

import collections
import contextlib
import threading
import time
from dataclasses import dataclass, field

import numpy as np

from shmreplay import TableHandle
from shmreplay.common.log import logger
from shmreplay.common.threads import Wakeup
from shmreplay.integrations.gymnasium.failures import FailureRelay, WorkerError, error_from
from shmreplay.integrations.gymnasium.messages import (
    Command,
    Counters,
    Episode,
    Failure,
    Job,
    TableEnded,
)
from shmreplay.integrations.gymnasium.process import WorkerProcess

GRACE = 5.0
"""Seconds for a worker to close its environment, before it is killed."""
POLL = 0.1
"""Seconds between looks at what no wakeup announces, such as a worker's death."""
_HEALTHY_RUN = 60.0
_KEPT_EPISODES = 100_000


@dataclass
class CollectorState:
    """What a collector shares with its supervisors.

    There is no lock: an interrupt in the main thread could leave one held.
    """

    handle: TableHandle
    failures: FailureRelay
    entropy: int
    max_restarts: int
    include: tuple[str, ...]
    autoreset: str | None
    calls: float
    """The count of `env.step` calls that each worker is to reach."""
    weights: tuple[int, bytes | None] = (0, None)
    """The version and the newest pickle, in one value so that they change together."""
    stopping: bool = False
    table_ended: Exception | None = None
    supervisors: list[Supervisor] = field(default_factory=list)
    episodes: collections.deque[Episode] = field(
        default_factory=lambda: collections.deque(maxlen=_KEPT_EPISODES)
    )
    progress: Wakeup = field(default_factory=Wakeup)
    """Notified when a worker has reached its count of calls, or has ended."""

    def stop(self) -> None:
        """Asks every worker to end."""
        self.stopping = True
        for supervisor in self.supervisors:
            supervisor.wakeup.notify()
            process = supervisor.process
            if process:
                process.terminate()


class Supervisor(threading.Thread):
    """Keeps one worker running until the collector stops."""

    def __init__(self, state: CollectorState, worker: int, functions: bytes) -> None:
        super().__init__(name=f"shmreplay collector {worker}", daemon=True)
        self._state, self._worker, self._functions = state, worker, functions
        self.wakeup = Wakeup()
        self._ready_at: float | None = None
        self.counters = Counters()
        self.process: WorkerProcess | None = None
        self.restarts = 0
        self.reached = -1
        """The worker's count of calls when it last asked for a command."""

    def run(self) -> None:
        try:
            self._keep_running()
        except Exception as error:
            self._state.stop()
            self._state.failures.report(self._as_worker_error(error))
        finally:
            self.counters.file.close()
            self._state.progress.notify()

    def _as_worker_error(self, error: Exception) -> WorkerError:
        if isinstance(error, WorkerError):
            return error
        wrapped = WorkerError(f"collector worker {self._worker}: {error!r}")
        wrapped.__cause__ = error
        return wrapped

    def _keep_running(self) -> None:
        state, deaths = self._state, 0
        while not state.stopping:
            self._ready_at = None
            self.process = process = WorkerProcess(self.counters)
            try:
                with contextlib.suppress(EOFError, OSError):
                    self._serve(process)
                    return
            finally:
                self.process = None
                ending = process.reap(GRACE)
            if state.stopping:
                return
            healthy = self._ready_at and time.monotonic() - self._ready_at > _HEALTHY_RUN
            deaths = 1 if healthy else deaths + 1
            if deaths > state.max_restarts:
                raise WorkerError(
                    f"collector worker {self._worker} {ending}, after {deaths - 1} restarts in a "
                    "row, which is max_restarts; look for a native crash or a lack of memory"
                )
            logger().warning("collector worker %d %s, and is restarted", self._worker, ending)
            self.restarts += 1

    def _serve(self, process: WorkerProcess) -> None:
        """Answers a worker until the table ends. Its death is an EOFError or an OSError."""
        state, connection = self._state, process.connection
        version = None  # of the weights that this process was last sent
        if state.stopping:  # stop() came too early to see this process
            process.terminate()
        seeds = np.random.SeedSequence(state.entropy, spawn_key=(self._worker, self.restarts))
        seed = int(seeds.generate_state(1)[0]) >> 2  # seed + num_envs must fit an int32
        connection.send(
            Job(state.handle, self._worker, seed, self._functions, state.include, state.autoreset)
        )
        while True:
            message = connection.recv()
            if isinstance(message, Failure):
                raise error_from(self._worker, message)
            if isinstance(message, TableEnded):
                state.table_ended = message.error
                return
            state.episodes.extend(message.episodes)
            if not message.wants_command:
                continue
            self._ready_at = self._ready_at or time.monotonic()
            self.reached = self.counters.values[Counters.CALLS]
            state.progress.notify()
            # A worker that waits for a command is silent, unless it ends.
            while self.reached >= state.calls and not state.stopping and not connection.poll():
                self.wakeup.wait(POLL)
            if not state.stopping and not connection.poll():
                calls, (newest, weights) = state.calls, state.weights
                connection.send(Command(calls, newest, weights if newest != version else None))
                version = newest
