"""Leaves of varying size, whole episodes, views of rows and items with no signature."""

from __future__ import annotations

import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.results import OURS, Row
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import repeated
from benchmarks.workloads.items import VECTOR, Call
from shmreplay import Episodes, Server, Spec, Table, TableHandle, rate_limiters, selectors

BY_HAND = "By hand"
ROLLOUT = {
    "tokens": Spec((None,), "int32"),
    "log_probs": Spec((None,), "float32"),
    "text": Spec((), str),
    "reward": Spec((), "float32"),
}
# The rollouts in a batch, and the mean of their lengths.
SIZES = [(256, 500), (8, 20), (4096, 8), (16, 30_000)]
WORKS = ["sample", "sample and pad", "sample and pack", "extend by"]
EPISODES = [(32, 100), (512, 5), (4, 5000)]
Item = dict[str, Any]
Calls = dict[str, tuple[Call, Call]]
"""By the name of the row: our call, and the same work by hand."""


def rows(settings: Settings) -> Iterator[Row]:
    for count, length in SIZES:
        names = [f"{work} {count:,} rollouts of {length:,} tokens" for work in WORKS]
        names.append(f"insert one rollout of {length:,} tokens")
        if settings.wants(*names):
            with Server([_table(ROLLOUT, 4 * count)]) as server:
                calls = _rollout_calls(server.attach("replay"), count, length)
                yield from _timed(settings, dict(zip(names, calls, strict=True)))
    for count, length in EPISODES:
        yield from _episodes(settings, count, length)
    yield from _whole_items(settings)
    yield from _checkpoints(settings)


def _timed(settings: Settings, calls: Calls, other: str = BY_HAND) -> Iterator[Row]:
    table = "varying sizes" if other == BY_HAND else "padded episodes"
    for name in filter(settings.wants, calls):
        ours, theirs = (repeated(call, 0.01) for call in calls[name])
        row = settings.times(table, name, {OURS: ours, other: theirs})
        yield row.with_ratio(OURS, other, 1 if other == BY_HAND else 2)


def _table(signature: Any, size: int, **options: Any) -> Table:
    choices = selectors.Uniform(), selectors.Fifo()
    return Table("replay", *choices, size, rate_limiters.MinSize(1), signature=signature, **options)


