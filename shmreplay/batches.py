"""Iterating over a table in batches."""

from __future__ import annotations

import collections
import os
import threading
import weakref
from collections.abc import Iterator

import numpy as np

from shmreplay import _core
from shmreplay.arguments import Deadline, seconds
from shmreplay.errors import DeadlineExceededError, TableFinishedError
from shmreplay.index.attachment import Attachment
from shmreplay.replay_sample import ReplaySample, SampleInfo

# How long a prefetching thread waits before it looks whether it is still wanted.
_THREAD_WAIT = 1.0
# How long a consumer gives a thread that was blocked to notice new items.
_WAKE_UP_TIME = 0.05


class Batches(Iterator[ReplaySample]):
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
        self._attachment, self._random = attachment, random
        self._batch_size = self._missing = _core.batch_size(batch_size)
        self._drop_last, self._timeout = drop_last, seconds(timeout)
        self._pieces: list[ReplaySample] = []
        self._ended = False
        self._pid = os.getpid()
        self._in_use = threading.Lock()

    def __next__(self) -> ReplaySample:
        self._check_process()
        return self._draw(self._timeout)

    def close(self) -> None:
        self._ended = True

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "an iterator belongs to the process that made it; call batches() here"
            )

    def _timed_out(self) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"timed out after {self._timeout:g} s waiting for a batch from table "
            f"{self._attachment.config.name!r}: "
            f"{self._attachment.core.missing_for_sample(self._missing)}"
        )

    def _draw(self, timeout: float | None) -> ReplaySample:
        deadline = Deadline(timeout)
        if not self._in_use.acquire(timeout=-1 if timeout is None else timeout):
            raise self._timed_out()
        try:
            while self._missing and not self._ended:
                self._draw_piece(deadline)
            pieces, short = self._pieces, self._missing
            self._pieces, self._missing = [], self._batch_size
        finally:
            self._in_use.release()
        if not pieces or (short and self._drop_last):
            raise StopIteration
        if len(pieces) == 1:
            return pieces[0]
        assert self._attachment.format
        fields = zip(*(piece.info for piece in pieces), strict=True)
        data = self._attachment.format.concatenate([piece.data for piece in pieces])
        return ReplaySample(SampleInfo(*map(np.concatenate, fields)), data)

    def _draw_piece(self, deadline: Deadline) -> None:
        core = self._attachment.core
        try:
            pinned = core.draw(self._random, self._missing, deadline.left(), piecewise=True)
        except TableFinishedError:
            self._ended = True
            return
        assert self._attachment.format
        self._pieces.append(ReplaySample(pinned.info(), self._attachment.format.read(core, pinned)))
        self._missing -= len(pinned)


class PrefetchedBatches(Iterator[ReplaySample]):
    """The same, with a thread that draws ahead. What it has drawn counts as sampled."""

    def __init__(self, batches: Batches, ahead: int) -> None:
        self._batches = batches
        self._shelf = _Shelf(batches, ahead)
        # The thread does not refer to this object, so dropping the iterator ends the thread.
        weakref.finalize(self, self._shelf.close)
        threading.Thread(target=self._shelf.fill, name="shmreplay prefetch", daemon=True).start()

    def __next__(self) -> ReplaySample:
        self._batches._check_process()
        return self._shelf.take()

    def close(self) -> None:
        """Ends the thread, and drops what it has drawn."""
        self._shelf.close()


class _Shelf:
    def __init__(self, batches: Batches, room: int) -> None:
        self._batches, self._room = batches, room
        self._ready: collections.deque[ReplaySample | Exception] = collections.deque()
        self._changed = threading.Condition()
        self._blocked = False
        self._closed = False

    def close(self) -> None:
        if os.getpid() == self._batches._pid:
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
            result: ReplaySample | Exception
            try:
                result = self._batches._draw(_THREAD_WAIT if self._blocked else 0)
            except Exception as error:
                result = error
            with self._changed:
                self._blocked = isinstance(result, DeadlineExceededError)
                if not self._blocked:
                    self._ready.append(result)
                self._changed.notify_all()
            if isinstance(result, StopIteration):
                return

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
            result = self._ready.popleft()
            self._closed = isinstance(result, StopIteration)
            self._changed.notify_all()
        if isinstance(result, Exception):
            raise result
        return result
