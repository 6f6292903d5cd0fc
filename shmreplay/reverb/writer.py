"""Reverb's older writer, whose items are the last steps in full."""

from __future__ import annotations

import collections
import itertools

from shmreplay import _core
from shmreplay.common.arguments import whole_number
from shmreplay.data.nests import Nest
from shmreplay.reverb.backlog import Backlog, may_flush_after
from shmreplay.reverb.connection import Connection
from shmreplay.reverb.destination import Episode
from shmreplay.reverb.leaves import Flattener, Value, copy_of, outline


class StepCopier:
    """Copies whole steps, for `Writer` and `Client.insert`."""

    def __init__(self) -> None:
        self._flatten = Flattener(outline).flatten

    def copy(self, step: Nest) -> tuple[_core.Structure, list[Value]]:
        (structure, paths), leaves = self._flatten(step)
        if not leaves:
            raise ValueError("a step needs at least one leaf")
        return structure, list(map(copy_of, leaves, paths))


class Writer:
    """Writes items that are the last steps in full. All its steps are one episode.

    `Client.writer` makes it. It is for one thread at a time. Leaving a `with` block closes it.

    Example:
        >>> writer = client.writer(max_sequence_length=3)
        >>> writer.append({"x": 0})
        >>> writer.append_sequence({"x": np.array([1, 2])})
        >>> writer.create_item("queue", num_timesteps=3, priority=1.0)
        >>> writer.flush()
        >>> writer.close()
        >>> next(client.sample("queue", emit_timesteps=False)).data
        [array([0, 1, 2])]
    """

    def __init__(self, connection: Connection, max_sequence_length: int, most_waiting: int) -> None:
        self._steps: collections.deque[list[Value]] = collections.deque(maxlen=max_sequence_length)
        self._max_sequence_length = max_sequence_length
        self._structure = _core.Structure(None)
        self._copier = StepCopier()
        self._backlog = Backlog(connection)
        self._most_waiting = most_waiting
        self._episodes = [Episode()]
        self._closed = False

    def append(self, data: Nest) -> None:
        """Copies a step.

        Args:
            data: A nest with as many leaves as earlier steps had.
        """
        structure, step = self._copy(data)
        self._structure = structure
        self._steps.append(step)

    def append_sequence(self, sequence: Nest) -> None:
        """Copies several steps.

        Args:
            sequence: A nest whose leaves all have a first axis of the same size, which is time.
        """
        structure, columns = self._copy(sequence)
        shapes = [column.shape for column in columns]
        if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
            raise ValueError(f"the leaves need a first axis of one size, and have shapes {shapes}")
        self._structure = structure
        rows = range(len(columns[0]))
        kept = rows[-self._max_sequence_length :]
        self._steps.extend([[column[row, ...] for column in columns] for row in kept])

    def _copy(self, data: Nest) -> tuple[_core.Structure, list[Value]]:
        self._check_open()
        structure, values = self._copier.copy(data)
        if self._steps and len(values) != len(self._steps[-1]):
            raise ValueError(
                f"the step has {len(values)} leaves, and earlier ones had {len(self._steps[-1])}"
            )
        return structure, values

    def create_item(self, table: str, num_timesteps: int, priority: float) -> None:
        """Inserts the last steps as an item, as soon as the rate limiter admits it.

        Args:
            table: The table's name.
            num_timesteps: How many steps.
            priority: The item's priority.

        Raises:
            SignatureError: The table's signature describes neither a step nor the item.
            ValueError: The writer holds fewer steps, or they differ in dtype or shape.
        """
        self._check_open()
        count = whole_number("num_timesteps", num_timesteps, 1)
        if count > len(self._steps):
            raise ValueError(
                f"num_timesteps is {count}, and the writer holds {len(self._steps)} steps "
                f"(max_sequence_length is {self._max_sequence_length})"
            )
        steps = list(itertools.islice(reversed(self._steps), count))[::-1]
        destination = self._backlog.destination(table)
        self._backlog.add(
            destination.make_item_of_steps(self._structure, steps, priority, self._episodes)
        )
        self._backlog.flush(self._most_waiting, None)

    def flush(self) -> None:
        """Waits until every item is in its table."""
        self._check_open()
        self._backlog.flush(0, None)

    def close(self, retry_on_unavailable: bool = True) -> None:
        """Flushes, and refuses further steps and items.

        Args:
            retry_on_unavailable: Unused. A server that has stopped is an error either way.

        Raises:
            ValueError: The writer has already been closed.
        """
        if self._closed:
            raise ValueError("the writer has already been closed")
        self._closed = True
        self._backlog.flush(0, None)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the writer is closed")

    def __enter__(self) -> Writer:
        if self._closed:
            raise ValueError("the writer has already been closed")
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self._closed and may_flush_after(error):
            self.close()
        self._closed = True
