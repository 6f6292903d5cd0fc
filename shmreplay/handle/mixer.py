"""Putting a batch together from the rows of several tables."""

from __future__ import annotations

import contextlib
import itertools
import random
import threading

from shmreplay import _core
from shmreplay.common import forks
from shmreplay.common.arguments import Deadline
from shmreplay.common.threads import call_locked
from shmreplay.data.attachment import Attachment
from shmreplay.data.formats import DescribedFormat, Format
from shmreplay.data.nests import Nest
from shmreplay.data.outputs import Outputs
from shmreplay.data.schema import Schema, schema_difference
from shmreplay.data.values import Array
from shmreplay.errors import (
    DeadlineExceededError,
    SignatureError,
    TableFinishedError,
)
from shmreplay.handle.mix_items import MixItems
from shmreplay.handle.mix_keys import MixKeys
from shmreplay.handle.sources import (
    PartialBatch,
    Revocable,
    Source,
    TableSource,
    WhileWaiting,
    rows_of,
)
from shmreplay.replay_sample import ReplaySample, SampleInfo


class _Drained(Exception):
    """The table at this place is finished, and has no more to give."""

    def __init__(self, place: int) -> None:
        self.place = place


class _PutOff(Exception):
    """Ends the wait for a queue that has its rows now, since another table has not."""


