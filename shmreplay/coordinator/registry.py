"""The servers of this user, as files beside their segments.

Each has a record, which is replaced by renaming, and a lock file, which never is. Whoever holds the
custody byte of the lock file may change or remove the server's files. A running coordinator holds
it, and the life byte too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Any, Literal

import xxhash

from shmreplay import _core
from shmreplay.engine import table_files
from shmreplay.engine.config import TableConfig
from shmreplay.storage.segments import SHARED_MEMORY, open_own, unlink

_LIFE_BYTE = 0
_CUSTODY_BYTE = 1

State = Literal["starting", "ready", "ending", "removing"]


def user_prefix() -> str:
    return f"shmreplay.{os.geteuid()}."


def server_id(name: str) -> str:
    """Names are users' text, so they never become part of a path."""
    return xxhash.xxh3_64_hexdigest(name.encode("utf-8", "surrogatepass"))


def _path(identity: str, suffix: str) -> str:
    return f"{SHARED_MEMORY}/{user_prefix()}{identity}.{suffix}"


@dataclass(frozen=True)
class Record:
    name: str
    named: bool
    token: str
    """Tells these segments from those of an earlier server of the same name."""
    port: int
    pid: int
    owner_pid: int
    started_at: float
    state: State
    tables: list[TableConfig]
    checkpoint_folder: str | None = None

    @property
    def stem(self) -> str:
        """What the names of all its segments begin with."""
        return f"{user_prefix()}{server_id(self.name)}.{self.token}"

    def table_stems(self) -> list[tuple[TableConfig, str]]:
        return [(config, f"{self.stem}.{number}") for number, config in enumerate(self.tables)]

    def table_names(self) -> list[str]:
        return [config.name for config in self.tables]

    def is_live(self) -> bool:
        return is_live(server_id(self.name))

    def is_ending(self) -> bool:
        """For a live server. Its record is behind for a moment after its owner has ended."""
        if self.state in ("ending", "removing"):
            return True
        import psutil

        try:
            return psutil.Process(self.pid).ppid() != self.owner_pid
        except psutil.NoSuchProcess:  # or it is in another PID namespace
            return not self.is_live()

    def can_resume(self) -> bool:
        """Whether, with its coordinator dead, the segments are whole and have a name."""
        return self.named and self.state in ("ready", "ending")

    def allocated_bytes(self) -> int:
        return sum(table_files.allocated_bytes(*table) for table in self.table_stems())


def read(identity: str) -> Record | None:
    try:
        with open(open_own(_path(identity, "json"), os.O_RDONLY), "rb") as file:
            fields: dict[str, Any] = json.load(file)
    except FileNotFoundError:
        return None
    if (version := fields.pop("layout_version")) != _core.LAYOUT_VERSION:
        raise OtherLayoutError(
            f"server {fields['name']!r} has layout version {version}, but this shmreplay has "
            f"version {_core.LAYOUT_VERSION}; run the same release of shmreplay in every process"
        )
    fields["tables"] = [TableConfig.from_json(table) for table in fields["tables"]]
    return Record(**fields)


class OtherLayoutError(RuntimeError):
    """The server belongs to another release."""


def identities() -> list[str]:
    prefix = user_prefix()
    files = (name for name in os.listdir(SHARED_MEMORY) if name.startswith(prefix))
    return sorted(name[len(prefix) : -len(".lock")] for name in files if name.endswith(".lock"))


def scan(refusals: list[str] | None = None) -> list[Record]:
    """Every server, live or dead. Says in `refusals` why any was passed over."""
    records = []
    for identity in identities():
        try:
            records.append(read(identity))
        except (PermissionError, OtherLayoutError) as error:
            if refusals is not None:
                refusals.append(str(error))
    return [record for record in records if record is not None]


def is_live(identity: str) -> bool:
    try:
        descriptor = open_own(_path(identity, "lock"), os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return False
    try:
        return _core.byte_is_locked(descriptor, _LIFE_BYTE)
    finally:
        os.close(descriptor)


class Custody:
    """The sole right to change one server's files. It ends with this object, or this process."""

    def __init__(self, identity: str, life_line: _core.LifeLine) -> None:
        self._identity = identity
        self._life_line = life_line

    @classmethod
    def take(cls, identity: str) -> Custody | None:
        """None while another process has it."""
        descriptor = open_own(_path(identity, "lock"), os.O_RDWR | os.O_CREAT)
        try:
            custody = cls(identity, _core.LifeLine(descriptor))
        finally:
            os.close(descriptor)
        taken = _core.try_lock_byte(custody._life_line.fd(), _CUSTODY_BYTE)
        return custody if taken and custody.is_registered() else None

    def is_registered(self) -> bool:
        """False once the lock file has lost its name, which may by now be another server's."""
        return os.fstat(self._life_line.fd()).st_nlink > 0

    def come_alive(self) -> None:
        _core.try_lock_byte(self._life_line.fd(), _LIFE_BYTE)

    def write(self, record: Record) -> None:
        if not self.is_registered():
            return
        fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
        fields["tables"] = [config.to_json() for config in record.tables]
        draft = _path(self._identity, "draft")
        with open(open_own(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "w") as file:
            json.dump({"layout_version": _core.LAYOUT_VERSION} | fields, file)
        os.replace(draft, _path(self._identity, "json"))

    def remove_segments(self, record: Record) -> None:
        # Half-removed tables must not look fit to resume. A full /dev/shm cannot take the mark, and
        # must still be emptied.
        with contextlib.suppress(OSError):
            self.write(dataclasses.replace(record, state="removing"))
        for table in record.table_stems():
            table_files.remove_table(*table)
        for name in os.listdir(SHARED_MEMORY):
            if name.startswith(f"{record.stem}."):
                unlink(f"{SHARED_MEMORY}/{name}")

    def unregister(self) -> None:
        if self.is_registered():
            for suffix in ("draft", "json", "lock"):
                unlink(_path(self._identity, suffix))


def remove_if_dead(identity: str, *, resumable_too: bool) -> Record | None:
    """Frees what a dead server left, and returns its record if it did."""
    with contextlib.suppress(PermissionError, OtherLayoutError):
        if custody := Custody.take(identity):
            record = read(identity)
            if record and record.can_resume() and not resumable_too:
                return None
            if record:
                custody.remove_segments(record)
            custody.unregister()
            return record
    return None


def sweep(*, resumable_too: bool = False) -> list[Record]:
    dead = [identity for identity in identities() if not is_live(identity)]
    removed = [remove_if_dead(identity, resumable_too=resumable_too) for identity in dead]
    return [record for record in removed if record is not None]
