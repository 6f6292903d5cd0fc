"""A live table that a buffer shares with other processes. Its server keeps the data, not a pickle.

It is reached only when it is needed, since a model that only predicts must not need it.
"""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable
from typing import Any

from shmreplay import (
    DeadlineExceededError,
    SignatureError,
    TableHandle,
    TableNotFoundError,
    Transitions,
    attach,
    selectors,
)
from shmreplay.common.forks import lazy
from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema, schema_difference
from shmreplay.integrations.sb3.steps import Step, copied, new_seed

PATIENCE = 60.0
"""Seconds that a sample waits for a table in which nobody inserts."""
MOST_HELD_BACK = 10_000
"""The steps of each environment that may wait for the rate limiter."""


class SharedStore:
    """The steps of a buffer with `table`.

    A write never waits for the rate limiter: the learner is the one who samples, so it could wait
    for ever. Steps that are not admitted are held back, up to `buffer_size`, and offered again.
    """

    def __init__(
        self,
        table: TableHandle | str,
        signature: Nest,
        buffer_size: int,
        n_envs: int,
        needed: Transitions,
    ) -> None:
        if not isinstance(table, TableHandle | str):
            raise TypeError(
                "table must be a live table's name or handle, as server.attach(name) gives or, on "
                f"Ray, its local(); not a {type(table).__name__}"
            )
        self._given, self._signature, self._n_envs = table, signature, n_envs
        self._needed = needed
        """Says how far the table's items must reach."""
        self._most_held_back = min(buffer_size, MOST_HELD_BACK)
        self._held_back: collections.deque[Step | None] = collections.deque()
        """Oldest first. None stands for the end of the open episodes."""
        self._stream: Any = None
        self._pid = os.getpid()

    @lazy
    def table(self) -> TableHandle:
        given = self._given
        table = attach(given, seed=new_seed()) if isinstance(given, str) else given
        self._check(table)
        return table

    @lazy
    def items(self) -> Transitions:
        return _items_of(self.table)

    def check_if_live(self) -> None:
        with contextlib.suppress(TableNotFoundError):
            given = self._given
            self._check(attach(given, timeout=0) if isinstance(given, str) else given)

    def _check(self, table: TableHandle) -> None:
        items, declared, needed = _items_of(table), table.table, self._needed
        name = declared.name
        if items.frame_stack is not None and items.stack_axis is None:
            raise ValueError(
                f"table {name!r} stacks single frames, and SB3 adds whole stacks; declare the "
                "stacked shape, with Transitions(frame_stack=..., stack_axis=...)"
            )
        if schema_difference(Schema(table.signature), Schema(self._signature)):
            raise SignatureError(
                f"table {name!r} has the signature {table.signature}, and the model needs "
                f"{self._signature}; declare that. In SB3, images have their channels first"
            )
        is_too_short = needed.n_step > items.n_step and not items.future
        for lacks, need, remedy in (
            (needed.future and not items.future, "later goals", f"future={needed.future}"),
            (needed.before and not items.before, "earlier goals", "before=<an episode's steps>"),
            (is_too_short, f"{needed.n_step} steps ahead", f"n_step={needed.n_step}"),
        ):
            if lacks:
                raise ValueError(
                    f"the model reads {need}, which the items of table {name!r} do not reach; "
                    f"declare it with Transitions({remedy})"
                )
        sampler = declared.sampler
        is_heap = isinstance(sampler, selectors.MinHeap | selectors.MaxHeap)
        if is_heap or (isinstance(sampler, selectors.Prioritized) and sampler.priority_exponent):
            raise ValueError(
                f"table {name!r} samples by priority, and SB3 neither weighs its batches nor sets "
                "priorities, so they would be biased; give the table selectors.Uniform()"
            )

    def _own_stream(self) -> Any:
        if self._pid != os.getpid():  # the open episodes are the parent's to write
            self._pid, self._stream = os.getpid(), None
            self._held_back.clear()
        self._stream = self._stream or self.table.stream(self._n_envs, autoreset="disabled")
        return self._stream

    def _offer(self, step: Step | None) -> bool:
        stream = self._own_stream()
        try:
            stream.end_episode(timeout=0) if step is None else stream.step(**step, timeout=0)
        except DeadlineExceededError:
            return False
        return True

    def _offer_held_back(self) -> None:
        if self._held_back:
            self._own_stream()
        while self._held_back:
            step = self._held_back.popleft()
            if not self._offer(step):
                self._held_back.appendleft(step)
                return

    def write(self, step: Step) -> None:
        self._offer_held_back()
        if len(self._held_back) >= self._most_held_back:
            raise DeadlineExceededError(
                f"the rate limiter of table {self.table.info.name!r} has held back this model's "
                f"last {len(self._held_back):,} steps, and no more can wait; lower "
                "learning_starts, raise gradient_steps, or give the table a looser limiter"
            )
        if self._held_back or not self._offer(step):
            self._held_back.append(copied(step))

    def has_waiting_steps(self) -> bool:
        """Says whether some steps are not items yet, since their episodes are open."""
        return self._stream is not None and bool(self._own_stream().waiting.any())

    def end_episodes(self) -> None:
        self._offer_held_back()
        if self._held_back or not self._offer(None):
            self._held_back.append(None)

    def sample(self, batch_size: int, view_of: Callable[[TableHandle], TableHandle]) -> Nest:
        self._offer_held_back()
        data = self._sample_patiently(view_of(self.table), batch_size)
        self._offer_held_back()  # a sample makes room for them
        return data

    def _sample_patiently(self, view: TableHandle, batch_size: int) -> Nest:
        with contextlib.suppress(DeadlineExceededError):
            return view.sample(batch_size, timeout=0).data
        while True:
            inserted = self.table.info.num_inserted
            try:
                return view.sample(batch_size, timeout=PATIENCE).data
            except DeadlineExceededError as error:
                self._offer_held_back()
                if self.table.info.num_inserted == inserted:
                    raise DeadlineExceededError(
                        f"{error}. Nobody inserted meanwhile; start the processes that fill the "
                        "table, or raise learning_starts"
                    ) from None

    def reset(self) -> None:
        self._held_back.clear()
        self._stream = None  # which frees its waiting steps
        self.table.reset()

    def __len__(self) -> int:
        self._offer_held_back()
        return len(self.table)

    def save(self) -> None:
        return None

    def load(self, saved: dict[str, Any] | None) -> None:
        pass


def _items_of(handle: TableHandle) -> Transitions:
    table = handle.table
    if not isinstance(table.items, Transitions):
        raise ValueError(f"an SB3 buffer needs table {table.name!r} to have items=Transitions(...)")
    return table.items
