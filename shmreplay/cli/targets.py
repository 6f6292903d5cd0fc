"""From what is typed on the command line to a server, a table or a checkpoint."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from shmreplay.coordinator import finding, registry
from shmreplay.coordinator.registry import Record
from shmreplay.data.attachment import Attachment
from shmreplay.errors import TableNotFoundError

if TYPE_CHECKING:
    from shmreplay.checkpoint import Checkpoint, SavedTable

LOCK_TIMEOUT = 5.0
"""How long reading or writing items waits for a table's lock, which a stopped process may hold."""


def ready_servers() -> list[Record]:
    """Lists the servers that take calls, oldest first."""
    servers = [server for server in finding.live_servers() if server.state == "ready"]
    return sorted(servers, key=lambda server: server.started_at)


def live_table(name: str) -> tuple[Record, Attachment]:
    """Finds a table as `attach` does, or else on the one server that has it, even a named one."""
    try:
        return finding.find_table(name, 0)
    except TableNotFoundError:
        servers = [server for server in ready_servers() if name in server.table_names()]
        if not servers or os.environ.get(finding.SERVER_VARIABLE):
            raise
    local = [server for server in servers if server.is_local()]
    server = finding.only_server(local or servers, name)
    return server, finding.open_table(server, name)


def names_a_table(name: str) -> bool:
    return any(
        name in (table, f"{server.name}/{table}")
        for server in ready_servers()
        for table in server.table_names()
    )


def is_checkpoint(target: str, table: str | None) -> bool:
    """Says whether the target means a checkpoint. A live table comes before a folder."""
    is_path = os.path.lexists(target) or target.startswith(("/", "./", "../"))
    return table is not None or (is_path and not names_a_table(target))


def saved_table(checkpoint: Checkpoint, name: str | None) -> SavedTable:
    if name is None and len(checkpoint.tables) == 1:
        return checkpoint.table()
    if name not in checkpoint.tables:
        raise TableNotFoundError(
            f"{checkpoint.path!r} holds the tables {list(checkpoint.tables)}; choose with --table"
        )
    return checkpoint.table(name)


def complete_table(incomplete: str) -> list[str]:
    tables = [(server.name, table) for server in ready_servers() for table in server.table_names()]
    names = sorted({table for _, table in tables})
    if incomplete:
        names += [f"{server}/{table}" for server, table in tables]
    return _completions(names, incomplete)


def complete_server(incomplete: str) -> list[str]:
    return _completions([server.name for server in registry.scan()], incomplete)


def _completions(names: list[str], incomplete: str) -> list[str]:
    """Picks the names that match and are harmless words, since the shell does not quote them."""
    words = [name for name in names if all(c.isalnum() or c in "_-./+@" for c in name)]
    return [word for word in words if word.startswith(incomplete)]
