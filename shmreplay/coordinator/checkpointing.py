"""Asking a coordinator for a checkpoint.

The coordinator reads a named pipe. A requester makes a pipe of its own for the answer, and writes
that pipe's token to the coordinator's. Pipes take no room, so this works on a full /dev/shm, and a
pipe that loses its reader tells the requester of the coordinator's death.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import select
from typing import Any, NamedTuple

from shmreplay.coordinator import finding
from shmreplay.coordinator.launch import raise_if_error
from shmreplay.coordinator.registry import Record
from shmreplay.errors import ServerStoppedError
from shmreplay.storage import segments

_PIPE_BYTES = 1 << 16
_TOKEN = re.compile(rb"[0-9a-f]{15}\n")


class CheckpointPolicy(NamedTuple):
    folder: str
    fallback: str | None
    every: float | None
    keep: int
    allow_pickle: bool
    private: bool = False
    """Whether the folder lies among other users' files, and so is closed to them."""


def _pipe(record: Record, name: str) -> str:
    return f"{segments.SHARED_MEMORY}/{record.stem}.{name}.pipe"


def request_checkpoint(record: Record) -> str:
    """Waits until the server has saved its tables as they are now, and returns the path."""
    token = os.urandom(8).hex()[1:]  # with its newline, it divides a pipe's size
    with contextlib.ExitStack() as opened:
        try:
            requests = segments.open_own(_pipe(record, "requests"), os.O_WRONLY)
            opened.callback(os.close, requests)
            opened.callback(segments.unlink, _pipe(record, token))
            os.mkfifo(_pipe(record, token), 0o600)
            answers = segments.open_own(_pipe(record, token), os.O_RDWR)
            opened.callback(os.close, answers)
            os.write(requests, f"{token}\n".encode())
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENXIO, errno.EPIPE):
                raise
            raise ServerStoppedError(
                f"server {record.name!r} cannot be asked for a checkpoint; "
                f"{finding.describe_servers()}"
            ) from None
        events = select.poll()
        events.register(answers, select.POLLIN)
        events.register(requests, select.POLLERR)
        events.poll()
        try:
            answer = json.loads(os.read(answers, _PIPE_BYTES))
        except BlockingIOError:
            raise ServerStoppedError(
                f"server {record.name!r} ended before its checkpoint was complete"
            ) from None
    raise_if_error(answer)
    return str(answer["path"])


class Requests:
    """The coordinator's end."""

    def __init__(self, record: Record) -> None:
        self._record = record
        path = _pipe(record, "requests")
        segments.unlink(path)  # that of a dead coordinator whose tables this one resumes
        os.mkfifo(path, 0o600)
        self._descriptor = segments.open_own(path, os.O_RDWR)

    def take(self, timeout: float) -> list[str]:
        """The tokens of all who wait. Returns early, perhaps with none, after `interrupt`."""
        events = select.poll()  # select() cannot take the high descriptors of a large server
        events.register(self._descriptor, select.POLLIN)
        if not events.poll(1000 * timeout):
            return []
        lines = _TOKEN.findall(os.read(self._descriptor, _PIPE_BYTES))
        return [line.decode().strip() for line in lines]

    def interrupt(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._descriptor, b"\n" * 16)

    def answer(self, tokens: list[str], message: dict[str, Any]) -> None:
        for path in (_pipe(self._record, token) for token in tokens):
            with contextlib.suppress(OSError):  # the requester has gone
                descriptor = segments.open_own(path, os.O_WRONLY)
                try:
                    os.write(descriptor, json.dumps(message).encode())
                finally:
                    os.close(descriptor)
            segments.unlink(path)
