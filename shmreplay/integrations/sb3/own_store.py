"""A buffer's own table, on a private server.

It starts only when it is needed. `model.load` makes a buffer too, and a model that only predicts
must need no room in /dev/shm. A loaded buffer waits too, so the one that it replaces goes first.
"""

from __future__ import annotations

import collections
import contextlib
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from shmreplay import OutOfSpaceError, ReplayError, Table, TableHandle, Transitions
from shmreplay.common import forks
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array
from shmreplay.integrations.sb3 import format_1, saving
from shmreplay.integrations.sb3.steps import Step, copied, new_seed
from shmreplay.private_server import PrivateServer


class _Room:
    """A private server, which ends with this object. Only its own process changes the table."""

    def __init__(self, table: Table) -> None:
        self.pid = forks.pid
        try:
            self.server = PrivateServer(self, table)
        except OutOfSpaceError as error:
            raise OutOfSpaceError(
                f"{error}. Here max_size is SB3's buffer_size, and images take far less with "
                "frame_stack and compress in replay_buffer_kwargs"
            ) from None
        self.table = self.server.attach("sb3")
        self.stream: Any = None
        """Opens at the first write, since a loaded buffer may have left no room for its rows."""
        # A forked child keeps the first count as it was, and sees the second go on.
        self._changes = 0
        self._shared_changes = memoryview(mmap.mmap(-1, 8)).cast("Q")

    def note_change(self) -> None:
        self._changes += 1
        self._shared_changes[0] = self._changes

    def check_unchanged(self) -> None:
        if self.pid != forks.pid and self._shared_changes[0] != self._changes:
            raise RuntimeError(
                "the parent process has changed this replay buffer since the fork, so the steps "
                "that this child inherited are gone; fork with a copy.deepcopy of the buffer, call "
                "reset() to start empty, or share one table with table="
            )

    def empty(self) -> None:
        self.note_change()
        self.stream = None  # which frees its waiting steps
        self.table.reset()

    def become_spare(self, spares: list[_Room]) -> None:
        if not spares and self.pid == forks.pid:
            with contextlib.suppress(ReplayError):  # the server has stopped
                self.empty()
                spares.append(self)


class OwnStore:
    """The steps of a buffer without `table`. A forked child copies them before it changes any."""

    def __init__(
        self, signature: Nest, items: Transitions, capacity: int, compress: Any, n_envs: int
    ) -> None:
        self.items, self._n_envs = items, n_envs
        self._declared = Table(
            "sb3", max_size=capacity, signature=signature, items=items, compress=compress
        )
        self._room: _Room | None = None
        self._recent: collections.deque[Step] = collections.deque()
        """Copies of the latest steps, while some are not items yet. A checkpoint lacks those."""
        self._saved: dict[str, Any] | None = None
        """What to load at the start."""
        self._spares: list[_Room] = []
        self._is_copy = False

    def become_copy_of(self, original: OwnStore) -> None:
        """Copies pass one emptied server on, since starting one is most of a small copy's time."""
        self._spares, self._is_copy = original._spares, True

    def _start(self) -> _Room:
        room = self._spares.pop() if self._spares else None
        if room is None or room.pid != forks.pid:
            room = _Room(self._declared)
        self._recent.clear()
        try:
            room.table = room.server.attach("sb3", seed=new_seed())
            if self._saved:
                self._load(room, self._saved)
        except BaseException:
            room.server.stop()  # the traceback would keep it
            raise
        if self._is_copy:
            weakref.finalize(self, room.become_spare, self._spares).atexit = False
        self._room, self._saved = room, None
        return room

    def _load(self, room: _Room, saved: dict[str, Any]) -> None:
        with saving.as_checkpoint(saved["files"]) as checkpoint:
            if saved.get("has_histories"):
                format_1.copy_items(checkpoint, room.table, self._declared, self.items)
            else:
                room.table.load(checkpoint, allow_pickle=True)  # it came out of a trusted pickle
        steps, counts = saved["waiting"]["steps"], saved["waiting"]["counts"]
        for place, step in enumerate(steps):
            self._stream_of(room).step(**step, where=counts >= len(steps) - place)
        self._recent.extend(steps)

    def _stream_of(self, room: _Room) -> Any:
        room.stream = room.stream or room.table.stream(self._n_envs, autoreset="disabled")
        return room.stream

    def _to_change(self) -> _Room:
        if self._room and self._room.pid != forks.pid:
            self._saved, self._room = self.save(), None
        room = self._room or self._start()
        room.note_change()
        return room

    @property
    def table(self) -> TableHandle:
        return (self._room or self._start()).table

    def write(self, step: Step) -> None:
        stream = self._stream_of(self._to_change())
        stream.step(**step)
        if self.items.future or self.items.n_step > 1:
            self._recent.append(copied(step))
            for _ in range(len(self._recent) - max(stream.waiting.tolist())):
                self._recent.popleft()

    def count_waiting(self) -> Array:
        """Counts each environment's steps that are not items yet."""
        if self._saved:
            return np.asarray(self._saved["waiting"]["counts"])
        stream = self._room and self._room.stream
        return stream.waiting if stream else np.zeros(self._n_envs, np.int64)

    def has_waiting_steps(self) -> bool:
        return bool(self.count_waiting().any())

    def end_episodes(self) -> None:
        self._stream_of(self._to_change()).end_episode()
        self._recent.clear()

    def keep_newest(self, steps: int) -> None:
        table = self._to_change().table
        keys = table.keys()
        kept = steps - int(self.count_waiting().sum())
        table.delete(keys[: max(0, len(keys) - kept)])

    def sample(self, batch_size: int, view_of: Callable[[TableHandle], TableHandle]) -> Nest:
        room = self._room or self._start()
        data = view_of(room.table).sample(batch_size).data
        room.check_unchanged()
        return data

    def reset(self) -> None:
        self._saved = None
        self._recent.clear()
        if self._room and self._room.pid == forks.pid:
            self._room.empty()
        else:
            self._room = None

    def __len__(self) -> int:
        if not (self._room or self._saved):
            return 0
        room = self._room or self._start()
        room.check_unchanged()
        return len(room.table)

    def save(self) -> dict[str, Any] | None:
        """Returns what the buffer's pickle holds of the steps."""
        if self._room is None:
            return self._saved
        waiting = {"steps": list(self._recent), "counts": self.count_waiting()}
        saved = {"files": saving.save_files(self._room.table), "waiting": waiting}
        self._room.check_unchanged()
        return saved

    def load(self, saved: dict[str, Any] | None) -> None:
        self._saved = saved
