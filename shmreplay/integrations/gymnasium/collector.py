"""The learner's side of a group of workers."""

from __future__ import annotations

import atexit
import math
import os
import secrets
from collections.abc import Callable, Collection, Sequence
from typing import Any

import cloudpickle

from shmreplay import DeadlineExceededError, TableHandle, attach
from shmreplay.common.arguments import Deadline, flag, whole_number
from shmreplay.common.log import logger
from shmreplay.common.sealed import Sealed
from shmreplay.handle.autoreset import mode_name
from shmreplay.integrations.gymnasium.failures import FailureRelay
from shmreplay.integrations.gymnasium.fields import check_table, included_names
from shmreplay.integrations.gymnasium.messages import Counters, Episode, pack_weights
from shmreplay.integrations.gymnasium.supervisor import GRACE, POLL, CollectorState, Supervisor
from shmreplay.integrations.gymnasium.versions import TableVersions

Factory = Callable[[], Any]

_MOST_WORKERS = 1024
_STALL_NOTICE = 10.0


class Collector(Sealed):
    """Starts worker processes, each of which steps an environment and writes into a table.

    It returns once every worker has made its environment and its policy. A worker that is killed
    is replaced. One that raises stops them all, and `WorkerError` is raised in the main thread, as
    Ctrl-C would be.

    Args:
        table: A handle, or the name of a table.
        make_env: Returns a single or a vector environment. It takes no arguments, and may be a
            list with one function for each worker.
        make_policy: Returns a function from an observation to an action or a `Decision`. It may
            be a list too. With None, actions are random.
        num_workers: By default 1, or the length of the lists.
        weights: What each policy's `load_state_dict` gets before its first action.
        lockstep: Whether the workers move only during `collect`. Otherwise they run freely.
        transform: Makes what is stored from the dict of a step's fields.
        seed: Makes the seeds of the environments and of the random generators repeatable.
        max_restarts: How many times in a row a worker that dies is replaced.
        include: More fields to add to each step or, in a table of `Transitions`, to its extras.
            "info" is what `env.step` returned. "weights_version" is that of the policy that chose
            the action.
        autoreset: How an environment that declares no mode resets itself: "next_step",
            "same_step" or "disabled". A vector environment must have one or the other.

    Raises:
        SignatureError: The table's signature needs a `transform`, or does not match `include`.
        TypeError: A factory is no function, or cannot be pickled.
        WorkerError: A factory raised, or a vector environment's autoreset mode is not known.

    Example:
        >>> import gymnasium
        >>> from shmreplay.integrations.gymnasium import Collector
        >>> class Pusher:
        ...     def load_state_dict(self, weights):
        ...         self.side = weights["side"]
        ...     def __call__(self, observation):
        ...         return self.side
        >>> queue = server.attach("queue")
        >>> collector = Collector(
        ...     queue, lambda: gymnasium.make("CartPole-v1"), Pusher, lockstep=True, seed=0
        ... )
        >>> collector.update_weights({"side": 1})
        >>> collector.collect(13)  # pushed one way, the pole falls after 8 to 11 steps
        >>> len(queue), len(collector.take_episodes())
        (13, 1)
        >>> collector.close()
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
        include: Collection[str] | str = (),
        autoreset: Any = None,
    ) -> None:
        functions = _pack_functions(make_env, make_policy, transform, num_workers)
        # A copy, so that the caller may close its own.
        handle = table.view() if isinstance(table, TableHandle) else attach(table)
        include = included_names(include)
        check_table(handle, transform is not None, include)
        entropy = secrets.randbits(128) if seed is None else whole_number("seed", seed, 0, 2**128)
        self._versions = TableVersions(handle, transform is not None, include)
        self._state = state = CollectorState(
            handle=handle,
            failures=FailureRelay(handle),
            entropy=entropy,
            max_restarts=whole_number("max_restarts", max_restarts, 0),
            include=include,
            autoreset=None if autoreset is None else mode_name(autoreset, None),
            calls=0 if flag("lockstep", lockstep) else math.inf,
            weights=(self._versions.highest(), None if weights is None else pack_weights(weights)),
        )
        self._pid = os.getpid()
        self._closed = False
        atexit.register(self._shut_down)
        try:
            for worker, packed in enumerate(functions):
                state.supervisors.append(Supervisor(state, worker, packed))
                state.supervisors[-1].start()
            self._await_calls(0, None)
        except BaseException:
            self._shut_down()
            raise

    def collect(self, steps: int, *, wait: bool = True, timeout: float | None = None) -> None:
        """Has each worker take more steps with the newest weights. It needs `lockstep=True`.

        Args:
            steps: How many times each worker calls `env.step`.
            wait: Whether to wait for them. If not, or after a timeout, the workers go on
                meanwhile, and `collect(0)` waits for them.
            timeout: In seconds. None waits for as long as it takes.

        Raises:
            DeadlineExceededError: The time ran out. It says if the rate limiter is the cause.
            TableFinishedError: The table was finished.
            ValueError: The workers run freely, or the collector is closed.
            WorkerError: A worker has failed.
        """
        state = self._open_state()
        if math.isinf(state.calls):
            raise ValueError("these workers run freely; collect() needs Collector(lockstep=True)")
        deadline, wait = Deadline(timeout), flag("wait", wait)
        state.calls += whole_number("steps", steps, 0, 2**62)
        for supervisor in state.supervisors:
            supervisor.wakeup.notify()
        if wait:
            self._await_calls(state.calls, deadline.left())

    def _await_calls(self, calls: float, timeout: float | None) -> None:
        state, deadline, notice = self._state, Deadline(timeout), Deadline(_STALL_NOTICE)
        while True:
            late = [n for n, worker in enumerate(state.supervisors) if worker.reached < calls]
            if not late:
                return
            state.failures.check()
            if state.table_ended:
                raise state.table_ended
            if self._closed:
                raise ValueError("this collector was closed")
            if deadline.passed():
                raise DeadlineExceededError(
                    f"timed out after {timeout:g} s waiting for collector workers {late}"
                    f"{self._why_blocked()}"
                )
            reason = self._why_blocked() if notice.passed() else ""
            if reason:
                logger().warning("collect() is waiting for workers %s%s", late, reason)
                notice = Deadline(None)
            state.progress.wait(POLL)

    def _why_blocked(self) -> str:
        for pid, missing in self._state.handle._source().waiting_writers():
            if pid in self.pids:
                return (
                    f", which the rate limiter holds back: {missing}; collect fewer steps, or "
                    "sample during collect(wait=False)"
                )
        return ""

    def update_weights(self, weights: Any) -> None:
        """Has each policy call `load_state_dict` on a copy of the weights before its next action.

        It waits for no worker, and a slow one skips to the newest.

        Args:
            weights: Anything that can be pickled. Tensors arrive on the CPU.

        Raises:
            WorkerError: A worker has failed.
        """
        state = self._open_state()
        version = max(state.weights[0] + 1, self._versions.floor())
        state.weights = (version, pack_weights(weights))
        for supervisor in state.supervisors:
            supervisor.counters.values[Counters.VERSION] = version

    def take_episodes(self) -> list[Episode]:
        """Returns the episodes that have ended since the last call, or the newest 100,000."""
        self._state.failures.check_pending()
        episodes = self._state.episodes
        return [episodes.popleft() for _ in range(len(episodes))]

    @property
    def weights_version(self) -> int:
        """The version of the newest weights. Each `update_weights` adds 1.

        If the table stores "weights_version", it begins at the table's highest version, and new
        weights are never below the table's floor. Otherwise it begins at 0.
        """
        return self._state.weights[0]

    @property
    def steps(self) -> int:
        """The steps that all environments have taken, without those that only reset one."""
        self._state.failures.check_pending()
        return sum(worker.counters.values[Counters.STEPS] for worker in self._state.supervisors)

    @property
    def restarts(self) -> int:
        """How many times a worker has been replaced."""
        return sum(worker.restarts for worker in self._state.supervisors)

    @property
    def pids(self) -> list[int]:
        """The process ids of the workers that run now."""
        processes = [supervisor.process for supervisor in self._state.supervisors]
        return [process.pid for process in processes if process]

    def _open_state(self) -> CollectorState:
        if os.getpid() != self._pid:
            raise RuntimeError("a collector belongs to the process that made it")
        self._state.failures.check()
        if self._closed:
            raise ValueError("this collector is closed")
        return self._state

    def close(self) -> None:
        """Ends the workers. The table stays as it is.

        Raises:
            WorkerError: A worker has failed, and no call has said so yet.
        """
        self._shut_down()
        self._state.failures.check_unseen()

    def _shut_down(self) -> None:
        state = self._state
        state.failures.mute()
        if os.getpid() != self._pid:
            return
        self._closed = True
        state.stop()
        started = [supervisor for supervisor in state.supervisors if supervisor.ident]
        grace = Deadline(GRACE)
        for supervisor in started:
            supervisor.join(grace.left())
            process = supervisor.process
            if process:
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
    """Checks the factories, and returns for each worker the pickle of its own."""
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
