"""The fast, batched way into a table."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shmreplay import _core
from shmreplay.common.arguments import Deadline, whole_number
from shmreplay.coordinator import finding
from shmreplay.data.attachment import Attachment
from shmreplay.data.formats import Format
from shmreplay.data.nests import Nest
from shmreplay.data.outputs import Outputs
from shmreplay.data.values import Lead, as_array, as_priorities
from shmreplay.errors import ServerStoppedError, SignatureError
from shmreplay.handle.batches import Batches, PrefetchedBatches, TableBatches
from shmreplay.handle.reservation import Reservation
from shmreplay.handle.streams import StepStream, TransitionStream
from shmreplay.replay_sample import ReplaySample

if TYPE_CHECKING:
    from shmreplay.handle.info import TableInfo

Keys = NDArray[np.int64]


def attach(table: str, *, timeout: float | None = 10.0, seed: int | None = None) -> TableHandle:
    """Finds "TABLE" or "SERVER/TABLE", waiting up to `timeout` seconds for it to appear.

    With a `seed`, the same calls draw the same items.
    """
    server, attachment = finding.find_table(table, timeout)
    return TableHandle(server.name, attachment.config.name, attachment, seed)


class TableHandle:
    """Made by `attach`. It is thread-safe and picklable, and works after a fork.

    Timeouts are in seconds: None waits, and 0 does not wait for the rate limiter.
    """

    def __init__(
        self, server: str, table: str, attachment: Attachment | None = None, seed: int | None = None
    ) -> None:
        self._server, self._table = server, table
        self._attachment = attachment
        self._closed = False
        bits = (
            int.from_bytes(os.urandom(8), "little")
            if seed is None
            else whole_number("seed", seed, 0, 2**128)
        )
        self._random = _core.Random((bits ^ bits >> 64) % 2**64)
        self._direct: tuple[_core.Engine, _core.RowPacker] | None = None
        """Set once it is known that the core needs no help from Python with this table's items."""

    def _attached(self) -> Attachment:
        if attachment := self._attachment:
            return attachment
        if self._closed:
            raise ValueError(f"this handle of table {self._table!r} is closed; attach again")
        # An unpickled copy attaches at its first call, where an error reaches the user's code.
        if (server := finding.live_server(self._server)) is None:
            raise ServerStoppedError(
                f"server {self._server!r} was not found; {finding.describe_servers()}"
            )
        self._attachment = finding.open_table(server, self._table)
        return self._attachment

    def _note_format(self, attachment: Attachment, item_format: Format) -> Format:
        if item_format.direct and not self._closed:
            self._direct = (attachment.core, item_format.direct)
        return item_format

    def _for_writing(self, call: str) -> Attachment:
        attachment = self._attached()
        if items := attachment.config.items:
            raise ValueError(
                f"table {self._table!r} holds {items.kind}, so it takes steps through "
                f"handle.stream(), not {call}()"
            )
        return attachment

    def _format_for(
        self, attachment: Attachment, nest: Nest, lead: Lead, priorities: Any, timeout: float | None
    ) -> Format:
        item_format = attachment.format or attachment.infer_signature(
            nest, lead, priorities, timeout
        )
        return self._note_format(attachment, item_format)

    def insert(
        self, item: Nest, priority: float | None = None, *, timeout: float | None = None
    ) -> int:
        """Returns the item's key. A priority of None is the highest now in the table, or 1."""
        if direct := self._direct:
            return direct[0].insert(self._random, direct[1], item, priority, timeout)
        attachment = self._for_writing("insert")
        item_format = self._format_for(attachment, item, (), priority, timeout)
        packer, values, _, blobs = item_format.payload(item)
        return attachment.core.insert_any(
            self._random, packer, values, blobs, priority, timeout, 0, ()
        )

    def extend(self, items: Nest, priorities: Any = None, *, timeout: float | None = None) -> Keys:
        """Inserts a nest with a leading batch axis, as fast as the rate limiter admits.

        If it raises on the way, the error's `keys` are those of the items that went in.
        """
        priorities = as_priorities(priorities)
        if direct := self._direct:
            return direct[0].extend(
                self._random, direct[1], items, (None,), None, priorities, timeout
            )
        attachment = self._for_writing("extend")
        item_format = self._format_for(attachment, items, (None,), priorities, timeout)
        return attachment.core.extend(
            self._random, *item_format.payload(items, (None,)), priorities, timeout
        )

    def reserve(
        self, priority: float | None = None, *, timeout: float | None = None
    ) -> Reservation:
        """`with handle.reserve() as item:` gives writable views of a row; exit inserts it."""
        attachment = self._for_writing("reserve")
        item_format = attachment.format
        if item_format is None or item_format.row.variable or not item_format.row.fixed:
            raise SignatureError(
                f"reserve() needs a known signature whose leaves all have a fixed size, which "
                f"table {self._table!r} lacks; use insert()"
            )
        return Reservation(attachment.core, item_format.row, self._random, priority, timeout)

    def stream(self, num_envs: int | None = None, *, autoreset: Any = None) -> Any:
        """A writer of steps, for a table with `items=`: a `TransitionStream` or a `StepStream`."""
        attachment = self._attached()
        items = attachment.config.items
        if items is None:
            raise ValueError(
                f"table {self._table!r} has no items=, so it has no streams; use insert()"
            )
        if items.kind == "transitions":
            return TransitionStream(attachment, self._random, num_envs, autoreset)
        if autoreset is not None:
            raise ValueError(
                f"autoreset is for Transitions; with {items.kind}, call end_episode(where=...)"
            )
        return StepStream(attachment, self._random, num_envs)

    def sample(
        self, batch_size: int, *, out: Nest = None, timeout: float | None = None
    ) -> ReplaySample:
        """The whole batch or nothing. `out`, a nest shaped like the data, is filled in place."""
        if direct := self._direct:
            batch = direct[0].sample(self._random, direct[1], batch_size, out, timeout)
            if batch is not None:
                return batch
        attachment = self._attached()
        core = attachment.core
        if out is None:
            return self._read(attachment, core.draw(self._random, batch_size, timeout))
        deadline = Deadline(timeout)
        item_format = self._note_format(attachment, attachment.await_format(deadline))
        outputs = Outputs(item_format.output, out, _core.batch_size(batch_size))
        pinned = core.draw(self._random, batch_size, deadline.left())
        item_format.gather(core, pinned, outputs.arrays, True)
        outputs.finish()
        return ReplaySample(pinned.info(), out)

    def _read(self, attachment: Attachment, pinned: _core.Pinned) -> ReplaySample:
        item_format = attachment.format
        data = item_format and self._note_format(attachment, item_format).read(
            attachment.core, pinned
        )
        return ReplaySample(pinned.info(), data)

    def borrow(self, count: int, *, timeout: float | None = None) -> list[ReplaySample]:
        """Samples items as read-only views, which stay valid for as long as they are referenced."""
        attachment = self._attached()
        pinned = attachment.core.draw(self._random, count, timeout, borrowing=True)
        assert attachment.format
        return attachment.format.borrow(attachment.core, pinned)

    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 0,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> Batches | PrefetchedBatches:
        """Batches under any rate limiter, until the table is finished and drained.

        `timeout` applies to each batch. With `prefetch`, a thread keeps that many ready.
        """
        batches = TableBatches(self._attached(), self._random, batch_size, drop_last, timeout)
        ahead = whole_number("prefetch", prefetch, 0)
        return PrefetchedBatches(batches, ahead) if ahead else batches

    def update_priorities(self, keys: Any, priorities: Any, *, timeout: float | None = None) -> int:
        """Returns how many of the keys were still live. The last of duplicate keys wins."""
        return self._attached().core.mutate(None, as_array(keys), as_array(priorities), timeout)

    def delete(self, keys: Any, *, timeout: float | None = None) -> int:
        """Returns how many of the keys were still live."""
        return self._attached().core.mutate(as_array(keys), None, None, timeout)

    def keys(self, *, timeout: float | None = None) -> Keys:
        """The keys of all items, oldest first."""
        return self._attached().core.keys(timeout)

    def get(self, keys: Any, *, timeout: float | None = None) -> ReplaySample:
        """The live items among these keys, as a batch. This is not a sample, and counts nothing."""
        attachment = self._attached()
        return self._read(attachment, attachment.core.look_up(as_array(keys), timeout))

    def finish(self, *, timeout: float | None = None) -> None:
        """Ends the run: inserts raise, and `batches` drains what the limiter allows and ends."""
        self._attached().core.finish(timeout)

    def reset(self, *, timeout: float | None = None) -> None:
        """Removes every item, zeroes the counters and reopens a finished table."""
        self._attached().core.reset(timeout)

    def save(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> None:
        """Writes the table, as it is now, to the folder `path`, while it stays in use.

        A checkpoint that is there is replaced at once and whole. Nothing else there is touched.
        """
        from shmreplay import checkpoint

        checkpoint.save([self._running()], path, timeout=timeout)

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Replaces the contents with those of a checkpoint. If it raises, nothing has changed.

        Sampling a pickled object can run any code, so such tables need `allow_pickle`.
        """
        from shmreplay import checkpoint

        checkpoint.load(self._running(), path, allow_pickle=allow_pickle, timeout=timeout)

    def _running(self) -> Attachment:
        attachment = self._attached()
        attachment.core.check_server()
        return attachment

    @property
    def info(self) -> TableInfo:
        from shmreplay.handle.info import info_of

        return info_of(self._running())

    @property
    def signature(self) -> Nest:
        """None if the table has none, or has not inferred one yet."""
        return self._attached().signature

    def __len__(self) -> int:
        return self._running().core.size()

    def close(self) -> None:
        """Lets go of the table. Views, streams and iterators that were made from it live on."""
        self._closed = True
        self._attachment = self._direct = None

    def __enter__(self) -> TableHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return TableHandle, (self._server, self._table)

    def __repr__(self) -> str:
        return f"TableHandle({f'{self._server}/{self._table}'!r})"
