"""Where batches come from: what the iterator and a mix need, and how a local table gives it."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from shmreplay import _core
from shmreplay.common import forks
from shmreplay.common.arguments import Deadline
from shmreplay.data.attachment import Attachment
from shmreplay.data.field_updates import FieldUpdate
from shmreplay.data.formats import DescribedFormat, Format
from shmreplay.data.nests import Nest
from shmreplay.data.ragged import Ragged
from shmreplay.data.schema import Schema
from shmreplay.data.values import Array
from shmreplay.data.views import PLAIN_SAMPLE, View
from shmreplay.engine.config import TableConfig
from shmreplay.errors import DeadlineExceededError, TableFinishedError
from shmreplay.replay_sample import ReplaySample, SampleInfo

WhileWaiting = Callable[[], None]
"""Is called now and then during a wait, and may raise to end it."""
CoreTable = tuple[_core.Engine, _core.Random, _core.RowPacker]
"""A table as `_core.sample_ready` takes it."""


class Revocable(Protocol):
    """A draw from a queue that can still be undone, as a claim can."""

    def commit(self, timeout: float | None) -> object: ...
    def abandon(self) -> None: ...


class Source(abc.ABC):
    """Gives batches, and keeps the rows that it drew before an exception for its next one.

    It stays usable when the handle that it was made from is closed. Here a *queue* is any table
    whose items are sampled once. This, `Batches` and a handle's `_source()` are all that
    integrations know beyond the public API.
    """

    @property
    @abc.abstractmethod
    def output(self) -> Schema | None:
        """The specs of a sampled item. None if the table has no signature, or none yet."""

    @abc.abstractmethod
    def draw(
        self,
        size: int,
        deadline: Deadline,
        while_waiting: WhileWaiting,
        or_rest: bool = False,
        claims: list[Revocable] | None = None,
    ) -> ReplaySample:
        """Draws a batch, which with `or_rest` may be short at the end.

        With `claims`, the batch may never be used, so what undoes each draw from a queue is added
        to that list. TableFinishedError means that no batch can be had on these terms.
        """

    @abc.abstractmethod
    def timed_out(self, size: int, timeout: float | None) -> DeadlineExceededError:
        """Makes the error that says what the next batch lacks."""

    def is_ready(self, count: int) -> bool:
        """Whether it is known, without waiting, that so many can be drawn now."""
        return False

    def draw_into(
        self, count: int, leaves: list[Array], claims: list[Revocable] | None = None
    ) -> SampleInfo | None:
        """Draws all the items straight into the arrays, without waiting, or else none."""
        return None

    def local_tables(self) -> list[Attachment]:
        """Lists the tables on this machine that it draws from."""
        return []

    def close(self) -> None:  # noqa: B027 (most have nothing to do)
        """Tells it that its iterator has ended."""


class TableSource(Source):
    """A source that is one table, and so can be part of a mix."""

    config: TableConfig

    @property
    @abc.abstractmethod
    def format(self) -> Format | None:
        """None until the first insert has fixed a signature that is inferred."""

    @property
    def output(self) -> Schema | None:
        item_format = self.format
        if item_format is None or isinstance(item_format, DescribedFormat):
            return None
        return item_format.output

    @property
    def is_queue(self) -> bool:
        return self.config.max_times_sampled == 1

    @abc.abstractmethod
    def draw_piece(
        self, most: int, deadline: Deadline, while_waiting: WhileWaiting
    ) -> ReplaySample:
        """Draws from 1 to `most` items. Raises TableFinishedError if the table is drained."""

    @abc.abstractmethod
    def live_keys(self, keys: Array, timeout: float | None) -> Array:
        """Returns those of the numbers that are keys of its items."""

    @abc.abstractmethod
    def get(self, keys: Array, timeout: float | None) -> list[ReplaySample]:
        """Reads the live items, in one or more pieces of any order. Its format must be known."""

    @abc.abstractmethod
    def update_fields(self, update: FieldUpdate, timeout: float | None) -> int:
        """Returns how many keys were live. Its format must be known."""

    @abc.abstractmethod
    def delete(self, keys: Array, timeout: float | None) -> int:
        """Does as a handle's call does, and takes any numbers for keys."""

    @abc.abstractmethod
    def update_priorities(self, keys: Array, priorities: Array, timeout: float | None) -> int:
        """Does as a handle's call does."""

    def for_core(self) -> CoreTable | None:
        """Returns what the core needs to draw and read its batches, if it can do so alone."""
        return None

    def can_be_put_off(self) -> bool:
        """Whether it is a queue whose writers are known not to wait for a draw."""
        return False


