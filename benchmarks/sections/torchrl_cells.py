"""The cases of TorchRL's own replay benchmarks, on the image workload, side by side."""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from benchmarks.harness.results import OURS, Check, Row, factor
from benchmarks.harness.settings import Settings
from benchmarks.harness.timing import Turn, interleave, repeated
from benchmarks.workloads import ours
from benchmarks.workloads.items import (
    ALPHA,
    BETA,
    EPISODE,
    IMAGE,
    WINDOW,
    WINDOWS,
    Workload,
    nested,
)
from shmreplay import Server, Windows, selectors, storage

LIST_ITEMS, POPULATE = 4_000, 400
STORAGES = ("list", "tensor", "memmap")
SAMPLERS = {
    "random": selectors.Uniform(),
    "without replacement": selectors.WithoutReplacement(),
    "prioritized": selectors.Prioritized(ALPHA),
    "8 slices": selectors.Uniform(),
}
# As its own benchmarks set it up; and at its fastest, with the plain ReplayBuffer, cached slices,
# one thread or torch.compile.
OWN, TUNED = "TorchRL", "TorchRL at its fastest"
ROUNDS, EXTEND_BY, SAMPLE = 100, 10_000, 3
CELLS = 36
# A table with more room than this starts with a huge page, and TorchRL's buffers start with none.
EMPTY_START_BYTES = 256 << 20


def rows(settings: Settings) -> Iterator[Row]:
    if "TorchRL" not in settings.peers:
        return
    cells = []
    for row in itertools.chain(storage_cells(settings), extend_and_sample(settings)):
        row.figures[TUNED] = min(row.figures[OWN], row.figures[TUNED], key=attrgetter("median"))
        row.notes = _leads(row.ratio(OWN), row.ratio(TUNED))
        cells.append(row)
        yield row.expect_lead(TUNED, 1)
    if len(cells) == CELLS:
        own, tuned = (
            statistics.geometric_mean(row.ratio(side) for row in cells) for side in (OWN, TUNED)
        )
        check = Check(f"{OWN} / ours", own, at_least=10)
        yield Row("torchrl", "**geometric mean**", "µs", {}, _leads(own, tuned), [check])


def _leads(own: float, tuned: float) -> dict[str, str]:
    return {"Speed-up": factor(own), "Speed-up over its fastest": factor(tuned)}


def _stacked(batch: Any) -> Any:
    """Stacks a list of items, as TorchRL does with those of its list storage."""
    return {
        "a": np.array([item["a"] for item in batch.data]),
        "b": {"c": np.array([item["b"]["c"] for item in batch.data])},
    }


class OurCell:
    def __init__(
        self, stack: contextlib.ExitStack, work: Workload, kind: str, sampler: str
    ) -> None:
        changes: dict[str, Any] = {"signature": None if kind == "list" else "infer"}
        if kind == "memmap":
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            changes["storage"] = storage.Memmap(folder, EMPTY_START_BYTES)
        else:
            changes["storage"] = storage.SharedMemory(EMPTY_START_BYTES)
        self._kind, self._sliced = kind, sampler == "8 slices"
        if self._sliced:
            changes["items"] = Windows(WINDOW)
        table = work.table(sampler=SAMPLERS[sampler], **changes)
        self.replay = stack.enter_context(Server([table])).attach("replay")
        self.batch_size = WINDOWS if self._sliced else work.batch

    def prepare(self, work: Workload, count: int) -> Callable[[], Any]:
        """Makes a call that writes a batch. As on TorchRL's side, splitting it is timed."""
        items = nested(work.items(count))
        values, images = items["a"], items["b"]["c"]

        def part(index: Any) -> Any:
            return {"a": values[index], "b": {"c": images[index]}}

        def write_episodes() -> None:
            with self.replay.stream() as stream:
                for start in range(0, count, EPISODE):
                    stream.extend(part(slice(start, start + EPISODE)))
                    stream.end_episode()

        if self._sliced:
            return write_episodes
        if self._kind == "list":
            return lambda: self.replay.extend([part(row) for row in range(count)])
        return lambda: self.replay.extend(items)

    def readers(self) -> dict[str, Callable[[], Any]]:
        sample = functools.partial(self.replay.sample, self.batch_size)
        iterate = self.replay.batches(self.batch_size).__next__
        if self._kind == "list":
            return {"sample": lambda: _stacked(sample()), "iterate": lambda: _stacked(iterate())}
        return {"sample": sample, "iterate": iterate}


