"""The items of one writer that a rate limiter has not admitted yet."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
import weakref
from typing import NamedTuple

from shmreplay.common.arguments import Deadline, real_number, whole_number
from shmreplay.common.log import logger
from shmreplay.common.threads import Wakeup, start_thread
from shmreplay.errors import DeadlineExceededError, ServerStoppedError, TableFinishedError
from shmreplay.reverb.connection import Connection
from shmreplay.reverb.destination import Destination, Item

MOST_ITEMS = 4096
MOST_BYTES = 64 << 20
EXIT_PATIENCE = 5.0
"""How long a process that is ending waits for an item of a writer that was not closed."""

_FAILED_WAITS = (DeadlineExceededError, ServerStoppedError, TableFinishedError)
_NAME = "shmreplay writer"
_SLICE = 1.0
_POLL_AT_EXIT = 0.01
_WARN_AFTER = 30.0
_backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()


def seconds_of(timeout_ms: float | None) -> float | None:
    """Converts a timeout in milliseconds. As in Reverb, a negative one never ends."""
    if timeout_ms is None or real_number("timeout_ms", timeout_ms, finite=False) < 0:
        return None
    return float(timeout_ms) / 1000


def may_flush_after(error: BaseException | None) -> bool:
    """Says whether to flush as a `with` block ends: not after Ctrl-C, nor after a failed wait."""
    return error is None or (isinstance(error, Exception) and not isinstance(error, _FAILED_WAITS))


class _Queued(NamedTuple):
    item: Item
    size: int
    keys: list[int]
    """Holds the item's key once it is in its table."""


