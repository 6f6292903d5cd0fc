"""`shmreplay save` and `shmreplay load`."""

from __future__ import annotations

from pathlib import Path

from shmreplay import checkpoint
from shmreplay.cli import display, targets, text
from shmreplay.coordinator import finding
from shmreplay.coordinator.checkpointing import request_checkpoint
from shmreplay.errors import CheckpointError


def save(target: str, path: Path | None, incremental: bool) -> None:
    server = finding.live_server(target)
    if path is None:
        if incremental:
            raise ValueError(
                "--incremental needs a PATH; a server's own checkpoints are incremental if its "
                "checkpointer has incremental = true"
            )
        if server is None:
            raise ValueError(
                f"without a PATH, save takes the name of a server, and {target!r} is none; "
                f"{finding.describe_servers()}"
            )
        with display.progress_bar("Saving"):
            saved_to = request_checkpoint(server)
        text.say(f"Saved {server.name} to {saved_to}")
        return
    if server and not targets.names_a_table(target):
        tables = [finding.open_table(server, name) for name in server.table_names()]
    else:
        tables = [targets.live_table(target)[1]]
    with display.progress_bar("Saving") as report:
        saved_to = checkpoint.save(
            tables, path, incremental=incremental, progress=report, timeout=targets.LOCK_TIMEOUT
        )
    count = checkpoint.read_checkpoint(saved_to, lambda saved: sum(map(len, saved.tables.values())))
    text.say(f"Saved {text.counted(count, 'item')} to {saved_to}")


def load(target: str, path: Path, allow_pickle: bool) -> None:
    table = targets.live_table(target)[1]
    before = table.core.size()
    try:
        with display.progress_bar("Loading") as report:
            checkpoint.load(
                table,
                path,
                allow_pickle=allow_pickle,
                progress=report,
                timeout=targets.LOCK_TIMEOUT,
            )
    except CheckpointError as error:
        raise CheckpointError(str(error).replace("allow_pickle=True", "--allow-pickle")) from None
    loaded = text.counted(table.core.size(), "item")
    text.say(f"Loaded {loaded} into {target}" + f", in place of {before:,}" * bool(before) + ".")
