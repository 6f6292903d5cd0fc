"""Large batches on several threads, and compressed tables at sizes and shapes of every kind."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import zstandard

from benchmarks.harness.results import OURS, Check, Row, factor
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Turn, repeated
from benchmarks.sections import pixels
from benchmarks.workloads import atari_recordings, ours
from benchmarks.workloads.items import Call
from shmreplay import Server, Spec, Table, TableHandle, _core, rate_limiters, selectors

ONE, ALL, RAW, COMPRESSED, BY_HAND = "One thread", "All cores", "Raw", "`compress=True`", "By hand"
# The leaves of an item, the shape of each, and a batch's size.
SWEEP = (
    (1, (32, 32), 1),
    (1, (32, 32), 4096),
    (3, (60, 80, 3), 8),
    (3, (60, 80, 3), 256),
    (1, (480, 640, 3), 16),
    (300, (1024,), 32),
    (3000, (1024,), 32),
)


def rows(settings: Settings) -> Iterator[Row]:
    if settings.wants("Seaquest"):
        yield from _atari(settings)
    for leaves, shape, batch in SWEEP:
        name = f"sample {batch:,}, {leaves:,} of u8{list(shape)}"
        if settings.wants(name):
            yield _beside_a_loop(settings, name, leaves, shape, batch)


@contextlib.contextmanager
def _holding(items: dict[str, Any]) -> Iterator[TableHandle]:
    table = Table(
        "replay",
        sampler=selectors.Uniform(),
        remover=selectors.Fifo(),
        max_size=len(next(iter(items.values()))),
        rate_limiter=rate_limiters.MinSize(1),
        signature={name: Spec.like(values[0]) for name, values in items.items()},
        compress=True,
    )
    with Server([table]) as server:
        replay = server.attach("replay")
        replay.extend(items)
        ours.settle(replay)
        yield replay


def on_threads(count: int, call: Call) -> Turn:
    """0 stands for the default."""
    timed = repeated(call, 0.02)

    def turn() -> float:
        _core.force_thread_count(count)
        try:
            return timed()
        finally:
            _core.force_thread_count(0)

    return turn


def scaling(settings: Settings, name: str, call: Call, is_large: bool) -> Row:
    row = settings.times("threads", name, {ONE: on_threads(1, call), ALL: on_threads(0, call)})
    row.notes["Threads"] = str(_core.thread_count())
    row.with_ratio(ONE, ALL)
    if is_large and _core.thread_count() > 1:
        row.checks.append(Check(f"{ONE} / {ALL}", row.ratio(ONE, ALL), at_least=1.6))
    return row


def _atari(settings: Settings) -> Iterator[Row]:
    size = 1000 if settings.quick else atari_recordings.PART_STEPS
    for compress in (True, False):
        with Server([pixels.make_table(size, n_step=3, compress=compress)]) as server:
            replay = server.attach("replay")
            with pixels.adding(replay) as add:
                for step in atari_recordings.steps_of("Seaquest", size):
                    add(step)
            ours.settle(replay)
            for batch in (4, 32, 256):
                name = f"sample {batch}, Seaquest, {'compressed' if compress else 'raw'}"
                yield scaling(settings, name, ours.sample(replay, batch), batch == 256)


def _beside_a_loop(
    settings: Settings, name: str, leaves: int, shape: tuple[int, ...], batch: int
) -> Row:
    """The loop keeps a list of zstd frames for each leaf. Both sides have one thread."""
    count, size = 2 * batch + 8, int(np.prod(shape))
    random = np.random.default_rng(0)
    runs = random.integers(0, 256, (leaves, count, size // 64), np.uint8)
    items = {f"{n:04}": leaf.repeat(64, -1).reshape(count, *shape) for n, leaf in enumerate(runs)}
    encode, decode = zstandard.ZstdCompressor(1).compress, zstandard.ZstdDecompressor().decompress
    stored = {leaf: [encode(value.data) for value in values] for leaf, values in items.items()}

    def by_hand() -> object:
        chosen = random.integers(0, count, batch).tolist()
        joined = {
            leaf: b"".join([decode(kept[i]) for i in chosen]) for leaf, kept in stored.items()
        }
        return {
            leaf: np.frombuffer(raw, np.uint8).reshape(batch, *shape)
            for leaf, raw in joined.items()
        }

    with _holding(items) as replay:
        turns = {OURS: on_threads(1, ours.sample(replay, batch)), BY_HAND: repeated(by_hand, 0.02)}
        row = settings.times("decoding", name, turns, 5)
    row.notes["Speed-up"] = factor(row.ratio(BY_HAND))
    return row.expect_lead(BY_HAND, 1)
