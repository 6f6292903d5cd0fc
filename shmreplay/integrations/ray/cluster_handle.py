"""The way into all the shards of a table."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from shmreplay import _core
from shmreplay.common.arguments import seconds, whole_number
from shmreplay.data.formats import make_format
from shmreplay.data.nests import Nest
from shmreplay.data.outputs import Outputs
from shmreplay.data.schema import Schema
from shmreplay.data.values import Array
from shmreplay.errors import ServerStoppedError, TableNotFoundError
from shmreplay.handle.batches import Batches, PrefetchedBatches
from shmreplay.handle.table_handle import Keys, TableHandle
from shmreplay.integrations.ray import saving
from shmreplay.integrations.ray.checks import checked_keys, checked_priorities
from shmreplay.integrations.ray.cluster_batches import ClusterBatches
from shmreplay.integrations.ray.cluster_info import ClusterInfo, cluster_info
from shmreplay.integrations.ray.links import Call, Link, Links, Pauses, this_node
from shmreplay.integrations.ray.remote_writer import RemoteWriter
from shmreplay.integrations.ray.sampler import Sampler
from shmreplay.integrations.ray.shard_actor import Plan
from shmreplay.integrations.ray.shard_table import KEYS_PER_SHARD
from shmreplay.replay_sample import ReplaySample
from shmreplay.storage.kinds import absolute_path


class ClusterHandle:
    """Made by `attach`. It is thread-safe, and can be passed to Ray's tasks and actors.

    Its calls mean what those of a `TableHandle` do. A timeout is for the rate limiters; a shard is
    always given the server's `patience` to answer.
    """

    def __init__(self, plan: Plan, table: str, actors: list[Any], seed: int | None = None) -> None:
        if table not in plan.tables:
            raise TableNotFoundError(
                f"sharded server {plan.name!r} has no table {table!r}; it has {list(plan.tables)}"
            )
        self._plan, self._actors = plan, actors
        self._config = config = plan.tables[table]
        self._schema = Schema.from_json(config.signature) if config.signature else None
        self._format = make_format(self._schema, config.items)
        self._links = Links(plan, table, actors)
        seed = None if seed is None else whole_number("seed", seed, 0, 2**128)
        self._sampler = Sampler(self._links, config, self._format, seed)
        self._writer = RemoteWriter(self._links, config, self._format)
        self._local: TableHandle | None = None
        self._closed = False

    def _open_links(self) -> Links:
        if self._closed:
            raise ValueError(f"this handle of table {self._config.name!r} is closed; attach again")
        return self._links

    def local(self, *, timeout: float | None = 30.0, seed: int | None = None) -> TableHandle:
        """The ordinary handle of this node's shard. After that shard's restart, ask again."""
        links, pauses = self._open_links(), Pauses(timeout)
        while True:
            links.ask(links.nearby() or links.all, "ping")
            if (handle := self._attach_nearby(seed)) is not None:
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
                return TableHandle(link.server, self._config.name, attachment, seed)
        return None

    def _local_for_writing(self, call: str) -> TableHandle | None:
        links = self._open_links()
        if items := self._config.items:
            raise ValueError(
                f"table {self._config.name!r} holds {items.kind}, so it takes steps through "
                f"handle.local().stream(), not {call}()"
            )
        if (local := self._local) is not None:
            try:
                local._running()
                return local
            except ServerStoppedError:
                pass
        links.current()
        self._local = local = self._attach_nearby()
        return local

    def insert(
        self, item: Nest, priority: float | None = None, *, timeout: float | None = None
    ) -> int:
        """Into this node's shard or, where there is none, into the others in turn."""
        if (local := self._local_for_writing("insert")) is not None:
            return local.insert(item, priority, timeout=timeout)
        keys = self._writer.write(item, (), priority, Pauses(timeout, self._open_links))
        return int(keys[0])

    def extend(self, items: Nest, priorities: Any = None, *, timeout: float | None = None) -> Keys:
        """If it raises on the way, the error's `keys` are those of the items that went in."""
        if (local := self._local_for_writing("extend")) is not None:
            return local.extend(items, priorities, timeout=timeout)
        return self._writer.write(items, (None,), priorities, Pauses(timeout, self._open_links))

    def sample(
        self, batch_size: int, *, out: Nest = None, timeout: float | None = None
    ) -> ReplaySample:
        """A whole batch. What it has drawn when it raises goes into this handle's next one."""
        self._open_links()
        count = _core.batch_size(batch_size)
        outputs = None if out is None else Outputs(self._format.output, out, count)
        (batch,) = self._sampler.draw(count, timeout, while_waiting=self._open_links)
        if outputs is None:
            return batch
        info, data = batch
        for target, leaf in zip(outputs.arrays, self._format.output.flatten(data), strict=True):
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
        """Until every shard is finished and drained.

        With `prefetch`, a thread draws up to that many ahead, half of them with each call.
        """
        self._open_links()
        ahead = whole_number("prefetch", prefetch, 0)
        at_once = max(1, ahead // 2)
        batches = ClusterBatches(self._sampler, batch_size, at_once, drop_last, timeout)
        return PrefetchedBatches(batches, ahead - at_once + 1) if ahead else batches

    def update_priorities(
        self, keys: Any, priorities: Any, *, wait: bool = True, timeout: float | None = None
    ) -> int | None:
        """Returns how many of the keys were live, which those of a lost shard are not.

        Without `wait` it returns None, and other nodes get their part with this handle's next call
        to them, or after 50 ms.
        """
        _check_timeout(timeout)
        keys, priorities = checked_keys(keys), checked_priorities(self._config, priorities)
        if keys.shape != priorities.shape:
            raise ValueError(
                f"keys and priorities must have the same shape, not {keys.shape} and "
                f"{priorities.shape}"
            )
        updates = [
            (link, (keys[own].tobytes(), priorities[own].tobytes()))
            for link, own in self._owners(keys)
        ]
        if wait:
            return self._total([link.start("update", *update) for link, update in updates], timeout)
        for link, update in updates:
            link.defer(update)
        return None

    def delete(self, keys: Any, *, timeout: float | None = None) -> int:
        """Returns how many of the keys were live, which those of a lost shard are not."""
        _check_timeout(timeout)
        keys = checked_keys(keys)
        calls = [link.start("delete", keys[own]) for link, own in self._owners(keys)]
        return self._total(calls, timeout)

    def _owners(self, keys: Array) -> Iterator[tuple[Link, Array]]:
        numbers = keys // KEYS_PER_SHARD
        for link in self._open_links().working():
            if np.count_nonzero(own := numbers == link.number):
                yield link, own

    def _total(self, calls: list[Call], timeout: float | None) -> int:
        self._links.settle(calls, timeout)
        return sum(call.value() or 0 for call in calls)

    def save(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """Each shard writes a checkpoint of its own within `path`, as its node sees that folder."""
        _check_timeout(timeout)
        places = self._open_links().places("nothing was saved", timeout)
        saving.on_each(places, saving.save, self._config.name, absolute_path(path), timeout)

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Replaces the contents. No shard loads until all have checked their part."""
        _check_timeout(timeout)
        places = self._open_links().places("nothing was loaded", timeout)
        arguments = (self._config.name, absolute_path(path), allow_pickle)
        saving.on_each(places, saving.verify, *arguments)
        saving.on_each(places, saving.load, *arguments, timeout)
        self._sampler.forget()
        self._links.ask_all("ping")

    def finish(self, *, timeout: float | None = None) -> None:
        """Ends the run on every shard."""
        _check_timeout(timeout)
        self._open_links().require_all("finish", "not every shard was finished", timeout)

    def reset(self, *, timeout: float | None = None) -> None:
        """Empties and reopens every shard."""
        _check_timeout(timeout)
        links = self._open_links()
        self._sampler.forget()
        links.require_all("reset", "not every shard was reset", timeout)

    @property
    def info(self) -> ClusterInfo:
        return cluster_info(self._open_links(), self._config, self.signature)

    @property
    def signature(self) -> Nest:
        return self._schema and self._schema.signature

    def __len__(self) -> int:
        """Without the items of lost shards."""
        return sum(link.status.size for link in self._open_links().fresh())

    def close(self) -> None:
        """Delivers the updates that were not waited for. Iterators that it made live on."""
        self._closed = True
        local, self._local = self._local, None
        if local is not None:
            local.close()
        self._links.settle([call for link in self._links.all if (call := link.flush())])

    def __enter__(self) -> ClusterHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return ClusterHandle, (self._plan, self._config.name, self._actors)

    def __repr__(self) -> str:
        name = f"{self._plan.name}/{self._config.name}"
        return f"ClusterHandle({name!r}, shards={len(self._actors)})"


def _check_timeout(timeout: float | None) -> None:
    """Refuses a bad timeout before any shard has acted."""
    seconds(timeout)


if TYPE_CHECKING:
    from shmreplay.handle.protocol import Handle

    _BOTH_ARE_HANDLES: tuple[type[Handle], ...] = (TableHandle, ClusterHandle)
