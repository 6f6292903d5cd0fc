"""The cases of TorchRL's own replay benchmarks, on the image workload, side by side."""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import ours
from benchmarks.results import OURS, Check, Row
from benchmarks.settings import Settings
from benchmarks.timing import Turn, repeated
from benchmarks.workloads import ALPHA, BETA, IMAGE, Workload, nested
from shmreplay import Server, Windows, selectors, storage

LIST_ITEMS, POPULATE = 4_000, 400
STORAGES = ("list", "tensor", "memmap")
SAMPLERS = {
    "random": selectors.Uniform(),
    "without replacement": selectors.WithoutReplacement(),
    "prioritized": selectors.Prioritized(ALPHA),
    "8 slices": selectors.Uniform(),
}
# As its own benchmarks set it up; and with the plain ReplayBuffer, cached slices or torch.compile.
OWN, TUNED = "TorchRL", "TorchRL tuned"
ROUNDS, EXTEND_BY, SAMPLE = 100, 10_000, 3


def rows(settings: Settings) -> Iterator[Row]:
    if "TorchRL" not in settings.peers:
        return
    cells = []
    for row in itertools.chain(storage_cells(settings), extend_and_sample(settings)):
        cells.append(row)
        yield row.faster_than(OWN, 1).faster_than(TUNED, 1)
    means = [
        Check(f"{side} / ours", statistics.geometric_mean(row.ratio(side) for row in cells), 10)
        for side in (OWN, TUNED)
    ]
    yield Row(f"geometric mean of {len(cells)} cells", "", {}, means)


class OurCell:
    def __init__(
        self, stack: contextlib.ExitStack, work: Workload, kind: str, sampler: str
    ) -> None:
        changes: dict[str, Any] = {"signature": None if kind == "list" else "infer"}
        if kind == "memmap":
            changes["storage"] = storage.Memmap(stack.enter_context(tempfile.TemporaryDirectory()))
        self._kind, self._sliced = kind, sampler == "8 slices"
        if self._sliced:
            changes["items"] = Windows(ours.WINDOW)
        table = work.table(sampler=SAMPLERS[sampler], **changes)
        self.replay = stack.enter_context(Server([table])).attach("replay")
        self.batch_size = ours.WINDOWS if self._sliced else work.batch

    def prepare(self, work: Workload, count: int) -> Callable[[], Any]:
        """A call that writes that many items or steps."""
        fields = work.items(count)

        def part(index: Any) -> Any:
            return nested({name: array[index] for name, array in fields.items()})

        if not self._sliced:
            items = [part(row) for row in range(count)] if self._kind == "list" else nested(fields)
            return lambda: self.replay.extend(items)
        episodes = [part(slice(at, at + ours.EPISODE)) for at in range(0, count, ours.EPISODE)]

        def write() -> None:
            with self.replay.stream() as stream:
                for steps in episodes:
                    stream.extend(steps)
                    stream.end_episode()

        return write


def their_buffer(
    stack: contextlib.ExitStack, work: Workload, kind: str, sampler: str, side: str
) -> Any:
    from benchmarks.peer_torchrl import data, prioritized_sampler

    if kind == "memmap":
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        their_storage = data.LazyMemmapStorage(work.capacity, scratch_dir=folder)
    else:
        their_storage = (data.ListStorage if kind == "list" else data.LazyTensorStorage)(
            work.capacity
        )
    parts = {"storage": their_storage, "batch_size": work.batch}
    if side == OWN and sampler == "prioritized":
        return data.TensorDictPrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, **parts)
    their_sampler = {
        "random": data.RandomSampler,
        "without replacement": data.SamplerWithoutReplacement,
        "prioritized": lambda: prioritized_sampler(work.capacity),
        "8 slices": lambda: data.SliceSampler(
            num_slices=ours.WINDOWS, traj_key="episode", cache_values=side == TUNED
        ),
    }[sampler]()
    kind_of_buffer = data.TensorDictReplayBuffer if side == OWN else data.ReplayBuffer
    return kind_of_buffer(sampler=their_sampler, **parts)


def their_items(work: Workload, count: int, sampler: str) -> Any:
    from benchmarks.peer_torchrl import batch_of, torch

    items = batch_of(work.items(count))
    if sampler == "8 slices":
        items["episode"] = torch.arange(count) // ours.EPISODE
    return items


