"""The scenarios of snapshots and loads."""

import contextlib
import functools
import tempfile
from pathlib import Path

import numpy as np
from crash_scenarios import (
    SELECTORS,
    VARIABLE,
    chunked_table,
    fill,
    item,
    items,
    scenario,
    side_by_side_table,
    small_table,
    vector_step,
)
from crash_walk import fresh_table, handle_of
from scenarios_of_memory import LARGE_TABLES, MEBIBYTE, data_bytes
from support import NUMBER

from shmreplay import (
    Windows,
    _core,
)
from shmreplay.checkpoint import loading

FOLDER = functools.cache(tempfile.TemporaryDirectory)
SAVED_TABLES = {
    "_rows": small_table(max_size=3, sampler=SELECTORS["without_replacement"]),
    "_blobs": small_table(VARIABLE, max_size=2, remover=SELECTORS["min_heap"]),
    "_windows": small_table(max_size=2, items=Windows(2)),
    "_chunks": chunked_table(items=Windows(2)),
    "_side_by_side": side_by_side_table(),
    "_several_leases": small_table(max_size=270),
}


def populate(handle, first):
    steps = list(items(first, handle.info.max_size + 1))
    if isinstance(handle.signature, dict):
        with handle.stream(3, autoreset="next_step") as writer:
            for time in (0, *range(first, first + 9)):
                vector_step(writer, time, first)  # only a checkpoint's priorities need a column
    elif handle._attached().config.items:
        with handle.stream() as writer:
            writer.extend(steps)
    else:
        handle.extend(steps)
    handle.sample(1)


@functools.cache
def checkpoint(suffix):
    if suffix == "_large":
        handle = handle_of(fresh_table(LARGE_TABLES["_rows"], first_key=1 << 40))
        handle.insert(item(500, MEBIBYTE))
    else:
        handle = handle_of(fresh_table(SAVED_TABLES[suffix], first_key=1 << 40))
        populate(handle, 500)
    handle.save(path := Path(FOLDER().name) / suffix)
    return path


def keeper_of(suffix):
    def keeper(handle):
        checkpoint(suffix)  # in the helper, so that every victim inherits it
        yield

    return keeper


def checkpoint_scenarios(suffix, table):
    stride = 5 if table.info.max_size > 100 else 1

    @scenario(table, suffix, bystander=keeper_of(suffix), stride=stride, repairs=suffix == "_rows")
    def load(handle):
        populate(handle, 1)
        yield
        handle.load(checkpoint(suffix))
        yield

    @scenario(table, suffix, stride=stride)
    def snapshot_while_evicting(handle):
        populate(handle, 1)
        yield
        snapshot = _core.Snapshot(handle._attached().core, None)
        yield
        handle.delete(handle.keys()[:1])
        yield
        snapshot.release_before(2)
        yield


for suffix, table in SAVED_TABLES.items():
    checkpoint_scenarios(suffix, table)


@scenario(small_table("infer", 3), bystander=keeper_of("_rows"))
def load_an_inferred_signature(handle):
    yield
    handle.load(checkpoint("_rows"))
    yield


def later_writer(handle):
    """Wherever the load was killed, rows of another shape can take the place of its own."""
    checkpoint("_rows")
    checkpoint("_large")
    yield
    handle.insert(item(9, 5), timeout=0)


@scenario(small_table("infer", 3), bystander=later_writer)
def abandon_an_inferred_signature(handle):
    def give_up(done, total):
        raise InterruptedError

    yield
    with contextlib.suppress(InterruptedError):
        loading.load(handle._attached(), checkpoint("_rows"), progress=give_up)
    yield
    with contextlib.suppress(InterruptedError):
        loading.load(handle._attached(), checkpoint("_large"), progress=give_up)
    yield


@scenario(
    small_table(max_size=1, remover=SELECTORS["min_heap"]),
    bystander=keeper_of("_rows"),
    repairs=True,
)
def load_above_max_size(handle):
    fill(handle, 1)
    yield
    handle.load(checkpoint("_rows"))
    yield


@scenario(LARGE_TABLES["_rows"], bystander=keeper_of("_large"), stride=3)
def load_gives_memory_back(handle):
    handle.extend(items(1, 6, MEBIBYTE))
    before = data_bytes(handle)
    yield
    handle.load(checkpoint("_large"))
    assert data_bytes(handle) < before
    yield


@scenario(small_table(NUMBER, max_size=33_000))
def list_and_snapshot(handle):
    handle.extend(np.arange(33_000))
    yield
    handle.keys()
    _core.Snapshot(handle._attached().core, None)
    yield


@scenario(SAVED_TABLES["_chunks"])
def read_episodes(handle):
    populate(handle, 1)
    yield
    assert list(handle.episodes())
    yield
