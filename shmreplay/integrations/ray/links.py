"""A handle's calls to the shards of its table, and what it knows of each from their answers."""

from __future__ import annotations

import contextlib
import math
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import ray
from ray.exceptions import ActorDiedError, RayError

from shmreplay.common import forks
from shmreplay.common.arguments import Deadline, seconds
from shmreplay.common.log import logger
from shmreplay.coordinator import finding
from shmreplay.data.attachment import Attachment
from shmreplay.data.values import Array
from shmreplay.errors import DeadlineExceededError, ServerStoppedError
from shmreplay.integrations.ray.courier import Courier
from shmreplay.integrations.ray.shard_actor import Origin, Plan
from shmreplay.integrations.ray.shard_table import (
    KEYS_PER_SHARD,
    LEAST_KEY,
    Change,
    ShardTable,
    Status,
)

_OLDEST_STATUS = 1.0
_TIME_BETWEEN_PROBES = 0.1
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
# Ray puts a result of under 100 KiB in the reply itself, up to 10 MiB of them a call. A larger one
# goes through both nodes' object stores, which costs more than several parts do.
_PART_BYTES = 96 << 10
_MOST_INLINE_BYTES = 9 << 20
_MOST_KEPT_BYTES = 256 << 20
_MOST_DICTIONARY_BYTES = 512 << 20
_CHANGES = ("set_priorities", "update_fields", "delete")
_FOR_THE_LEDGER = ("finish", "reset", "expire")
"""These go through the actor even on its own node, so that it reports them at once."""


def require_cluster() -> None:
    """Raises unless Ray is connected, as it would otherwise start a cluster of its own."""
    if not ray.is_initialized():
        raise RuntimeError("this process is not connected to Ray; call ray.init() first")


def this_node() -> str:
    require_cluster()
    return ray.get_runtime_context().get_node_id()


class Call:
    """One operation on one shard. Once `done`, `result` is its result, its error or None.

    None means that the shard was lost.
    """

    def __init__(self, link: Link, references: list[Any], work: tuple[Any, ...] = ()) -> None:
        self.link, self.references, self.work = link, references, work
        self.began = time.monotonic()
        self.done = False
        self.result: Any = None
        self.reply_bytes = self.era = 0
        self.dictionaries: dict[int, bytes] = {}
        """Those that the shard was told it need not send."""

    def value(self) -> Any:
        if isinstance(self.result, Exception):
            raise self.result
        return self.result