class Backlog:
    """Inserts each table's items in order: at once if its limiter allows, or else from a thread.

    A table has a thread only while items wait for it. The thread ends at an error, and leaves the
    item in place; the writer's next call tries that item itself, and so raises what still stands.
    Once the process is ending, no item is queued and no thread starts: an exit handler's thread
    would not be waited for, and a daemon thread could keep the process alive for ever.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._destinations: dict[str, Destination] = {}
        self._forget_items()
        _backlogs.add(self)

    def _forget_items(self) -> None:
        self._waiting: dict[Destination, collections.deque[_Queued]] = {}
        self._sending: set[Destination] = set()
        self._count = self._bytes = 0
        self._lock = threading.RLock()
        self._changed = Wakeup()
        self._timed_out = self._holds_up_exit = self._warned = False

    def destination(self, table: str) -> Destination:
        if table not in self._destinations:
            self._destinations[table] = Destination(self._connection.table(table))
        return self._destinations[table]

    def add(self, item: Item) -> None:
        """Inserts or queues the item, and waits while the backlog is full."""
        to = item.destination
        if not self._waiting.get(to):
            try:
                return item.insert(0)
            except DeadlineExceededError:
                pass
        if not self._await_room():
            return self._insert_at_exit(item)
        queued = _Queued(item, item.size(), [])
        with self._lock:
            items = self._waiting.setdefault(to, collections.deque())
            self._count += 1  # first, so that Ctrl-C cannot come between these three
            self._bytes += queued.size
            items.append(queued)
        self._start_sender(to)

    def _await_room(self) -> bool:
        """Returns False if the process is ending."""
        while not _process_is_ending():
            self._resume()
            if self._count < MOST_ITEMS and self._bytes < MOST_BYTES:
                return True
            if not self._await_change(_WARN_AFTER):
                self._warn("a writer's backlog is full")
        return False

    def _insert_at_exit(self, item: Item) -> None:
        # A daemon thread holds up nothing by waiting, but an exit handler does.
        is_handler = threading.current_thread() is threading.main_thread()
        self.flush(0, 1000 * EXIT_PATIENCE if is_handler else None)
        item.insert(EXIT_PATIENCE if is_handler else None)

    def flush(self, most_left: int, timeout_ms: float | None) -> None:
        most_left = whole_number("block_until_num_items", most_left, 0, sys.maxsize)
        timeout = seconds_of(timeout_ms)
        self._timed_out = self._count > most_left and not self._wait(most_left, timeout)
        if self._timed_out:
            raise DeadlineExceededError(
                f"timed out after {timeout_ms:g} ms: {self._explain()}; they stay queued"
            )

    def close(self) -> None:
        """Inserts what the limiters admit now, and has the process stay until the rest is in.

        A caller who closes after a timeout has given up, and would not expect exit to wait.
        """
        self._holds_up_exit = not self._timed_out
        # The threads log what a stopped server or a finished table can no longer take.
        with contextlib.suppress(*_FAILED_WAITS):
            self._wait(0, 0)

    def _wait(self, most_left: int, timeout: float | None) -> bool:
        deadline = Deadline(timeout)
        while True:
            self._resume()
            if self._count <= most_left:
                return True
            if not deadline.passed():
                self._await_change(_POLL_AT_EXIT if _process_is_ending() else deadline.left())
                continue
            # A timeout is for waiting on a limiter, not on a thread that has yet to wake.
            with self._lock:
                admitted = any(to.core.can_insert(1) for to in self._sending)
            if not self._await_change(_SLICE if admitted else 0):
                return self._count <= most_left

    def _await_change(self, timeout: float | None) -> bool:
        if self._lock._is_owned():  # type: ignore[attr-defined]
            raise RuntimeError(
                "a signal handler cannot wait for a writer whose call it has interrupted; set a "
                "flag in the handler, and flush from the loop"
            )
        return self._changed.wait(timeout)

    def _explain(self) -> str:
        with self._lock:
            return ", ".join(
                f"{len(items):,} items wait for table {to.name!r} to be sampled"
                for to, items in self._waiting.items()
                if items
            )

    def _warn(self, about: str) -> None:
        if not self._warned:
            self._warned = True
            logger().warning("%s: %s", about, self._explain())

    def _resume(self) -> None:
        """Tries the items that have no thread, so that their error reaches the writer's caller."""
        for to, items in self._waiting.items():
            if not items or to in self._sending:
                continue
            try:
                with self._lock:
                    while items and to not in self._sending:
                        items[0].item.insert_once(items[0].keys, 0)
                        self._remove_first(items)
            except DeadlineExceededError:
                self._start_sender(to)

    def _start_sender(self, to: Destination) -> None:
        if to not in self._sending and not _process_is_ending():
            start_thread(lambda: _Sender(target=self._send, args=[to], name=_NAME, daemon=False))

    def _remove_first(self, items: collections.deque[_Queued]) -> None:
        """Forgets an item that has gone in. Needs the lock."""
        self._count -= 1
        self._bytes -= items[0].size
        items.popleft()
        self._changed.notify()

    def _send(self, to: Destination) -> None:
        with self._lock:
            items = self._waiting[to]
            if not items or to in self._sending:
                return  # the caller or another thread was first
            self._sending.add(to)
        try:
            while self._insert_patiently(items[0]):
                with self._lock:
                    self._remove_first(items)
                    if not items:
                        self._sending.remove(to)
                        return
            reason = "the process is ending"
        except Exception as error:
            reason = str(error)
        with self._lock:
            logger().warning(
                "%d items have not gone into table %r: %s", len(items), to.name, reason
            )
            self._sending.remove(to)
            self._changed.notify()

    def _insert_patiently(self, queued: _Queued) -> bool:
        """Waits for the limiter. Returns False if the process should end without the item."""
        patience = None
        while True:
            with contextlib.suppress(DeadlineExceededError):
                queued.item.insert_once(queued.keys, _SLICE)
                return True
            if not _process_is_ending():
                continue
            if self._connection.ends_with_this_process():
                return False
            patience = patience or Deadline(EXIT_PATIENCE)
            if patience.passed():
                if not self._holds_up_exit:
                    return False
                self._warn("a closed writer holds up the exit")


class _Sender(threading.Thread):
    """Inserts waiting items. Python waits for it at exit, also in a child that skips `atexit`."""


def _process_is_ending() -> bool:
    """Whether only daemon threads, exit handlers and senders are left."""
    # Not the main thread's is_alive(): before Python 3.13, Ctrl-C inside it marks the thread dead.
    if not threading._SHUTTING_DOWN:  # type: ignore[attr-defined]
        return False
    threads = threading.enumerate()
    return all(isinstance(one, _Sender) or one.daemon or not one.is_alive() for one in threads)


def _leave_items_to_the_parent() -> None:
    for backlog in _backlogs:
        backlog._forget_items()


os.register_at_fork(after_in_child=_leave_items_to_the_parent)
