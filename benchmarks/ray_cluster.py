"""A sharded table beside the usual set-up, a Ray actor that wraps cpprb.

Both run in one Ray cluster of two nodes on this machine, and this process is on the first node.
We have a shard on each node, with half of the items each. cpprb's actor has them all, and is on
this process's own node, which is its best place.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import shmreplay
from benchmarks.results import OURS, Row, number
from benchmarks.settings import Settings
from benchmarks.timing import Figure, Turn, interleave
from benchmarks.workloads import ALPHA, BETA, VECTOR, Workload, priorities
from examples.ray_cluster import local_cluster, on_node, ray
from shmreplay.coordinator import finding
from shmreplay.integrations.ray import ClusterHandle, ShardedServer

PEER = "cpprb actor"
AHEAD = 16
"""How many batches each side may draw ahead."""
GROUP = 100
"""How many items an actor gathers before it sends them, where a row says that it does."""
MANY = 4096
"""The items of the large call that tells the cost of an item from that of a call."""


@ray.remote(num_cpus=0, enable_task_events=False)
class Buffer:
    def __init__(self, fields: dict[str, Any], capacity: int) -> None:
        import cpprb

        self._buffer = cpprb.PrioritizedReplayBuffer(capacity, fields, alpha=ALPHA)

    def add(self, items: dict[str, Any]) -> None:
        self._buffer.add(**items)

    def sample(self, count: int) -> Any:
        return self._buffer.sample(count, BETA)

    def update_priorities(self, indexes: Any, new_priorities: Any) -> None:
        self._buffer.update_priorities(indexes, new_priorities)


def full_peer(workload: Workload, node: str) -> Any:
    fields = {
        name: {"shape": shape or 1, "dtype": np.dtype(dtype)}
        for name, (shape, dtype) in workload.fields.items()
    }
    actor = Buffer.options(scheduling_strategy=on_node(node)).remote(fields, workload.capacity)
    for chunk in workload.chunks():
        ray.get(actor.add.remote(chunk | {"priorities": priorities(len(chunk["obs"]))}))
    return actor


def fill(replay: ClusterHandle, shard: Workload) -> None:
    for info in replay.info.shards:  # Both are on this machine.
        with shmreplay.attach(f"{info.server}/{replay.info.name}") as handle:
            for chunk in shard.chunks():
                handle.extend(chunk, priorities(len(chunk["obs"])))


def turn(work: Callable[[int], object], count: int) -> Turn:
    """`work(count)` returns when all of it has taken effect."""

    def timed() -> float:
        began = time.perf_counter()
        work(count)
        return (time.perf_counter() - began) / count

    return timed


def each(call: Callable[[], object]) -> Callable[[int], None]:
    def work(count: int) -> None:
        for _ in range(count):
            call()

    return work


def insert_rows(replay: ClusterHandle, peer: Any, settings: Settings) -> Iterator[Row]:
    local, item, group = replay.local(), VECTOR.item(), VECTOR.items(GROUP)

    def sent(items: Any) -> Callable[[int], object]:
        return lambda count: ray.get([peer.add.remote(items) for _ in range(count)][-1])

    turns = {
        OURS: turn(each(lambda: local.insert(item)), 20_000),
        f"{PEER}: waiting": turn(each(lambda: ray.get(peer.add.remote(item))), 100),
        f"{PEER}: not waiting": turn(sent(item), 300),
    }
    yield settings.times("insert one", turns).faster_than(PEER, 20)
    turns = {OURS: turn(each(lambda: local.extend(group)), 2000), PEER: turn(sent(group), 200)}
    yield settings.times(f"insert {GROUP} at once", turns).faster_than(PEER)


def sample_rows(replay: ClusterHandle, peer: Any, settings: Settings) -> Iterator[Row]:
    size = VECTOR.batch
    new_priorities = priorities(size, 1).astype(np.float32)

    def learn(batch: Any) -> None:
        batch.info.importance_weights(BETA)  # which cpprb's sample works out
        replay.update_priorities(batch.info.key, new_priorities, wait=False)

    def ours_in_step(count: int) -> None:
        for _ in range(count):
            learn(replay.sample(size))
        len(replay)  # a call to each shard, which follows the updates

    def ours_ahead(count: int) -> None:
        batches = replay.batches(size, prefetch=AHEAD)
        for _ in range(count):
            learn(next(batches))
        batches.close()
        len(replay)

    def peer_ahead(ahead: int, at_once: int = 1) -> Callable[[int], None]:
        """With `at_once`, one call samples that many batches, and one updates them."""
        updates = np.tile(new_priorities, at_once)

        def work(count: int) -> None:
            calls = count // at_once
            coming = collections.deque(peer.sample.remote(size * at_once) for _ in range(ahead))
            for call in range(calls):
                batch = ray.get(coming.popleft())
                updated = peer.update_priorities.remote(batch["indexes"], updates)
                if call + ahead < calls:
                    coming.append(peer.sample.remote(size * at_once))
            ray.get(updated)

        return work

    name = f"prioritized sample and update of {size}"
    turns = {
        OURS: turn(ours_ahead, 800),
        f"{PEER}: ahead": turn(peer_ahead(AHEAD), 160),
        f"{PEER}: in step": turn(peer_ahead(1), 160),
    }
    yield settings.times(f"{name}, up to {AHEAD} ahead", turns).faster_than(PEER, 3)
    turns = {OURS: turn(ours_in_step, 160), PEER: turn(peer_ahead(1), 160)}
    yield settings.times(f"{name}, none ahead", turns).faster_than(PEER)
    turns = {OURS: turn(ours_ahead, 800), PEER: turn(peer_ahead(2, AHEAD // 2), 160)}
    name = f"{name}, the peer rewritten to move {AHEAD // 2} batches a call"
    yield settings.times(name, turns).faster_than(PEER)


def costs(there: str, settings: Settings) -> Row:
    """Of one shard on the other node. CPU time is that of all the threads of a process."""
    workload = VECTOR.resized(10_000)
    with ShardedServer(
        [workload.table(prioritized=True)], name="costs", nodes=[there], patience=60
    ) as server:
        replay, item = server.attach("replay"), VECTOR.item()
        fill(replay, workload)
        learner = psutil.Process()
        shard = psutil.Process(finding.live_server(replay.info.shards[0].server).owner_pid)

        def step(size: int) -> Callable[[], object]:
            ones = np.ones(size)
            return lambda: replay.update_priorities(replay.sample(size).info.key, ones, wait=False)

        def cpu(process: psutil.Process, call: Callable[[], object], count: int = 100) -> Turn:
            def timed() -> float:
                before = sum(process.cpu_times()[:2])
                each(call)(count)
                return float(sum(process.cpu_times()[:2]) - before) / count

            return timed

        turns = {
            "a call for 1 item, round trip": turn(each(step(1)), 200),
            "a call for 1 item, learner's CPU": cpu(learner, step(1)),
            "a call for 1 item, shard's CPU": cpu(shard, step(1)),
            f"a call for {MANY} items, learner's CPU": cpu(learner, step(MANY)),
            f"a call for {MANY} items, shard's CPU": cpu(shard, step(MANY)),
            "an insert from a node with no shard": turn(each(lambda: replay.insert(item)), 200),
        }
        return Row.of_times("costs", interleave(turns, settings.rounds(), 1))


def estimates(measured: Row) -> Iterator[Row]:
    """The CPU time of one learner's batch, were costs to stay as they are with one shard."""

    def cost(whose: str, calls: float, items: float) -> Figure:
        call = measured.figures[f"a call for 1 item, {whose}'s CPU"].median
        large = measured.figures[f"a call for {MANY} items, {whose}'s CPU"].median
        return Figure.of([calls * call + items * (large - call) / MANY])

    for nodes, ahead in itertools.product((8, 64), (0, AHEAD, 128)):
        calls = 1 / max(1, ahead // 2)
        figures = {
            "learner's CPU": cost("learner", (nodes - 1) * calls, VECTOR.batch),
            "each shard's CPU": cost("shard", calls, VECTOR.batch / nodes),
        }
        yield Row(f"ESTIMATE for a batch on {nodes} nodes, prefetch={ahead}", "µs", figures)


def run(settings: Settings) -> Iterator[Row]:
    whole = settings.scaled(VECTOR)
    shard = whole.resized(whole.capacity // 2)
    with local_cluster():
        here = ray.get_runtime_context().get_node_id()
        (there,) = (node["NodeID"] for node in ray.nodes() if node["NodeID"] != here)
        with ShardedServer([shard.table(prioritized=True)], patience=60) as server:
            replay, peer = server.attach("replay"), full_peer(whole, here)
            fill(replay, shard)
            yield from sample_rows(replay, peer, settings)
            yield from insert_rows(replay, peer, settings)
            ray.kill(peer)
        yield (measured := costs(there, settings))
        yield from estimates(measured)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there")
    parser.add_argument("--quick", action="store_true", help="small tables and one round")
    arguments = parser.parse_args()
    print(__doc__)
    rows = []
    for row in run(Settings(("cpprb",), arguments.quick)):
        print(row.name)
        for side, figure in row.figures.items():
            spread = f"{number(figure.low)} to {number(figure.high)}"
            print(f"  {side}: {number(figure.median)} {row.unit} ({spread})")
        print("".join(f"  {check}\n" for check in row.checks), end="", flush=True)
        rows.append(dataclasses.asdict(row))
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
