"""The items of one writer that a rate limiter has not admitted yet."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import threading
import time
import weakref

from shmreplay.arguments import Deadline, real_number, whole_number
from shmreplay.compat.connection import Connection
from shmreplay.compat.destination import Destination, Item
from shmreplay.errors import DeadlineExceededError, ServerStoppedError, TableFinishedError

MOST_ITEMS = 4096
MOST_BYTES = 64 << 20
EXIT_PATIENCE = 5.0
"""How long a process that is ending waits for an item that no `close` has vouched for."""

_FAILED_WAITS = (DeadlineExceededError, ServerStoppedError, TableFinishedError)
_SLICE = 1.0
_WARN_AFTER = 30.0
_log = logging.getLogger("shmreplay")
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
    """Inserts items in order: at once if the limiter allows, and otherwise from a thread.

    The thread exists only while items wait. It ends at an error, and leaves the item in place; the
    writer's next call then tries that item itself, and so raises the error if it still stands.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._destinations: dict[str, Destination] = {}
        self._forget_items()
        _backlogs.add(self)

    def _forget_items(self) -> None:
        self._items: collections.deque[Item] = collections.deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._sending = False
        self._timed_out = False
        self._vouched = False
        self._warned = False

    def destination(self, table: str) -> Destination:
        if table not in self._destinations:
            self._destinations[table] = Destination(self._connection.table(table))
        return self._destinations[table]

    def add(self, item: Item) -> None:
        """Waits while the backlog is full. If it raises, the item was not taken."""
        if not self._items:
            try:
                return item.insert(0)
            except DeadlineExceededError:
                pass
        size = item.size()
        with self._changed:
            self._resume()
            while len(self._items) >= MOST_ITEMS or self._bytes >= MOST_BYTES:
                if not self._changed.wait(_WARN_AFTER) and not self._warned:
                    self._warned = True
                    _log.warning("a writer's backlog is full: %s", self._explain())
                self._resume()
            self._items.append(item)
            self._bytes += size
            self._resume()

    def flush(self, most_left: int, timeout_ms: float | None) -> None:
        if type(most_left) is not int or most_left < 0:
            most_left = whole_number("block_until_num_items", most_left, 0)
        timeout = seconds_of(timeout_ms)
        if len(self._items) > most_left and not self._wait(most_left, timeout):
            self._timed_out = True
            raise DeadlineExceededError(
                f"timed out after {timeout_ms:g} ms: {self._explain()}; they stay queued"
            )
        self._timed_out = False

    def close(self) -> None:
        """Waits for no limiter. What is left goes in later, and the process stays to see to it.

        A caller who closes after a timeout has given up, and would not expect exit to wait.
        """
        self._vouched = not self._timed_out
        self._wait(0, 0)

    def _wait(self, most_left: int, timeout: float | None) -> bool:
        deadline = Deadline(timeout)
        with self._changed:
            while True:
                self._resume()
                if len(self._items) <= most_left:
                    return True
                if not deadline.passed():
                    self._changed.wait(deadline.left())
                # A timeout is for waiting on the limiter, not on the thread.
                elif not (self._items[0].destination.core.can_insert(1) and self._changed.wait(1)):
                    return False

    def _explain(self) -> str:
        with self._changed:
            tables = sorted({item.destination.name for item in self._items})
            return f"{len(self._items):,} items wait for tables {tables} to be sampled"

    def _resume(self) -> None:
        """With the lock held."""
        if self._sending:
            return
        with contextlib.suppress(DeadlineExceededError):
            while self._items:
                self._items[0].insert(0)
                self._bytes -= self._items.popleft().size()
        if self._items:
            self._sending = True
            try:
                _Sender(target=self._send, name="shmreplay writer", daemon=False).start()
            except RuntimeError:
                self._sending = False
                raise

    def _send(self) -> None:
        try:
            while self._send_first():
                with self._changed:
                    self._bytes -= self._items.popleft().size()
                    self._changed.notify_all()
                    if not self._items:
                        self._sending = False
                        return
            reason = "the process is ending"
        except Exception as error:
            reason = str(error)
        with self._changed:
            _log.warning("%d items of a writer have not gone in: %s", len(self._items), reason)
            self._sending = False
            self._changed.notify_all()

    def _send_first(self) -> bool:
        """False if the process should end without it."""
        ending_since = None
        while True:
            with contextlib.suppress(DeadlineExceededError):
                self._items[0].insert(_SLICE)
                return True
            if not _process_is_ending():
                continue
            if self._connection.ends_with_this_process():
                return False
            ending_since = ending_since or time.monotonic()
            if time.monotonic() - ending_since >= EXIT_PATIENCE:
                if not self._vouched:
                    return False
                if not self._warned:
                    self._warned = True
                    _log.warning("a closed writer holds up the exit: %s", self._explain())


class _Sender(threading.Thread):
    """Not a daemon: Python waits for it at exit, also in a child that skips `atexit`."""


def _process_is_ending() -> bool:
    threads = threading.enumerate()
    return all(isinstance(one, _Sender) or one.daemon or not one.is_alive() for one in threads)


def _leave_items_to_the_parent() -> None:
    for backlog in _backlogs:
        backlog._forget_items()


os.register_at_fork(after_in_child=_leave_items_to_the_parent)
