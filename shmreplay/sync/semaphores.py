"""The named semaphores on which a table's callers wait. The core opens them by name."""

import contextlib

import posix_ipc

from shmreplay import _core


def names(table_stem: str) -> list[str]:
    return [f"/{table_stem}.{number}" for number in range(_core.SEMAPHORES)]


def create(table_stem: str) -> None:
    for name in names(table_stem):
        posix_ipc.Semaphore(name, posix_ipc.O_CREX, mode=0o600).close()


def remove(table_stem: str) -> None:
    for name in names(table_stem):
        with contextlib.suppress(posix_ipc.ExistentialError):
            posix_ipc.unlink_semaphore(name)
