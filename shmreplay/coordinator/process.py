"""The life of a coordinator."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from shmreplay.common.arguments import Deadline
from shmreplay.common.log import logger
from shmreplay.coordinator import registry, saver, startup
from shmreplay.coordinator.checkpointing import CheckpointPolicy
from shmreplay.coordinator.launch import describe_error
from shmreplay.coordinator.registry import Record
from shmreplay.data.attachment import Attachment
from shmreplay.errors import ServerStoppedError

_TICK_MS = 50
# When a whole job is killed, the signals arrive one by one. A named server waits this long after
# its owner's death, so that its own signal finds the tables still there to be resumed.
_GRACE = 0.5


class Coordinator:
    """Owns a server's tables: call `start`, `serve`, `end` and `clean_up`, in that order."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._told_to_stop = False
        self._record: Record | None = None
        """Set once the segments that it names are this process's to remove."""
        self._tables: list[Attachment] = []
        registry.sweep()
        self._name_lock = startup.take_name(request["name"], request["owner_pid"])

    def _abandon_start(self, *_: object) -> None:
        self._defer_stop_signals()
        raise ServerStoppedError("the server was stopped while it was starting")

    def _defer_stop_signals(self) -> None:
        _on_stop_signals(lambda *_: setattr(self, "_told_to_stop", True))

    def start(self) -> dict[str, Any]:
        """Makes or adopts the tables, and returns the answer for the owner."""
        try:
            _on_stop_signals(self._abandon_start)  # loading a checkpoint can take minutes
            record, restored_from = self._prepare()
        finally:
            self._defer_stop_signals()
        record = dataclasses.replace(record, state="ready")
        self._name_lock.write(record)
        self._record = record
        return {"port": record.port, "restored_from": restored_from}

    def _prepare(self) -> tuple[Record, str | None]:
        policy = CheckpointPolicy(**self._request["checkpoints"])
        saver.check_folder(policy)
        survivor = registry.read(registry.server_id(self._request["name"]))
        if survivor:
            survivor.check_layout()
        if survivor and not survivor.can_resume():
            self._name_lock.remove_segments(survivor)
            survivor = None
        record = startup.plan(self._request, survivor)
        startup.await_predecessors(record)
        if not survivor:
            self._record = record
        startup.write_first_record(self._name_lock, record)
        self._name_lock.mark_live()
        startup.check_port(record)
        if survivor:
            self._tables = startup.adopt_tables(record)
        else:
            must_fit = self._request.get("must_fit", True)
            self._tables = startup.create_tables(record, must_fit=must_fit)
        self._saver = saver.Saver(policy, record, self._tables)
        return record, "memory" if survivor else saver.restore(policy, self._tables)

    def serve(self, owner_pipe: int) -> None:
        """Looks after the tables until it is told to stop, or its owner ends."""
        self._saver.start()
        owner = select.poll()
        owner.register(owner_pipe, select.POLLIN)
        busy = False
        while not self._told_to_stop:
            # A forked child can keep the pipe open, and an exec keeps the parent's id.
            closed = owner.poll(0 if busy else _TICK_MS)
            if closed or os.getppid() != self._request["owner_pid"]:
                break
            for table in self._tables:
                table.core.reap()
            busy = any([table.core.manage_memory() for table in self._tables])  # noqa: C419

    def end(self) -> dict[str, Any] | None:
        """Shuts clients out, and makes the last checkpoint. Returns its error, if it fails."""
        assert self._record
        grace = Deadline(_GRACE if self._request["named"] and not self._told_to_stop else 0)
        with contextlib.suppress(OSError):  # a full /dev/shm must not keep a server from ending
            self._name_lock.write(dataclasses.replace(self._record, state="ending"))
        for table in self._tables:
            table.core.stop()
        outcome = self._saver.finish()
        time.sleep(grace.left() or 0)
        if "error" not in outcome:
            return None
        message = f"server {self._request['name']!r} made no last checkpoint: {outcome['message']}"
        if self._request["named"]:
            self._record = None
            message += ". Its tables stay in memory, for resume=True or `shmreplay clean`"
        logger().error("%s", message)
        return outcome | {"message": message}

    def clean_up(self) -> None:
        """Frees the tables and the name, unless the tables are to stay for a resume."""
        if self._record:
            self._name_lock.remove_segments(self._record)
            for table in self._tables:
                table.core.dismantle()
        if self._record or not registry.read(registry.server_id(self._request["name"])):
            self._name_lock.unregister()


def _on_stop_signals(handler: Callable[..., None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, handler)


def _answer(pipe: int, message: dict[str, Any]) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, json.dumps(message).encode() + b"\n")


def main() -> None:
    """Runs a coordinator. Its arguments are the server's name, for `ps`, and its two pipes."""
    # The owner may ignore SIGTERM, and a child inherits that.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    owner_pipe, answer_pipe = map(int, sys.argv[2:])
    with open(owner_pipe, "rb", closefd=False) as requests:
        line = requests.readline()
    if not line.endswith(b"\n"):
        return
    coordinator = None
    try:
        coordinator = Coordinator(json.loads(line))
        _answer(answer_pipe, coordinator.start())
    except Exception as error:
        _answer(answer_pipe, describe_error(error))
    else:
        # After a fault of the coordinator's own, as after its death, the tables stay.
        coordinator.serve(owner_pipe)
        failure = coordinator.end()
        if failure:
            _answer(answer_pipe, failure)
    if coordinator:
        coordinator.clean_up()
