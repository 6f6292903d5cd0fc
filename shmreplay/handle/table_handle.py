"""The fast, batched way into a table."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from shmreplay import _core
from shmreplay.common.arguments import Deadline, flag, whole_number
from shmreplay.common.forks import delaying_forks
from shmreplay.common.sealed import Sealed
from shmreplay.coordinator import finding
from shmreplay.data.attachment import Attachment
from shmreplay.data.field_updates import check_mutable
from shmreplay.data.formats import Format
from shmreplay.data.nests import Nest
from shmreplay.data.outputs import Outputs
from shmreplay.data.updates import step_values
from shmreplay.data.values import Lead, as_array, as_priorities
from shmreplay.data.views import PLAIN_SAMPLE, View
from shmreplay.errors import ServerStoppedError, SignatureError
from shmreplay.handle.batches import Batches
from shmreplay.handle.claims import Claim
from shmreplay.handle.reservation import Reservation
from shmreplay.handle.sources import LocalSource
from shmreplay.handle.step_stream import StepStream
from shmreplay.handle.transition_stream import TransitionStream
from shmreplay.replay_sample import ReplaySample

if TYPE_CHECKING:
    from shmreplay.handle.info import TableInfo
    from shmreplay.table import Table

Keys = NDArray[np.int64]


def attach(table: str, *, timeout: float | None = 10.0, seed: int | None = None) -> TableHandle:
    """Finds a live table by its name, from any process, and returns a handle of it.

    Args:
        table: "TABLE", or "SERVER/TABLE".
        timeout: Seconds to wait for the table to appear. None waits for ever.
        seed: Makes the same calls draw the same items, while no one else uses the table.

    Raises:
        TableNotFoundError: No server has the table, or several have.

    Example:
        >>> with shmreplay.attach(f"{server.name}/replay") as handle:
        ...     len(handle)
        0
    """
    server, attachment = finding.find_table(table, timeout)
    return TableHandle(server.name, attachment.config.name, attachment, seed)


class _OpenState:
    """Whether a handle is open. Calls that wait hold this, and not the handle, to make no cycle."""

    def __init__(self, table: str) -> None:
        self._table = table
        self.closed = False

    def check(self) -> None:
        if self.closed:
            raise ValueError(f"this handle of table {self._table!r} is closed; attach again")


class TableHandle(Sealed):
    """Reads and writes one table. `attach` and `Server.attach` make one.

    It is thread-safe and picklable, works after a fork, and is a context manager. Timeouts are in
    seconds: None waits for ever, and 0 does not wait for the rate limiter. Every call raises
    `ServerStoppedError` once the table's server has ended.

    Example:
        The examples of the methods use a handle `replay` of this table:

        >>> from shmreplay import Spec, Table, rate_limiters, selectors
        >>> table = Table(
        ...     "replay",
        ...     sampler=selectors.Prioritized(0.6),
        ...     remover=selectors.Fifo(),
        ...     max_size=100,
        ...     rate_limiter=rate_limiters.MinSize(1),
        ...     signature={"obs": Spec((3,), "float32"), "reward": Spec((), "float32")},
        ... )
        >>> replay.signature == table.info.signature
        True
    """

    _instead = "a table is as it was declared, and each call takes its own options"

    # Each is set once the format is known; the last two only if the core needs no help with it.
    _native_insert: Callable[[Nest, Any, float | None], int] | None = None
    _native_extend: tuple[_core.Engine, _core.RowPacker] | None = None
    _native_sample: tuple[_core.Engine, _core.RowPacker] | None = None
    _known_format: Format | None = None

    def __init__(
        self,
        server: str,
        table: str,
        attachment: Attachment | None = None,
        seed: int | None = None,
        view: View = PLAIN_SAMPLE,
    ) -> None:
        self._server, self._table, self._view = server, table, view
        self._attachment = attachment
        self._state = _OpenState(table)
        self._check_open = self._state.check
        if seed is None:
            bits = int.from_bytes(os.urandom(8), "little")
        else:
            bits = whole_number("seed", seed, 0, 2**128)
        self._random = _core.Random((bits ^ bits >> 64) % 2**64)
        self._leftovers: dict[View, list[Any]] = {}

    def _attached(self) -> Attachment:
        attachment = self._attachment
        if attachment:
            return attachment
        self._check_open()
        # An unpickled copy attaches at its first call, where an error reaches the user's code.
        server = finding.live_server(self._server)
        if server is None:
            raise ServerStoppedError(
                f"server {self._server!r} was not found; {finding.describe_servers()}"
            )
        self._attachment = finding.open_table(server, self._table)
        return self._attachment

    def _running(self) -> Attachment:
        attachment = self._attached()
        attachment.core.check_server()
        return attachment

    def _sample_format(self, attachment: Attachment) -> Format | None:
        """Returns the format of this handle's samples, or None until the signature is known."""
        if self._known_format is None and attachment.format:
            self._known_format = item_format = self._view.format_for(attachment.format)
            if item_format.batch_packer and not self._state.closed:
                self._native_sample = (attachment.core, item_format.batch_packer)
        return self._known_format

    def _check_view(self, attachment: Attachment, timeout: float | None) -> float | None:
        """Raises before a draw what reading it would. Returns what is left of the timeout."""
        if self._view is PLAIN_SAMPLE:
            return timeout
        deadline = Deadline(timeout)
        attachment.await_format(deadline, self._check_open)
        item_format = self._sample_format(attachment)
        assert item_format
        item_format.check(attachment.core)
        return deadline.left()

    def _for_writing(self, call: str) -> Attachment:
        attachment = self._attached()
        items = attachment.config.items
        if items:
            raise ValueError(
                f"table {self._table!r} holds {items.kind}, so it takes steps through "
                f"handle.stream(), not {call}()"
            )
        return attachment

    def _format_for(
        self, attachment: Attachment, nest: Nest, lead: Lead, priorities: Any, timeout: float | None
    ) -> Format:
        item_format = attachment.format
        if item_format is None:
            item_format = attachment.infer_signature(nest, lead, priorities, timeout)
        if not (self._native_insert or self._state.closed):
            core = attachment.core
            self._native_insert = item_format.bind_insert(core, self._random, self._check_open)
            self._native_extend = (core, item_format.direct) if item_format.direct else None
        return item_format

    def insert(
        self, item: Nest, priority: float | None = None, *, timeout: float | None = None
    ) -> int:
        """Inserts one item, and evicts another if the table is then over its size.

        Args:
            item: A nest that fits the table's signature.
            priority: None is the highest now in the table, or 1.
            timeout: Seconds to wait for the rate limiter.

        Returns:
            The item's key.

        Raises:
            SignatureError: The item does not fit.
            DeadlineExceededError: The timeout ran out.
            TableFinishedError: `finish()` was called.
            OutOfSpaceError: The file system is full, or the table has reached its `max_bytes`.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0}, priority=2.0)
            >>> len(replay)
            1
        """
        native = self._native_insert
        if native is None:
            attachment = self._for_writing("insert")
            item_format = self._format_for(attachment, item, (), priority, timeout)
            native = item_format.bind_insert(attachment.core, self._random, self._check_open)
        return native(item, priority, timeout)

    def extend(self, items: Nest, priorities: Any = None, *, timeout: float | None = None) -> Keys:
        """Inserts a batch of items, in order, as fast as the rate limiter admits them.

        Args:
            items: A nest whose leaves have a leading batch axis. With no signature, a list.
            priorities: One number, one for each item, or None for the highest in the table.
            timeout: Seconds to wait for the rate limiter, in all.

        Returns:
            The items' keys.

        Raises:
            As `insert` does. The error's `keys` are those of the items that went in before it.

        Example:
            >>> replay.extend({"obs": np.zeros((4, 3)), "reward": np.ones(4)}).shape
            (4,)
        """
        priorities = as_priorities(priorities)
        native = self._native_extend
        if native is not None:
            core, packer = native
            return core.extend(
                self._random, packer, items, (None,), None, priorities, timeout, self._check_open
            )
        attachment = self._for_writing("extend")
        item_format = self._format_for(attachment, items, (None,), priorities, timeout)
        payload = item_format.payload(items, (None,))
        return attachment.core.extend(self._random, *payload, priorities, timeout, self._check_open)

    def reserve(
        self, priority: float | None = None, *, timeout: float | None = None
    ) -> Reservation:
        """Gives a row to fill in place, which is inserted when the `with` block ends.

        Args:
            priority: None is the highest in the table when the block ends, or 1.
            timeout: Seconds that entering the block waits for the rate limiter.

        Raises:
            SignatureError: The table's signature is not known, or has a leaf of varying size.

        Example:
            >>> with replay.reserve() as item:
            ...     item["obs"][:] = 7
            >>> len(replay)
            1
        """
        attachment = self._for_writing("reserve")
        item_format = attachment.format
        if item_format is None or item_format.row.variable or not item_format.row.fixed:
            raise SignatureError(
                f"reserve() needs a known signature whose leaves all have a fixed size, which "
                f"table {self._table!r} lacks; use insert()"
            )
        return Reservation(
            attachment.core, item_format.row, self._random, priority, timeout, self._check_open
        )

    @overload
    def stream(
        self, num_envs: int | None = None, *, autoreset: None = None
    ) -> StepStream | TransitionStream: ...
    @overload
    def stream(self, num_envs: int | None = None, *, autoreset: Any) -> TransitionStream: ...
    def stream(
        self, num_envs: int | None = None, *, autoreset: Any = None
    ) -> StepStream | TransitionStream:
        """Opens a writer of steps, for a table that was declared with `items=`.

        Args:
            num_envs: How many environments step together. None is one, with no axis for it.
            autoreset: For `Transitions`: "next_step", "same_step", "disabled", or Gymnasium's
                `AutoresetMode`. It is needed with `num_envs`.

        Returns:
            A `TransitionStream` for `Transitions`, and otherwise a `StepStream`.

        Raises:
            ValueError: The table has no `items=`.

        Example:
            >>> from shmreplay import Episodes, Server, Spec, Table
            >>> table = Table.queue("games", 10, signature=Spec((), "int64"), items=Episodes())
            >>> with Server([table]) as own, own.attach("games").stream() as stream:
            ...     keys = stream.extend([1, 2, 3])
            ...     len(stream.end_episode())
            1
        """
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

    def view(
        self, reads: Nest = None, *, n_step: int | None = None, discount: float | None = None
    ) -> TableHandle:
        """Makes a handle of the same table whose samples hold only what is asked for.

        `sample`, `batches`, `get`, `claim` and `borrow` give its data, and all other calls act on
        the table as before. It draws from this handle's seed. A view of a view starts afresh.

        Args:
            reads: A nest, which the data will have too. Each leaf is an `At`, a `Later`, or a
                dotted path into the plain sample's data. None is the plain sample.
            n_step: For `Transitions`, another horizon: up to the table's, or any with `future`.
            discount: For `Transitions`, another discount.

        Raises:
            ValueError: A field is unknown, or an offset or `n_step` is out of the items' reach.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> replay.view({"r": "reward"}).sample(2).data["r"].tolist()
            [1.0, 1.0]
        """
        attachment = self._attached()
        view = View.of(attachment.config, reads, n_step, discount)
        # A learner may make a view for every batch, so this spares the work of __init__.
        handle, state = object.__new__(TableHandle), _OpenState(self._table)
        fields = {
            "_server": self._server,
            "_table": self._table,
            "_view": view,
            "_attachment": attachment,
            "_state": state,
            "_check_open": state.check,
            "_random": self._random,
            "_leftovers": self._leftovers,
        }
        object.__setattr__(handle, "__dict__", fields)
        table_format = attachment.format
        if table_format is None:
            view.check_reach(attachment.config.items)
            return handle
        fields["_known_format"] = item_format = view.format_for(table_format)
        item_format.check(attachment.core)
        if item_format.batch_packer:
            fields["_native_sample"] = (attachment.core, item_format.batch_packer)
        return handle

    def sample(
        self, batch_size: int, *, out: Nest = None, timeout: float | None = None
    ) -> ReplaySample:
        """Draws a whole batch, or nothing.

        Args:
            batch_size: How many draws to make.
            out: A nest of arrays or CPU tensors, shaped like the batch's data, to fill in place.
            timeout: Seconds to wait for the rate limiter.

        Returns:
            `ReplaySample(info, data)`, whose arrays have a leading batch axis.

        Raises:
            DeadlineExceededError: The timeout ran out. It says what was missing.
            TableFinishedError: `finish()` was called, and too little is left.
            ValueError: The rate limiter could never admit so large a batch; use `batches`.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> info, data = replay.sample(2)
            >>> data["obs"].shape, info.times_sampled.tolist()
            ((2, 3), [1, 2])
        """
        native = self._native_sample
        if native is not None:
            core, packer = native
            batch = core.sample(self._random, packer, batch_size, out, timeout, self._check_open)
            if batch is not None:
                return batch
        attachment = self._attached()
        if out is None:
            return self._read(attachment, self._draw(attachment, batch_size, timeout))
        deadline = Deadline(timeout)
        attachment.await_format(deadline, self._check_open)
        item_format = self._sample_format(attachment)
        assert item_format
        outputs = Outputs(item_format.output, out, _core.batch_size(batch_size))
        pinned = self._draw(attachment, batch_size, deadline.left())
        item_format.gather(attachment.core, pinned, outputs.arrays, True)
        outputs.finish()
        return ReplaySample(pinned.info(), out)

    def _draw(
        self, attachment: Attachment, count: int, timeout: float | None, borrowing: bool = False
    ) -> _core.Pinned:
        timeout = self._check_view(attachment, timeout)
        return attachment.core.draw(
            self._random, count, timeout, borrowing=borrowing, while_waiting=self._check_open
        )

    def _read(self, attachment: Attachment, pinned: _core.Pinned) -> ReplaySample:
        item_format = self._sample_format(attachment)
        if item_format is None:  # nothing has been inserted, so nothing was found
            return ReplaySample(pinned.info(), None)
        return ReplaySample(pinned.info(), item_format.read(attachment.core, pinned))

    def borrow(self, count: int, *, timeout: float | None = None) -> list[ReplaySample]:
        """Samples items without copying them.

        Args:
            count: How many draws to make.
            timeout: Seconds to wait for the rate limiter.

        Returns:
            A `ReplaySample` for each item. Its arrays are read-only views of shared memory, which
            stay valid and unchanged for as long as they are referenced. A sequence table's, and
            compressed or mutable leaves, are read-only copies.

        Raises:
            As `sample` does.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> (sample,) = replay.borrow(1)
            >>> sample.info.key == key, sample.data["obs"].flags.writeable
            (True, False)
        """
        attachment = self._attached()
        pinned = self._draw(attachment, count, timeout, borrowing=True)
        item_format = self._sample_format(attachment)
        assert item_format
        return item_format.borrow(attachment.core, pinned)

    def claim(self, batch_size: int, *, timeout: float | None = None) -> Claim:
        """Draws a batch whose items stay in the table until the claim is committed.

        If the claim is abandoned or dropped, or this process dies, they are drawn again.

        Args:
            batch_size: How many items to claim. After `finish()`, the last claim may have fewer.
            timeout: Seconds to wait for the rate limiter.

        Raises:
            DeadlineExceededError: The timeout ran out. It says what was missing.
            TableFinishedError: `finish()` was called, nothing is left, and no other claim is open.
            ValueError: The table's `max_times_sampled` is not 1, or the batch could never come,
                being too large or held up by this thread's own claims.

        Example:
            >>> from shmreplay import Server, Table
            >>> with Server([Table.queue("work", 10)]) as own, own.attach("work") as work:
            ...     keys = work.extend(["a", "b", "c"])
            ...     with work.claim(2) as claim:
            ...         claim.data
            ...     len(work)
            ['a', 'b']
            1
        """
        native = self._native_sample
        if native is not None:
            core, packer = native
            return Claim(*core.claim(self._random, packer, batch_size, timeout, self._check_open))
        attachment = self._attached()
        timeout = self._check_view(attachment, timeout)
        held, info, _, deliveries = attachment.core.claim(
            self._random, None, batch_size, timeout, self._check_open
        )
        try:
            return Claim(held, info, self._read(attachment, held).data, deliveries)
        except BaseException:
            held.abandon()  # the error's traceback would keep it open
            raise

    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 0,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> Batches:
        """Iterates over batches, under any rate limiter, until the table is finished and drained.

        Args:
            batch_size: How many items a batch has. The last may have fewer.
            prefetch: How many batches a thread keeps ready. A queue's items are only claimed, and
                go back if the iterator is closed or dropped. Other tables' count as sampled.
            drop_last: Whether to leave out a last batch that is short.
            timeout: Seconds to wait for each batch.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> next(replay.batches(8)).data["reward"].shape
            (8,)
        """
        return Batches(self._source(), batch_size, prefetch, drop_last, timeout)

    def _source(self) -> LocalSource:
        leftovers = self._leftovers.setdefault(self._view, [])
        return LocalSource(self._attached(), self._random, leftovers, self._view)

    def _mix_source(self, seed: int | None) -> LocalSource:
        random = self._random if seed is None else _core.Random(seed)
        return LocalSource(self._attached(), random, view=self._view)

    def update_priorities(self, keys: Any, priorities: Any, *, timeout: float | None = None) -> int:
        """Gives items new priorities. Keys whose items have gone are skipped.

        Args:
            keys: 64-bit keys, as `insert` and `sample` give them. Of duplicates, the last wins.
            priorities: A number for each key, in the same shape.
            timeout: Seconds to wait for the table's lock.

        Returns:
            How many of the keys were live.

        Raises:
            TypeError: The keys are narrower than 64 bits, as they are after `jax.jit`.
            ValueError: A priority is not finite or, under `Prioritized`, is negative.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> replay.update_priorities([key], [0.5])
            1
        """
        return self._attached().core.mutate(None, as_array(keys), as_array(priorities), timeout)

    def update(
        self, keys: Any, fields: Nest, *, start: Any = 0, timeout: float | None = None
    ) -> int:
        """Gives the mutable fields of items new values. Keys whose items have gone are skipped.

        Each step, or plain item, changes whole, and every item that shares a step sees the change.
        Keys, order, priorities and the rate limiter stay as they are.

        Args:
            keys: 64-bit keys, as `sample` gives them. Where they share a step, the later wins.
            fields: A nest with some of the leaves that the table's `mutable=` names, each with a
                leading batch axis. For `Windows` a time axis follows. For `Episodes` a leaf is a
                list, or a `Ragged`, with an array of steps for each key.
            start: The step of each item at which the time axis starts: one number, or one for each
                key. Steps that are padding are skipped.
            timeout: Seconds to wait for the table's lock. A long update that times out may have
                changed its first steps, and can be repeated.

        Returns:
            How many of the keys were live.

        Raises:
            SignatureError: A field is not mutable, or does not fit.
            ValueError: The table has no `mutable=`, or steps lie past an item's end.

        Example:
            >>> from shmreplay import Server, Spec, Table
            >>> signature = {"obs": Spec((), "int64"), "value": Spec((), "float32")}
            >>> table = Table.queue("values", 10, signature=signature, mutable=["value"])
            >>> with Server([table]) as own, own.attach("values") as values:
            ...     key = values.insert({"obs": 7, "value": 0.0})
            ...     values.update([key], {"value": [0.5]}), values.get([key]).data["value"].tolist()
            (1, [0.5])
        """
        attachment = self._attached()
        config, item_format = attachment.config, attachment.format
        check_mutable(config)
        if item_format is None:  # nothing has been inserted, so no key is live
            attachment.core.check_server()
            return 0
        kind = config.items.kind if config.items else "plain"
        values = step_values(item_format.row, kind, keys, fields, start)
        return attachment.core.update(*values, timeout)

    def delete(self, keys: Any, *, timeout: float | None = None) -> int:
        """Removes items.

        Args:
            keys: Their keys. Those whose items have gone are skipped.
            timeout: Seconds to wait for the table's lock.

        Returns:
            How many of the keys were live.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> replay.delete([key, key])
            1
        """
        return self._attached().core.mutate(as_array(keys), None, None, timeout)

    def expire(self, below: int, *, timeout: float | None = None) -> int:
        """Sets the table's floor, and removes the items whose version is below it.

        Later inserts below the floor get keys, and are dropped. A claimed item expires only if its
        claim is abandoned.

        Args:
            below: The least version to keep. It may be lower than the last.
            timeout: Seconds to wait for the table's lock.

        Returns:
            How many items it removed.

        Raises:
            ValueError: The table was declared without `version=`.

        Example:
            >>> from shmreplay import Server, Spec, Table
            >>> table = Table.queue("q", 10, signature={"v": Spec((), "int64")}, version="v")
            >>> with Server([table]) as own, own.attach("q") as queue:
            ...     keys = queue.extend({"v": [3, 1, 2]})
            ...     queue.expire(2), queue.sample(2).data["v"].tolist()
            (1, [3, 2])
        """
        floor = whole_number("below", below, -(2**63), 2**63 - 1)
        return self._attached().core.expire(floor, timeout)

    def keys(self, *, timeout: float | None = None) -> Keys:
        """Lists the keys of all items as of one instant, oldest first.

        Args:
            timeout: Seconds to wait for the table's lock.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> replay.keys().tolist() == [key]
            True
        """
        return self._attached().core.keys(timeout)

    def get(self, keys: Any, *, timeout: float | None = None) -> ReplaySample:
        """Reads items by their keys. This is not a sample, so it counts and consumes nothing.

        Args:
            keys: Their keys. Those whose items have gone are skipped.
            timeout: Seconds to wait for the table's lock.

        Returns:
            A batch of the live items, in the order asked for. `info.key` tells which they are.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> replay.get([key]).data["reward"].tolist()
            [1.0]
        """
        attachment = self._attached()
        keys = as_array(keys)
        attachment.core.check_keys(keys)
        pinned = attachment.core.look_up(keys, timeout, random=self._random)
        return self._read(attachment, pinned)

    def episodes(self, *, timeout: float | None = None) -> Iterator[Nest]:
        """Iterates over a sequence table's steps, each once, as unbroken runs of one episode.

        Runs come oldest first, from the items that are there at the call and have not left by their
        turn. This is not a sample, and the table stays in use.

        Args:
            timeout: Seconds to wait for the table's lock, each time.

        Returns:
            An iterator of nests with a time axis. For `Transitions` each is a dict of the arrays
            that a stream's `extend` takes, whose last step is truncated unless it terminated.

        Raises:
            ValueError: The table has no `items=`, or has loaded old items with only their sums.

        Example:
            >>> from shmreplay import Server, Spec, Table, Windows
            >>> table = Table.queue("pairs", 10, signature=Spec((), "int64"), items=Windows(2))
            >>> with Server([table]) as own, own.attach("pairs").stream() as stream:
            ...     keys = stream.extend([1, 2, 3, 7, 8], ends=[False, False, True, False, True])
            ...     list(own.attach("pairs").episodes())
            [array([1, 2, 3]), array([7, 8])]
        """
        with delaying_forks():
            from shmreplay.handle.episodes import EpisodeRuns

        return EpisodeRuns(self._attached(), timeout)

    def finish(self, *, timeout: float | None = None) -> None:
        """Ends the run: inserts raise, and `batches` drains what the limiter allows and ends.

        Args:
            timeout: Seconds to wait for the table's lock.

        Example:
            >>> replay.finish()
            >>> list(replay.batches(8))
            []
        """
        self._attached().core.finish(timeout)

    def reset(self, *, timeout: float | None = None) -> None:
        """Removes every item, zeroes the counters and reopens a finished table.

        The items' memory goes back to the system, unless the storage has `preallocate=True`.

        Args:
            timeout: Seconds to wait for the table's lock.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> replay.reset()
            >>> len(replay)
            0
        """
        self._attached().core.reset(timeout)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        incremental: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Writes the table as of one instant to a checkpoint, while it stays in use.

        Args:
            path: A folder. A checkpoint that is there is replaced at once and whole, and nothing
                else there is touched.
            incremental: Whether to write only the data that the checkpoint there lacks.
            timeout: Seconds to wait for locks. It does not cover the writing.

        Raises:
            OutOfSpaceError: The disk is full. An earlier checkpoint there is still whole.

        Example:
            >>> replay.save("checkpoint")
        """
        with delaying_forks():
            from shmreplay import checkpoint

        incremental = flag("incremental", incremental)
        checkpoint.save([self._running()], path, incremental=incremental, timeout=timeout)

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        allow_pickle: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Replaces the table's contents with a checkpoint's. If it raises, nothing has changed.

        Args:
            path: A folder that `save` or a checkpointer wrote.
            allow_pickle: Needed for a table of Python objects, since sampling one can run any code.
            timeout: Seconds to wait for the table's lock, each time.

        Raises:
            CheckpointError: The checkpoint is damaged, or does not fit the table.
            OutOfSpaceError: There is no room for the new items beside the old.

        Example:
            >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
            >>> replay.save("checkpoint")
            >>> replay.reset()
            >>> replay.load("checkpoint")
            >>> replay.keys().tolist() == [key]
            True
        """
        with delaying_forks():
            from shmreplay import checkpoint

        allow_pickle = flag("allow_pickle", allow_pickle)
        checkpoint.load(self._running(), path, allow_pickle=allow_pickle, timeout=timeout)

    @property
    def info(self) -> TableInfo:
        """The table's configuration and counters. Reading it never waits."""
        with delaying_forks():
            from shmreplay.handle.info import info_of

        return info_of(self._running())

    @property
    def signature(self) -> Nest:
        """The nest of specs. It is None if the table has none, or has not inferred one yet."""
        return self._attached().signature

    @property
    def table(self) -> Table:
        """The table as it was declared. Its `replace()` gives one that another server can hold."""
        from shmreplay.table import Table  # which `import shmreplay` has loaded

        attachment = self._attached()
        table = Table._from_config(attachment.config, attachment.signature)
        table._attachment = attachment
        return table

    def __len__(self) -> int:
        return self._running().core.size()

    def close(self) -> None:
        """Lets go of the table. Calls that wait on this handle in other threads raise ValueError.

        Views, streams and iterators that were made from it live on.

        Example:
            >>> handle = server.attach("replay")
            >>> handle.close()
        """
        attachment = self._attachment
        self._state.closed = True
        self._attachment = self._native_insert = self._native_extend = self._native_sample = None
        if attachment:
            attachment.core.wake_waiters()

    def __enter__(self) -> TableHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        rest = () if self._view == PLAIN_SAMPLE else (None, None, self._view)
        return TableHandle, (self._server, self._table, *rest)

    def __repr__(self) -> str:
        shown = f"TableHandle({f'{self._server}/{self._table}'!r})"
        return shown if self._view == PLAIN_SAMPLE else f"{shown}.{self._view}"