def _rollouts(count: int, length: int) -> list[Item]:
    random = np.random.default_rng(0)
    return [
        {
            "tokens": random.integers(0, 50_000, size, np.int32),
            "log_probs": random.random(size, np.float32),
            "text": f"What is the sum of the first {size} odd numbers? Show your work.",
            "reward": 1.0,
        }
        for size in random.integers(length // 2, length * 3 // 2, count, endpoint=True)
    ]


def _columns(items: list[Item]) -> Item:
    columns: Item = {name: [item[name] for item in items] for name in ROLLOUT}
    return columns | {"reward": np.array(columns["reward"], np.float32)}


class _List:
    """What a user would write: a ring of dicts. It copies in and out, as a table does."""

    def __init__(self, items: list[Item]) -> None:
        self.items = list(items)
        self._places = itertools.cycle(range(len(items)))
        self._random = np.random.default_rng(0)

    def insert(self, item: Item) -> None:
        self.items[next(self._places)] = _copied(item)

    def choose(self, count: int) -> list[Item]:
        return [self.items[at] for at in self._random.integers(0, len(self.items), count).tolist()]

    def sample(self, count: int, finish: Callable[[list[Any]], object]) -> Item:
        batch = _columns(self.choose(count))
        return batch | {name: finish(batch[name]) for name in ("tokens", "log_probs")}


def _copied(item: Item) -> Item:
    return {name: v.copy() if isinstance(v, np.ndarray) else v for name, v in item.items()}


def _pad(arrays: list[Any]) -> object:
    lengths = np.array([len(array) for array in arrays])
    padded = np.zeros((len(arrays), lengths.max(), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in enumerate(arrays):
        padded[row, : len(array)] = array
    return padded, np.arange(lengths.max()) < lengths[:, None]


def _pack(arrays: list[Any]) -> object:
    return np.concatenate(arrays), np.cumsum([0, *map(len, arrays)], dtype=np.int32)


def _rollout_calls(replay: TableHandle, count: int, length: int) -> list[tuple[Call, Call]]:
    items = _rollouts(4 * count, length)
    replay.extend(_columns(items))
    ring, batch = _List(items), _columns(items[:count])

    def sample(method: str) -> object:
        data = replay.sample(count).data
        return [getattr(data[name], method)() for name in ("tokens", "log_probs")]

    return [
        (lambda: replay.sample(count), lambda: ring.sample(count, lambda a: [x.copy() for x in a])),
        (lambda: sample("padded"), lambda: ring.sample(count, _pad)),
        (lambda: sample("packed"), lambda: ring.sample(count, _pack)),
        (lambda: replay.extend(batch), lambda: list(map(ring.insert, items[:count]))),
        (lambda: replay.insert(items[0]), lambda: ring.insert(items[0])),
    ]


def _episodes(settings: Settings, count: int, length: int) -> Iterator[Row]:
    name = f"sample and pad {count} episodes of {length:,} steps"
    if not settings.wants(name):
        return
    signature = {field: Spec(*spec) for field, spec in VECTOR.fields.items()}
    with Server([_table(signature, 4 * count, items=Episodes())]) as server:
        replay = server.attach("replay")
        sizes = np.random.default_rng(0).integers(length // 2, length * 3 // 2, 4 * count)
        episodes = [VECTOR.items(size) for size in sizes]
        with replay.stream() as stream:
            for episode in episodes:
                stream.extend(episode)
                stream.end_episode()
        ring = _List(episodes)

        def padded() -> object:
            return [leaf.padded() for leaf in replay.sample(count).data.values()]

        def by_hand() -> object:
            chosen = ring.choose(count)
            return [_pad([episode[field] for episode in chosen]) for field in signature]

        yield from _timed(settings, {name: (padded, by_hand)})
        yield from _timed(settings, {name: (padded, lambda: replay.sample(count))}, "Unpadded")


def _whole_items(settings: Settings) -> Iterator[Row]:
    names = ["borrow 256 vector items", "reserve one", "sample 256 with no signature"]
    if not settings.wants(*names):
        return
    signature = {field: Spec(*spec) for field, spec in VECTOR.fields.items()}
    columns, item = VECTOR.items(4096), VECTOR.item()
    items = [{name: array[row, ...] for name, array in columns.items()} for row in range(4096)]
    ring, random = _List(items), np.random.default_rng(0)
    with Server([_table(signature, 4096)]) as fixed, Server([_table(None, 4096)]) as free:
        replay, anything = fixed.attach("replay"), free.attach("replay")
        replay.extend(columns)
        anything.extend(items)

        def views(row: int) -> Item:
            return {name: array[row, ...] for name, array in columns.items()}

        def reserve() -> None:
            with replay.reserve() as row:
                row["obs"][:] = item["obs"]

        def fill_by_hand() -> None:
            row = views(0)
            for view in row.values():
                view.fill(0)
            row["obs"][:] = item["obs"]

        calls: list[tuple[Call, Call]] = [
            (
                lambda: replay.borrow(256),
                lambda: list(map(views, random.integers(0, 4096, 256).tolist())),
            ),
            (reserve, fill_by_hand),
            (lambda: anything.sample(256), lambda: list(map(_copied, ring.choose(256)))),
        ]
        yield from _timed(settings, dict(zip(names, calls, strict=True)))


def _checkpoints(settings: Settings) -> Iterator[Row]:
    for count, length in [(10_000, 500), (50_000, 8)]:
        names = [f"{work} {count:,} rollouts of {length} tokens" for work in ("save", "load")]
        if settings.wants(*names):
            yield from _saving(settings, names, _rollouts(100 if settings.quick else count, length))


def _saving(settings: Settings, names: list[str], items: list[Item]) -> Iterator[Row]:
    """By hand is a pickle of the list, which is neither checksummed nor synced."""
    with tempfile.TemporaryDirectory() as folder, Server([_table(ROLLOUT, len(items))]) as server:
        replay = server.attach("replay")
        replay.extend(_columns(items))
        ours, theirs = Path(folder, "checkpoint"), Path(folder, "pickle")
        calls: list[tuple[Call, Call]] = [
            (lambda: replay.save(ours), lambda: theirs.write_bytes(pickle.dumps(items))),
            (lambda: replay.load(ours), lambda: pickle.loads(theirs.read_bytes())),
        ]
        for name, sides in zip(names, calls, strict=True):
            for call in sides:
                call()
            if settings.wants(name):
                turns = dict(zip((OURS, BY_HAND), map(repeated, sides), strict=True))
                yield settings.times("varying sizes", name, turns, 5).with_ratio(OURS, BY_HAND, 1)
