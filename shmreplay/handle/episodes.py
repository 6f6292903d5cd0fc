"""Reading a live sequence table's steps back, as runs of episodes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmreplay.common.sealed import Sealed
from shmreplay.data.attachment import Attachment
from shmreplay.data.episode_runs import RunReader, check_has_episodes
from shmreplay.data.nests import Nest


def read_runs(
    table: Attachment, timeout: float | None, *, unpickle: bool = True
) -> RunReader | None:
    """Lists the table's items now. Returns None if the table has yet to infer its signature."""
    check_has_episodes(table.config)
    if table.format is None:
        return None
    usage = table.core.usage()
    varying_bytes = usage["arena_live_bytes"] // max(1, usage["rows_in_use"])
    return RunReader(
        table.config, table.core, table.format, varying_bytes, timeout, unpickle=unpickle
    )


class EpisodeRuns(Sealed, Iterator[Nest]):
    """The iterator that `TableHandle.episodes` returns."""

    def __init__(self, table: Attachment, timeout: float | None) -> None:
        reader = read_runs(table, timeout)
        self._runs = _split(reader) if reader else iter(())
        self._is_reading = False

    def __next__(self) -> Nest:
        # A generator that has raised goes on as if it were at its end, which would hide steps.
        if self._is_reading:
            raise RuntimeError(
                "this iterator was interrupted, or another thread uses it; call episodes() again"
            )
        self._is_reading = True
        run = next(self._runs, self)
        self._is_reading = False
        if run is self:
            raise StopIteration
        return run


def _split(reader: RunReader) -> Iterator[Nest]:
    schema = reader.schema
    for leaves, lengths in reader:
        if len(lengths) == 1:
            yield schema.unflatten(leaves)
            continue
        for begin, end in itertools.pairwise([0, *lengths.cumsum().tolist()]):
            yield schema.unflatten([_own_copy(leaf[begin:end]) for leaf in leaves])


def _own_copy(part: Any) -> Any:
    """Copies an array, so that a run that is kept does not keep its whole batch."""
    return part.copy() if isinstance(part, np.ndarray) else part
