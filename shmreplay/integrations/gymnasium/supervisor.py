"""A thread for each worker, which starts it, answers it, and replaces it if it dies."""

from __future__ import annotations

import collections
import contextlib
import queue
import threading
import time
from dataclasses import dataclass, field

import numpy as np

from shmreplay.common.log import logger
from shmreplay.handle.table_handle import TableHandle
from shmreplay.integrations.gymnasium.failures import Alarm, WorkerError, error_from
from shmreplay.integrations.gymnasium.messages import (
    Episode,
    Failure,
    Job,
    Orders,
    TableEnded,
    Tally,
)
from shmreplay.integrations.gymnasium.process import WorkerProcess

GRACE = 5.0
"""Seconds for a worker to close its environment, before it is killed."""
POLL = 0.1
_HEALTHY_RUN = 60.0
_KEPT_EPISODES = 100_000


@dataclass
class Crew:
    """What a collector shares with its supervisors.

    There is no lock: an interrupt in the main thread could leave one held.
    """

    handle: TableHandle
    alarm: Alarm
    entropy: int
    max_restarts: int
    calls: float
    """The count of `env.step` calls that each worker is to reach."""
    weights: tuple[int, bytes | None] = (0, None)
    stopping: bool = False
    table_ended: Exception | None = None
    supervisors: list[Supervisor] = field(default_factory=list)
    episodes: collections.deque[Episode] = field(
        default_factory=lambda: collections.deque(maxlen=_KEPT_EPISODES)
    )
    news: queue.SimpleQueue[None] = field(default_factory=queue.SimpleQueue)

    def stop(self) -> None:
        self.stopping = True
        for supervisor in self.supervisors:
            supervisor.wake()
            if process := supervisor.process:
                process.terminate()


def ring(bell: queue.SimpleQueue[None]) -> None:
    if bell.empty():
        bell.put(None)


def wait_for_ring(bell: queue.SimpleQueue[None]) -> None:
    with contextlib.suppress(queue.Empty):
        bell.get(timeout=POLL)


class Supervisor(threading.Thread):
    def __init__(self, crew: Crew, worker: int, functions: bytes) -> None:
        super().__init__(name=f"shmreplay collector {worker}", daemon=True)
        self._crew, self._worker, self._functions = crew, worker, functions
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ready_at: float | None = None
        self.tally = Tally()
        self.process: WorkerProcess | None = None
        self.restarts = 0
        self.reached = -1
        """The worker's count of calls when it last asked for orders."""

    def wake(self) -> None:
        ring(self._bell)

    def run(self) -> None:
        try:
            self._keep_running()
        except Exception as error:
            if not isinstance(error, WorkerError):
                cause, error = error, WorkerError(f"collector worker {self._worker}: {error!r}")
                error.__cause__ = cause
            self._crew.stop()
            self._crew.alarm.ring(error)
        finally:
            self.tally.file.close()
            ring(self._crew.news)

    def _keep_running(self) -> None:
        crew, deaths = self._crew, 0
        while not crew.stopping:
            self._ready_at = None
            self.process = process = WorkerProcess(self.tally)
            try:
                with contextlib.suppress(EOFError, OSError):
                    self._serve(process)
                    return
            finally:
                self.process = None
                ending = process.reap(GRACE)
            if crew.stopping:
                return
            healthy = self._ready_at and time.monotonic() - self._ready_at > _HEALTHY_RUN
            deaths = 1 if healthy else deaths + 1
            if deaths > crew.max_restarts:
                raise WorkerError(
                    f"collector worker {self._worker} {ending}, after {deaths - 1} restarts in a "
                    "row, which is max_restarts; look for a native crash or a lack of memory"
                )
            logger().warning("collector worker %d %s, and is restarted", self._worker, ending)
            self.restarts += 1

    def _serve(self, process: WorkerProcess) -> None:
        """Returns at the worker's last words. Its death is an EOFError or an OSError."""
        crew, connection, version = self._crew, process.connection, 0
        if crew.stopping:  # stop() came too early to see this process
            process.terminate()
        seeds = np.random.SeedSequence(crew.entropy, spawn_key=(self._worker, self.restarts))
        seed = int(seeds.generate_state(1)[0]) >> 2  # seed + num_envs must fit an int32
        connection.send(Job(crew.handle, self._worker, seed, self._functions))
        while True:
            message = connection.recv()
            if isinstance(message, Failure):
                raise error_from(self._worker, message)
            if isinstance(message, TableEnded):
                crew.table_ended = message.error
                return
            crew.episodes.extend(message.episodes)
            if not message.wants_orders:
                continue
            self._ready_at = self._ready_at or time.monotonic()
            self.reached = self.tally.counts[Tally.CALLS]
            ring(crew.news)
            # A worker that waits for orders is silent, unless it ends.
            while self.reached >= crew.calls and not crew.stopping and not connection.poll():
                wait_for_ring(self._bell)
            if not crew.stopping and not connection.poll():
                calls, (newest, weights) = crew.calls, crew.weights
                connection.send(Orders(calls, newest, weights if newest != version else None))
                version = newest