def storage_cells(settings: Settings) -> Iterator[Row]:
    for kind, sampler in itertools.product(STORAGES, SAMPLERS):
        if (kind, sampler) == ("list", "8 slices"):
            continue  # TorchRL slices tensor storages only
        work = settings.scaled(IMAGE.resized(LIST_ITEMS) if kind == "list" else IMAGE)
        yield from _reading_cells(settings, work, kind, sampler)
        yield _populate_cell(settings, work, kind, sampler)


def _reading_cells(settings: Settings, work: Workload, kind: str, sampler: str) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        cell = OurCell(stack, work, kind, sampler)
        cell.prepare(work, work.capacity)()
        samplers = {OURS: lambda: cell.replay.sample(cell.batch_size)}
        iterators = {OURS: cell.replay.batches(cell.batch_size).__next__}
        for side in (OWN, TUNED):
            buffer = their_buffer(stack, work, kind, sampler, side)
            buffer.extend(their_items(work, work.capacity, sampler))
            samplers[side] = buffer.sample
            iterators[side] = itertools.chain.from_iterable(itertools.repeat(buffer)).__next__
        ours.settle(cell.replay)
        for operation, calls in (("sample", samplers), ("iterate", iterators)):
            turns = {side: repeated(call) for side, call in calls.items()}
            yield settings.times(f"{operation}, {kind}, {sampler}", turns, rounds=7)


def _populate_cell(settings: Settings, work: Workload, kind: str, sampler: str) -> Row:
    """Each turn writes into a table or buffer that is new. Making it is not timed."""

    def on_new(make_call: Callable[[contextlib.ExitStack], Callable[[], Any]]) -> Turn:
        def turn() -> float:
            with contextlib.ExitStack() as stack:
                call = make_call(stack)
                began = time.perf_counter()
                call()
                return time.perf_counter() - began

        return turn

    def their_call(side: str, stack: contextlib.ExitStack) -> Callable[[], Any]:
        buffer = their_buffer(stack, work, kind, sampler, side)
        items = their_items(work, POPULATE, sampler)
        return lambda: buffer.extend(items)

    turns = {
        OURS: on_new(lambda stack: OurCell(stack, work, kind, sampler).prepare(work, POPULATE))
    }
    turns |= {side: on_new(functools.partial(their_call, side)) for side in (OWN, TUNED)}
    return settings.times(f"populate, {kind}, {sampler}", turns, rounds=7)


def extend_and_sample(settings: Settings) -> Iterator[Row]:
    for capacity in (10_000,) if settings.quick else (10_000, 100_000, 1_000_000):
        yield _extend_and_sample_cell(settings, capacity)


def _extend_and_sample_cell(settings: Settings, capacity: int) -> Row:
    from benchmarks.peer_torchrl import data, torch

    values = np.random.default_rng(0).random((EXTEND_BY, 1), np.float32)
    tensor = torch.as_tensor(values)

    def rounds_of(one_round: Callable[[], Any]) -> Turn:
        return repeated(lambda: [one_round() for _ in range(ROUNDS)])

    def their_round(compiled: bool) -> Callable[[], Any]:
        their_storage = data.LazyTensorStorage(capacity, compilable=compiled)
        buffer = data.ReplayBuffer(storage=their_storage, batch_size=SAMPLE, compilable=compiled)

        def one_round(items: Any) -> Any:
            buffer.extend(items)
            return buffer.sample()

        call = torch.compile(one_round) if compiled else one_round
        for _ in range(1 + capacity // EXTEND_BY):
            call(tensor)
        return lambda: call(tensor)

    work = Workload("one float", {"x": ((1,), "float32")}, capacity, SAMPLE)
    with Server([work.table(signature="infer")]) as server:
        replay = server.attach("replay")
        eager = rounds_of(their_round(compiled=False))
        turns = {
            OURS: rounds_of(lambda: (replay.extend(values), replay.sample(SAMPLE))),
            OWN: eager,
            f"{TUNED}: eager": eager,
        }
        if not settings.quick:
            turns[f"{TUNED}: compiled"] = rounds_of(their_round(compiled=True))
        return settings.times(f"extend and sample, capacity {capacity:,}", turns, rounds=7)
