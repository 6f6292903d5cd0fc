"""Iterating over a table in batches."""

from __future__ import annotations

import abc
import collections
import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import cast

import numpy as np

from shmreplay import _core
from shmreplay.common.arguments import Deadline, seconds
from shmreplay.data.attachment import Attachment
from shmreplay.errors import DeadlineExceededError, TableFinishedError
from shmreplay.replay_sample import ReplaySample, SampleInfo

# How long close() waits for a prefetching thread, which notices within a slice of its wait.
_CLOSING_TIME = 1.0
# How long a consumer gives a thread that was blocked to notice new items.
_WAKE_UP_TIME = 0.05


class Batches(Iterator[ReplaySample]):
    """What every iterator of batches shares. A subclass says where they come from."""

    def __init__(self, batch_size: int, drop_last: bool, timeout: float | None) -> None:
        self._batch_size = _core.batch_size(batch_size)
        self._drop_last, self._timeout = drop_last, seconds(timeout)
        self._ended = self._closed = False
        self._pid = os.getpid()

    def __next__(self) -> ReplaySample:
        self._check_process()
        try:
            return self._draw(self._timeout)
        except DeadlineExceededError:
            raise self._timed_out() from None  # the core knows the last piece's timeout alone

    def close(self) -> None:
        """Ends the iteration, and drops the pieces drawn so far."""
        self._ended = self._closed = True

    @abc.abstractmethod
    def _draw(self, timeout: float | None) -> ReplaySample:
        """The next batch, or StopIteration. It can be called again after any other exception."""

    @abc.abstractmethod
    def _timed_out(self) -> DeadlineExceededError:
        """The error that says what the next batch lacks."""

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "an iterator belongs to the process that made it; call batches() here"
            )

    def _leave_if_closed(self) -> None:
        if self._closed:
            raise TableFinishedError


class TableBatches(Batches):
    """Draws whole batches when the limiter allows, and piece by piece otherwise.

    An exception keeps the pieces drawn so far, and the next call goes on from them.
    """

    def __init__(
        self,
        attachment: Attachment,
        random: _core.Random,
        batch_size: int,
        drop_last: bool,
        timeout: float | None,
    ) -> None:
        super().__init__(batch_size, drop_last, timeout)
        self._attachment, self._random = attachment, random
        self._pieces: list[ReplaySample] = []
        self._in_use = threading.Lock()

    def _missing(self) -> int:
        return self._batch_size - sum(len(piece.info.key) for piece in self._pieces)

    def _timed_out(self) -> DeadlineExceededError:
        core = self._attachment.core
        reason = core.missing_for_sample(self._missing() or self._batch_size)
        if (holder := core.lock_holder()) and _is_stopped(holder):
            reason = f"process {holder} holds its lock and is stopped; resume or kill it"
        return DeadlineExceededError(
            f"timed out after {self._timeout:g} s waiting for a batch from table "
            f"{self._attachment.config.name!r}: {reason}"
        )

    def _draw(self, timeout: float | None) -> ReplaySample:
        deadline = Deadline(timeout)
        if not self._in_use.acquire(timeout=-1 if timeout is None else timeout):
            raise DeadlineExceededError
        try:
            missing = self._missing()
            while missing and not self._ended:
                try:
                    self._pieces.append(self._draw_piece(missing, deadline))
                    missing -= len(self._pieces[-1].info.key)
                except TableFinishedError:
                    self._ended = True
            pieces, self._pieces = self._pieces, []
        finally:
            self._in_use.release()
        if self._closed or not pieces or (missing and self._drop_last):
            raise StopIteration
        if len(pieces) == 1:
            return pieces[0]
        assert self._attachment.format
        fields = zip(*(piece.info for piece in pieces), strict=True)
        data = self._attachment.format.concatenate([piece.data for piece in pieces])
        return ReplaySample(SampleInfo(*map(np.concatenate, fields)), data)

    def _draw_piece(self, most: int, deadline: Deadline) -> ReplaySample:
        core, item_format, leave = (
            self._attachment.core,
            self._attachment.format,
            self._leave_if_closed,
        )
        if item_format and item_format.direct:
            piece = core.sample_if_ready(
                self._random, item_format.direct, most, deadline.left(), leave
            )
            if piece:
                return piece
        pinned = core.draw(self._random, most, deadline.left(), piecewise=True, while_waiting=leave)
        assert self._attachment.format
        return ReplaySample(pinned.info(), self._attachment.format.read(core, pinned))


def _is_stopped(pid: int) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


class PrefetchedBatches(Iterator[ReplaySample]):
    """The same, with a thread that draws ahead. What it has drawn counts as sampled."""

    def __init__(self, batches: Batches, ahead: int) -> None:
        self._batches = batches
        self._shelf = _Shelf(batches, ahead)
        # The thread does not refer to this object, so dropping the iterator ends the thread.
        weakref.finalize(self, self._shelf.close)
        self._thread = threading.Thread(
            target=self._shelf.fill, name="shmreplay prefetch", daemon=True
        )
        self._thread.start()

    def __next__(self) -> ReplaySample:
        self._batches._check_process()
        return self._shelf.take()

    def close(self) -> None:
        """Ends the thread, and drops what it has drawn."""
        self._shelf.close()
        self._thread.join(_CLOSING_TIME)


class _Shelf:
    def __init__(self, batches: Batches, room: int) -> None:
        self._batches, self._room = batches, room
        self._ready: collections.deque[ReplaySample | Exception] = collections.deque()
        self._changed = threading.Condition()
        self._blocked = False
        self._closed = False

    def close(self) -> None:
        if os.getpid() == self._batches._pid:
            self._batches.close()
            with self._changed:
                self._closed = True
                self._ready.clear()
                self._changed.notify_all()

    def _wants_more(self) -> bool:
        """After an error, nothing more is drawn until the consumer has seen it."""
        failed = bool(self._ready) and isinstance(self._ready[-1], Exception)
        return self._closed or (len(self._ready) < self._room and not failed)

    def fill(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._wants_more)
                if self._closed:
                    return
            # No local keeps an error: once raised again, it refers to the consumer's iterator.
            try:
                self._put(self._batches._draw(None if self._blocked else 0))
            except Exception as error:
                self._put(error)

    def _put(self, result: ReplaySample | Exception) -> None:
        with self._changed:
            self._blocked = isinstance(result, DeadlineExceededError)
            if not self._blocked and not self._closed:
                self._ready.append(result)
            self._changed.notify_all()

    def take(self) -> ReplaySample:
        timeout = self._batches._timeout
        with self._changed:
            patience = None if timeout is None else max(timeout, _WAKE_UP_TIME)
            if not self._changed.wait_for(lambda: self._ready or self._closed, patience):
                # A timeout is for waiting on the table, not for a copy that is under way.
                self._changed.wait_for(lambda: self._ready or self._closed or self._blocked)
            if self._closed:
                raise StopIteration
            if not self._ready:
                raise self._batches._timed_out()
            self._closed = isinstance(self._ready[0], StopIteration)
            self._changed.notify_all()
            if isinstance(self._ready[0], Exception):
                raise cast(Exception, self._ready.popleft())
            return cast(ReplaySample, self._ready.popleft())
