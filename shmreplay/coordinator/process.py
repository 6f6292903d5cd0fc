"""The life of a coordinator."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shlex
import signal
import sys
import threading
import time
from typing import Any, BinaryIO

from shmreplay.common.arguments import Deadline
from shmreplay.common.log import logger
from shmreplay.common.threads import Wakeup
from shmreplay.coordinator import registry, saver, startup
from shmreplay.coordinator.checkpointing import CheckpointPolicy
from shmreplay.coordinator.launch import LEAVE, STOP, STOP_SIGNAL, describe_error
from shmreplay.coordinator.registry import Record
from shmreplay.data.attachment import Attachment
from shmreplay.errors import ServerStoppedError

_TICK = 0.05
# When a whole job is killed, the signals arrive one by one. A named server waits this long after
# its owner's death, so that its own signal finds the tables still there to be resumed.
_GRACE = 0.5


class _Ending:
    """Learns that the server is to end, from the owner's pipe or from `STOP_SIGNAL`."""

    def __init__(self, requests: BinaryIO) -> None:
        self.is_due = False
        self.is_deliberate = False
        """Whether the server was told to stop. Otherwise its owner has died or failed."""
        self.interrupts = True
        """Whether it raises in the main thread, as it must in a start that can take minutes."""
        self.wakeup = Wakeup()
        self.last_word: bytes | None = None
        threading.Thread(target=self._listen, args=(requests,), daemon=True).start()
        signal.signal(STOP_SIGNAL, self._on_signal)

    def _listen(self, requests: BinaryIO) -> None:
        self.last_word = requests.readline()
        signal.pthread_kill(threading.main_thread().ident or 0, STOP_SIGNAL)

    def _on_signal(self, *_: object) -> None:
        self.is_due = True
        self.is_deliberate |= self.last_word in (None, STOP)
        self.wakeup.notify()
        if self.interrupts:
            self.interrupts = False
            raise ServerStoppedError("the server was stopped while it was starting")


class Coordinator:
    """Owns a server's tables: call `start`, `serve`, `end` and `clean_up`, in that order."""

    def __init__(self, request: dict[str, Any], ending: _Ending) -> None:
        self._request = request
        self._ending = ending
        self._record: Record | None = None
        """Set once the segments that it names are this process's to remove."""
        self._tables: list[Attachment] = []
        self._has_name = False

    def start(self) -> dict[str, Any]:
        """Makes or adopts the tables, and returns the answer for the owner."""
        try:
            registry.sweep()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [STOP_SIGNAL])
            self._name_lock = startup.take_name(self._request["name"], self._request["owner_pid"])
            self._has_name = True
            record, restored_from = self._prepare()
        finally:
            self._ending.interrupts = False
        record = dataclasses.replace(record, state="ready")
        self._name_lock.write(record)
        self._record = record
        return {"pid": record.pid, "port": record.port, "restored_from": restored_from}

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
            startup.check_storage(record, must_fit=self._request.get("must_fit", True))
            self._tables = startup.create_tables(record)
        self._saver = saver.Saver(policy, record, self._tables)
        return record, "memory" if survivor else saver.restore(policy, self._tables)

    def serve(self) -> None:
        """Looks after the tables until it is told to stop, or its owner ends."""
        self._saver.start()
        busy = False
        while not self._ending.is_due and not self._is_orphaned():
            self._ending.wakeup.wait(0 if busy else _TICK)
            for table in self._tables:
                table.core.reap()
            busy = any([table.core.manage_memory() for table in self._tables])  # noqa: C419

    def _is_orphaned(self) -> bool:
        """Sees the owner's end while its forks hold the pipe, as those of a private server may."""
        has_lost_owner: bool = os.getppid() != self._request["keeper_pid"]
        return has_lost_owner and not self._request.get("lasts_for_forks")

    def end(self) -> dict[str, Any] | None:
        """Shuts clients out, and makes the last checkpoint. Returns its error, if it fails."""
        assert self._record
        name, is_named = self._record.name, self._record.named
        has_died = not self._ending.is_deliberate and self._ending.last_word != LEAVE
        grace = Deadline(_GRACE if is_named and has_died else 0)
        with contextlib.suppress(OSError):  # a full /dev/shm must not keep a server from ending
            self._name_lock.write(dataclasses.replace(self._record, state="ending"))
        for table in self._tables:
            table.core.stop()
        outcome = self._saver.finish()
        remedy = (
            "Its tables stay in memory: a start with resume=True takes them over, and "
            f"`shmreplay clean {shlex.quote(name)}` frees them"
        )
        if "error" in outcome:
            message = f"server {name!r} made no last checkpoint: {outcome['message']}"
            if is_named:
                self._record = None
                message += f". {remedy}"
            logger().error("%s", message)
            return outcome | {"message": message}
        is_wanted = self._request["resume"] and not (outcome or self._ending.is_deliberate)
        if is_wanted and any(map(_was_used, self._tables)):
            self._record = None
            logger().warning("server %r has ended without a last checkpoint. %s", name, remedy)
        else:
            time.sleep(grace.left() or 0)
        return None

    def clean_up(self) -> None:
        """Frees the tables and the name, unless the tables are to stay for a resume."""
        if not self._has_name:
            return
        if self._record:
            self._name_lock.remove_segments(self._record)
            for table in self._tables:
                table.core.dismantle()
        if self._record or not registry.read(registry.server_id(self._request["name"])):
            self._name_lock.unregister()


def _was_used(table: Attachment) -> bool:
    counters = table.core.counters()
    has_state = counters["inserted"] or counters["size"] or "min_version" in counters
    return bool(has_state or table.core.finished())


def _answer(pipe: int, message: dict[str, Any]) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, json.dumps(message).encode() + b"\n")


def main() -> None:
    """Runs a coordinator. Its arguments are the server's name, for `ps`, and its two pipes."""
    owner_pipe, answer_pipe = map(int, sys.argv[2:])
    requests = open(owner_pipe, "rb")  # noqa: SIM115 (a thread reads it until the process ends)
    line = requests.readline()
    if not line.endswith(b"}\n"):  # the owner gave up before it had sent its request
        return
    coordinator = Coordinator(json.loads(line), _Ending(requests))
    try:
        _answer(answer_pipe, coordinator.start())
    except Exception as error:
        _answer(answer_pipe, describe_error(error))
    else:
        # After a fault of the coordinator's own, as after its death, the tables stay.
        coordinator.serve()
        failure = coordinator.end()
        if failure:
            _answer(answer_pipe, failure)
    coordinator.clean_up()
