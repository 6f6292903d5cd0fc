"""Sampling several tables as one."""

from __future__ import annotations

import copy
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmreplay import _core
from shmreplay.common.arguments import Deadline, real_number, seconds, whole_number
from shmreplay.common.sealed import Sealed
from shmreplay.data.nests import Nest
from shmreplay.data.values import as_array
from shmreplay.errors import DeadlineExceededError
from shmreplay.handle.batches import Batches
from shmreplay.handle.mixer import Mixer
from shmreplay.handle.table_handle import attach
from shmreplay.replay_sample import ReplaySample

MOST_TABLES = 1024


def mix(shares: Mapping[Any, float], *, seed: int | None = None) -> Mix:
    """Makes one source of batches from several tables, each of which gives a share of the rows.

    Args:
        shares: For each table, its name or a handle, and its share. Only the shares' ratios count.
            The handles may be Ray's, and may be closed afterwards.
        seed: Makes the same calls draw the same rows, while no one else uses the tables. Without
            it, each handle draws by its own seed.

    Returns:
        A `Mix`.

    Raises:
        SignatureError: The tables' batches differ in structure, shapes or dtypes.
        TableNotFoundError: No server has a table of that name, or several have.
        ValueError: A share is negative, or none is above 0.

    Example:
        >>> from shmreplay import Server, Spec, Table, mix
        >>> demos = Table.queue("demos", 10, signature=Spec((), "int64"))
        >>> with Server([demos, demos.replace(name="online")]) as own:
        ...     keys = own.attach("demos").extend([1, 2, 3])
        ...     keys = own.attach("online").extend([10, 20, 30])
        ...     mix({"demos": 1, "online": 3}).sample(4).data
        array([ 1, 10, 20, 30])
    """
    if not isinstance(shares, Mapping):
        raise TypeError(
            "mix takes a dict from each table to its share, such as {'demos': 1, 'online': 1}, "
            f"not a {type(shares).__name__}"
        )
    if not 0 < len(shares) <= MOST_TABLES:
        raise ValueError(f"a mix has from 1 to {MOST_TABLES:,} tables, not {len(shares):,}")
    for table in shares:
        if not isinstance(table, str) and not hasattr(table, "_mix_source"):
            raise TypeError(f"a mix takes the names or the handles of tables, not {table!r}")
    numbers = [real_number(f"the share of {table!r}", shares[table]) for table in shares]
    if min(numbers) < 0 or max(numbers) == 0:
        raise ValueError(f"shares must be at least 0, and one must be above 0, unlike {numbers}")
    seed = None if seed is None else whole_number("seed", seed, 0, 2**128)
    handles = [attach(table) if isinstance(table, str) else table for table in shares]
    mixer = _make_mixer(handles, numbers, seed)
    copies = [copy.copy(handle) for handle in handles]
    for own, given in zip(copies, handles, strict=True):
        own._random = given._random  # for the mix's views
    return Mix(copies, numbers, mixer)


def _make_mixer(handles: list[Any], shares: list[float], seed: int | None) -> Mixer:
    seeds = random.Random(seed)

    def next_seed() -> int | None:
        return None if seed is None else seeds.getrandbits(64)

    return Mixer([handle._mix_source(next_seed()) for handle in handles], shares, next_seed())