class Mixer(Source):
    """Draws each table's share of a batch, and keeps the rows until a call hands them out.

    A mix and its iterators share one. A list called `counts` has each table's rows in a batch.
    If every table is ready, the core draws the batch at once. Otherwise the rows are collected
    piece by piece. A queue then keeps its rows until the other tables have theirs, unless its
    writers need the room.
    """

    def __init__(self, sources: list[TableSource], shares: list[float], seed: int | None) -> None:
        self.sources = sources
        self.keys = MixKeys(len(sources))
        self.items = MixItems(sources, self.keys)
        ways = [source.config.sampler.traits.draws for source in sources]
        self._in_order = [place for place, way in enumerate(ways) if way == "in_order"]
        totals = list(itertools.accumulate(share / max(shares) for share in shares))
        self._ends = [total / totals[-1] for total in totals]
        """Where each table's rows end, as a part of the batch."""
        self.format: Format | None = None
        """That of the tables' batches. None until one of them has a signature."""
        self._unchecked = list(sources)
        self._first_checked: TableSource | None = None
        self._check_formats()
        self._start(seed)

    def _start(self, seed: int | None) -> None:
        self._lock = threading.RLock()
        self._held = [PartialBatch() for _ in self.sources]
        self._random, self._is_seeded = random.Random(seed), seed is not None
        # It is drawn anew only after a batch, or timeouts would favour the tables that are ready.
        self._rounding = self._random.random()
        self._pid = forks.pid

    def draw(
        self,
        size: int,
        deadline: Deadline,
        while_waiting: WhileWaiting,
        or_rest: bool = False,
        claims: list[Revocable] | None = None,
        out: Nest = None,
    ) -> ReplaySample:
        if self._pid != forks.pid:  # the rows that are held, and the lock, are the parent's
            self._start(None)

        def work(deadline: Deadline) -> ReplaySample:
            if self._unchecked:
                self._check_formats()
            counts = self._counts(size)
            if claims is not None and any(source.is_queue for source in self.sources):
                batch = self._claim(counts, deadline, while_waiting, claims)
            else:
                batch = self._draw_ready(counts, out) or self._draw_in_pieces(
                    counts, deadline, while_waiting, or_rest, out
                )
            self._make_mixed(batch.info, counts)
            self._rounding = self._random.random()
            return batch

        return call_locked(self._lock, work, deadline)

    @property
    def output(self) -> Schema | None:
        return next(filter(None, (source.output for source in self.sources)), None)

    def holds_rows(self) -> bool:
        return any(self._held)

    def new_seed(self) -> int | None:
        """For a view. A forked child gets none, or all children would draw the same rows."""
        return self._random.getrandbits(64) if self._is_seeded and self._pid == forks.pid else None

    def local_tables(self) -> list[Attachment]:
        return [table for source in self.sources for table in source.local_tables()]

    def get(self, keys: Array, deadline: Deadline) -> ReplaySample:
        self._check_formats()
        return self.items.get(keys, self.format, deadline)

    def timed_out(self, size: int, timeout: float | None) -> DeadlineExceededError:
        counts = self._counts(size)
        for place in self._lacking(counts):
            missing = max(1, counts[place] - self._held[place].count)
            return self.sources[place].timed_out(missing, timeout)
        return DeadlineExceededError(
            f"timed out after {timeout:g} s waiting for another thread's batch from this mix"
        )

    def _counts(self, size: int) -> list[int]:
        """Rounds each share up or down, so that its mean is exact and the sum is the size."""
        counts, begin = [], 0
        for part in self._ends:
            end = min(size, int(size * part + self._rounding))
            counts.append(end - begin)
            begin = end
        return counts

    def _draw_ready(self, counts: list[int], out: Nest) -> ReplaySample | None:
        """Has each table copy straight into its rows of the batch, if all of them can do so now."""
        if any(self._held):
            return None
        try:
            batch = _core.sample_ready(self._for_core, counts, out, 0, None)
        except DeadlineExceededError:  # a lock's holder is stopped, and the timeout may be longer
            return None
        if batch is None or len(batch.info.key) == sum(counts):
            return batch
        # Another reader was first at one table, and the rows of those before it must be kept.
        assert self.format
        for place, rows in enumerate(itertools.pairwise([0, *itertools.accumulate(counts)])):
            if rows[0] < rows[1] <= len(batch.info.key):
                self._held[place].add(rows_of(batch, slice(*rows), self.format))
        return None

    def _draw_in_pieces(
        self,
        counts: list[int],
        deadline: Deadline,
        while_waiting: WhileWaiting,
        or_rest: bool,
        out: Nest,
    ) -> ReplaySample:
        if out is not None and self.format:
            Outputs(self.format.output, out, sum(counts))  # so that a bad one costs no draw
        self._collect(counts, deadline, while_waiting, or_rest)
        return self._hand_out(self._held, counts, out)

    def _claim(
        self,
        counts: list[int],
        deadline: Deadline,
        while_waiting: WhileWaiting,
        claims: list[Revocable],
    ) -> ReplaySample:
        """Draws a batch ahead. It waits for no queue, since it must hold no claim meanwhile."""
        queues = {p: s for p, s in enumerate(self.sources) if s.is_queue and counts[p]}
        if any(self._held[place] for place in queues):
            raise TableFinishedError
        others = [0 if place in queues else count for place, count in enumerate(counts)]
        self._collect(others, deadline, while_waiting, False)
        if any(s.local_tables() and not s.is_ready(counts[p]) for p, s in queues.items()):
            raise DeadlineExceededError
        held = self._held.copy()
        for place, queue in queues.items():
            held[place] = PartialBatch()
            held[place].add(queue.draw(counts[place], Deadline(0), while_waiting, claims=claims))
        return self._hand_out(held, counts, None)

    def _collect(
        self, counts: list[int], deadline: Deadline, while_waiting: WhileWaiting, or_rest: bool
    ) -> None:
        """Draws until the rows of a batch are held. With `or_rest` it may cut the counts."""
        while True:
            try:
                self._take_what_is_there(counts)
                lacking = self._lacking(counts)
                if not lacking:
                    return
                with contextlib.suppress(_PutOff):
                    self._wait_for(lacking[0], counts, deadline, while_waiting)
            except _Drained as drained:
                left, wanted = self._held[drained.place].count, counts[drained.place]
                if not (or_rest and left):
                    raise TableFinishedError(
                        f"table {self.sources[drained.place].config.name!r} is finished, with "
                        f"{left} samples left for its {wanted} rows of the mix's batch"
                    ) from None
                counts[:] = [-(-count * left // wanted) for count in counts]

    def _lacking(self, counts: list[int]) -> list[int]:
        """Lists the tables that owe rows. The ready ones come last, and queues after others."""
        places = [place for place, count in enumerate(counts) if self._held[place].count < count]
        return sorted(places, key=lambda p: (self._is_ready(p, counts), self.sources[p].is_queue))

    def _is_ready(self, place: int, counts: list[int]) -> bool:
        return self.sources[place].is_ready(counts[place] - self._held[place].count)

    def _puts_off(self, place: int, counts: list[int]) -> bool:
        """Whether it is a queue that could give its rows now, for a batch that may never come."""
        return (
            self._is_ready(place, counts)
            and self.sources[place].can_be_put_off()
            and not self._is_ready(self._lacking(counts)[0], counts)
        )

    def _wait_for(
        self, place: int, counts: list[int], deadline: Deadline, while_waiting: WhileWaiting
    ) -> None:
        """Waits for one table, and goes on taking from the others: its writer may wait on them."""

        def look_around() -> None:
            while_waiting()
            self._take_what_is_there(counts, but=place)
            if self._puts_off(place, counts):
                raise _PutOff

        while_waiting()
        self._take(place, counts[place], deadline, look_around)

    def _take_what_is_there(self, counts: list[int], but: int | None = None) -> None:
        for place in self._lacking(counts):  # in whose order none is drawn from if one is drained
            if place != but and not self._puts_off(place, counts):
                with contextlib.suppress(DeadlineExceededError):
                    self._take(place, counts[place], Deadline(0), lambda: None)

    def _take(
        self, place: int, count: int, deadline: Deadline, while_waiting: WhileWaiting
    ) -> None:
        """Draws some or all of the rows that the table lacks of `count`."""
        source, held = self.sources[place], self._held[place]
        try:
            held.add(source.draw_piece(count - held.count, deadline, while_waiting))
        except TableFinishedError:
            raise _Drained(place) from None

    def _hand_out(self, held: list[PartialBatch], counts: list[int], out: Nest) -> ReplaySample:
        """Joins the first held rows of each table into a batch, and keeps the others."""
        self._check_formats()
        taken, item_format = PartialBatch(), self.format
        assert item_format
        kept = [rows.split(n, item_format, taken) for rows, n in zip(held, counts, strict=True)]
        batch = taken.joined(item_format.concatenate)
        if out is not None:
            outputs = Outputs(item_format.output, out, taken.count)
            outputs.fill(item_format.output.flatten(batch.data))
            batch = ReplaySample(batch.info, out)
        self._held = kept
        return batch

    def _make_mixed(self, info: SampleInfo, counts: list[int]) -> None:
        """Overwrites the info of the tables' rows with what the mix tells of them."""
        self.keys.fold(info.key, counts)
        for place in self._in_order:
            begin = sum(counts[:place])
            rows = slice(begin, begin + counts[place])
            info.probability[rows] = 1 / info.table_size[rows]  # for an importance weight of 1

    def _check_formats(self) -> None:
        """Compares the tables' batches, as soon as each table's signature is known."""
        for source in tuple(self._unchecked):
            item_format = source.format
            if item_format is None:
                continue
            if self.format is None or self._first_checked is None:
                self._first_checked, self.format = source, item_format
            difference = _difference(self.format, item_format)
            if difference:
                raise SignatureError(
                    f"tables {self._first_checked.config.name!r} and {source.config.name!r} do not "
                    f"mix, since {difference}; declare them so that their batches are alike, or "
                    "mix views of them that read the same, as handle.view() makes"
                )
            self._unchecked = [other for other in self._unchecked if other is not source]
        self._for_core = tuple(
            None if source in self._unchecked else source.for_core() for source in self.sources
        )


def _difference(first: Format, second: Format) -> str | None:
    """Says how the batches of two tables differ, or returns None if they are alike."""
    if isinstance(first, DescribedFormat) != isinstance(second, DescribedFormat):
        return "only one has a signature"
    wording = "{} is {} in a sampled item of the first, and {} in the second"
    return schema_difference(first.output, second.output, wording)
