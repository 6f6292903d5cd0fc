"""The costs of starting, of waiting and of waking up."""

from __future__ import annotations

import compileall
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

import shmreplay
from benchmarks.harness.processes import FORK
from benchmarks.harness.results import OURS, Row, measured
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure
from benchmarks.workloads.items import VECTOR
from shmreplay import Server, Spec, Table, TableFinishedError

NEW_PROCESS = """
import sys, time, numpy
began = time.perf_counter()
import shmreplay
imported = time.perf_counter()
shmreplay.attach(sys.argv[1])
print(imported - began, time.perf_counter() - imported)
"""


WAKE_UP = "wake a process and be woken"
IDLE = ("a blocked client", "an idle coordinator")
START_LIMITS_MS = {
    "`import shmreplay`, beyond NumPy": 50,
    "`attach`": 10,
    "start a server with three tables of a million items": 500,
}


def rows(settings: Settings) -> Iterator[Row]:
    if settings.wants(WAKE_UP):
        yield wake_up(settings)
    if settings.wants(*IDLE):
        yield from idling(settings)
    if settings.wants(*START_LIMITS_MS):
        yield from starting(settings)


def _median_round_trip(send: Callable[[], Any], receive: Callable[[], Any]) -> Callable[[], float]:
    def turn() -> float:
        trips = []
        for _ in range(100):
            time.sleep(0.0005)  # so that the other process is asleep
            began = time.perf_counter()
            send()
            receive()
            trips.append(time.perf_counter() - began)
        return Figure.of(trips).median

    return turn


def wake_up(settings: Settings) -> Row:
    """Times a round trip, in which each of two processes wakes the other once."""
    queues = [Table.queue(name, 4, signature=Spec((), "int64")) for name in ("ping", "pong")]
    ping_semaphore, pong_semaphore = FORK.Semaphore(0), FORK.Semaphore(0)

    def echo_semaphore() -> None:
        while ping_semaphore.acquire():
            pong_semaphore.release()

    def echo_table() -> None:
        while ping.sample(1):
            pong.insert(0)

    with Server(queues) as server:
        ping, pong = server.attach("ping"), server.attach("pong")
        echoes = [FORK.Process(target=echo) for echo in (echo_semaphore, echo_table)]
        for echo in echoes:
            echo.start()
        turns = {
            OURS: _median_round_trip(lambda: ping.insert(0), lambda: pong.sample(1)),
            "Bare semaphores": _median_round_trip(ping_semaphore.release, pong_semaphore.acquire),
        }
        try:
            return settings.times("waking", WAKE_UP, turns, rounds=7).with_ratio(*turns, at_most=2)
        finally:
            for echo in echoes:
                echo.kill()
                echo.join()


def _cpu_seconds(pid: int) -> float:
    """Reads the scheduler's own clock, since psutil's counts whole ticks of 10 ms."""
    tasks = [thread.id for thread in psutil.Process(pid).threads()]
    total = 0
    for task in tasks:
        with open(f"/proc/{pid}/task/{task}/schedstat") as statistics:
            total += int(statistics.read().split()[0])
    return total / 1e9


def idling(settings: Settings) -> Iterator[Row]:
    seconds = 0.3 if settings.quick else 3.0

    def wait_for_items() -> None:
        try:
            replay.sample(1)
        except TableFinishedError:
            return

    with Server([VECTOR.table()]) as server:
        replay = server.attach("replay")
        sampler = FORK.Process(target=wait_for_items)
        sampler.start()
        time.sleep(0.5)
        pids = dict(zip(IDLE, (sampler.pid, server.pid), strict=True))
        before = {side: _cpu_seconds(pid) for side, pid in pids.items()}
        time.sleep(seconds)
        shares = {
            side: 100 * (_cpu_seconds(pid) - before[side]) / seconds for side, pid in pids.items()
        }
        replay.finish()
        sampler.join()
    for name, share in shares.items():
        yield measured("starting and idling", name, "% of a core", Figure.of([share]), at_most=1)


def starting(settings: Settings) -> Iterator[Row]:
    signatures = (None, Spec((None, None), "float32"), VECTOR.table().info.signature)
    tables = [VECTOR.table(f"t{n}", True, signature=kind) for n, kind in enumerate(signatures)]
    # An installed package has its bytecode; a checkout may not.
    compileall.compile_dir(shmreplay.__path__[0], quiet=2)
    runs = []
    for _ in range(settings.rounds(9)):
        began = time.perf_counter()
        with Server(tables):
            start = time.perf_counter() - began
            output = subprocess.check_output([sys.executable, "-c", NEW_PROCESS, "t2"])
        runs.append([1e3 * seconds for seconds in (*map(float, output.split()), start)])
    for column, (name, limit) in enumerate(START_LIMITS_MS.items()):
        figure = Figure.of([run[column] for run in runs])
        yield measured("starting and idling", name, "ms", figure, limit)
