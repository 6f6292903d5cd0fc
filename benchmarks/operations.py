"""One process: each operation on a full table, beside the peers and the bare copy loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import ours, peer_reverb
from benchmarks.copy_loop import CopyLoop
from benchmarks.results import COPY_LOOP, OURS, Check, Row
from benchmarks.settings import Settings
from benchmarks.timing import Turn, repeated
from benchmarks.workloads import ALPHA, ATARI, BETA, IMAGE, VECTOR, Workload, nested

EXTEND_BY = 400


class Sides(contextlib.ExitStack):
    """Each side's full table of one workload, and the turns that they can take."""

    def __init__(self, settings: Settings, workload: Workload, prioritized: bool = False) -> None:
        super().__init__()
        self.settings, self.workload = settings, settings.scaled(workload)
        self.prioritized = prioritized
        self.turns: dict[str, dict[str, Turn]] = {"insert": {}, "extend": {}, "sample": {}}

    def __enter__(self) -> Sides:
        self._add_ours()
        adders: dict[str, Callable[[], None]] = {
            "cpprb": self._add_cpprb,
            "TorchRL": self._add_torchrl,
            "Reverb": self._add_reverb,
        }
        for peer in self.settings.peers:
            adders[peer]()
        if not self.prioritized:
            loop = self.enter_context(contextlib.closing(CopyLoop(self.workload)))
            self.turns["insert"][COPY_LOOP] = loop.turn("write", 1)
            self.turns["extend"][COPY_LOOP] = loop.turn("write", EXTEND_BY)
            self.turns["sample"][COPY_LOOP] = loop.turn("read", self.workload.batch)
        return self

    def _add(self, side: str, **calls: Callable[[], Any]) -> None:
        for operation, call in calls.items():
            self.turns[operation][side] = repeated(call)

    def _add_ours(self) -> None:
        work, size = self.workload, self.workload.batch
        self.replay = replay = self.enter_context(ours.full_table(work, self.prioritized))
        item, items = nested(work.item()), nested(work.items(EXTEND_BY))
        learn = ours.learner_step(replay, size, BETA)
        self._add(
            OURS,
            insert=lambda: replay.insert(item),
            extend=lambda: replay.extend(items),
            sample=learn if self.prioritized else lambda: replay.sample(size),
        )

    def _add_cpprb(self) -> None:
        from benchmarks import peer_cpprb

        work, size = self.workload, self.workload.batch
        buffer = peer_cpprb.full_buffer(work, self.prioritized)
        item, items = work.item(), work.items(EXTEND_BY)
        learn = peer_cpprb.learner_step(buffer, size)
        self._add(
            "cpprb",
            insert=lambda: buffer.add(**item),
            extend=lambda: buffer.add(**items),
            sample=learn if self.prioritized else lambda: buffer.sample(size),
        )

    def _add_torchrl(self) -> None:
        from benchmarks import peer_torchrl

        work = self.workload
        buffer = peer_torchrl.full_buffer(work, self.prioritized)
        item = peer_torchrl.tensordict(work.item())
        items = peer_torchrl.batch_of(work.items(EXTEND_BY))
        learn = peer_torchrl.learner_step(buffer, work.batch)
        self._add(
            "TorchRL",
            insert=lambda: buffer.add(item),
            extend=lambda: buffer.extend(items),
            sample=learn if self.prioritized else buffer.sample,
        )

    def _add_reverb(self) -> None:
        alpha = ALPHA if self.prioritized else None
        turn = self.enter_context(peer_reverb.turns(self.workload, alpha))
        for operation in ("insert", "sample"):
            self.turns[operation]["Reverb"] = turn(operation)

    def row(self, operation: str, name: str) -> Row:
        return self.settings.times(f"{name}, {self.workload.name}", self.turns[operation])


def rows(settings: Settings) -> Iterator[Row]:
    with Sides(settings, VECTOR) as sides:
        yield sides.row("insert", "insert one").faster_than_every_peer(20)
        yield sides.row("sample", "sample, uniform").faster_than_every_peer(4)
    with Sides(settings, VECTOR, prioritized=True) as sides:
        yield sides.row("sample", "sample + update, prioritized").faster_than_every_peer(8)
    with Sides(settings, IMAGE) as sides:
        row = sides.row("sample", "sample, uniform")
        yield row.faster_than_every_peer(2).faster_than("TorchRL", 10)
        row = sides.row("extend", f"extend by {EXTEND_BY}")
        yield row.faster_than_every_peer(1).faster_than("TorchRL", 8)
    with Sides(settings, ATARI) as sides:
        row = sides.row("sample", "sample, uniform").faster_than_every_peer(1)
        yield row.within(OURS, COPY_LOOP, 1.15)
        yield sides.row("insert", "insert one").faster_than_every_peer(1)
        yield borrowing(settings, sides.replay)
    yield windows(settings)


def borrowing(settings: Settings, replay: Any) -> Row:
    small_fields = ATARI.fields | {"obs": ((4, 7, 7), "uint8")}
    small = settings.scaled(Workload("small", small_fields, ATARI.capacity, ATARI.batch))
    with ours.full_table(small) as small_replay:
        turns = {
            OURS: repeated(lambda: replay.borrow(ATARI.batch)),
            "our sample": repeated(lambda: replay.sample(ATARI.batch)),
            "items of 209 B": repeated(lambda: small_replay.borrow(ATARI.batch)),
        }
        row = settings.times("borrow 32, atari", turns).faster_than("our sample", 2)
    row.checks.append(Check("28 KB / 209 B", row.ratio(OURS, "items of 209 B"), at_most=1.25))
    return row


def windows(settings: Settings) -> Row:
    workload = settings.scaled(VECTOR)
    with ours.full_windows(workload) as replay:
        turns = {OURS: repeated(lambda: replay.sample(ours.WINDOWS))}
        if "TorchRL" in settings.peers:
            from benchmarks.peer_torchrl import data, full_slices

            for side, cached in (("TorchRL", False), ("TorchRL, cached", True)):
                storage = data.LazyTensorStorage(workload.capacity)
                buffer = full_slices(
                    workload, ours.WINDOWS, ours.WINDOW, ours.EPISODE, storage, cached
                )
                turns[side] = repeated(buffer.sample)
        row = settings.times(f"{ours.WINDOWS} windows of {ours.WINDOW}, vector", turns)
    return row.faster_than("TorchRL", 100).faster_than("TorchRL, cached")
