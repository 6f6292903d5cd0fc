"""A sharded table beside the usual set-up, a Ray actor that wraps cpprb.

Both run in one Ray cluster of two nodes on this machine, and this process is on the first node.
We have a shard on each node, with half of the items each. cpprb's actor has them all, and is on
this process's own node, which is its best place.
"""

from __future__ import annotations

import collections
import functools
import itertools
import runpy
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import shmreplay
from benchmarks.harness.results import OURS, Row, factor, number
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Figure, Turn, interleave
from benchmarks.sections import pixels
from benchmarks.workloads.atari_recordings import steps_of
from benchmarks.workloads.items import ALPHA, BETA, VECTOR, Workload, priorities
from shmreplay import Jpeg, Spec, Table
from shmreplay.coordinator import finding
from shmreplay.integrations.ray import ClusterHandle, ShardedServer

# By its path, since one of the peers installs a package that is named `examples` too.
_EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray_cluster.py"))
local_cluster, on_node, ray = (_EXAMPLE[name] for name in ("local_cluster", "on_node", "ray"))

PEER = "cpprb actor"
AHEAD = 16
"""How many batches each side may draw ahead."""
GROUP = 100
"""How many items an actor gathers before it sends them, where a row says that it does."""
MANY = 4096
"""The items of the large call that tells the cost of an item from that of a call."""

SAMPLE_AHEAD = f"prioritized sample and update, up to {AHEAD} batches ahead"
SAMPLE_IN_STEP = "prioritized sample and update, none ahead"
INSERT_ONE = "insert one, from a node with no shard"
INSERT_GROUP = f"insert {GROUP} at once, from a node with no shard"
INSERT_WAITING = "insert one and wait for it, from a node with no shard"
COSTS = "the costs of a call, and the estimates"
SAMPLE_ATARI = "sample 32 Seaquest transitions of 4-stacks, `compress=True`"
INSERT_ATARI = "insert 64 Seaquest frames, `compress=True`"
SAMPLE_CAMERA = "sample 32 camera frames, `Jpeg(90)`"
INSERT_CAMERA = "insert 64 camera frames, `Jpeg(90)`"
PIXEL_ROWS = (SAMPLE_ATARI, INSERT_ATARI, SAMPLE_CAMERA, INSERT_CAMERA)
RAW, COMPRESSED = "Raw", "Compressed"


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
    """Makes a turn of `work(count)`, which returns when all of it has taken effect."""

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


def compare(settings: Settings, name: str, turns: dict[str, Turn]) -> Iterator[Row]:
    if settings.wants(name):
        row = settings.times("ray", name, turns, rounds=5)
        row.notes["Speed-up"] = factor(row.ratio(PEER))
        yield row.expect_lead(PEER, 1) if name in (INSERT_ONE, INSERT_GROUP) else row


