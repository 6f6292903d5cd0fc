"""Putting saved items into tables. The new contents are built beside the old, and then swapped."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator, Sequence

from shmreplay import _core
from shmreplay.checkpoint import fitting
from shmreplay.checkpoint.arrays import Progress
from shmreplay.checkpoint.background import Background, call_and_close
from shmreplay.checkpoint.reading import Checkpoint, naming_older, read_checkpoint
from shmreplay.checkpoint.row_loading import add_rows, select
from shmreplay.checkpoint.saved_rows import Portion
from shmreplay.checkpoint.saved_table import SavedTable
from shmreplay.common.log import logger
from shmreplay.common.threads import dropping_locals
from shmreplay.data.attachment import Attachment, signature_text
from shmreplay.data.row_format import NO_LEAVES
from shmreplay.engine.config import check_room
from shmreplay.errors import CheckpointError, OutOfSpaceError, SignatureError
from shmreplay.storage.kinds import absolute_path


@dropping_locals
def load(
    table: Attachment,
    path: str | os.PathLike[str],
    *,
    allow_pickle: bool = False,
    progress: Progress | None = None,
    timeout: float | None = None,
) -> None:
    """Replaces the contents with those of the saved table of the same name, or the only one.

    `timeout` applies to each wait for the table's lock.
    """

    def load_from(checkpoint: Checkpoint) -> None:
        saved = checkpoint.table(table.config.name)
        had_signature = table.format is not None
        contents = _prepare(table, saved, allow_pickle)
        try:
            _replace_contents(table, saved, contents, progress, timeout)
        except SignatureError:
            if had_signature or table.format is None:
                raise
            load_from(checkpoint)  # an insert has fixed the signature first, and it may yet fit

    with naming_older(absolute_path(path)):
        read_checkpoint(path, load_from)


def load_all(tables: Sequence[Attachment], path: str, *, allow_pickle: bool) -> str:
    """Loads every saved table into a server that is starting. Returns the checkpoint's path."""
    by_name = {table.config.name: table for table in tables}

    def load_from(checkpoint: Checkpoint) -> str:
        lacking = [name for name in checkpoint.tables if name not in by_name]
        if lacking:
            raise CheckpointError(
                f"{checkpoint.path!r} holds the tables {lacking}, which the server lacks; add "
                "them, or give the checkpointer another path"
            )
        pairs = [(by_name[name], saved) for name, saved in checkpoint.tables.items()]
        contents = [_prepare(table, saved, allow_pickle) for table, saved in pairs]
        for (table, saved), prepared in zip(pairs, contents, strict=True):
            _replace_contents(table, saved, prepared, None, None)
        return checkpoint.path

    with naming_older(path):
        return read_checkpoint(path, load_from)


def _prepare(table: Attachment, saved: SavedTable, allow_pickle: bool) -> fitting.Contents:
    """Checks that the saved items fit the table, and returns what it is to keep of them."""
    fitting.check_fit(saved, table, allow_pickle)
    contents = fitting.adapt(saved, table.config)
    priorities = contents.fields.get("priority")
    try:
        table.core.check_priorities(priorities, len(contents.fields["key"]))
    except ValueError as error:
        raise fitting.misfit(saved, table, error) from None
    if saved.schema and table.schema is None:
        check_room([(table.config, table.format_for(saved.schema).row.row_bytes)])
    return contents


def _replace_contents(
    table: Attachment,
    saved: SavedTable,
    contents: fitting.Contents,
    progress: Progress | None,
    timeout: float | None,
) -> None:
    row = table.format.row if table.format else NO_LEAVES
    new_signature = ""
    if saved.schema and table.format is None:  # the table gets it with the items, or not at all
        row = table.format_for(saved.schema).row
        new_signature = signature_text(saved.schema)
    total = saved.rows if contents.rows is None else int(contents.rows.sum())
    loader = _core.Loader(table.core, table.row_shape(row), new_signature, total, saved.nbytes)
    # Reading takes about as long as allocating and copying, so it has a thread of its own.
    reader = Background()

    def fill() -> None:
        portions = saved.data.portions(keep_stored=saved.data.is_stored_as(row, table.config))
        done = 0
        for portion in _read_ahead(portions, reader):
            kept = portion if contents.rows is None else select(portion, contents.rows)
            if len(kept.rows):
                add_rows(loader, row, saved.data, kept, timeout)
            done += saved.data.bytes_in(portion.rows)
            if progress:
                progress(done, saved.nbytes)
        # With its stamp as the origin, a later save takes step i for the checkpoint's row i.
        keeps_numbers = contents.rows is None or not saved.config.items
        origin = saved.stamp if saved.stamp and keeps_numbers else secrets.randbits(64)
        random = _core.Random(secrets.randbits(64))
        table.core.note_keys(*saved.config.key_range())  # of items that went before the save
        loader.commit(random, contents.fields, contents.steps, contents.counters, origin, timeout)

    try:
        call_and_close(fill, reader, loader)
    except OutOfSpaceError as error:
        beside = " beside the present items, unless you reset() first" if table.core.size() else ""
        raise OutOfSpaceError(
            f"loading {saved.path!r} needs room for {saved.nbytes} bytes{beside}: {error}"
        ) from None
    dropped = len(saved) - min(len(contents.fields["key"]), table.config.max_size)
    if dropped > 0:
        logger().warning(
            "table %r leaves out %d of the %d items in %r, by its max_size or max_times_sampled",
            *(table.config.name, dropped, len(saved), saved.path),
        )


def _read_ahead(portions: Iterator[Portion], reader: Background) -> Iterator[Portion]:
    """Yields each portion while the next one is being read."""
    portion = next(portions, None)
    while portion:
        coming = reader.submit(lambda: next(portions, None))
        yield portion
        portion = coming.result()
