"""Several processes at once: actors insert single items while a learner samples and updates."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import ours
from benchmarks.results import OURS, Check, Row
from benchmarks.settings import Settings
from benchmarks.timing import Figure
from benchmarks.workloads import BETA, VECTOR, nested

WORKLOAD = VECTOR.resized(100_000)
SECONDS = 1.5
ACTOR_COUNTS = (1, 2, 4, 8, 16, 32, 64)

Call = Callable[[], Any]


@dataclass(frozen=True)
class Side:
    insert: Call
    learn: Call


def _work(call: Call, barrier: Any, window: Any, timed: bool, results: Any, role: str) -> None:
    call()
    barrier.wait()
    barrier.wait()
    begin, end = window
    clock, calls, latencies = time.perf_counter, 0, []
    while clock() < begin:  # until every process has got going
        call()
    while (before := clock()) < end:
        call()
        calls += 1
        if timed:
            latencies.append(clock() - before)
    results.put((role, calls, np.array(latencies, np.float32)))


def run(side: Side, actors: int, learners: int, seconds: float, timed: bool = False) -> Any:
    """For "insert" and "learn": each process's calls a second, and the seconds of each call."""
    context = multiprocessing.get_context("fork")
    roles = ["insert"] * actors + ["learn"] * learners
    barrier, window, results = (
        context.Barrier(len(roles) + 1),
        context.RawArray("d", 2),
        context.Queue(),
    )
    workers = [
        context.Process(
            target=_work, args=(getattr(side, role), barrier, window, timed, results, role)
        )
        for role in roles
    ]
    for worker in workers:
        worker.start()
    barrier.wait(120)
    begin = time.perf_counter() + 0.1 + 0.01 * actors
    window[:] = [begin, begin + seconds]
    barrier.wait(120)
    reports = [results.get(timeout=120) for _ in workers]
    for worker in workers:
        worker.join()
    return {
        role: (
            [calls / seconds for name, calls, _ in reports if name == role],
            np.concatenate([latencies for name, _, latencies in reports if name == role]),
        )
        for role in set(roles)
    }


def _peer_sides(settings: Settings) -> dict[str, Side]:
    sides = {}
    item = WORKLOAD.item()
    if "cpprb" in settings.peers:
        from benchmarks import peer_cpprb

        shared = peer_cpprb.full_buffer(WORKLOAD, prioritized=True, shared=True)
        sides["cpprb"] = Side(
            lambda: shared.add(**item), peer_cpprb.learner_step(shared, WORKLOAD.batch)
        )
    if "TorchRL" in settings.peers:
        from benchmarks import peer_torchrl

        # Its priorities cannot be shared between processes, so it samples uniformly.
        buffer = peer_torchrl.full_buffer(WORKLOAD, shared=True)
        step = peer_torchrl.tensordict(item)

        def alone(call: Call) -> Any:
            if peer_torchrl.torch.get_num_threads() > 1:
                peer_torchrl.torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
            return call()

        sides["TorchRL"] = Side(
            lambda: alone(lambda: buffer.add(step)), lambda: alone(buffer.sample)
        )
    return sides


def rows(settings: Settings) -> Iterator[Row]:
    seconds = 0.2 if settings.quick else SECONDS
    with ours.full_table(WORKLOAD, prioritized=True) as replay:
        item = nested(WORKLOAD.item())
        our_side = Side(
            lambda: replay.insert(item), ours.learner_step(replay, WORKLOAD.batch, BETA)
        )
        sides = {OURS: our_side} | _peer_sides(settings)
        for actors in (1, 8):
            yield from against_peers(sides, actors, seconds, settings.rounds(5))
        for actors in (1, 8):
            yield from latencies(our_side, actors, seconds)
        yield from scaling(our_side, seconds, settings)


def against_peers(
    sides: dict[str, Side], actors: int, seconds: float, rounds: int
) -> Iterator[Row]:
    runs = [
        {name: run(side, actors, 1, seconds) for name, side in sides.items()} for _ in range(rounds)
    ]
    for role, what, each in (("insert", "inserts", 1), ("learn", "samples", WORKLOAD.batch)):
        figures = {
            name: Figure.of([each * sum(result[name][role][0]) for result in runs])
            for name in sides
        }
        row = Row(f"{actors} + 1 processes, {what}", "items/s", figures)
        if "cpprb" in sides:
            row.checks.append(Check("ours / cpprb", row.ratio(OURS, "cpprb"), at_least=20))
        yield row


def latencies(side: Side, actors: int, seconds: float) -> Iterator[Row]:
    result = run(side, actors, 1, seconds, timed=True)
    for role, what in (("insert", "insert"), ("learn", "sample + update")):
        times = result[role][1] * 1e6
        figures = {
            f"p{rank:g}": Figure.of([float(np.percentile(times, rank))]) for rank in (50, 99, 99.9)
        }
        yield Row(f"{actors} + 1 processes, latency of {what}", "µs", figures)


def scaling(side: Side, seconds: float, settings: Settings) -> Iterator[Row]:
    counts = (1, 8, 64) if settings.quick else ACTOR_COUNTS
    runs = [
        {count: run(side, count, 1, seconds) for count in counts} for _ in range(settings.rounds(7))
    ]
    for count in counts:
        inserts = [result[count]["insert"][0] for result in runs]
        samples = [WORKLOAD.batch * result[count]["learn"][0][0] for result in runs]
        totals = [sum(rates) for rates in inserts]
        row = Row(
            f"{count} + 1 processes",
            "items/s",
            {"inserts": Figure.of(totals), "samples": Figure.of(samples)},
        )
        slowest = Figure.of([min(rates) * count / sum(rates) for rates in inserts])
        row.checks.append(Check("slowest actor / mean", slowest.median))
        if count == 64:
            ratios = [sum(result[64]["insert"][0]) / sum(result[8]["insert"][0]) for result in runs]
            row.checks.append(Check("64 actors / 8", Figure.of(ratios).median, at_least=0.7))
        yield row