class PartialBatch:
    """Items that were drawn in several pieces, and are to be handed out together."""

    def __init__(self) -> None:
        self.pieces: list[ReplaySample] = []
        self.count = 0

    def __bool__(self) -> bool:
        return self.count > 0

    def add(self, piece: ReplaySample) -> None:
        self.count += len(piece.info.key)  # first, so that Ctrl-C cannot come between the two
        self.pieces.append(piece)

    def split(self, count: int, item_format: Format, first: PartialBatch) -> PartialBatch:
        """Adds so many of its first rows to `first`, and returns the others. It stays as it is."""
        rest = PartialBatch()
        for piece in self.pieces:
            rows = len(piece.info.key)
            if rows <= count:
                first.add(piece)
            elif count == 0:
                rest.add(piece)
            else:
                first.add(rows_of(piece, slice(count), item_format))
                rest.add(rows_of(piece, slice(count, None), item_format))
            count = max(0, count - rows)
        return rest

    def joined(self, concatenate: Callable[[list[Nest]], Nest]) -> ReplaySample:
        """Copies the pieces into one batch, with `concatenate` for their data."""
        fields = zip(*(piece.info for piece in self.pieces), strict=True)
        info = SampleInfo(*map(np.concatenate, fields))
        return ReplaySample(info, concatenate([piece.data for piece in self.pieces]))


def rows_of(batch: ReplaySample, rows: Array | slice, item_format: Format) -> ReplaySample:
    output = item_format.output
    info = SampleInfo(*[field[rows] for field in batch.info])
    leaves = [_rows_of_leaf(leaf, rows) for leaf in output.flatten(batch.data)]
    return ReplaySample(info, output.unflatten(leaves))


def _rows_of_leaf(leaf: Any, rows: Array | slice) -> Any:
    if isinstance(rows, slice):
        return leaf[rows]
    if isinstance(leaf, np.ndarray):
        return leaf.take(rows, axis=0)
    chosen = [leaf[row] for row in rows]
    return Ragged(chosen, leaf.spec) if isinstance(leaf, Ragged) else chosen