def insert_rows(remote: ClusterHandle, peer: Any, settings: Settings) -> Iterator[Row]:
    """Times a remote call on both sides: `remote` has no shard on this node."""
    item, group = VECTOR.item(), VECTOR.items(GROUP)

    def ours(write: Callable[..., object], items: Any) -> Turn:
        def work(count: int) -> None:
            for _ in range(count):
                write(items, wait=False)
            remote.flush()

        return turn(work, 200)

    def sent(items: Any) -> Turn:
        """The peer's fastest way: it sends every call before it waits for the last."""
        return turn(lambda count: ray.get([peer.add.remote(items) for _ in range(count)][-1]), 200)

    yield from compare(settings, INSERT_ONE, {OURS: ours(remote.insert, item), PEER: sent(item)})
    turns = {OURS: ours(remote.extend, group), PEER: sent(group)}
    yield from compare(settings, INSERT_GROUP, turns)
    turns = {
        OURS: turn(each(lambda: remote.insert(item)), 100),
        PEER: turn(each(lambda: ray.get(peer.add.remote(item))), 100),
    }
    yield from compare(settings, INSERT_WAITING, turns)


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

    turns = {
        OURS: turn(ours_ahead, 400),
        f"{PEER}: a batch a call": turn(peer_ahead(AHEAD), 80),
        f"{PEER}: as many batches a call as we move": turn(peer_ahead(2, AHEAD // 2), 160),
    }
    yield from compare(settings, SAMPLE_AHEAD, turns)
    turns = {OURS: turn(ours_in_step, 80), PEER: turn(peer_ahead(1), 80)}
    yield from compare(settings, SAMPLE_IN_STEP, turns)


def on_the_wire(settings: Settings, name: str, works: dict[str, Callable[[int], None]]) -> Row:
    """Times each side, and counts all the bytes that cross the loopback interface for it."""
    calls = 10
    turns = {side: turn(work, calls) for side, work in works.items()}
    row = settings.times("ray pixels", name, turns, rounds=5)
    for side, work in works.items():
        before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        work(calls)
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
        row.notes[f"KB sent, {side.lower()}"] = number(sent / calls / 1000)
    return row


def camera_clip(count: int) -> np.ndarray:
    """A pan over a smooth scene, with sensor noise."""
    random = np.random.default_rng(0)
    scene = random.normal(128, 40, (8, 16, 3)).repeat(16, 0).repeat(16, 1)
    frames = [
        scene[:, at % 128 :][:, :128] + random.normal(0, 2, (128, 128, 3)) for at in range(count)
    ]
    return np.clip(frames, 0, 255).astype(np.uint8)


def pixel_rows(there: str, settings: Settings) -> Iterator[Row]:
    """Compares tables that compress with raw ones, whose only shard is on the other node."""
    steps = list(steps_of("Seaquest", 1000 if settings.quick else 20_000))
    atari, clip = np.array([step.observation[-1] for step in steps[:640]]), camera_clip(640)
    tables = []
    for side, compress in ((RAW, False), (COMPRESSED, True)):
        tables += [
            pixels.make_table(len(steps), 3, compress).replace(name=f"stacks {side}"),
            Table(
                f"frames {side}", max_size=1000, signature=Spec.like(atari[0]), compress=compress
            ),
            Table(
                f"camera {side}",
                max_size=1000,
                signature=Spec.like(clip[0]),
                compress=compress and {"": Jpeg(90)},
            ),
        ]
    with ShardedServer(tables, name="pixels", nodes=[there], patience=60) as server:

        def sampling(table: str) -> Callable[[int], None]:
            return each(functools.partial(server.attach(table).sample, 32))

        def inserting(table: str, frames: np.ndarray) -> Callable[[int], None]:
            replay = server.attach(table)

            def work(count: int) -> None:
                for part in np.split(frames, count):
                    replay.extend(part, wait=False)
                replay.flush()

            return work

        for side in (RAW, COMPRESSED):
            (shard,) = server.attach(f"stacks {side}").info.shards
            with pixels.adding(shmreplay.attach(f"{shard.server}/stacks {side}")) as add:
                for step in steps:
                    add(step)
            server.attach(f"camera {side}").extend(clip)
        works: dict[str, Callable[[str], Callable[[int], None]]] = {
            SAMPLE_ATARI: lambda side: sampling(f"stacks {side}"),
            INSERT_ATARI: lambda side: inserting(f"frames {side}", atari),
            SAMPLE_CAMERA: lambda side: sampling(f"camera {side}"),
            INSERT_CAMERA: lambda side: inserting(f"camera {side}", clip),
        }
        for name, work in works.items():
            if settings.wants(name):
                yield on_the_wire(settings, name, {side: work(side) for side in (RAW, COMPRESSED)})


def costs(replay: ClusterHandle, settings: Settings) -> dict[str, Figure]:
    """Measures calls to one shard on the other node, in µs. CPU time counts all threads."""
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
        "a call for 1 item, round trip": turn(each(step(1)), 100),
        "a call for 1 item, learner's CPU": cpu(learner, step(1)),
        "a call for 1 item, shard's CPU": cpu(shard, step(1)),
        f"a call for {MANY} items, learner's CPU": cpu(learner, step(MANY)),
        f"a call for {MANY} items, shard's CPU": cpu(shard, step(MANY)),
    }
    return Row.of_times("ray costs", COSTS, interleave(turns, settings.rounds(5), 1)).figures


def estimates(measured: dict[str, Figure]) -> Iterator[Row]:
    """Estimates the CPU time of a batch, were costs to stay as they are with one shard."""

    def cost(whose: str, calls: float, items: float) -> Figure:
        call = measured[f"a call for 1 item, {whose}'s CPU"].median
        large = measured[f"a call for {MANY} items, {whose}'s CPU"].median
        return Figure.of([calls * call + items * (large - call) / MANY])

    for nodes, ahead in itertools.product((8, 64), (0, AHEAD, 128)):
        calls = 1 / max(1, ahead // 2)
        figures = {
            "learner's CPU": cost("learner", (nodes - 1) * calls, VECTOR.batch),
            "each shard's CPU": cost("shard", calls, VECTOR.batch / nodes),
        }
        name = f"estimate for a batch on {nodes} nodes, prefetch={ahead}"
        yield Row("ray estimates", name, "µs", figures)


def rows(settings: Settings) -> Iterator[Row]:
    names = (
        SAMPLE_AHEAD,
        SAMPLE_IN_STEP,
        INSERT_ONE,
        INSERT_GROUP,
        INSERT_WAITING,
        COSTS,
        *PIXEL_ROWS,
    )
    if "cpprb" not in settings.peers or not settings.wants(*names):
        return
    whole = settings.scaled(VECTOR)
    half = whole.resized(whole.capacity // 2)
    with local_cluster():
        here = ray.get_runtime_context().get_node_id()
        (there,) = (node["NodeID"] for node in ray.nodes() if node["NodeID"] != here)
        peer = full_peer(whole, here)
        with ShardedServer([half.table(prioritized=True)], patience=60) as server:
            replay = server.attach("replay")
            fill(replay, half)
            yield from sample_rows(replay, peer, settings)
        table = whole.table(prioritized=True)
        with ShardedServer([table], name="remote", nodes=[there], patience=60) as server:
            remote = server.attach("replay")
            fill(remote, whole)
            yield from insert_rows(remote, peer, settings)
            if settings.wants(COSTS):
                measured = costs(remote, settings)
                for name, figure in measured.items():
                    yield Row("ray costs", name, "µs", {"Measured": figure})
                yield from estimates(measured)
        if settings.wants(*PIXEL_ROWS):
            yield from pixel_rows(there, settings)
