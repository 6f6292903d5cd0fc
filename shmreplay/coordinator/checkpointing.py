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
    """A checkpointer's settings, as the coordinator receives them."""

    folder: str
    fallback: str | None
    every: float | None
    keep: int
    allow_pickle: bool
    private: bool = False
    """Whether the folder lies among other users' files, and so is closed to them."""
    incremental: bool = False


def _pipe(record: Record, name: str) -> str:
    return f"{segments.SHARED_MEMORY}/{record.stem}.{name}.pipe"


def unreachable_error(name: str) -> ServerStoppedError:
    return ServerStoppedError(
        f"server {name!r} cannot be asked for a checkpoint; {finding.describe_servers()}"
    )


def request_checkpoint(record: Record) -> str:
    """Waits until the server has saved its tables as they are now, and returns the path."""
    record.check_layout()
    token = os.urandom(8).hex()[1:]  # with its newline, it divides a pipe's size
    with contextlib.ExitStack() as opened:
        try:
            requests = opened.enter_context(
                segments.open_own(_pipe(record, "requests"), os.O_WRONLY)
            )
            opened.callback(segments.unlink, _pipe(record, token))
            os.mkfifo(_pipe(record, token), 0o600)
            answers = opened.enter_context(segments.open_own(_pipe(record, token), os.O_RDWR))
            os.write(requests.fileno(), f"{token}\n".encode())
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENXIO, errno.EPIPE):
                raise
            raise unreachable_error(record.name) from None
        events = select.poll()
        events.register(answers, select.POLLIN)
        events.register(requests, select.POLLERR)
        events.poll()
        text = answers.read(_PIPE_BYTES)
    if not text:
        raise ServerStoppedError(f"server {record.name!r} ended before its checkpoint was complete")
    answer = json.loads(text)
    raise_if_error(answer)
    return str(answer["path"])


class Requests:
    """The coordinator's end of the requests for checkpoints."""

    def __init__(self, record: Record) -> None:
        self._record = record
        path = _pipe(record, "requests")
        segments.unlink(path)  # that of a dead coordinator whose tables this one resumes
        os.mkfifo(path, 0o600)
        self._pipe = segments.open_own(path, os.O_RDWR)

    def close(self) -> None:
        self._pipe.close()

    def take(self, timeout: float) -> list[str]:
        """Returns the tokens of all who wait; after `interrupt`, early and perhaps none."""
        events = select.poll()  # select() cannot take the high descriptors of a large server
        events.register(self._pipe, select.POLLIN)
        if not events.poll(1000 * timeout):
            return []
        lines = _TOKEN.findall(self._pipe.read(_PIPE_BYTES))
        return [line.decode().strip() for line in lines]

    def interrupt(self) -> None:
        self._pipe.write(b"\n" * 16)

    def answer(self, tokens: list[str], message: dict[str, Any]) -> None:
        for token in tokens:
            path = _pipe(self._record, token)
            # The requester may have gone.
            with contextlib.suppress(OSError), segments.open_own(path, os.O_WRONLY) as pipe:
                pipe.write(json.dumps(message).encode())
            segments.unlink(path)
