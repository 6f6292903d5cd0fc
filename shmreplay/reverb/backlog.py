"""The items of one writer that a rate limiter has not admitted yet."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import weakref

from shmreplay.common.arguments import Deadline, real_number, whole_number
from shmreplay.common.log import logger
from shmreplay.errors import DeadlineExceededError, ServerStoppedError, TableFinishedError
from shmreplay.reverb.connection import Connection
from shmreplay.reverb.destination import Destination, Item

MOST_ITEMS = 4096
MOST_BYTES = 64 << 20
EXIT_PATIENCE = 5.0
"""How long a process that is ending waits for an item that no `close` has vouched for."""

_FAILED_WAITS = (DeadlineExceededError, ServerStoppedError, TableFinishedError)
_SLICE = 1.0
_WARN_AFTER = 30.0
_backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()


def seconds_of(timeout_ms: float | None) -> float | None:
    """As in Reverb, a negative timeout never ends."""
    if timeout_ms is None or real_number("timeout_ms", timeout_ms, finite=False) < 0:
        return None
    return float(timeout_ms) / 1000


def may_flush_after(error: BaseException | None) -> bool:
    """For the end of a `with` block: waiting must not hold up Ctrl-C, or repeat a failed wait."""
    return error is None or (isinstance(error, Exception) and not isinstance(error, _FAILED_WAITS))


class Backlog:
    """Inserts each table's items in order: at once if its limiter allows, or else from a thread.

    A table has a thread only while items wait for it. The thread ends at an error, and leaves the
    item in place; the writer's next call tries that item itself, and so raises what still stands.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._destinations: dict[str, Destination] = {}
        self._forget_items()
        _backlogs.add(self)

    def _forget_items(self) -> None:
        self._waiting: dict[Destination, collections.deque[Item]] = {}
        self._sending: dict[Destination, _Sender] = {}
        self._count = self._bytes = 0
        self._changed = threading.Condition()
        self._timed_out = self._vouched = self._warned = False

    def destination(self, table: str) -> Destination:
        if table not in self._destinations:
            self._destinations[table] = Destination(self._connection.table(table))
        return self._destinations[table]

    def add(self, item: Item) -> None:
        """Waits while the backlog is full. If it raises, the item was not taken."""
        to = item.destination
        if to not in self._waiting:
            try:
                return item.insert(0)
            except DeadlineExceededError:
                pass
        with self._changed:
            self._resume()
            while self._count >= MOST_ITEMS or self._bytes >= MOST_BYTES:
                if not self._changed.wait(_WARN_AFTER):
                    self._warn("a writer's backlog is full")
                self._resume()
            self._waiting.setdefault(to, collections.deque()).append(item)
            self._count += 1
            self._bytes += item.size()
            self._start_sender(to)

    def flush(self, most_left: int, timeout_ms: float | None) -> None:
        most_left = whole_number("block_until_num_items", most_left, 0, sys.maxsize)
        timeout = seconds_of(timeout_ms)
        self._timed_out = self._count > most_left and not self._wait(most_left, timeout)
        if self._timed_out:
            raise DeadlineExceededError(
                f"timed out after {timeout_ms:g} ms: {self._explain()}; they stay queued"
            )

    def close(self) -> None:
        """Waits for no limiter. What is left goes in later, and the process stays to see to it.

        A caller who closes after a timeout has given up, and would not expect exit to wait.
        """
        self._vouched = not self._timed_out
        # The threads log what a stopped server or a finished table can no longer take.
        with contextlib.suppress(*_FAILED_WAITS):
            self._wait(0, 0)

    def _wait(self, most_left: int, timeout: float | None) -> bool:
        deadline = Deadline(timeout)
        with self._changed:
            while True:
                self._resume()
                if self._count <= most_left:
                    return True
                if not deadline.passed():
                    self._changed.wait(deadline.left())
                    continue
                # A timeout is for waiting on a limiter, not on a thread that has yet to wake.
                admitted = any(to.core.can_insert(1) for to in self._waiting)
                if not (admitted and self._changed.wait(_SLICE)):
                    return False

    def _explain(self) -> str:
        with self._changed:
            return ", ".join(
                f"{len(items):,} items wait for table {to.name!r} to be sampled"
                for to, items in self._waiting.items()
            )

    def _warn(self, about: str) -> None:
        if not self._warned:
            self._warned = True
            logger().warning("%s: %s", about, self._explain())

    # These three need the lock.

    def _resume(self) -> None:
        for to in self._waiting.keys() - self._sending.keys():
            with contextlib.suppress(DeadlineExceededError):
                while to in self._waiting:
                    self._waiting[to][0].insert(0)
                    self._remove_first(to)
            self._start_sender(to)

    def _start_sender(self, to: Destination) -> None:
        if to in self._waiting and to not in self._sending:
            sender = _Sender(target=self._send, args=[to], name="shmreplay writer", daemon=False)
            sender.start()
            self._sending[to] = sender

    def _remove_first(self, to: Destination) -> None:
        self._bytes -= self._waiting[to].popleft().size()
        self._count -= 1
        if not self._waiting[to]:
            del self._waiting[to]
            self._sending.pop(to, None)
        self._changed.notify_all()

    def _send(self, to: Destination) -> None:
        with self._changed:
            if self._sending.get(to) is not threading.current_thread():
                return  # Ctrl-C came between this thread's start and its record
            items = self._waiting[to]
        try:
            while self._insert_patiently(items[0]):
                with self._changed:
                    self._remove_first(to)
                    if not items:
                        return
            reason = "the process is ending"
        except Exception as error:
            reason = str(error)
        with self._changed:
            logger().warning(
                "%d items have not gone into table %r: %s", len(items), to.name, reason
            )
            self._sending.pop(to, None)
            self._changed.notify_all()

    def _insert_patiently(self, item: Item) -> bool:
        """False if the process should end without it."""
        patience = None
        while True:
            with contextlib.suppress(DeadlineExceededError):
                item.insert(_SLICE)
                return True
            if not _process_is_ending():
                continue
            if self._connection.ends_with_this_process():
                return False
            patience = patience or Deadline(EXIT_PATIENCE)
            if patience.passed():
                if not self._vouched:
                    return False
                self._warn("a closed writer holds up the exit")


class _Sender(threading.Thread):
    """Not a daemon: Python waits for it at exit, also in a child that skips `atexit`."""


def _process_is_ending() -> bool:
    threads = threading.enumerate()
    return all(isinstance(one, _Sender) or one.daemon or not one.is_alive() for one in threads)


def _leave_items_to_the_parent() -> None:
    for backlog in _backlogs:
        backlog._forget_items()


os.register_at_fork(after_in_child=_leave_items_to_the_parent)
