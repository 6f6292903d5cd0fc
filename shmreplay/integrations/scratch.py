"""Temporary room, wherever there is some."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import TypeVar

from shmreplay import OutOfSpaceError, Table, TableHandle, storage
from shmreplay.private_server import PrivateServer

Result = TypeVar("Result")

_SHARED_MEMORY = "/dev/shm"
_MOST_IN_MEMORY = 64 << 20


def _places(size: float) -> list[str]:
    """Lists the folders to try. Those in shared memory come last, since the tables need it.

    Little data goes there first, since a save to a disk waits until each file is synced.
    """
    is_little = size <= min(_MOST_IN_MEMORY, shutil.disk_usage(_SHARED_MEMORY).free / 4)
    wanted = [os.environ.get("TMPDIR", ""), "/tmp", "/var/tmp", ".", os.path.expanduser("~")]
    places = dict.fromkeys(filter(os.path.isdir, [*wanted, _SHARED_MEMORY]))
    memory = os.stat(_SHARED_MEMORY).st_dev
    return sorted(places, key=lambda place: (os.stat(place).st_dev == memory) != is_little)


@contextlib.contextmanager
def filled_folder(fill: Callable[[str], Result], size: float = math.inf) -> Iterator[Result]:
    """Calls `fill` with one new folder after another until it succeeds, and gives its result.

    The folder is removed on exit. `size` is the most bytes that it gets.
    """
    failures = []
    for place in _places(size):
        with contextlib.ExitStack() as stack:
            try:
                parent = os.path.abspath(place)
                folder = tempfile.TemporaryDirectory(
                    prefix=".shmreplay-scratch-", dir=parent, ignore_cleanup_errors=True
                )
                result = fill(stack.enter_context(folder))
            except OSError as error:
                failures.append(f"In {place!r}: {error}")
                continue
            yield result
            return
    raise OutOfSpaceError(
        "no folder has room for a passing copy of the steps; set $TMPDIR to one that has. "
        + ". ".join(failures)
    )


@contextlib.contextmanager
def loaded_on_disk(table: Table, checkpoint: str) -> Iterator[TableHandle]:
    """Gives a checkpoint's items in such a table, whose data takes no room in /dev/shm."""

    def load(folder: str) -> PrivateServer:
        on_disk = table.replace(storage=storage.Memmap(folder))
        server = PrivateServer(table, on_disk, must_fit=False)
        try:
            server.attach(table.name).load(checkpoint)
        except BaseException:
            server.stop()
            raise
        return server

    with filled_folder(load) as server, server:
        yield server.attach(table.name)
