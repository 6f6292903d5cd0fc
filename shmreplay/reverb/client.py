"""Reverb's client, on the same tables as the handle."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmreplay import _core
from shmreplay.common.arguments import Deadline, whole_number
from shmreplay.coordinator.checkpointing import request_checkpoint
from shmreplay.data.nests import Nest
from shmreplay.data.values import as_array
from shmreplay.errors import SignatureError
from shmreplay.handle.info import TableInfo
from shmreplay.replay_sample import ReplaySample, SampleInfo
from shmreplay.reverb import reading
from shmreplay.reverb.backlog import MOST_ITEMS, seconds_of
from shmreplay.reverb.connection import CONNECT_TIMEOUT, Connection
from shmreplay.reverb.destination import Destination, as_priority
from shmreplay.reverb.patterns import Config
from shmreplay.reverb.structured_writer import StructuredWriter
from shmreplay.reverb.trajectory_writer import TrajectoryWriter
from shmreplay.reverb.writer import StepCopier, Writer

_KEY_LIMIT = np.uint64(2**63)
_WIDE_KEY_TYPES = frozenset({int, np.uint64, np.int64})


class Client:
    """Reverb's client, for a server on this machine. It is thread-safe and picklable.

    Its first call waits up to a minute for the server to start.

    Args:
        server_address: "localhost:PORT", or the server's name.

    Example:
        With a server that has `Table.queue("queue", 100)`:

        >>> client = shmreplay.Client(f"localhost:{server.port}")
        >>> client.insert({"reward": 1.5}, priorities={"queue": 1.0})
        >>> client.server_info()["queue"].current_size
        1
        >>> client.reset("queue")
    """

    def __init__(self, server_address: str) -> None:
        self._connection = Connection(server_address)
        self._copier = StepCopier()
        self._destinations: dict[str, Destination] = {}

    @property
    def server_address(self) -> str:
        """The address that the client was made with."""
        return self._connection.address

    def insert(
        self, data: Nest, priorities: Mapping[str, float], *, timeout_ms: float | None = None
    ) -> None:
        """Inserts one step as an item of each table, having checked it against them all.

        Args:
            data: A nest of arrays, numbers and strings.
            priorities: The item's priority in each table, by the table's name.
            timeout_ms: How long to wait for the server and the rate limiters. None waits for ever
                for the limiters.

        Raises:
            SignatureError: The step does not fit a table. No table has changed.
            DeadlineExceededError: The time ran out. Earlier tables keep their item.
        """
        if not isinstance(priorities, Mapping):
            raise TypeError(f"priorities is a dict of table names to numbers, not {priorities!r}")
        if not priorities:
            raise ValueError("priorities must name at least one table")
        deadline = Deadline(seconds_of(timeout_ms))
        structure, step = self._copier.copy(data)
        items = [
            self._destination(table, deadline).make_item_of_steps(structure, [step], priority, ())
            for table, priority in priorities.items()
        ]
        for item in items:
            item.insert(deadline.left())

    def _destination(self, table: str, deadline: Deadline) -> Destination:
        handle = self._connection.table(table, deadline.left())
        known = self._destinations.get(table)
        if known is None or known.handle is not handle:
            known = Destination(handle)
            self._destinations[table] = known
        return known

    def sample(
        self,
        table: str,
        num_samples: int = 1,
        *,
        emit_timesteps: bool = True,
        unpack_as_table_signature: bool = False,
        timeout_ms: float | None = None,
    ) -> Iterator[Any]:
        """Samples items one by one, each when it is asked for.

        Args:
            table: The table's name.
            num_samples: How many items.
            emit_timesteps: Whether an item comes as a list with a `ReplaySample` for each step, or
                as one `ReplaySample` whose leaves have a time axis.
            unpack_as_table_signature: Whether `data` is a nest like the signature, or a flat list.
            timeout_ms: How long to wait for each item. None waits for ever.

        Yields:
            The items.

        Raises:
            DeadlineExceededError: The time ran out. Like any error, it ends the generator.

        Example:
            >>> client.insert({"reward": 1.5}, priorities={"queue": 1.0})
            >>> (item,) = client.sample("queue", emit_timesteps=False)
            >>> item.data
            [array([1.5])]
        """
        count = whole_number("num_samples", num_samples, 1, 2**63)
        timeout = seconds_of(timeout_ms)
        source = self._connection.table(table, timeout)._source()
        attachment = source.attachment
        for _ in range(count):
            pinned = source.pin_piece(1, timeout, fitting_only=False)
            info = SampleInfo(*(field.item() for field in pinned.info()))
            (item,) = reading.read_items(attachment, pinned)
            del pinned  # or its row would stay pinned for as long as the generator rests
            parts = item.steps() if emit_timesteps else [item.whole()]
            schema = reading.item_schema(attachment) if unpack_as_table_signature else None
            if schema:
                if len(item.columns) != len(schema.specs):
                    raise SignatureError(
                        f"the item has {len(item.columns)} leaves, and the signature of table "
                        f"{table!r} has {len(schema.specs)}; read it without unpacking"
                    )
                parts = [schema.unflatten(part) for part in parts]
            samples = [ReplaySample(info, part) for part in parts]
            yield samples if emit_timesteps else samples[0]

    def mutate_priorities(
        self,
        table: str,
        updates: Mapping[int, float] | None = None,
        deletes: Iterable[int] | None = None,
    ) -> None:
        """Deletes items and then updates priorities. Keys that are not in the table are ignored.

        Args:
            table: The table's name.
            updates: The new priority of each key.
            deletes: The keys to delete.

        Raises:
            TypeError: A key is no 64-bit integer, as after `jax.jit`. Nothing has changed.
            ValueError: The table cannot take a priority. Nothing has changed.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> client.mutate_priorities("replay", updates={key: 5.0})
            >>> replay.get([key]).info.priority
            array([5.])
        """
        updates = {} if updates is None else updates
        deleted, updated = _as_keys(() if deletes is None else deletes), _as_keys(updates)
        priorities = np.fromiter(map(as_priority, updates.values()), np.float64, len(updated))
        # Reverb's keys reach 2**64, and no item here has one of the upper half.
        possible = updated < _KEY_LIMIT
        self._connection.table(table)._attached().core.mutate(
            deleted[deleted < _KEY_LIMIT],
            updated[possible],
            priorities[possible],
            None,
            any_keys=True,
        )

    def reset(self, table: str) -> None:
        """Removes every item of a table, and zeroes its counters.

        Args:
            table: The table's name.
        """
        self._connection.table(table).reset()

    def server_info(self, timeout: float | None = None) -> dict[str, TableInfo]:
        """Returns the `TableInfo` of each table, by name.

        Args:
            timeout: The seconds to wait for the server to start. None waits for ever.

        Raises:
            DeadlineExceededError: No server appeared at the address in time.
        """
        names = self._connection.server(timeout).table_names()
        return {name: self._connection.table(name).info for name in names}

    def checkpoint(self) -> str:
        """Has the server's checkpointer save every table, and returns the checkpoint's path.

        Example:
            >>> from shmreplay import Server, Table, checkpointers
            >>> checkpointer = checkpointers.DefaultCheckpointer("run-1")
            >>> with Server([Table.queue("q", 10)], checkpointer=checkpointer) as server:
            ...     server.localhost_client().checkpoint()
            '/.../run-1/...'
        """
        return request_checkpoint(self._connection.server(CONNECT_TIMEOUT))

    def writer(
        self,
        max_sequence_length: int,
        delta_encoded: bool = False,
        chunk_length: int | None = None,
        max_in_flight_items: int | None = 25,
    ) -> Writer:
        """Makes a `Writer`, whose items are the last steps in full.

        Args:
            max_sequence_length: The most steps that an item can have.
            delta_encoded: Unused. A table's `compress` decides how items are stored.
            chunk_length, max_in_flight_items: `create_item` waits while more items than their sum
                are held back by rate limiters.

        Example:
            >>> with client.writer(max_sequence_length=2) as writer:
            ...     writer.append(1)
            ...     writer.create_item("queue", num_timesteps=1, priority=1.0)
        """
        length = whole_number("max_sequence_length", max_sequence_length, 1)
        chunk = min(10, length) if chunk_length is None else chunk_length
        in_flight = MOST_ITEMS if max_in_flight_items is None else max_in_flight_items
        # Reverb's writer does not count the items of an unfinished chunk as in flight.
        chunk = whole_number("chunk_length", chunk, 1, length)
        most_waiting = chunk + whole_number("max_in_flight_items", in_flight, 1)
        return Writer(self._connection, length, most_waiting)

    def trajectory_writer(
        self, num_keep_alive_refs: int, *, validate_items: bool = True
    ) -> TrajectoryWriter:
        """Makes a `TrajectoryWriter`, whose items are cut from recent steps, column by column.

        Args:
            num_keep_alive_refs: How many of the last steps an item can refer to.
            validate_items: Whether to refuse an item that does not fit its table's signature.

        Example:
            >>> with client.trajectory_writer(num_keep_alive_refs=2) as writer:
            ...     writer.append(1)
            ...     writer.create_item("queue", 1.0, writer.history[-1])
        """
        return TrajectoryWriter(self._connection, num_keep_alive_refs, validate_items)

    def structured_writer(self, configs: Sequence[Config]) -> StructuredWriter:
        """Makes a `StructuredWriter`, which creates items by itself as steps come.

        Args:
            configs: The rules, from `structured.create_config`.

        Example:
            >>> from shmreplay import structured
            >>> last_two = structured.create_reference_step({"x": 0})["x"][-2:]
            >>> writer = client.structured_writer([structured.create_config(last_two, "queue")])
        """
        return StructuredWriter(self._connection, configs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.server_address,)

    def __repr__(self) -> str:
        return f"Client({self.server_address!r})"


def _as_keys(keys: Iterable[int]) -> NDArray[np.uint64]:
    keys = list(keys)
    if not _WIDE_KEY_TYPES.issuperset(map(type, keys)):
        for dtype in {as_array(key).dtype for key in keys if hasattr(key, "dtype")}:
            _core.checked_keys(np.zeros(1, dtype))  # which refuses keys that have lost bits
    numbers = list(map(operator.index, keys))
    if numbers and not (min(numbers) >= 0 and max(numbers) < 2**64):
        raise TypeError("keys are unsigned 64-bit integers, as sampling gives them")
    return np.array(numbers, np.uint64)
