"""How a coordinator comes by its name, its port and its tables."""

from __future__ import annotations

import dataclasses
import os
import random
import secrets
import time
from typing import Any

from shmreplay.arguments import Deadline
from shmreplay.coordinator import registry
from shmreplay.coordinator.finding import live_servers
from shmreplay.coordinator.registry import Custody, Record
from shmreplay.errors import OutOfSpaceError
from shmreplay.index.attachment import Attachment, create_table
from shmreplay.index.config import TableConfig, check_room
from shmreplay.storage import segments
from shmreplay.storage.row_format import RowFormat
from shmreplay.storage.schema import Schema

_PORTS = range(20_000, 60_000)
_WAIT_FOR_ENDING_SERVER = 120.0
_WAIT_TO_SEE_ENDING = 0.2
_WAIT_FOR_LOCK = 10.0


def take_name(name: str) -> Custody:
    """Waits out a sweeper, and a predecessor whose owner has just ended."""
    identity = registry.server_id(name)
    brief, patient = Deadline(_WAIT_TO_SEE_ENDING), Deadline(_WAIT_FOR_ENDING_SERVER)
    while (custody := Custody.take(identity)) is None:
        holder = registry.read(identity) if registry.is_live(identity) else None
        stays = holder is not None and holder.state in ("starting", "ready")
        if (brief if stays else patient).passed():
            started_by = f" by process {holder.owner_pid}" if holder else ""
            raise ValueError(
                f"a server named {name!r} is running, started{started_by}; choose another name, or "
                "end it with `shmreplay stop`"
            )
        time.sleep(0.01)
    return custody


def plan(request: dict[str, Any], survivor: Record | None) -> Record:
    """The new server's record. With a survivor, it names the survivor's segments."""
    name = request["name"]
    tables = [TableConfig.from_json(fields) for fields in request["tables"]]
    if survivor and not request["resume"]:
        raise ValueError(
            f"server {name!r} has died and its tables are still in memory; pass resume=True to "
            "take them over, or run `shmreplay clean` to remove them"
        )
    if survivor:
        _check_unchanged(survivor, tables)
    taken = {server.port for server in live_servers()}
    port = request["port"] or (survivor.port if survivor and survivor.port not in taken else 0)
    return Record(
        name=name,
        named=request["named"],
        token=survivor.token if survivor else secrets.token_hex(4),
        port=port or random.choice([port for port in _PORTS if port not in taken]),
        pid=os.getpid(),
        owner_pid=request["owner_pid"],
        started_at=time.time(),
        state="ready" if survivor else "starting",
        tables=survivor.tables if survivor else tables,
    )


def _check_unchanged(survivor: Record, tables: list[TableConfig]) -> None:
    old = {config.name: config for config in survivor.tables}
    changes = [f"table {name!r}" for name in old.keys() ^ {config.name for config in tables}]
    changes += [
        f"{field.name} of table {config.name!r}"
        for config in tables
        if config.name in old
        for field in dataclasses.fields(config)
        if _comparable(config, field.name) != _comparable(old[config.name], field.name)
    ]
    if changes:
        raise ValueError(
            f"resume needs the configuration that server {survivor.name!r} had, and this one "
            f"differs in {', '.join(sorted(changes))}; restore it, or run `shmreplay clean`"
        )


def _comparable(config: TableConfig, field: str) -> Any:
    value = getattr(config, field)
    if field == "signature" and isinstance(value, dict):
        return Schema.from_json(value).signature  # the order of a dict is irrelevant
    return value


def check_port(record: Record) -> None:
    """After the record is written, so that two servers that race cannot both miss the other."""
    for other in live_servers():
        if other.port == record.port and other.name != record.name and other.state != "removing":
            raise ValueError(
                f"port {record.port} belongs to server {other.name!r}; choose another, or None"
            )


def write_first_record(custody: Custody, record: Record) -> None:
    try:
        custody.write(record)
    except OSError as error:
        raise OutOfSpaceError(
            f"a server needs a few thousand bytes in {segments.SHARED_MEMORY} to start, which has "
            f"{segments.free_bytes()} bytes free ({error.strerror}); enlarge it "
            "(docker run --shm-size) or run `shmreplay clean`"
        ) from error


def create_tables(record: Record) -> list[Attachment]:
    rows = {
        config.name: RowFormat(Schema.from_json(config.signature))
        for config in record.tables
        if isinstance(config.signature, dict)
    }
    for config in record.tables:
        if config.directory:
            os.makedirs(config.directory, exist_ok=True)
    sized = [config for config in record.tables if config.name in rows and rows[config.name].fixed]
    check_room([(config, rows[config.name].row_bytes) for config in sized])
    for config, stem in record.table_stems():
        create_table(config, stem, rows[config.name].row_bytes if config.name in rows else 0)
    tables = serve_tables(record)
    for table in tables:
        if table.config.signature != "infer":
            row = rows.get(table.config.name)
            table.fix_signature(row.schema if row else None)
            if table.config.preallocate:
                table.core.preallocate()
                while table.core.allocate_ahead():
                    pass
    return tables


def serve_tables(record: Record) -> list[Attachment]:
    tables = [Attachment(*table) for table in record.table_stems()]
    for table in tables:
        table.core.serve(_WAIT_FOR_LOCK)
    return tables