class LocalSource(TableSource):
    """Draws whole batches when the limiter allows, and piece by piece otherwise.

    The core gives a piece only when writers may need its room, so a queue's pieces cannot be mere
    claims. Those that an iterator leaves go to `leftovers`, for the same handle's next iterator.
    """

    def __init__(
        self,
        attachment: Attachment,
        random: _core.Random,
        leftovers: list[Any] | None = None,
        view: View = PLAIN_SAMPLE,
    ) -> None:
        self.attachment, self.config = attachment, attachment.config
        self._core, self._random = attachment.core, random
        self.view = view
        self._format: Format | None = None
        self._for_core: CoreTable | None = None
        self._held = PartialBatch()
        self._leftovers = [] if leftovers is None else leftovers
        self._held_from = self._contents()

    @property
    def format(self) -> Format | None:
        if self._format is None and self.attachment.format:
            self._format = self.view.format_for(self.attachment.format)
        return self._format

    def for_core(self) -> CoreTable | None:
        if self.format and self.format.batch_packer:
            self._for_core = (self._core, self._random, self.format.batch_packer)
        return self._for_core

    def _check_view(self, deadline: Deadline, while_waiting: WhileWaiting) -> None:
        """Raises before a draw what reading it would."""
        if self.view is not PLAIN_SAMPLE:
            self.attachment.await_format(deadline, while_waiting)
            assert self.format
            self.format.check(self._core)

    def local_tables(self) -> list[Attachment]:
        return [self.attachment]

    def waiting_writers(self) -> list[tuple[int, str]]:
        """Lists the processes that the limiter holds back, each with what it lacks."""
        return [(pid, lack) for pid, call, _, lack in self._core.waiters() if call == "insert"]

    def _contents(self) -> tuple[int, int]:
        """Changes with a reset or a load, and in a child, for which the leftovers are not meant."""
        return forks.pid, self._core.replacements()

    def close(self) -> None:
        held, self._held = self._held, PartialBatch()
        if held and self.is_queue:
            self._leftovers.append((self._held_from, held))

    def _take_leftovers(self) -> None:
        with contextlib.suppress(IndexError):  # another iterator was first
            contents, held = self._leftovers.pop(0)
            if contents == self._contents():
                self._held_from, self._held = contents, held

    def draw(
        self,
        size: int,
        deadline: Deadline,
        while_waiting: WhileWaiting,
        or_rest: bool = False,
        claims: list[Revocable] | None = None,
    ) -> ReplaySample:
        if claims is not None and self.is_queue:
            return self._claim(size, deadline.left(), while_waiting, claims)
        while self._held.count < size:
            if self._leftovers and not self._held:
                self._take_leftovers()
                continue
            try:
                piece = self.draw_piece(size - self._held.count, deadline, while_waiting)
            except TableFinishedError:
                if or_rest and self._held:
                    break
                raise
            if len(piece.info.key) == size:
                return piece
            self._held.add(piece)
            self._held_from = self._contents()
        assert self.format
        taken = PartialBatch()
        rest = self._held.split(size, self.format, taken)
        batch = taken.joined(self._concatenate)
        self._held = rest
        return batch

    def _concatenate(self, data: list[Nest]) -> Nest:
        assert self.format
        return self.format.concatenate(data)

    def draw_piece(
        self, most: int, deadline: Deadline, while_waiting: WhileWaiting
    ) -> ReplaySample:
        core, tables = self._core, (self._for_core or self.for_core(),)
        if piece := _core.sample_ready(tables, [most], None, deadline.left(), while_waiting):
            return piece
        self._check_view(deadline, while_waiting)
        pinned = self.pin_piece(most, deadline.left(), while_waiting)
        assert self.format  # the first insert may have fixed it during the wait
        return ReplaySample(pinned.info(), self.format.read(core, pinned))

    def pin_piece(
        self,
        most: int,
        timeout: float | None,
        while_waiting: WhileWaiting | None = None,
        fitting_only: bool = True,
    ) -> _core.Pinned:
        """Draws as `draw_piece` does, and leaves the reading to the caller."""
        return self._core.draw(
            self._random, most, timeout, True, fitting_only, while_waiting=while_waiting
        )

    def _claim(
        self, size: int, timeout: float | None, while_waiting: WhileWaiting, claims: list[Revocable]
    ) -> ReplaySample:
        core = self._core
        if self._held or self._leftovers or (core.finished() and not core.can_sample(size)):
            raise TableFinishedError
        try:
            claim, info, _, _ = core.claim(self._random, None, size, timeout, while_waiting)
            claims.append(claim)
            assert self.format
            if len(claim) == size:
                return ReplaySample(info, self.format.read(core, claim))
        except DeadlineExceededError:
            raise
        except Exception:
            pass  # such as a batch that needs pieces; a plain draw meets any fault again
        raise TableFinishedError

    def draw_into(
        self, count: int, leaves: list[Array], claims: list[Revocable] | None = None
    ) -> SampleInfo | None:
        core, item_format = self._core, self.format
        if item_format is None or self._held or self._leftovers:
            return None
        if claims is None or not self.is_queue:
            out = item_format.output.unflatten(leaves)
            batch = _core.sample_ready((self.for_core(),), [count], out, 0, None)
            return batch and batch.info
        claim, info, _, _ = core.claim(self._random, None, count, 0, None)
        if len(claim) < count:
            return None  # which drops the claim
        claims.append(claim)
        item_format.gather(core, claim, leaves, True)
        return info

    def is_ready(self, count: int) -> bool:
        return count <= self._core.largest_batch() and self._core.can_sample(count)

    def can_be_put_off(self) -> bool:
        core = self._core
        if not self.is_queue or core.finished():
            return self.is_queue
        return core.can_insert(1) and not is_waited_on(self.attachment, "insert")

    def update_priorities(self, keys: Array, priorities: Array, timeout: float | None) -> int:
        return self._core.mutate(None, keys, priorities, timeout, any_keys=True)

    def delete(self, keys: Array, timeout: float | None) -> int:
        return self._core.mutate(keys, None, None, timeout, any_keys=True)

    def live_keys(self, keys: Array, timeout: float | None) -> Array:
        live: Array = self._core.look_up(keys, timeout, fitting_only=False).info().key
        return live

    def get(self, keys: Array, timeout: float | None) -> list[ReplaySample]:
        assert self.format
        pinned = self._core.look_up(keys, timeout, random=self._random)
        return [ReplaySample(pinned.info(), self.format.read(self._core, pinned))]

    def update_fields(self, update: FieldUpdate, timeout: float | None) -> int:
        assert self.format
        return update.apply(self._core, self.format, timeout)

    def timed_out(self, size: int, timeout: float | None) -> DeadlineExceededError:
        reason = self._core.missing_for_sample(max(1, size - self._held.count))
        holder = self._core.lock_holder()
        if holder > 0 and _is_stopped(holder):  # another PID namespace's is negative
            reason = f"process {holder} holds its lock and is stopped; resume or kill it"
        return DeadlineExceededError(
            f"timed out after {timeout:g} s waiting for a batch from table "
            f"{self.config.name!r}: {reason}"
        )


def is_waited_on(table: Attachment, call: str) -> bool:
    """Whether an "insert" or a "sample" waits for the table's limiter."""
    return any(waiter[1] == call for waiter in table.core.waiters())


def _is_stopped(pid: int) -> bool:
    with forks.delaying_forks():
        import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
