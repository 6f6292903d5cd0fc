"""Writing from a node that has no shard."""

from __future__ import annotations

import contextlib
import itertools
import math
import secrets
import threading
from typing import Any

import numpy as np

from shmreplay.common.arguments import Deadline
from shmreplay.common.log import logger
from shmreplay.data.formats import Format
from shmreplay.data.nests import Nest
from shmreplay.data.values import Lead
from shmreplay.errors import DeadlineExceededError, ServerStoppedError, TableFinishedError
from shmreplay.integrations.ray.courier import Courier
from shmreplay.integrations.ray.links import Call, Link, Links, Pauses, collect
from shmreplay.integrations.ray.parcels import Parcel
from shmreplay.integrations.ray.shard_table import MOST_SHARDS

_BYTES_WORTH_A_CALL = 1 << 20
_MOST_BYTES = 16 << 20
_LONGEST_TRUST = 1.0
"""For how many seconds a writer goes by the room that the limiters last had."""

_busy: set[RemoteWriter] = set()
"""The writers of this process that hold items."""


class _Delivery:
    """How far a parcel has got. It outlasts an interrupt, so that no item is sent twice."""

    def __init__(self, parcel: Parcel, most_a_call: int) -> None:
        self.parcel, self.most_a_call = parcel, most_a_call
        self.keys = [np.empty(0, np.int64)]
        self.done = 0
        self.call: Call | None = None
        self.in_call = 0

    @property
    def missing(self) -> int:
        return len(self.parcel) - self.done


