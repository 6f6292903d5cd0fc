"""The way into all the shards of a table."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from shmreplay import _core
from shmreplay.common import forks
from shmreplay.common.arguments import Deadline, flag, seconds, whole_number
from shmreplay.common.log import logger
from shmreplay.common.sealed import Sealed
from shmreplay.data.field_updates import read_update
from shmreplay.data.formats import make_format
from shmreplay.data.nests import Nest
from shmreplay.data.outputs import Outputs
from shmreplay.data.schema import Schema
from shmreplay.data.values import Lead
from shmreplay.data.views import PLAIN_SAMPLE, View
from shmreplay.errors import DeadlineExceededError, ServerStoppedError, TableNotFoundError
from shmreplay.handle.batches import Batches
from shmreplay.handle.table_handle import TableHandle
from shmreplay.integrations.ray import saving
from shmreplay.integrations.ray.checks import checked_keys, checked_priorities
from shmreplay.integrations.ray.cluster_info import ClusterInfo, cluster_info
from shmreplay.integrations.ray.cluster_source import ClusterSource
from shmreplay.integrations.ray.held_items import Store, store_for
from shmreplay.integrations.ray.links import Links, Pauses, this_node
from shmreplay.integrations.ray.remote_writer import (
    RemoteWriter,
    busy_writers,
    catch_up,
    flush_writers,
)
from shmreplay.integrations.ray.shard_actor import Plan
from shmreplay.integrations.ray.shard_reads import ShardReads
from shmreplay.replay_sample import ReplaySample
from shmreplay.storage.kinds import absolute_path
from shmreplay.table import Table

_LOCAL_CALLS = ("borrow", "claim", "episodes", "get", "keys", "reserve", "stream")


class ClusterHandle(Sealed):
    """A handle of all the shards of a table, with the calls of `shmreplay.Handle`.

    `attach` makes it. It is thread-safe, and can be passed to Ray's tasks and actors. Timeouts are
    in seconds. Whatever the timeout, a shard is given the server's `patience` to answer.

    Example:
        >>> from shmreplay.integrations.ray import attach
        >>> replay = attach("replay")
        >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
        >>> keys = replay.extend({"obs": np.zeros((4, 3)), "reward": np.ones(4)})
        >>> replay.insert({"obs": np.ones(3), "reward": 0.0}, wait=False)
        >>> replay.flush()
        >>> batch = replay.sample(32)
        >>> replay.update_priorities(batch.info.key, np.ones(32), wait=False)
        >>> replay.delete(keys)
        4
        >>> replay.finish()
        >>> replay.reset()
        >>> replay.close()
    """

    def __init__(
        self,
        plan: Plan,
        table: str,
        actors: list[Any],
        seed: int | None = None,
        view: View = PLAIN_SAMPLE,
    ) -> None:
        if table not in plan.tables:
            raise TableNotFoundError(
                f"sharded server {plan.name!r} has no table {table!r}; it has {list(plan.tables)}"
            )
        config = plan.tables[table]
        self._plan = plan
        self._actors = actors
        self._config = config
        self._schema = Schema.from_json(config.signature) if config.signature else None
        self._format = make_format(self._schema, config.items, config.leaf_options)
        self._links = Links(plan, table, actors)
        seed = None if seed is None else whole_number("seed", seed, 0, 2**128)
        self._random, self._store = np.random.default_rng(seed), store_for(self._links)
        self._view, self._reads = view, ShardReads(config, self._format, view)
        self._writer = RemoteWriter(self._links, self._format)
        self._local: TableHandle | None = None
        self._closed = False

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError(f"this handle of table {self._config.name!r} is closed; attach again")

    def _begin(self, timeout: float | None = None) -> Links:
        """Begins any call but a write. A bad timeout is refused before any shard has acted."""
        seconds(timeout)
        self._check_open()
        catch_up(self._links)
        return self._links

    def _require_all(self, timeout: float | None, outcome: str, *call: Any) -> list[Any]:
        return self._begin(timeout).require_all(*call, outcome=outcome, timeout=timeout)

    def local(self, *, timeout: float | None = 30.0, seed: int | None = None) -> TableHandle:
        """Returns the ordinary handle of this node's shard. After that shard's restart, ask again.

        Args:
            timeout: How long to wait for a shard that is down.
            seed: Makes the handle's draws repeatable.

        Raises:
            TableNotFoundError: This node has no shard.
            ServerStoppedError: Its shard stayed down.

        Example:
            >>> key = replay.local().insert({"obs": np.zeros(3), "reward": 1.0})
            >>> len(replay)
            1
        """
        links, pauses = self._begin(), Pauses(timeout)
        while True:
            links.ask(links.nearby() or links.all, "ping")
            handle = self._attach_nearby(seed)
            if handle is not None:
                return handle
            if not links.nearby():
                raise TableNotFoundError(
                    f"node {this_node()} has no shard of table {self._config.name!r}; write "
                    "through the cluster handle's insert and extend"
                )
            links.working()
            if not pauses.sleep():
                raise ServerStoppedError(f"this node's shard is down{links.describe_losses()}")

    def _attach_nearby(self, seed: int | None = None) -> TableHandle | None:
        for link in self._links.nearby():
            if attachment := link.attachment:
                return TableHandle(link.server, self._config.name, attachment, seed, self._view)
        return None

    def _write(
        self, call: str, items: Nest, priorities: Any, wait: bool, timeout: float | None
    ) -> Any:
        """Writes to this node's shard if it has one that is well, and otherwise to the others."""
        wait, began = wait is True or flag("wait", wait), time.monotonic()
        if (local := self._local_for_writing(call)) is not None:
            try:
                write = local.insert if call == "insert" else local.extend
                keys = write(items, priorities, timeout=timeout)
                return keys if wait else None
            except ServerStoppedError as error:  # Another shard takes it, or this one's restart.
                if len(error.keys):
                    raise
                timeout = timeout and max(0, timeout - (time.monotonic() - began))
        lead: Lead = () if call == "insert" else (None,)
        keys = self._writer.write(items, lead, priorities, wait, Pauses(timeout, self._check_open))
        return None if not wait else keys if lead else int(keys[0])

    def _local_for_writing(self, call: str) -> TableHandle | None:
        if (local := self._local) is not None:
            try:
                local._running()
                return local
            except ServerStoppedError:
                self._local = None
        self._check_open()
        self._links.check_process()
        if items := self._config.items:
            raise ValueError(
                f"table {self._config.name!r} holds {items.kind}, so it takes steps through "
                f"handle.local().stream(), not {call}()"
            )
        if not self._writer.holds_items:  # which must not be overtaken
            self._links.current()
            self._local = self._attach_nearby()
        return self._local

    def insert(
        self,
        item: Nest,
        priority: float | None = None,
        *,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Inserts an item into this node's shard or, where there is none, into the others in turn.

        Args:
            item: A nest that fits the signature.
            priority: By default, the highest in the shard that gets the item, or 1.
            wait: If False, an item for another node is checked and copied now, and sent with
                others within 50 ms. That is far faster. It still waits for a full rate limiter.
            timeout: How long to wait for a rate limiter. None waits for ever.

        Returns:
            The item's key. Without `wait`, None.

        Raises:
            ServerStoppedError: The shard was lost on the way, and may or may not have the item.
            ReplayError: As for `flush`. This item was then not inserted.
        """
        return self._write("insert", item, priority, wait, timeout)

    def extend(
        self,
        items: Nest,
        priorities: Any = None,
        *,
        wait: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Inserts many items, into the shards that `insert` would choose.

        Args:
            items: A nest with a leading batch axis.
            priorities: One for all items or one each. By default, as for `insert`.
            wait, timeout: As for `insert`.

        Returns:
            The keys, or None without `wait`. An error's `keys` are those of the items that went in.
        """
        return self._write("extend", items, priorities, wait, timeout)

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the items that this process wrote with `wait=False` are in their shards.

        Args:
            timeout: How long to wait for the rate limiters. None waits for ever.

        Raises:
            DeadlineExceededError: The time ran out. The items are still on their way.
            ReplayError: Some are given up, as the table was finished or their shard was lost.
        """
        self._begin(timeout)
        flush_writers(self._links.token, self._config.name, timeout)
        self._writer.flush(Pauses(timeout))

    def view(
        self, reads: Nest = None, *, n_step: int | None = None, discount: float | None = None
    ) -> ClusterHandle:
        """Makes a handle of the same table, for which the shards send only what is asked for.

        Args:
            reads, n_step, discount: As for `TableHandle.view`.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> replay.view("reward").sample(2).data.tolist()
            [1.0, 1.0]
        """
        self._check_open()
        view = View.of(self._config, reads, n_step, discount)
        handle, sent = object.__new__(ClusterHandle), ShardReads(self._config, self._format, view)
        vars(handle).update(vars(self), _view=view, _reads=sent, _local=None)
        return handle

    def sample(
        self, batch_size: int, *, out: Nest = None, timeout: float | None = None
    ) -> ReplaySample:
        """Draws a batch from all the shards.

        Args:
            batch_size: How many items.
            out: A nest of arrays, shaped like the data, to fill in place.
            timeout: How long to wait for the rate limiters. None waits for ever.

        Returns:
            A `ReplaySample`, whose probabilities and sizes are those of the whole table.

        Raises:
            DeadlineExceededError: The time ran out. What was drawn comes with the next batch.
            TableFinishedError: The table is finished, and has too few samples left.
        """
        source, count = self._source(), _core.batch_size(batch_size)
        output = source.format.output
        outputs = None if out is None else Outputs(output, out, count)
        info, data = batch = source.draw(count, Deadline(timeout), self._check_open)
        if outputs is None:
            return batch
        for target, leaf in zip(outputs.arrays, output.flatten(data), strict=True):
            target[...] = leaf
        outputs.finish()
        return ReplaySample(info, out)

    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 0,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> Batches:
        """Returns an iterator of batches, which ends when every shard is finished and drained.

        Args:
            batch_size: How many items make a batch.
            prefetch: A thread draws up to this many batches ahead, half of them with each call.
            drop_last: Whether to drop a last batch that is smaller.
            timeout: How long to wait for each batch. None waits for ever.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> batches = replay.batches(32, prefetch=16)
            >>> next(batches).data["obs"].shape
            (32, 3)
            >>> batches.close()
        """
        ahead = whole_number("prefetch", prefetch, 0)
        at_once = max(1, ahead // 2)
        return Batches(self._source(at_once), batch_size, ahead - at_once + 1, drop_last, timeout)

    def _source(self, at_once: int = 1) -> ClusterSource:
        self._check_open()
        # What an iterator has drawn ahead ends with it, if it can be drawn again.
        store = self._store if at_once == 1 or self._config.max_times_sampled else Store()
        return ClusterSource(self._links, self._reads, store, self._random, at_once)

    def update_priorities(
        self, keys: Any, priorities: Any, *, wait: bool = True, timeout: float | None = None
    ) -> int | None:
        """Sets the priorities of items, each in its own shard.

        Args:
            keys, priorities: Arrays of one shape.
            wait: If False, other nodes get their part with this handle's next call to them, or
                after 50 ms.
            timeout: How long to wait for a silent shard, if that is longer than `patience`.

        Returns:
            How many of the keys were live, which those of a lost shard are not. Without `wait`,
            None.

        Raises:
            TypeError, ValueError: A key or a priority is bad. No shard has changed.
        """
        self._begin(timeout)
        wait = flag("wait", wait)
        keys, priorities = checked_keys(keys), checked_priorities(self._config, priorities)
        if keys.shape != priorities.shape:
            raise ValueError(
                f"keys and priorities must have the same shape, not {keys.shape} and "
                f"{priorities.shape}"
            )
        live = self._source().set_priorities(keys, priorities, timeout, wait)
        return live if wait else None

    def update(
        self, keys: Any, fields: Nest, *, start: Any = 0, timeout: float | None = None
    ) -> int:
        """Gives the mutable fields of items new values, each in its own shard.

        Args:
            keys, fields, start: As for `TableHandle.update`.
            timeout: How long to wait for a silent shard, if that is longer than `patience`.

        Returns:
            How many of the keys were live, which those of a lost shard are not.

        Raises:
            SignatureError, ValueError: As `TableHandle.update` does. No shard has changed.

        Example:
            >>> replay.update([], {"reward": []})
            Traceback (most recent call last):
            ValueError: table 'replay' has no mutable fields...
        """
        links = self._begin(timeout)
        update = read_update(self._config, self._format, keys, fields, start)
        items = self._config.items
        if items and items.kind == "episodes" and len(owners := links.owners(update.keys)) > 1:
            # Only its shard knows an episode's length, so all check before any writes.
            with update.checking_ends() as ends:
                checks = [(link, ends.part(own)) for link, own in owners]
                links.ask_each("update_fields", checks, timeout)
        return self._source().update_fields(update, timeout)

    def delete(self, keys: Any, *, timeout: float | None = None) -> int:
        """Removes items, each from its own shard.

        Args:
            keys: The items' keys.
            timeout: How long to wait for a silent shard, if that is longer than `patience`.

        Returns:
            How many of the keys were live, which those of a lost shard are not.
        """
        links, keys = self._begin(timeout), checked_keys(keys)
        return links.change("delete", [(it, keys[own]) for it, own in links.owners(keys)], timeout)

    def expire(self, below: int, *, timeout: float | None = None) -> int:
        """Sets every shard's floor, and removes the items whose version is below it.

        Args:
            below: The least version to keep. It may be lower than the last.
            timeout: How long to wait for a silent shard, if that is longer than `patience`.

        Returns:
            How many items it removed.

        Raises:
            ValueError: The table was declared without `version=`.
            ServerStoppedError: A shard is lost. The others have the new floor.
            DeadlineExceededError: A shard stayed silent for the `timeout` that was given.

        Example:
            >>> replay.expire(3)
            Traceback (most recent call last):
            ValueError: ... version=...
        """
        floor = whole_number("below", below, -(2**63), 2**63 - 1)
        return sum(self._require_all(timeout, "not every shard has the new floor", "expire", floor))

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        incremental: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Has each shard write a checkpoint of its own.

        Args:
            path: The folder for them all, as each shard's node sees it.
            incremental: Whether each writes only the data that its checkpoint there lacks.
            timeout: How long to wait for a silent shard, and for a shard's lock.

        Raises:
            ServerStoppedError: A shard is lost.
            DeadlineExceededError: A shard stayed silent for the `timeout` that was given.

        Example:
            >>> replay.save("saved")
            >>> import os; sorted(os.listdir("saved"))
            ['shard-0-of-2', 'shard-1-of-2']
        """
        arguments = (self._config.name, absolute_path(path), flag("incremental", incremental))
        self.flush(timeout=self._begin(timeout).at_least_patience(timeout))
        self._require_all(timeout, "nothing was saved", "ping")
        saving.on_each(self._links, saving.save, *arguments, timeout, timeout=timeout)

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Replaces the contents with a checkpoint, once every shard has checked its part.

        Args:
            path: A folder that `save` wrote, with as many shards.
            allow_pickle: Needed for a table of Python objects, since sampling one can run any code.
            timeout: How long to wait for a silent shard, and for a shard's lock.

        Raises:
            ServerStoppedError: A shard is lost.
            DeadlineExceededError: A shard stayed silent for the `timeout` that was given.
            CheckpointError: A part is damaged, or does not fit.

        Example:
            >>> replay.save("saved")
            >>> replay.load("saved")
        """
        arguments = (self._config.name, absolute_path(path), flag("allow_pickle", allow_pickle))
        self._require_all(timeout, "nothing was loaded", "ping")
        saving.on_each(self._links, saving.verify, *arguments, timeout=timeout)
        self._forget_items()
        saving.on_each(self._links, saving.load, *arguments, timeout, timeout=timeout)
        self._links.ask_all("ping")

    def finish(self, *, timeout: float | None = None) -> None:
        """Ends the run on every shard.

        Args:
            timeout: How long to wait for a silent shard, if that is longer than `patience`.

        Raises:
            ServerStoppedError: A shard is lost.
            DeadlineExceededError: A shard stayed silent for the `timeout` that was given.
        """
        self.flush(timeout=self._begin(timeout).at_least_patience(timeout))
        self._require_all(timeout, "not every shard was finished", "finish")

    def reset(self, *, timeout: float | None = None) -> None:
        """Empties and reopens every shard.

        Args:
            timeout: How long to wait for a silent shard, if that is longer than `patience`.

        Raises:
            ServerStoppedError: A shard is lost.
            DeadlineExceededError: A shard stayed silent for the `timeout` that was given.
        """
        self._begin(timeout)
        self._forget_items()
        self._require_all(timeout, "not every shard was reset", "reset")

    def _forget_items(self) -> None:
        """Drops what was drawn from, or is still to go into, contents that are to be replaced."""
        for writer in busy_writers(self._links.token, self._config.name):
            writer.discard()
        with self._store.lock:
            self._store.by_view = {}

    @property
    def info(self) -> ClusterInfo:
        """The state of each shard, and the sums over those that answer."""
        return cluster_info(self._begin(), self._config, self.signature)

    @property
    def signature(self) -> Nest:
        """The table's nest of `Spec`s, or None if it has none."""
        return self._schema and self._schema.signature

    @property
    def table(self) -> Table:
        """The table as it was declared, with each shard's `max_size`. Its `info` stays empty."""
        return Table._from_config(self._config, self.signature)

    def __len__(self) -> int:
        """Counts the items, without those of lost shards."""
        return sum(link.status.size + link.status.claimed for link in self._begin().fresh())

    def _mix_source(self, seed: int | None) -> ClusterSource:
        """With no seed, this handle's decides."""
        self._check_open()
        random = np.random.default_rng(self._random.integers(2**63) if seed is None else seed)
        return ClusterSource(self._links, self._reads, store_for(self._links), random)

    if not TYPE_CHECKING:  # or a type checker would allow any name

        def __getattr__(self, name: str) -> NoReturn:
            message = f"'ClusterHandle' object has no attribute {name!r}"
            if name in _LOCAL_CALLS:
                message += f"; it works on this node's shard only, so use handle.local().{name}()"
            raise AttributeError(message)

    def close(self) -> None:
        """Delivers what was not waited for, and ends calls that wait for a limiter.

        Items that a limiter holds back for longer than `patience`, and changes for a shard that is
        lost, are sent on for as long as the process lives. Iterators of the handle live on.

        Raises:
            ReplayError: As for `flush`.
        """
        self._closed = True
        local, self._local = self._local, None
        if local is not None:
            local.close()
        links = self._links
        if forks.pid != links.pid:
            return
        links.await_answers([call for link in links.all for call in link.send_changes()])
        for link in links.all:
            link.courier.hurry()
            if link.fault is not None and link.is_owed_changes:
                logger().warning(
                    "shard %d of table %r is lost, and gets this handle's last updates and deletes "
                    "only if it is back before this process ends",
                    *(link.number, self._config.name),
                )
        try:
            self._writer.flush(Pauses(links.patience))
        except DeadlineExceededError as error:
            logger().warning("%s; they go in only if this process lives until then", error)

    def __enter__(self) -> ClusterHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return ClusterHandle, (self._plan, self._config.name, self._actors, None, self._view)

    def __repr__(self) -> str:
        name = f"{self._plan.name}/{self._config.name}"
        shown = f"ClusterHandle({name!r}, shards={len(self._actors)})"
        return shown if self._view == PLAIN_SAMPLE else f"{shown}.{self._view}"


if TYPE_CHECKING:
    from shmreplay.handle.protocol import Handle

    _BOTH_ARE_HANDLES: tuple[type[Handle], ...] = (TableHandle, ClusterHandle)
