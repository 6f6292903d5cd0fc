"""Plain tables whose leaves have fixed sizes, beside a NumPy ring that is given the same values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness.settings import Settings
from benchmarks.peers import numpy_ring
from benchmarks.sections.doors.cases import (
    BOARD,
    FORMS,
    PICTURE,
    PLAIN_CALL,
    WIDE,
    Calls,
    Case,
    Group,
    in_form,
    later,
    serve,
)
from benchmarks.workloads import ours
from benchmarks.workloads.items import ALPHA, VECTOR, Call, Fields, Workload, priorities
from shmreplay import Table, TableHandle, mix
from shmreplay.common.forks import lazy

LEADS = {
    "`insert`: vector, tensors": 1.5,
    "`extend`: 8 vector, tensors": 1.5,
    "`to_tensors`: 256 vector": 1.7,
    "`ReplayDataset`: 256 vector": 1.7,
    "`sample(out=)`: 256 vector, tensors": 1.7,
    "a mix's `sample`: 256 vector": 1.3,
}
SMALLER_TABLE = 20_000


def _cases(work: Workload, stack: contextlib.ExitStack, settings: Settings) -> Iterator[Case]:
    sides = _Sides(stack, settings.scaled(work))

    def case(door: str, detail: str, *call: Any) -> Case:
        return Case(door, detail, later(*call), LEADS.get(f"{door}: {detail}", 1))

    for form in FORMS:
        yield case("`insert`", f"{work.name}, {form}", sides.insert, form)
        for count in (8, 1024 if work.item_bytes < 1000 else 32):
            yield case("`extend`", f"{count:,} {work.name}, {form}", sides.extend, form, count)
    yield case("`reserve`", work.name, sides.reserve)
    if work is VECTOR:
        detail = "1,024 vector, float64, beside float32"
        yield Case("`extend`", detail, sides.wide_and_narrow, 1 / 1.5, PLAIN_CALL)
    for count in (8, work.batch, 16 * work.batch):
        detail = f"{count:,} {work.name}"
        for form in ("arrays", "tensors"):
            yield case("`sample(out=)`", f"{detail}, {form}", sides.sample_into, form, count)
        for door, make_calls in {
            "`sample`": sides.sample,
            "`batches`": sides.batches,
            "a view's `sample`": sides.view,
            "`to_tensors`": sides.to_tensors,
            "`ReplayDataset`": sides.dataset,
            "`get`": sides.get,
            "`borrow`": sides.borrow,
            "a mix's `sample`": sides.mix,
            "a mix's `update_priorities`": sides.mix_priorities,
            "`update`": sides.update,
            "`update_priorities`": sides.update_priorities,
            "`extend` and `claim`": sides.claim,
            "`extend` and `delete`": sides.delete,
        }.items():
            yield case(door, detail, make_calls, count)


GROUPS: list[Group] = [functools.partial(_cases, work) for work in (VECTOR, WIDE, PICTURE, BOARD)]


class _Sides:
    """Makes pairs of calls, ours and the ring's."""

    def __init__(self, stack: contextlib.ExitStack, work: Workload) -> None:
        self._stack, self._work = stack, work
        self._smaller = work.resized(min(work.capacity, SMALLER_TABLE))
        self._field = list(work.fields)[-2]
        """The one that views read, and that updates write."""

    def _full(self, work: Workload, **changes: Any) -> TableHandle:
        replay = serve(self._stack, work.table(**changes))
        ours.fill(replay, work)
        return replay

    @lazy
    def _both(self) -> tuple[TableHandle, numpy_ring.Ring]:
        return self._full(self._work), numpy_ring.full_ring(self._work)

    @lazy
    def _changing(self) -> tuple[TableHandle, numpy_ring.Ring]:
        replay = self._full(self._smaller, prioritized=True, mutable=[self._field])
        return replay, numpy_ring.full_ring(self._smaller)

    @lazy
    def _second(self) -> TableHandle:
        return self._full(self._work)

    @lazy
    def _queue(self) -> TableHandle:
        signature = self._work.table().info.signature
        return serve(self._stack, Table.queue("queue", SMALLER_TABLE, signature=signature))

    def insert(self, form: str) -> Calls:
        (replay, ring), item = self._both, in_form(form, self._work.item())
        return lambda: replay.insert(item), lambda: ring.add(item)

    def extend(self, form: str, count: int) -> Calls:
        (replay, ring), items = self._both, in_form(form, self._work.items(count))
        columns = tuple(items.values())
        return lambda: replay.extend(items), lambda: ring.extend(*columns)

    def wide_and_narrow(self) -> Calls:
        return self.extend("float64", 1024)[0], self.extend("arrays", 1024)[0]

    def reserve(self) -> Calls:
        """Each side gives views of a zeroed row, and one leaf is filled."""
        (replay, ring), (name, value) = self._both, next(iter(self._work.item().items()))

        def reserve() -> None:
            with replay.reserve() as row:
                row[name][...] = value

        def by_hand() -> None:
            row = _views(ring, ring.position)
            for view in row.values():
                view.fill(0)
            row[name][...] = value
            ring.position = (ring.position + 1) % ring.capacity

        return reserve, by_hand

    def sample(self, count: int) -> Calls:
        replay, ring = self._both
        return lambda: replay.sample(count), lambda: ring.sample(count)

    def sample_into(self, form: str, count: int) -> Calls:
        (replay, ring), out = self._both, in_form(form, self._work.items(count))
        pairs = [(ring.arrays[name], np.asarray(target)) for name, target in out.items()]

        def by_hand() -> None:
            rows = ring.draw(ring.capacity, count)
            for array, target in pairs:
                array.take(rows, 0, target, "clip")  # in its default mode, take copies twice

        return lambda: replay.sample(count, out=out), by_hand

    def batches(self, count: int) -> Calls:
        replay, ring = self._both

        def by_hand() -> Iterator[Fields]:
            while True:
                yield ring.sample(count)

        return replay.batches(count).__next__, by_hand().__next__

    def view(self, count: int) -> Calls:
        (replay, ring), names = self._both, list(self._work.fields)[-2:]
        view = replay.view({name: name for name in names})

        def by_hand() -> Fields:
            rows = ring.draw(ring.capacity, count)
            return {name: ring.arrays[name].take(rows, 0) for name in names}

        return lambda: view.sample(count), by_hand

    def _ring_tensors(self, count: int) -> Call:
        from torch import from_numpy

        ring = self._both[1]
        return lambda: {name: from_numpy(array) for name, array in ring.sample(count).items()}

    def to_tensors(self, count: int) -> Calls:
        from shmreplay.integrations.torch import to_tensors

        replay = self._both[0]
        return lambda: to_tensors(replay.sample(count)), self._ring_tensors(count)

    def dataset(self, count: int) -> Calls:
        from shmreplay.integrations.torch import ReplayDataset

        return iter(ReplayDataset(self._both[0], count)).__next__, self._ring_tensors(count)

    def get(self, count: int) -> Calls:
        replay, ring = self._both
        keys, rows = replay.sample(count).info.key, ring.draw(ring.capacity, count)
        return lambda: replay.get(keys), lambda: ring.take(rows)

    def borrow(self, count: int) -> Calls:
        replay, ring = self._both
        return (
            lambda: replay.borrow(count),
            lambda: [_views(ring, row) for row in ring.draw(ring.capacity, count).tolist()],
        )

    def mix(self, count: int) -> Calls:
        """By hand is a sample of each table, joined."""
        first, second = self._both[0], self._second
        mixed = mix({first: 1, second: 1})

        def by_hand() -> Fields:
            one, other = first.sample(count // 2).data, second.sample(count // 2).data
            return {field: np.concatenate([one[field], other[field]]) for field in one}

        return lambda: mixed.sample(count), by_hand

    def mix_priorities(self, count: int) -> Calls:
        first, second, half = self._changing[0], self._second, count // 2
        mixed, values = mix({first: 1, second: 1}), priorities(count)
        keys = mixed.sample(count).info.key
        one, other = first.sample(half).info.key, second.sample(half).info.key

        def by_hand() -> None:
            first.update_priorities(one, values[:half])
            second.update_priorities(other, values[half:])

        return lambda: mixed.update_priorities(keys, values), by_hand

    def update(self, count: int) -> Calls:
        (replay, ring), name = self._changing, self._field
        keys, values = replay.sample(count).info.key, self._work.items(count)[name]
        rows, is_live = ring.draw(ring.capacity, count), _liveness(ring)

        def by_hand() -> None:
            live = is_live(rows)
            ring.arrays[name][rows[live]] = values[live]

        return lambda: replay.update(keys, {name: values}), by_hand

    def update_priorities(self, count: int) -> Calls:
        """By hand keeps no sum tree, since a table mends its own at the next draw."""
        replay, ring = self._changing
        keys, values = replay.sample(count).info.key, priorities(count)
        rows, is_live = ring.draw(ring.capacity, count), _liveness(ring)
        weights = np.ones(ring.capacity)

        def by_hand() -> None:
            live = is_live(rows)
            weights[rows[live]] = values[live] ** ALPHA

        return lambda: replay.update_priorities(keys, values), by_hand

    def claim(self, count: int) -> Calls:
        queue, ring, items = self._queue, self._changing[1], self._work.items(count)
        count = min(count, ring.capacity)

        def claim() -> None:
            queue.extend(items)
            queue.claim(count).commit()

        def by_hand() -> Fields:
            start = min(ring.position, ring.capacity - count)
            ring.extend(*items.values())
            return {name: all[start : start + count].copy() for name, all in ring.arrays.items()}

        return claim, by_hand

    def delete(self, count: int) -> Calls:
        """By hand marks the rows as free, in a mask."""
        queue, ring, items = self._queue, self._changing[1], self._work.items(count)
        live = np.zeros(ring.capacity, bool)

        def by_hand() -> None:
            rows = np.arange(ring.position, ring.position + count)
            ring.extend(*items.values())
            live.put(rows, True, "wrap")
            live.put(rows, False, "wrap")

        return lambda: queue.delete(queue.extend(items)), by_hand


def _views(ring: numpy_ring.Ring, row: int) -> Fields:
    return {name: array[row, ...] for name, array in ring.arrays.items()}


def _liveness(ring: numpy_ring.Ring) -> Any:
    """Makes the test by which a ring skips the rows that were overwritten since their draw."""
    written_at = np.zeros(ring.capacity, np.int64)
    return lambda rows: written_at.take(rows) <= 0