def their_buffer(
    stack: contextlib.ExitStack, work: Workload, kind: str, sampler: str, side: str
) -> Any:
    from benchmarks.peers.torchrl_buffers import data, prioritized_sampler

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
            num_slices=WINDOWS, traj_key="episode", cache_values=side == TUNED
        ),
    }[sampler]()
    kind_of_buffer = data.TensorDictReplayBuffer if side == OWN else data.ReplayBuffer
    return kind_of_buffer(sampler=their_sampler, **parts)


def their_items(work: Workload, count: int, sampler: str) -> Any:
    from benchmarks.peers.torchrl_buffers import batch_of, torch

    items = batch_of(work.items(count))
    if sampler == "8 slices":
        items["episode"] = torch.arange(count) // EPISODE
    return items


def storage_cells(settings: Settings) -> Iterator[Row]:
    for kind, sampler in itertools.product(STORAGES, SAMPLERS):
        if (kind, sampler) == ("list", "8 slices"):
            continue  # TorchRL slices tensor storages only
        work = settings.scaled(IMAGE.resized(LIST_ITEMS) if kind == "list" else IMAGE)
        names = {
            operation: f"{operation}, {kind}, {sampler}" for operation in ("sample", "iterate")
        }
        if settings.wants(*names.values()):
            yield from _reading_cells(settings, names, work, kind, sampler)
        name = f"populate, {kind}, {sampler}"
        if settings.wants(name):
            yield _populate_cell(settings, name, work, kind, sampler)


def _their_turns(own: Turn, tuned: Callable[[], Turn]) -> dict[str, Turn]:
    from benchmarks.peers.torchrl_buffers import DEFAULT_THREADS, with_threads

    turns = {OWN: with_threads(DEFAULT_THREADS, own)}
    for threads in (DEFAULT_THREADS, 1):
        turns[f"{TUNED}: {threads} threads"] = with_threads(threads, tuned())
    return turns


def _reading_cells(
    settings: Settings, names: dict[str, str], work: Workload, kind: str, sampler: str
) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        cell = OurCell(stack, work, kind, sampler)
        cell.prepare(work, work.capacity)()
        readers = {OURS: cell.readers()}
        for side in (OWN, TUNED):
            buffer = their_buffer(stack, work, kind, sampler, side)
            buffer.extend(their_items(work, work.capacity, sampler))
            batches = itertools.chain.from_iterable(itertools.repeat(buffer))
            readers[side] = {"sample": buffer.sample, "iterate": batches.__next__}
        ours.settle(cell.replay)
        for operation, name in names.items():
            if settings.wants(name):
                calls = {side: found[operation] for side, found in readers.items()}
                tuned = functools.partial(repeated, calls[TUNED])
                turns = {OURS: repeated(calls[OURS])} | _their_turns(repeated(calls[OWN]), tuned)
                yield settings.times("torchrl", name, turns, rounds=5)


def _populate_cell(settings: Settings, name: str, work: Workload, kind: str, sampler: str) -> Row:
    """Times a write into a new table or buffer, which has no memory for its items yet."""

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

    def our_call(stack: contextlib.ExitStack) -> Callable[[], Any]:
        cell = OurCell(stack, work, kind, sampler)
        usage = cell.replay._attached().core.usage()
        if usage["rows_bytes"] + usage["arena_bytes"] >= POPULATE * work.item_bytes // 10:
            raise RuntimeError(f"the new table has a head start that TorchRL lacks: {usage}")
        return cell.prepare(work, POPULATE)

    own, tuned = (on_new(functools.partial(their_call, side)) for side in (OWN, TUNED))
    turns = {OURS: on_new(our_call)} | _their_turns(own, lambda: tuned)
    return Row.of_times("torchrl", name, interleave(turns, settings.rounds(5), warm_up=1))


def extend_and_sample(settings: Settings) -> Iterator[Row]:
    for capacity in (10_000, 100_000, 1_000_000):
        name = f"extend and sample, capacity {capacity:,}"
        if settings.wants(name):
            yield _extend_and_sample_cell(settings, name, capacity)


def _extend_and_sample_cell(settings: Settings, name: str, capacity: int) -> Row:
    from benchmarks.peers.torchrl_buffers import DEFAULT_THREADS, data, torch, with_threads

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
        eager = functools.partial(rounds_of, their_round(compiled=False))
        turns = {OURS: rounds_of(lambda: (replay.extend(values), replay.sample(SAMPLE)))}
        turns |= _their_turns(eager(), eager)
        if not settings.quick:
            # PyTorch compiles for the number of threads, so each turn has to find the same.
            torch.set_num_threads(DEFAULT_THREADS)
            compiled = rounds_of(their_round(compiled=True))
            turns[f"{TUNED}: compiled"] = with_threads(DEFAULT_THREADS, compiled)
        return settings.times("torchrl", name, turns, rounds=5)