class Link:
    """The way to one shard: shared memory while it is on this node and well, else its actor."""

    def __init__(self, plan: Plan, table: str, number: int, actor: Any) -> None:
        self.number = number
        self.server = plan.server_name(number)
        self._table = table
        self._actor = actor
        self.origin = Origin(plan.homes[number])
        self.status = Status()
        self.era = 0
        """How often its contents were reset or loaded since it last started."""
        self.fault: str | None = None if actor else "its actor has ended"
        """Why the shard counts as lost."""
        self.heard_at = -math.inf
        """When the call began that told of the status or the fault."""
        self.attachment: Attachment | None = None
        self._direct: ShardTable | None = None
        self.has_ended = actor is None
        """Whether the actor is gone for good, which only a call made after its death can show."""
        self._died_at = math.inf
        self._methods: dict[int, Any] = {}
        self._probe: Call | None = None
        self._deferred: list[Change] = []
        self._kept_bytes = 0
        """The size of the changes that were deferred because the shard is lost."""
        self._unconfirmed: dict[Call, list[Change]] = {}
        """The changes that have been sent, and are sent again if the shard was lost on the way."""
        cargo = f"its last updates and deletes to shard {number} of table {table!r}"
        self.courier = Courier(cargo, plan.patience)
        self.dictionaries: dict[int, bytes] = {}
        """Those of a table that compresses which the shard has sent."""
        self.most_dictionary_bytes = _MOST_DICTIONARY_BYTES // len(plan.homes)
        self._lock = threading.RLock()

    @property
    def is_gone(self) -> bool:
        """Whether it is no use to wait for the shard."""
        return self.has_ended or (self.fault is not None and self.origin.is_down)

    @property
    def takes_items(self) -> bool:
        return self.fault is None and self.status.room > 0 and not self.status.finished

    @property
    def is_owed_changes(self) -> bool:
        return bool(self._deferred or self._unconfirmed) and not self.is_gone

    def start(
        self, operation: str, *arguments: Any, reply_bytes: int = 0, alone: bool = False
    ) -> Call:
        """Begins a call. The deferred changes go with it, unless it is to go `alone`.

        A call to this node's shard is made later, by `collect`, while the others travel.
        """
        if (direct := self._direct) and operation not in _FOR_THE_LEDGER:
            return Call(self, [], (direct, operation, arguments))
        if self._actor is None:
            call = Call(self, [])
            call.done = True
            return call
        require_cluster()
        parts = 1 + reply_bytes // _PART_BYTES if reply_bytes < _MOST_INLINE_BYTES else 1
        with self._lock:
            if parts not in self._methods:
                self._methods[parts] = self._actor.call.options(num_returns=parts)
            deferred = [] if alone else self._deferred
            request = pickle.dumps((self._table, deferred, operation, arguments), 5)
            references = self._methods[parts].remote(request, parts)
            call = Call(self, references if parts > 1 else [references])
            changes = [*deferred, (operation, arguments)] if operation in _CHANGES else deferred
            if changes:
                self._unconfirmed[call] = changes
            if deferred:  # last, since Ctrl-C may repeat a change but must not lose one
                self._deferred, self._kept_bytes = [], 0
            return call

    def check_room(self) -> None:
        """Raises if no more changes can be kept for the shard."""
        if self._kept_bytes > _MOST_KEPT_BYTES and self.fault is not None and not self.is_gone:
            raise ServerStoppedError(
                f"shard {self.number} of table {self._table!r} is lost ({self.fault}), and "
                f"{self._kept_bytes:,} bytes of changes already wait for it, so this call changed "
                "nothing; try again once `info` shows every shard"
            )

    def defer(self, operation: str, *arguments: Any) -> None:
        """Keeps a change for the next call, for the courier, or until a lost shard is back."""
        if self._direct:
            self.complete(self.start(operation, *arguments))
            return
        with self._lock:
            if self.is_gone:  # and so are the items
                return
            self._deferred.append((operation, arguments))
            if self.fault is not None:
                self._kept_bytes += len(pickle.dumps(arguments, 5))
            self.courier.send_for(self._deliver)

    def send_changes(self) -> list[Call]:
        """Sends the deferred changes now, if there are any."""
        with self._lock:
            return [self.start("ping")] if self._deferred and ray.is_initialized() else []

    def _deliver(self) -> bool:
        self.attend()
        if self.fault is None:
            self.send_changes()
        return not self.is_owed_changes

    def complete(self, call: Call) -> None:
        """Makes a direct call, or takes an answer that Ray has ready."""
        if call.work:
            direct, operation, arguments = call.work
            status, call.result = direct.serve([], operation, arguments)
        else:
            try:
                reply = b"".join(ray.get(call.references))
            except RayError as error:
                if isinstance(error, ActorDiedError):
                    self._died_at = min(self._died_at, time.monotonic())
                    self.has_ended = call.began > self._died_at
                status = f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"
            else:
                origin, status, call.result = pickle.loads(reply)
                call.reply_bytes = len(reply)
                self._died_at, self.has_ended = math.inf, False
                earlier, self.origin = self.origin, Origin(*origin)
                if self.origin.loss not in (None, earlier.loss):
                    logger().warning("%s", self.origin.loss)
        with self._lock:
            if not isinstance(status, str):
                self._unconfirmed.pop(call, None)
                call.era = Status(*status).replacements - self.origin.replacements
            elif call.work and call.work[1] in _CHANGES:
                self._deferred.append(call.work[1:])
            elif call in self._unconfirmed:  # All go again, so that they keep their order.
                self._deferred[:0] = [it for sent in self._unconfirmed.values() for it in sent]
                self._unconfirmed = {}
            call.done = True
            self.note(call, status)

    def note(self, call: Call, status: tuple[Any, ...] | str) -> None:
        """Records the shard's status or fault, unless a later call has told of it."""
        with self._lock:
            if call.began < self.heard_at:
                return
            self.heard_at, names = call.began, (self.number, self._table)
            if isinstance(status, str):
                if self.fault is None:
                    logger().warning("shard %d of table %r is lost: %s", *names, status)
                self.fault, self.attachment, self._direct = status, None, None
                if self.is_owed_changes:
                    self.courier.send_for(self._deliver)
                return
            if self.fault is not None:
                logger().warning("shard %d of table %r is back", *names)
            self.status, self.era, self.fault = Status(*status), call.era, None
            if self._direct is None and self.origin.node == this_node():
                self._open()

    def _open(self) -> None:
        if self._deferred or self._unconfirmed:  # They must not be overtaken by direct ones.
            return
        with contextlib.suppress(ServerStoppedError):
            if record := finding.live_server(self.server):
                self.attachment = finding.open_table(record, self._table)
                self._direct = ShardTable(self.attachment)

    def attend(self) -> None:
        """Looks, without waiting, whether the changes have arrived and a lost shard is back."""
        with self._lock:
            if self._unconfirmed:
                collect(list(self._unconfirmed), 0)
            if self.fault is None:
                return
            if self._probe and not self._probe.done:
                collect([self._probe], 0)
            elif time.monotonic() - self.heard_at > _TIME_BETWEEN_PROBES:
                self._probe = self.start("ping", alone=True)