class Mix(Sealed):
    """Several tables that are sampled as one, as `mix` returns them.

    It is thread-safe and picklable, works after a fork, and is a context manager. Its keys are its
    own: a table's calls do not take them. Any mix of the same tables, in the same order, does.

    Example:
        >>> key = replay.insert({"obs": np.zeros(3), "reward": 1.0})
        >>> both = shmreplay.mix({replay: 1, "replay": 3})
        >>> info, data = both.sample(4)
        >>> both.source(info.key).tolist()
        [0, 1, 1, 1]
        >>> both.update_priorities(info.key, np.ones(4))
        4
        >>> next(both.batches(8)).data["obs"].shape
        (8, 3)
        >>> both.view("reward").sample(2).data.tolist()
        [1.0, 1.0]
        >>> both.get(info.key[:2]).data["reward"].tolist()
        [1.0, 1.0]
        >>> both.update(info.key, {"reward": np.zeros(4)})
        Traceback (most recent call last):
        ValueError: table 'replay' has no mutable fields...
        >>> both.delete(info.key)
        1
        >>> both.close()
    """

    def __init__(self, handles: list[Any], shares: list[float], mixer: Mixer | None = None) -> None:
        self._handles, self._shares = handles, shares
        self._mixer = mixer
        self._closed = False
        self._view_mixers: dict[Any, Mixer] = {}

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("this mix is closed; call mix() again")

    def _source(self) -> Mixer:
        mixer = self._mixer
        self._check_open()
        if mixer is None:  # an unpickled copy attaches at its first call, as a handle does
            mixer = self._mixer = _make_mixer(self._handles, self._shares, None)
        return mixer

    def view(
        self, reads: Nest = None, *, n_step: int | None = None, discount: float | None = None
    ) -> Mix:
        """Makes a mix of this view of each table, with the same shares and keys.

        Args:
            reads, n_step, discount: As for `TableHandle.view`.

        Raises:
            ValueError: One of the tables cannot give the view.
            SignatureError: What the view reads differs between the tables.
        """
        own = self._source()
        views = []
        for handle, source in zip(self._handles, own.sources, strict=True):
            try:
                views.append(handle.view(reads, n_step=n_step, discount=discount))
            except ValueError as error:
                raise ValueError(f"in table {source.config.name!r} of the mix, {error}") from None
        # Equal views share their rows, since one may be made for a batch that then times out.
        key, known = views[0]._view, self._view_mixers
        mixer = known.get(key) or _make_mixer(views, self._shares, own.new_seed())
        self._view_mixers = {k: it for k, it in known.items() if it.holds_rows()} | {key: mixer}
        return Mix(views, self._shares, mixer)

    def sample(
        self, batch_size: int, *, out: Nest = None, timeout: float | None = None
    ) -> ReplaySample:
        """Draws a batch that has each table's share of rows, in the order of the tables.

        A share that is no whole number of rows is rounded at random, with the exact mean.

        Args:
            batch_size: How many rows.
            out: A nest of arrays or CPU tensors, shaped like the batch's data, to fill in place.
            timeout: Seconds to wait for the tables' rate limiters, in all.

        Returns:
            `ReplaySample(info, data)`. A row's `probability` and `table_size` are those within its
            own table, so importance weights correct for priorities and leave the shares alone.

        Raises:
            DeadlineExceededError: The timeout ran out. Any rows that were drawn count as sampled,
                and come with the next batch.
            TableFinishedError: A table is finished, and has too little left for its share.
        """
        mixer = self._source()
        size = _core.batch_size(batch_size)
        try:
            return mixer.draw(size, Deadline(timeout), self._check_open, False, None, out)
        except DeadlineExceededError:
            raise mixer.timed_out(size, seconds(timeout)) from None

    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 0,
        drop_last: bool = False,
        timeout: float | None = None,
    ) -> Batches:
        """Iterates over batches, until any of the tables is finished and drained.

        Args:
            batch_size: How many rows a batch has. The last may have fewer: what the drained table
                had left, with the others' rows in proportion.
            prefetch: How many batches a thread keeps ready, as for a handle.
            drop_last: Whether to leave out a last batch that is short.
            timeout: Seconds to wait for each batch.
        """
        return Batches(self._source(), batch_size, prefetch, drop_last, timeout)

    def update_priorities(self, keys: Any, priorities: Any, *, timeout: float | None = None) -> int:
        """Gives items new priorities, each in its own table. Those that have gone are skipped.

        Args:
            keys: Keys from this mix's batches. Of duplicates, the last wins.
            priorities: A number for each key, in the same shape.
            timeout: Seconds to wait for the tables' locks.

        Returns:
            How many of the keys were live.

        Raises:
            TypeError, ValueError: A key or a priority is bad. No table has changed.
        """
        mixer, deadline = self._source(), Deadline(timeout)
        keys, priorities = as_array(keys), as_array(priorities)
        if keys.shape != priorities.shape:
            raise ValueError(
                f"keys and priorities must have the same shape, not {keys.shape} and "
                f"{priorities.shape}"
            )
        return mixer.items.update_priorities(keys, priorities, deadline)

    def update(
        self, keys: Any, fields: Nest, *, start: Any = 0, timeout: float | None = None
    ) -> int:
        """Gives the mutable fields of items new values, each in its own table.

        Args:
            keys: Keys from this mix's batches. Those whose items have gone are skipped.
            fields, start: As for `TableHandle.update`.
            timeout: Seconds to wait for the tables' locks.

        Returns:
            How many of the keys were live.

        Raises:
            SignatureError, ValueError: As `TableHandle.update` does. No table has changed.
        """
        return self._source().items.update(as_array(keys), fields, start, Deadline(timeout))

    def delete(self, keys: Any, *, timeout: float | None = None) -> int:
        """Removes items, each from its own table.

        Args:
            keys: Keys from this mix's batches. Those whose items have gone are skipped.
            timeout: Seconds to wait for the tables' locks.

        Returns:
            How many of the keys were live.
        """
        return self._source().items.delete(as_array(keys), Deadline(timeout))

    def get(self, keys: Any, *, timeout: float | None = None) -> ReplaySample:
        """Reads items by their keys. This is not a sample, so it counts and consumes nothing.

        Args:
            keys: Keys from this mix's batches. Those whose items have gone are skipped.
            timeout: Seconds to wait for the tables' locks.

        Returns:
            A batch of the live items, in the order asked for. `info.key` tells which they are.
        """
        return self._source().get(_core.checked_keys(as_array(keys)), Deadline(timeout))

    def source(self, keys: Any) -> NDArray[np.int64]:
        """Tells which table each row came from.

        Args:
            keys: Keys from this mix's batches.

        Returns:
            For each key, its table's place in the dict that `mix` was given, from 0.

        Raises:
            ValueError: A key cannot be one of this mix's.
        """
        mixer, keys = self._source(), as_array(keys)
        places = np.empty(keys.shape, np.int64)
        for place, indexes, _ in mixer.keys.split(keys):
            places.put(indexes, place)
        return places

    def close(self) -> None:
        """Lets go of the tables, and of any rows that were drawn before a timeout.

        A `sample` that waits in another thread raises ValueError. Iterators live on.
        """
        self._closed = True
        self._mixer, self._view_mixers = None, {}
        for handle in self._handles:
            handle.close()

    def __enter__(self) -> Mix:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, ([copy.copy(handle) for handle in self._handles], self._shares)

    def __repr__(self) -> str:
        return f"mix({dict(zip(self._handles, self._shares, strict=True))})"