class RemoteWriter:
    """Gives each write to the next shard in turn whose limiter has room.

    Writes that need not wait are gathered into one parcel, as far as the limiters last had room.
    Any other follows those, and waits. So limiters and timeouts act on both alike.
    """

    def __init__(self, links: Links, item_format: Format) -> None:
        self.links, self._config, self._format = links, links.config, item_format
        self._turns = itertools.count(secrets.randbelow(MOST_SHARDS))
        self._gathering, self._sending = threading.RLock(), threading.RLock()
        self._gathered: list[Parcel] = []
        self._count = self._size = 0
        self._under_way: _Delivery | None = None
        self._room, self._room_holds = 0, Deadline(0)
        self._failure: Exception | None = None
        cargo = f"the last items that were written to table {self._config.name!r} with wait=False"
        self._courier = Courier(cargo, links.patience)

    @property
    def holds_items(self) -> bool:
        return self in _busy

    def write(self, items: Nest, lead: Lead, priorities: Any, wait: bool, pauses: Pauses) -> Any:
        """Returns the keys, unless the items were only gathered."""
        self.links.check_process()
        parcel = Parcel.of(self._config, self._format, items, lead, priorities)
        if not wait and self._gather(parcel):
            return None
        self.flush(pauses)
        delivery = _Delivery(parcel, len(parcel))
        try:
            self._deliver(delivery, pauses)
        except BaseException as error:
            error.keys = np.concatenate(delivery.keys)  # type: ignore[attr-defined]
            raise
        return np.concatenate(delivery.keys)

    def _gather(self, parcel: Parcel) -> bool:
        with self._gathering:
            size = self._size + parcel.size()
            has_room = self._count + len(parcel) <= self._room and not self._room_holds.passed()
            # An exit handler's items would be too late for the courier.
            is_exiting = not threading.main_thread().is_alive()
            if not has_room or size > _MOST_BYTES or self._failure or is_exiting:
                return False
            self._count, self._size = self._count + len(parcel), size
            self._gathered.append(parcel.copy())
            _busy.add(self)
            self._courier.send_for(self.offer)
            if size > _BYTES_WORTH_A_CALL:
                self._courier.hurry()
            return True

    def flush(self, pauses: Pauses) -> None:
        """Waits until the items gathered so far have gone in, or raises why some never will."""
        while self.holds_items and not self.offer():
            if not pauses.sleep():
                raise DeadlineExceededError(
                    f"timed out after {pauses.timeout:g} s: earlier items that "
                    f"were written to table {self._config.name!r} with wait=False still wait for a "
                    f"rate limiter or an answer{self.links.describe_losses()}"
                )
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def offer(self) -> bool:
        """Sends what the limiters take now. Returns whether that was all gathered so far."""
        with self._sending, contextlib.suppress(DeadlineExceededError):
            self._go_on()
            with self._gathering:
                if self._gathered:
                    count, shards = self._count, len(self.links.all)
                    # Or one small shard could evict items for which the others have space.
                    most = max(self._config.max_size // 8, math.ceil(count / shards))
                    delivery = _Delivery(Parcel.joined(self._gathered), most)
                    self._under_way, self._gathered, self._room = delivery, [], self._room - count
                self._count = self._size = 0
            self._go_on()
            with self._gathering:
                if not self._gathered:
                    _busy.discard(self)
            return True
        self._room = 0
        return False

    def discard(self) -> None:
        with self._sending, self._gathering:
            self._gathered, self._under_way, self._count, self._size = [], None, 0, 0

    def _go_on(self) -> None:
        while (delivery := self._under_way) and delivery.missing:
            try:
                self._deliver(delivery, Pauses(0))
            except DeadlineExceededError:
                raise
            except Exception as error:
                lost = delivery.in_call or delivery.missing
                delivery.done, delivery.in_call = delivery.done + lost, 0
                message = f"{lost} items that were written with wait=False are given up: {error}"
                logger().warning("%s", message)
                self._failure, self._room = self._failure or type(error)(message), 0
        self._under_way = None

    def _deliver(self, delivery: _Delivery, pauses: Pauses) -> None:
        while missing := delivery.missing:
            if delivery.call is None:
                if delivery.in_call:
                    raise InterruptedError("Ctrl-C came as they were sent; they may have gone in")
                link = self._next_with_room(pauses, missing)
                delivery.in_call = min(missing, link.status.room, delivery.most_a_call)
                part = delivery.parcel[delivery.done : delivery.done + delivery.in_call]
                sent = part.compressed() if self._config.compress else part
                delivery.call = link.start("extend", sent)
            call = delivery.call
            if call.link.fault is None:
                left = pauses.left()
                self.links.await_answers([call], math.inf if left is None else left)
            collect([call], 0)
            if delivery.call is not call:  # A signal's handler has taken the answer.
                continue
            if call.done and not isinstance(call.result, tuple):
                delivery.call = None
            if call.value() is None:  # To send them elsewhere could insert them twice.
                raise (ServerStoppedError if call.done else DeadlineExceededError)(
                    f"shard {call.link.number} of table {self._config.name!r} was lost during a "
                    f"write ({call.link.fault}), so it may or may not have the items; later writes "
                    "go to the other shards"
                )
            keys, error = call.result
            delivery.call, delivery.in_call, delivery.done = None, 0, delivery.done + len(keys)
            delivery.keys.append(keys)
            if error and not isinstance(error, TableFinishedError):
                raise error
            # There may be room, to which a waiting writer on the shard's node has first claim.
            if not len(keys) and not error and not pauses.sleep():
                raise self._timed_out(pauses, missing)
        self._room = sum(link.status.room for link in self.links.all if link.takes_items)
        self._room_holds = Deadline(_LONGEST_TRUST)

    def _next_with_room(self, pauses: Pauses, missing: int) -> Link:
        links = self.links.current()
        for looks in itertools.count():
            if ready := [link for link in links if link.takes_items]:
                break
            if looks and links and all(link.status.finished for link in links):
                raise TableFinishedError(f"table {self._config.name!r} is finished")
            if looks and not pauses.sleep():
                raise self._timed_out(pauses, missing)
            links = self.links.fresh()
        return ready[next(self._turns) % len(ready)]

    def _timed_out(self, pauses: Pauses, missing: int) -> DeadlineExceededError:
        return DeadlineExceededError(
            f"timed out after {pauses.timeout:g} s with {missing} more to insert into table "
            f"{self._config.name!r}: no shard's rate limiter has room, and more samples are needed"
            f"{self.links.describe_losses()}"
        )


def catch_up(links: Links) -> None:
    """Begins any call but a write: lets it see what this process has written without waiting."""
    links.check_process()
    if _busy:
        for writer in busy_writers(links.token, links.config.name):
            writer.offer()


def flush_writers(token: str, table: str | None, timeout: float | None) -> None:
    pauses = Pauses(timeout)
    for writer in busy_writers(token, table):
        writer.flush(pauses)


def busy_writers(token: str, table: str | None = None) -> list[RemoteWriter]:
    """Lists this process's writers that hold items for a server, or for one of its tables."""
    writers = [writer for writer in tuple(_busy) if writer.links.token == token]
    return [writer for writer in writers if table in (None, writer.links.config.name)]
