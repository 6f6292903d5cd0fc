"""A buffer's own table, on a private server.

It starts only when it is needed. `model.load` makes a buffer too, and a model that only predicts
must need no room in /dev/shm. A loaded buffer waits too, so the one that it replaces goes first.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

from shmreplay import (
    OutOfSpaceError,
    ReplayError,
    Table,
    TableHandle,
    Transitions,
    rate_limiters,
    selectors,
)
from shmreplay.data.nests import Nest
from shmreplay.integrations.sb3 import format_1, saving
from shmreplay.integrations.sb3.writer import Step, StepWriter, new_seed
from shmreplay.private_server import PrivateServer


class _Room:
    """A private server, which ends with this object. Only its own process changes the table."""

    def __init__(self, table: Table) -> None:
        self.pid = os.getpid()
        try:
            self.server = PrivateServer(self, table)
        except OutOfSpaceError as error:
            raise OutOfSpaceError(
                f"{error}. Here max_size is SB3's buffer_size, and images take far less with "
                "frame_stack and compress in replay_buffer_kwargs"
            ) from None
        # A forked child keeps the first count as it was, and sees the second go on.
        self._changes = 0
        self._shared_changes = memoryview(mmap.mmap(-1, 8)).cast("Q")

    def note_change(self) -> None:
        self._changes += 1
        self._shared_changes[0] = self._changes

    def check_unchanged(self) -> None:
        if self._shared_changes[0] != self._changes and self.pid != os.getpid():
            raise RuntimeError(
                "the parent process has changed this replay buffer since the fork, so the steps "
                "that this child inherited are gone; fork with a copy.deepcopy of the buffer, call "
                "reset() to start empty, or share one table with table="
            )

    def become_spare(self, spares: list[_Room]) -> None:
        if not spares and self.pid == os.getpid():
            with contextlib.suppress(ReplayError):  # the server has stopped
                self.note_change()
                self.server.attach("sb3").reset()
                spares.append(self)


class OwnStore:
    """The steps of a buffer without `table`. A forked child copies them before it changes any."""

    def __init__(
        self, signature: Nest, items: Transitions, capacity: int, compress: Any, n_envs: int
    ) -> None:
        self.items, self._n_envs = items, n_envs
        self._declared = Table(
            "sb3",
            sampler=selectors.Uniform(),
            remover=selectors.Fifo(),
            max_size=capacity,
            rate_limiter=rate_limiters.MinSize(1),
            signature=signature,
            items=items,
            compress=compress,
        )
        self._started: tuple[_Room, StepWriter] | None = None
        self._saved: dict[str, Any] | None = None
        """What to load at the start."""
        self._spares: list[_Room] = []
        self._is_copy = False

    def become_copy_of(self, original: OwnStore) -> None:
        """Copies pass one emptied server on, since starting one is most of a small copy's time."""
        self._spares, self._is_copy = original._spares, True

    def _start(self) -> tuple[_Room, StepWriter]:
        room = self._spares.pop() if self._spares else None
        if room is None or room.pid != os.getpid():
            room = _Room(self._declared)
        try:
            table = room.server.attach("sb3", seed=new_seed())
            writer = StepWriter(table, self._n_envs, own=True)
            if self._saved:
                self._load(table, self._saved)
                writer.restore_waiting(self._saved["waiting"])
        except BaseException:
            room.server.stop()  # the traceback would keep it
            raise
        if self._is_copy:
            weakref.finalize(self, room.become_spare, self._spares).atexit = False
        self._started, self._saved = (room, writer), None
        return room, writer

    def _load(self, table: TableHandle, saved: dict[str, Any]) -> None:
        with saving.as_checkpoint(saved["files"]) as checkpoint:
            if saved.get("has_histories"):
                format_1.copy_items(checkpoint, table, self._declared, self.items)
            else:
                table.load(checkpoint, allow_pickle=True)  # it came out of a trusted pickle

    def _to_change(self) -> StepWriter:
        if self._started and self._started[0].pid != os.getpid():
            self._saved, self._started = self.save(), None
        room, writer = self._started or self._start()
        room.note_change()
        return writer

    @property
    def table(self) -> TableHandle:
        return (self._started or self._start())[1].table

    def write(self, step: Step) -> None:
        self._to_change().write(step)

    def most_waiting(self) -> int:
        """Counts the steps that are not items yet, in the environment that has the most."""
        if self._started:
            return int(self._started[1].count_waiting().max())
        return int(self._saved["waiting"]["counts"].max()) if self._saved else 0

    def has_waiting_steps(self) -> bool:
        return self.most_waiting() > 0

    def end_episodes(self) -> None:
        self._to_change().end_episodes()

    def keep_newest(self, steps: int) -> None:
        writer = self._to_change()
        keys = writer.table.keys()
        kept = steps - int(writer.count_waiting().sum())
        writer.table.delete(keys[: max(0, len(keys) - kept)])

    def sample(self, batch_size: int, view_of: Callable[[TableHandle], TableHandle]) -> Nest:
        room, writer = self._started or self._start()
        data = view_of(writer.table).sample(batch_size).data
        room.check_unchanged()
        return data

    def reset(self) -> None:
        self._saved = None
        if self._started and self._started[0].pid == os.getpid():
            self._to_change().reset()
        else:
            self._started = None

    def __len__(self) -> int:
        if not (self._started or self._saved):
            return 0
        room, writer = self._started or self._start()
        room.check_unchanged()
        return len(writer.table)

    def save(self) -> dict[str, Any] | None:
        """Returns what the buffer's pickle holds of the steps."""
        if self._started is None:
            return self._saved
        room, writer = self._started
        saved = {"files": saving.save_files(writer.table), "waiting": writer.save_waiting()}
        room.check_unchanged()
        return saved

    def load(self, saved: dict[str, Any] | None) -> None:
        self._saved = saved
