"""The life of a worker process."""

from __future__ import annotations

import contextlib
import pickle
import random
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium
import numpy as np

from shmreplay.errors import ServerStoppedError, TableFinishedError
from shmreplay.integrations.gymnasium.messages import (
    Episode,
    Failure,
    Job,
    Report,
    TableEnded,
    Tally,
)
from shmreplay.integrations.gymnasium.process import private_ends
from shmreplay.integrations.gymnasium.recorders import Recorder, make_recorder
from shmreplay.integrations.gymnasium.rollout import Rollout, autoreset_mode

_REPORT_INTERVAL = 0.1


class _Terminated(BaseException):
    pass


class Worker:
    def __init__(self, connection: Connection[Any, Any], tally: Tally) -> None:
        self._connection, self._counts = connection, tally.counts
        self._job: Job = connection.recv()
        self._episodes: list[Episode] = []
        self._terminated = self._waiting = False

    def run(self) -> None:
        with self._last_words():
            make_env, make_policy, transform = pickle.loads(self._job.functions)
            _seed_libraries(self._job.seed)
            env = make_env()
            if not isinstance(env, gymnasium.Env | gymnasium.vector.VectorEnv):
                raise TypeError(f"make_env must return a Gymnasium environment, not {env!r}")
            # Set only now, so that the processes of an AsyncVectorEnv do not inherit it.
            signal.signal(signal.SIGTERM, self._on_terminate)
            with contextlib.closing(env), self._last_words():
                autoreset = autoreset_mode(env)
                policy = make_policy() if make_policy else lambda _: env.action_space.sample()
                if not callable(policy):
                    raise TypeError(f"make_policy must return something callable, not {policy!r}")
                _seed_libraries(self._job.seed + 1)  # the factories may have imported torch
                with make_recorder(self._job.handle, env, autoreset, transform) as recorder:
                    rollout = Rollout(env, autoreset, policy, self._job.seed, self._job.worker)
                    self._follow_orders(rollout, recorder, policy)

    def _follow_orders(self, rollout: Rollout, recorder: Recorder, policy: Any) -> None:
        counts = self._counts
        target, version, next_report = 0.0, 0, 0.0
        recorder.start(rollout.observation, None)
        while True:
            if counts[Tally.CALLS] >= target or counts[Tally.VERSION] > version:
                self._report(wants_orders=True)
                with self._interruptible():
                    target, version, weights = self._connection.recv()
                if weights is not None:
                    _load_weights(policy, pickle.loads(weights))
            step = rollout.step()
            with self._interruptible():
                recorder.record(step)
            counts[Tally.CALLS] += 1
            counts[Tally.STEPS] += step.size
            self._episodes += step.episodes
            if step.needs_reset:
                recorder.start(*rollout.reset_ended())
            if self._episodes and time.monotonic() > next_report:
                self._report(wants_orders=False)
                next_report = time.monotonic() + _REPORT_INTERVAL

    def _report(self, wants_orders: bool) -> None:
        self._connection.send(Report(self._episodes, wants_orders))
        self._episodes = []

    def _on_terminate(self, *_: object) -> None:
        self._terminated = True
        if self._waiting:
            self._waiting = False
            raise _Terminated

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """SIGTERM ends a wait, but no step: an environment cut short may be unable to close."""
        self._waiting = True
        try:
            if self._terminated:
                raise _Terminated
            yield
        finally:
            self._waiting = False

    @contextlib.contextmanager
    def _last_words(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(OSError):  # the collector hears only the first
                self._report(wants_orders=False)
                if isinstance(error, TableFinishedError | ServerStoppedError) and self._has_ended():
                    self._connection.send(TableEnded(error))
                elif not isinstance(error, _Terminated):
                    self._connection.send(Failure(traceback.format_exc(), _pickled(error)))

    def _has_ended(self) -> bool:
        """The error may instead be about another table, which the policy uses."""
        try:
            return self._job.handle.info.finished
        except ServerStoppedError:
            return True


def _seed_libraries(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _load_weights(policy: Any, weights: Any) -> None:
    if not hasattr(policy, "load_state_dict"):
        raise TypeError(f"to take weights, the policy {policy!r} needs a load_state_dict method")
    policy.load_state_dict(weights)


def _pickled(error: BaseException) -> bytes:
    try:
        return bytes(cloudpickle.dumps(error))
    except Exception:
        return b""


def main() -> None:
    """Runs a worker, whose arguments are the descriptors that `WorkerProcess` passed."""
    socket, tally, _ = map(int, sys.argv[1:])
    del sys.argv[1:]
    connection = Connection(socket)
    private_ends.add(connection)
    with contextlib.suppress(EOFError):  # the collector died before it sent the job
        Worker(connection, Tally(tally)).run()
