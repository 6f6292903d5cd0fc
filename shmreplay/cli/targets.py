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
    servers = [server for server in finding.live_servers() if server.state == "ready"]
    return sorted(servers, key=lambda server: server.started_at)


def live_table(name: str) -> tuple[Record, Attachment]:
    """As `attach` finds it; and a bare name that one server alone has, even a named one."""
    try:
        return finding.find_table(name, 0)
    except TableNotFoundError:
        holders = [server for server in ready_servers() if name in server.table_names()]
        if not holders or os.environ.get(finding.SERVER_VARIABLE):
            raise
    server = finding.only_server(holders, name)
    return server, finding.open_table(server, name)


def names_a_table(name: str) -> bool:
    return any(
        name in (table, f"{server.name}/{table}")
        for server in ready_servers()
        for table in server.table_names()
    )


def checkpoint_at(target: str, table: str | None) -> Checkpoint | None:
    """None if the target is to be looked for among live tables, which come before folders."""
    is_path = os.path.lexists(target) or target.startswith(("/", "./", "../"))
    if table is None and (not is_path or names_a_table(target)):
        return None
    from shmreplay.checkpoint import Checkpoint

    return Checkpoint(target)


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
    """The shell puts a completion on the command line unquoted, so it must be a harmless word."""
    words = [name for name in names if all(c.isalnum() or c in "_-./+@" for c in name)]
    return [word for word in words if word.startswith(incomplete)]