Parts = list[tuple[Link, Any]]


def collect(calls: Sequence[Call], timeout: float | None) -> None:
    """Completes those calls that are answered in that time."""
    for call in calls:
        if call.work and not call.done:
            call.link.complete(call)
    travelling = [call for call in calls if not call.done]
    if travelling:
        require_cluster()
        references = [reference for call in travelling for reference in call.references]
        missing = set(ray.wait(references, num_returns=len(references), timeout=timeout)[1])
        for call in travelling:
            if missing.isdisjoint(call.references):
                call.link.complete(call)


class Links:
    """The links to all the shards of a table."""

    def __init__(self, plan: Plan, table: str, actors: list[Any]) -> None:
        self.all = [Link(plan, table, number, actor) for number, actor in enumerate(actors)]
        self.config, self.token, self.patience = plan.tables[table], plan.token, plan.patience
        self._plan = plan
        self.pid = forks.pid

    def check_process(self) -> None:
        """Raises in a forked child, where Ray's threads are gone and any lock may be held."""
        if forks.pid != self.pid:
            raise RuntimeError(
                "Ray does not work in a forked process; give it handle.local(), or use a Ray task"
            )

    def at_least_patience(self, timeout: float | None) -> float | None:
        return seconds(max(timeout or 0, self.patience))

    def await_answers(self, calls: Sequence[Call], timeout: float | None = None) -> None:
        """Waits for answers for the patience, or a longer timeout. A silent shard is then lost."""
        waited = self.at_least_patience(timeout)
        collect(calls, waited)
        for call in calls:
            if not call.done:
                call.link.note(call, f"it gave no answer in {waited:g} s")

    def ask(
        self, links: Sequence[Link], operation: str, *arguments: Any, timeout: float | None = None
    ) -> list[Call]:
        calls = [link.start(operation, *arguments) for link in links]
        self.await_answers(calls, timeout)
        return calls

    def working(self) -> list[Link]:
        """Returns the links that are not known to be lost, without waiting."""
        for link in self.all:
            link.attend()
        links = [link for link in self.all if link.fault is None]
        if not links and all(link.has_ended for link in self.all):
            raise ServerStoppedError(f"sharded server {self._plan.name!r} has stopped")
        return links

    def current(self, since: float | None = None, empty_since: float = -math.inf) -> list[Link]:
        """Returns the working links, each with a status from after `since`, or a recent one.

        One that had nothing to give must also have said so after `empty_since`.
        """
        since = time.monotonic() - _OLDEST_STATUS if since is None else since
        links = self.working()
        stale = [
            link
            for link in links
            if link.attachment
            or link.heard_at < since
            or (link.heard_at < empty_since and not (link.status.credit and link.status.mass))
        ]
        self.ask(stale, "ping")
        return [link for link in links if link.fault is None]

    def fresh(self) -> list[Link]:
        """Returns the working links, having asked each for its status."""
        return self.current(math.inf)

    def nearby(self) -> list[Link]:
        """Returns the links to this node: its own shard, then any that Ray has moved here."""
        node = this_node()
        links = [link for link in self.all if link.origin.node == node]
        return sorted(links, key=lambda link: self._plan.homes[link.number] != node)

    def are_keys(self, numbers: Array) -> Array:
        could_be: Array = (numbers >= LEAST_KEY) & (numbers // KEYS_PER_SHARD < len(self.all))
        return could_be

    def owners(self, keys: Array) -> list[tuple[Link, Array]]:
        """Lists the shards that have some of the keys, each with a mask of its own."""
        self.working()
        if (strangers := keys[~self.are_keys(keys)]).size:
            raise ValueError(
                f"{strangers[0]} is not a key of any shard of table {self.config.name!r}; pass "
                "the keys that this table gave out, as in batch.info.key, and not positions"
            )
        numbers = keys // KEYS_PER_SHARD
        masks = [(link, numbers == link.number) for link in self.all]
        return [(link, own) for link, own in masks if np.count_nonzero(own)]

    def ask_each(self, operation: str, parts: Parts, timeout: float | None) -> list[Any]:
        """Gives each shard its own argument, and returns the answers. A lost one gives none."""
        calls = [link.start(operation, part) for link, part in parts if link.fault is None]
        self.await_answers(calls, timeout)
        return [call.result for call in calls if call.value() is not None]

    def change(self, operation: str, parts: Parts, timeout: float | None, wait: bool = True) -> int:
        """Does likewise, but keeps the change for a shard that is lost. Counts the live keys."""
        for link, _ in parts:
            link.check_room()
        later = [link for link, _ in parts if link.fault is not None or not wait]
        for link, part in parts:
            if link in later:
                link.defer(operation, part)
        return sum(self.ask_each(operation, [it for it in parts if it[0] not in later], timeout))

    def ask_all(self, operation: str, *arguments: Any, timeout: float | None = None) -> list[Call]:
        """Calls every shard. Lost ones are asked too, and one that is back answers."""
        calls = self.ask(self.all, operation, *arguments, timeout=timeout)
        self.working()
        return calls

    def require_all(
        self, operation: str, *arguments: Any, outcome: str, timeout: float | None = None
    ) -> list[Any]:
        """Returns every shard's result, or raises an error that begins with `outcome`.

        The operation must be repeatable: a lost shard is asked again, as it may be restarting.
        """
        pauses = Pauses(self.at_least_patience(timeout))
        calls = self.ask_all(operation, *arguments, timeout=timeout)
        while lost := [call.link for call in calls if call.value() is None]:
            if any(link.is_gone for link in lost) or not pauses.sleep() or pauses.passed():
                break
            for link in lost:
                calls[link.number] = link.start(operation, *arguments)
            collect(calls, pauses.left())
        else:
            return [call.result for call in calls]
        timed_out = timeout is not None and not any(link.is_gone for link in lost)
        error = DeadlineExceededError if timed_out else ServerStoppedError
        raise error(f"{outcome}{self.describe_losses()}; try again once `info` shows every shard")

    def describe_losses(self) -> str:
        lost = [link for link in self.all if link.fault is not None]
        return "".join(f"; shard {link.number} is lost ({link.fault})" for link in lost[:4])


class Pauses(Deadline):
    """The waits between looks at the shards, each longer than the last."""

    def __init__(
        self, timeout: float | None, while_waiting: Callable[[], object] = lambda: None
    ) -> None:
        super().__init__(timeout)
        self.while_waiting = while_waiting
        self._next = _SHORTEST_PAUSE

    def sleep(self) -> bool:
        """Pauses, or returns False if the deadline has passed. `while_waiting` may then raise."""
        left = self.left()
        if left == 0:
            return False
        time.sleep(self._next if left is None else min(self._next, left))
        self._next = min(2 * self._next, _LONGEST_PAUSE)
        self.while_waiting()
        return True
