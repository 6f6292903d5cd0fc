"""Reverb's client, on the same tables as the handle."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmreplay.common.arguments import Deadline, whole_number
from shmreplay.coordinator.checkpointing import request_checkpoint
from shmreplay.data.nests import Nest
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

__all__ = ["Client", "Writer"]

_KEY_LIMIT = np.uint64(2**63)


class Client:
    """For a server on this machine, by "localhost:PORT" or by its name.

    It is thread-safe and picklable. Its first call waits up to a minute for the server to start.
    """

    def __init__(self, server_address: str) -> None:
        self._connection = Connection(server_address)
        self._copier = StepCopier()
        self._destinations: dict[str, Destination] = {}

    @property
    def server_address(self) -> str:
        return self._connection.address

    def insert(
        self, data: Nest, priorities: Mapping[str, float], *, timeout_ms: float | None = None
    ) -> None:
        """Inserts one step as an item of each table, having checked it against them all."""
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
            known = self._destinations[table] = Destination(handle)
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
        """Draws each item when it is asked for: as a list of its steps, or as one `ReplaySample`.

        `data` is a flat list, unless it is unpacked. `timeout_ms` applies to each item.
        """
        count = whole_number("num_samples", num_samples, 1, 2**63)
        timeout = seconds_of(timeout_ms)
        handle = self._connection.table(table, timeout)
        attachment = handle._attached()
        for _ in range(count):
            pinned = attachment.core.draw(handle._random, 1, timeout, fitting_only=False)
            info = SampleInfo(*(field.item() for field in pinned.info()))
            (item,) = reading.read_items(attachment, pinned)
            del pinned  # or its row would stay pinned for as long as the generator rests
            parts = item.steps() if emit_timesteps else [item.whole()]
            if unpack_as_table_signature and (schema := reading.item_schema(attachment)):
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
        """Deletes, then updates, in one step. Keys that are not in the table are ignored."""
        updates = {} if updates is None else updates
        deleted, updated = _as_keys(() if deletes is None else deletes), _as_keys(updates)
        priorities = np.fromiter(map(as_priority, updates.values()), np.float64, len(updated))
        # Reverb's keys reach 2**64, and no item here has one of the upper half.
        possible = updated < _KEY_LIMIT
        self._connection.table(table)._attached().core.mutate(
            deleted[deleted < _KEY_LIMIT], updated[possible], priorities[possible], None
        )

    def reset(self, table: str) -> None:
        """Removes every item, and zeroes the counters."""
        self._connection.table(table).reset()

    def server_info(self, timeout: float | None = None) -> dict[str, TableInfo]:
        """Waits `timeout` seconds for the server to start, or for ever."""
        names = self._connection.server(timeout).table_names()
        return {name: self._connection.table(name).info for name in names}

    def checkpoint(self) -> str:
        """Has the server's checkpointer save every table, and returns the checkpoint's path."""
        return request_checkpoint(self._connection.server(CONNECT_TIMEOUT))

    def writer(
        self,
        max_sequence_length: int,
        delta_encoded: bool = False,
        chunk_length: int | None = None,
        max_in_flight_items: int | None = 25,
    ) -> Writer:
        """Nothing is compressed or held back in chunks, so `delta_encoded` is unused."""
        length = whole_number("max_sequence_length", max_sequence_length, 1)
        chunk = min(10, length) if chunk_length is None else chunk_length
        in_flight = MOST_ITEMS if max_in_flight_items is None else max_in_flight_items
        # Reverb's writer does not count the items of an unfinished chunk as in flight.
        most_waiting = whole_number("chunk_length", chunk, 1, length) + whole_number(
            "max_in_flight_items", in_flight, 1
        )
        return Writer(self._connection, length, most_waiting)

    def trajectory_writer(
        self, num_keep_alive_refs: int, *, validate_items: bool = True
    ) -> TrajectoryWriter:
        """Its items can hold any of the last `num_keep_alive_refs` steps."""
        return TrajectoryWriter(self._connection, num_keep_alive_refs, validate_items)

    def structured_writer(self, configs: Sequence[Config]) -> StructuredWriter:
        return StructuredWriter(self._connection, configs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.server_address,)

    def __repr__(self) -> str:
        return f"Client({self.server_address!r})"


def _as_keys(keys: Iterable[int]) -> NDArray[np.uint64]:
    numbers = list(map(operator.index, keys))
    if numbers and not (min(numbers) >= 0 and max(numbers) < 2**64):
        raise TypeError("keys are unsigned 64-bit integers, as sampling gives them")
    return np.array(numbers, np.uint64)
