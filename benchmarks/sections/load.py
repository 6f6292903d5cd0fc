"""Several processes at once: actors insert single items while a learner samples and updates."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.harness.processes import FORK, run_together
from benchmarks.harness.results import OURS, Check, Row, factor
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure
from benchmarks.workloads import ours
from benchmarks.workloads.items import VECTOR, Call

WORKLOAD = VECTOR.resized(100_000)
SECONDS = 1.0
ROUNDS = 3
ACTOR_COUNTS = (1, 8, 16, 32, 64)


@dataclass(frozen=True)
class Side:
    insert: Call
    learn: Call


@dataclass(frozen=True)
class Outcome:
    """What one process did."""

    calls_a_second: float
    latencies: Any


def run(
    side: Side, actors: int, seconds: float, timed: bool = False
) -> tuple[list[Outcome], Outcome]:
    """Returns the actors' outcomes and the learner's. Latencies are kept only if `timed`."""
    begin = FORK.RawValue("d")

    def set_begin() -> None:
        begin.value = time.perf_counter() + 0.1 + 0.01 * actors

    barrier = FORK.Barrier(actors + 1, action=set_begin)

    def process(call: Call) -> Outcome:
        call()
        barrier.wait()
        clock, calls, latencies = time.perf_counter, 0, []
        start, end = begin.value, begin.value + seconds
        while clock() < start:  # until every process has got going
            call()
        before = clock()
        while before < end:
            call()
            calls += 1
            if timed:
                latencies.append(clock() - before)
            before = clock()
        return Outcome(calls / seconds, np.array(latencies, np.float32))

    calls = [side.insert] * actors + [side.learn]
    *inserting, learning = run_together([functools.partial(process, call) for call in calls])
    return inserting, learning


def _item_rates(inserting: list[Outcome], learning: Outcome) -> dict[str, float]:
    return {
        "Inserted": sum(actor.calls_a_second for actor in inserting),
        "Sampled": WORKLOAD.batch * learning.calls_a_second,
    }


def _actors(count: int) -> str:
    return "1 actor" if count == 1 else f"{count} actors"


def _peer_sides(settings: Settings) -> dict[str, Side]:
    sides = {}
    item = WORKLOAD.item()
    if "cpprb" in settings.peers:
        from benchmarks.peers import cpprb_buffers

        shared = cpprb_buffers.full_buffer(WORKLOAD, prioritized=True, shared=True)
        sides["cpprb"] = Side(
            lambda: shared.add(**item), cpprb_buffers.learner_step(shared, WORKLOAD.batch)
        )
    if "TorchRL" in settings.peers:
        from benchmarks.peers import torchrl_buffers

        # Its priorities cannot be shared between processes, so it samples uniformly.
        buffer = torchrl_buffers.full_buffer(WORKLOAD, shared=True)
        step = torchrl_buffers.tensordict(item)
        torchrl_buffers.torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        sides["TorchRL"] = Side(lambda: buffer.add(step), buffer.sample)
    return sides


def rows(settings: Settings) -> Iterator[Row]:
    seconds = 0.2 if settings.quick else SECONDS
    with ours.full_table(WORKLOAD, prioritized=True) as replay:
        our_side = Side(ours.insert(replay, WORKLOAD), ours.learn(replay, WORKLOAD))
        yield from latencies(settings, our_side, seconds)
        yield from crowding(settings, our_side, seconds)
        yield from against_peers(settings, our_side, seconds)


def against_peers(settings: Settings, our_side: Side, seconds: float) -> Iterator[Row]:
    sides: dict[str, Side] = {}
    for actors in (1, 8):
        names = {what: f"{_actors(actors)}, {what.lower()}" for what in ("Inserted", "Sampled")}
        if not settings.wants(*names.values()):
            continue
        sides = sides or {OURS: our_side} | _peer_sides(settings)
        runs = [
            {label: _item_rates(*run(side, actors, seconds)) for label, side in sides.items()}
            for _ in range(settings.rounds(ROUNDS))
        ]
        for what, name in names.items():
            figures = {side: Figure.of([rates[side][what] for rates in runs]) for side in sides}
            row = Row("load", name, "items a second", figures)
            peers = [side for side in sides if side != OURS]
            if peers:
                fastest = max(peers, key=row.ratio)
                row.notes["Fastest peer"] = fastest
                row.notes["Speed-up"] = factor(row.ratio(OURS, fastest))
            if actors == 8 and "cpprb" in sides:
                row.checks.append(Check("ours / cpprb", row.ratio(OURS, "cpprb"), at_least=20))
            yield row


def latencies(settings: Settings, side: Side, seconds: float) -> Iterator[Row]:
    for actors in (1, 8):
        names = [
            f"{_actors(actors)}, latency of {call}" for call in ("insert", "sample and update")
        ]
        if not settings.wants(*names):
            continue
        inserting, learning = run(side, actors, seconds, timed=True)
        for name, outcomes in zip(names, (inserting, [learning]), strict=True):
            times = 1e6 * np.concatenate([outcome.latencies for outcome in outcomes])
            figures = {
                f"p{rank:g}": Figure.of([float(np.percentile(times, rank))])
                for rank in (50, 99, 99.9)
            }
            yield Row("latency", name, "µs", figures)


def crowding(settings: Settings, side: Side, seconds: float) -> Iterator[Row]:
    """Measures the rates as the actors come to outnumber the cores."""
    names = {count: f"{_actors(count)} and a learner" for count in ACTOR_COUNTS}
    runs: dict[int, list[Any]] = {count: [] for count in names if settings.wants(names[count])}
    for _ in range(settings.rounds(ROUNDS)):
        for count, found in runs.items():
            found.append(run(side, count, seconds))
    rows_by_count = {}
    for count, found in runs.items():
        rates = [_item_rates(*outcomes) for outcomes in found]
        figures = {what: Figure.of([rate[what] for rate in rates]) for what in rates[0]}
        slowest = Figure.of([_slowest_over_mean(inserting) for inserting, _ in found])
        notes = {"Slowest actor over the mean": factor(slowest.median)}
        rows_by_count[count] = Row("crowding", names[count], "items a second", figures, notes)
    if {8, 64} <= rows_by_count.keys():
        few, many = (rows_by_count[count].figures["Inserted"].median for count in (8, 64))
        rows_by_count[64].checks.append(Check("64 actors / 8", many / few, at_least=0.7))
    yield from rows_by_count.values()


def _slowest_over_mean(actors: list[Outcome]) -> float:
    rates = [actor.calls_a_second for actor in actors]
    return min(rates) * len(rates) / sum(rates)
