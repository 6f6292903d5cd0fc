"""The learner's side of a group of workers."""

from __future__ import annotations

import atexit
import copy
import math
import os
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from shmreplay.common.arguments import Deadline, whole_number
from shmreplay.common.log import logger
from shmreplay.errors import DeadlineExceededError
from shmreplay.handle.table_handle import TableHandle, attach
from shmreplay.integrations.gymnasium.failures import Alarm
from shmreplay.integrations.gymnasium.messages import Episode, Tally, pack_weights
from shmreplay.integrations.gymnasium.recorders import check_table
from shmreplay.integrations.gymnasium.supervisor import GRACE, Crew, Supervisor, wait_for_ring

Factory = Callable[[], Any]

_MOST_WORKERS = 1024
_STALL_NOTICE = 10.0


class Collector:
    """Starts workers, each of which writes `make_env()`, driven by `make_policy()`, into the table.

    A factory may be a list with one for each worker. With no policy, actions are random. The
    workers run freely or, with `lockstep`, only during `collect`. A worker that is killed is
    replaced, up to `max_restarts` times in a row. One that raises stops them all, and `WorkerError`
    is raised in the main thread, wherever that is.
    """

    def __init__(
        self,
        table: TableHandle | str,
        make_env: Factory | Sequence[Factory],
        make_policy: Factory | Sequence[Factory] | None = None,
        *,
        num_workers: int | None = None,
        weights: Any = None,
        lockstep: bool = False,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        seed: int | None = None,
        max_restarts: int = 5,
    ) -> None:
        functions = _pack_functions(make_env, make_policy, transform, num_workers)
        # A copy, so that the caller may close its own.
        handle = copy.copy(table) if isinstance(table, TableHandle) else attach(table)
        check_table(handle, transform is not None)
        self._crew = crew = Crew(
            handle,
            Alarm(handle),
            secrets.randbits(128) if seed is None else whole_number("seed", seed, 0, 2**128),
            whole_number("max_restarts", max_restarts, 0),
            calls=0 if lockstep else math.inf,
            weights=(0, None) if weights is None else (1, pack_weights(weights)),
        )
        self._pid = os.getpid()
        self._closed = False
        atexit.register(self._shut_down)
        try:
            for worker, packed in enumerate(functions):
                crew.supervisors.append(Supervisor(crew, worker, packed))
                crew.supervisors[-1].start()
            self._await_calls(0, None)
        except BaseException:
            self._shut_down()
            raise

    def collect(self, steps: int, *, wait: bool = True, timeout: float | None = None) -> None:
        """In lock step: each worker calls `env.step` that many times more, with the newest weights.

        Without `wait`, or after a timeout, they go on meanwhile, and `collect(0)` waits for them.
        """
        crew = self._open_crew()
        if math.isinf(crew.calls):
            raise ValueError("these workers run freely; collect() needs Collector(lockstep=True)")
        deadline = Deadline(timeout)
        crew.calls += whole_number("steps", steps, 0, 2**62)
        for supervisor in crew.supervisors:
            supervisor.wake()
        if wait:
            self._await_calls(crew.calls, deadline.left())

    def _await_calls(self, calls: float, timeout: float | None) -> None:
        crew, deadline, notice = self._crew, Deadline(timeout), Deadline(_STALL_NOTICE)
        while late := [n for n, worker in enumerate(crew.supervisors) if worker.reached < calls]:
            crew.alarm.check()
            if crew.table_ended:
                raise crew.table_ended
            if self._closed:
                raise ValueError("this collector was closed")
            if deadline.passed():
                raise DeadlineExceededError(
                    f"timed out after {timeout:g} s waiting for collector workers {late}"
                    f"{self._why_blocked()}"
                )
            if notice.passed() and (reason := self._why_blocked()):
                logger().warning("collect() is waiting for workers %s%s", late, reason)
                notice = Deadline(None)
            wait_for_ring(crew.news)

    def _why_blocked(self) -> str:
        for pid, _, _, missing in self._crew.handle._attached().core.waiters():
            if pid in self.pids:
                return (
                    f", which the rate limiter holds back: {missing}; collect fewer steps, or "
                    "sample during collect(wait=False)"
                )
        return ""

    def update_weights(self, weights: Any) -> None:
        """Has each policy call `load_state_dict` on a copy of the weights before its next action.

        It waits for no worker, and a slow one skips to the newest. Tensors arrive on the CPU.
        """
        crew = self._open_crew()
        crew.weights = (version := crew.weights[0] + 1, pack_weights(weights))
        for supervisor in crew.supervisors:
            supervisor.tally.counts[Tally.VERSION] = version

    def take_episodes(self) -> list[Episode]:
        """The episodes that have ended since the last call, or the newest 100,000 of them."""
        self._crew.alarm.check_pending()
        episodes = self._crew.episodes
        return [episodes.popleft() for _ in range(len(episodes))]

    @property
    def steps(self) -> int:
        """The steps that all environments have taken, without those that only reset one."""
        self._crew.alarm.check_pending()
        return sum(worker.tally.counts[Tally.STEPS] for worker in self._crew.supervisors)

    @property
    def restarts(self) -> int:
        return sum(worker.restarts for worker in self._crew.supervisors)

    @property
    def pids(self) -> list[int]:
        """Of the workers that run now."""
        return [process.pid for worker in self._crew.supervisors if (process := worker.process)]

    def _open_crew(self) -> Crew:
        if os.getpid() != self._pid:
            raise RuntimeError("a collector belongs to the process that made it")
        self._crew.alarm.check()
        if self._closed:
            raise ValueError("this collector is closed")
        return self._crew

    def close(self) -> None:
        """Ends the workers, and raises a failure that has not been raised yet. The table stays."""
        self._shut_down()
        self._crew.alarm.check_unseen()

    def _shut_down(self) -> None:
        crew = self._crew
        crew.alarm.mute()
        if os.getpid() != self._pid:
            return
        self._closed = True
        crew.stop()
        started = [supervisor for supervisor in crew.supervisors if supervisor.ident]
        grace = Deadline(GRACE)
        for supervisor in started:
            supervisor.join(grace.left())
            if process := supervisor.process:
                process.kill()
        for supervisor in started:
            supervisor.join()
        atexit.unregister(self._shut_down)

    def __enter__(self) -> Collector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _pack_functions(
    make_env: Any, make_policy: Any, transform: Any, num_workers: int | None
) -> list[bytes]:
    """For each worker, the pickle of its functions."""
    given = {"make_env": make_env, "make_policy": make_policy, "transform": transform}
    lists = {name: value for name, value in given.items() if isinstance(value, list | tuple)}
    if num_workers is None:
        num_workers = max(map(len, lists.values()), default=1)
    num_workers = whole_number("num_workers", num_workers, 1, _MOST_WORKERS)
    for name, value in given.items():
        if name in lists and len(value) != num_workers:
            raise ValueError(f"{name} lists {len(value)} functions for {num_workers} workers")
        for function in lists.get(name, [value]):
            if not callable(function) and (function is not None or name == "make_env"):
                raise TypeError(f"{name} must be a function, such as a lambda, not {function!r}")

    def pack(worker: int) -> bytes:
        own = [value[worker] if name in lists else value for name, value in given.items()]
        try:
            packed: bytes = cloudpickle.dumps(own)
        except Exception as error:
            raise TypeError(
                f"a factory refers to something that cannot be sent to a worker ({error}); make it "
                "inside the factory"
            ) from error
        return packed

    return [pack(worker) for worker in range(num_workers)] if lists else [pack(0)] * num_workers
