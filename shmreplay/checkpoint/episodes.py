"""Reading a saved sequence table's steps back, as runs of episodes."""

from __future__ import annotations

from shmreplay.checkpoint.saved_table import SavedTable
from shmreplay.data.episode_runs import RunReader, check_has_episodes


def read_runs(table: SavedTable) -> RunReader | None:
    """Returns None if the table has no schema. Objects come as the bytes of their pickles."""
    check_has_episodes(table.config)
    if table.schema is None:
        return None
    varying_bytes = table.data.varying_bytes() // max(1, table.rows)
    return RunReader(table.config, *table.skeleton, varying_bytes, None, unpickle=False)
