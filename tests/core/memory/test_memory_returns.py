"""Memory that is no longer needed goes back, and is sound when it is used again."""

import itertools

import numpy as np
import pytest
from core_support import forked
from support import audit, make_table, usage, wait_until

from shmreplay import OutOfSpaceError, Server, Spec, Windows, checkpoint
from shmreplay.storage import Memmap, SharedMemory

MIB = 1 << 20
COUNT = 4096
FIXED, VARIABLE = Spec((512,), "int64"), Spec((None,), "int64")
KINDS = {
    "rows": {"signature": FIXED},
    "blobs": {"signature": VARIABLE},
    "steps": {"signature": FIXED, "items": Windows(1)},
    "steps with blobs": {"signature": VARIABLE, "items": Windows(1)},
}
TABLES = [make_table(kind, max_size=COUNT, **options) for kind, options in KINDS.items()]


@pytest.fixture(scope="module")
def storage():
    return None  # the last test has both


def write(table, first, count=COUNT):
    """Items of 4 KiB, each full of its number. COUNT of them take 16 MiB."""
    items = np.repeat(np.arange(first, first + count)[:, None], 512, axis=1)
    if table._attached().config.items is None:
        table.extend(items)
        return
    with table.stream() as stream:
        for piece in np.split(items, 16):  # a full table needs room for a write besides
            stream.extend(piece)


def check(table, first, count=COUNT):
    data = np.array(table.get(table.keys()).data)
    assert (data.reshape(count, 512) == np.arange(first, first + count)[:, None]).all()
    assert audit(table) == []


def data_bytes(table):
    used = usage(table)
    return used["rows_bytes"] + used["arena_bytes"]


@pytest.mark.parametrize("kind", KINDS)
def test_reset_gives_memory_back_and_the_table_fills_again(empty, kind):
    table = empty(kind)
    for first in (0, 10_000):
        write(table, first)
        check(table, first)
        full = table.info.allocated_bytes
        table.reset()
        assert table.info.allocated_bytes < full - 10 * MIB
        assert data_bytes(table) <= 6 * MIB


@pytest.mark.parametrize("kind", KINDS)
def test_loads_do_not_double_a_table(empty, kind, tmp_path):
    table = empty(kind)
    write(table, 0)
    table.save(tmp_path)
    for _ in range(2):
        table.load(tmp_path)
        assert data_bytes(table) <= 25 * MIB
        check(table, 0)
    write(table, 10_000)
    check(table, 10_000)
    assert data_bytes(table) <= 25 * MIB


@pytest.mark.parametrize("kind", KINDS)
def test_what_a_table_grew_by_during_a_save_goes_back(empty, kind, tmp_path):
    table = empty(kind)
    write(table, 0)
    peaks = []

    def overwrite(*_):
        if not peaks:
            write(table, 10_000)
            peaks.append(data_bytes(table))

    checkpoint.save([table._attached()], tmp_path, progress=overwrite)
    assert data_bytes(table) <= 25 * MIB < peaks[0]
    check(table, 10_000)
    write(table, 20_000)
    check(table, 20_000)
    table.load(tmp_path)
    check(table, 0)


def test_a_view_stays_intact_while_the_memory_around_it_goes_back(empty):
    for kind in ("rows", "blobs"):
        table = empty(kind)
        write(table, 0)
        views = [sample.data for sample in table.borrow(3)]
        numbers = [int(view[0]) for view in views]
        table.reset()
        write(table, 10_000)
        check(table, 10_000)
        assert [set(view.tolist()) for view in views] == [{number} for number in numbers]


def write_for_ever(table):
    for first in itertools.count(1, 64):
        write(table, first, 64)


@pytest.mark.parametrize("kind", ["steps", "blobs"])
def test_memory_goes_back_beside_a_busy_writer_and_no_item_is_harmed(empty, kind, tmp_path):
    table = empty(kind)
    with forked(write_for_ever, table) as writer:
        for step in (table.save, table.load, lambda _: table.reset()):
            wait_until(lambda: len(table) > COUNT // 2)
            step(tmp_path)
            data = np.array(table.get(table.keys()).data).reshape(-1, 512)
            assert (data == data[:, :1]).all() and data.all()
        assert writer.is_alive()


@pytest.fixture(scope="module")
def limited():
    place = SharedMemory(10 * MIB)
    tables = [
        make_table("bytes", Spec((None,), "uint8"), 20_000, storage=place),
        make_table(
            "both",
            {"row": Spec((1024,), "uint8"), "blob": Spec((None,), "uint8")},
            9000,
            storage=place,
        ),
        make_table("small windows", max_size=1000, items=Windows(32), storage=SharedMemory(MIB)),
        *(
            make_table(kind, max_size=COUNT, storage=SharedMemory(preallocate=True), **KINDS[kind])
            for kind in ("rows", "steps")
        ),
    ]
    with Server(tables) as server:
        yield server


@pytest.mark.parametrize("removal", ["reset", "delete", "load"])
def test_the_room_of_one_large_item_comes_back_for_small_ones(limited, removal, tmp_path):
    table = limited.attach("bytes")
    table.reset()
    table.save(tmp_path)
    key = table.insert(np.ones(9 * MIB, np.uint8))
    {
        "reset": table.reset,
        "delete": lambda: table.delete(key),
        "load": lambda: table.load(tmp_path),
    }[removal]()
    table.extend(np.full((9000, 1024), 2, np.uint8))
    assert (np.array(table.get(table.keys()).data) == 2).all()
    with pytest.raises(OutOfSpaceError, match="max_bytes"):
        table.insert(np.ones(2 * MIB, np.uint8))


@pytest.mark.parametrize("removal", ["reset", "delete"])
def test_rows_and_blobs_take_turns_with_max_bytes(limited, removal):
    table = limited.attach("both")
    table.reset()
    for number in range(1, 3):
        row, blob = np.full(1024, number, np.uint8), np.full(9 * MIB, number, np.uint8)
        for items in ({"row": [row], "blob": [blob]}, {"row": [row] * 8000, "blob": [[]] * 8000}):
            data = table.get(table.extend(items)).data
            assert (data["row"] == number).all() and (np.array(data["blob"]) == number).all()
            table.reset() if removal == "reset" else table.delete(table.keys())
    assert audit(table) == []


@pytest.mark.parametrize("kind", ["rows", "steps"])
def test_preallocated_memory_stays(limited, kind, tmp_path):
    table = limited.attach(kind)
    at_the_start = data_bytes(table)
    assert at_the_start >= 16 * MIB
    for step in (
        table.reset,
        lambda: write(table, 0),
        lambda: table.save(tmp_path),
        lambda: table.load(tmp_path),
        table.reset,
    ):
        step()
        assert data_bytes(table) >= 16 * MIB
    before = data_bytes(table)
    write(table, 5)
    check(table, 5)
    assert data_bytes(table) < before + 8 * MIB


@pytest.mark.parametrize(
    ("steps", "num_envs", "timeout"), [(1_000_000, None, None), (200_000, 3, 0), (300, 1000, 30)]
)
def test_one_long_write_goes_in_pieces(limited, steps, num_envs, timeout):
    table = limited.attach("small windows")
    table.reset()
    environments = num_envs or 1
    by_environment = np.arange(steps * environments).reshape(environments, steps)
    with table.stream(num_envs) as stream:
        keys = stream.extend(by_environment.T if num_envs else by_environment[0], timeout=timeout)
    assert table.info.allocated_bytes < 12 * MIB
    keys = keys.reshape(environments, steps - 31)
    assert (np.diff(keys) > 0).all() and table.info.num_inserted == keys.size
    is_live = np.isin(keys, table.keys())
    first_steps = by_environment[:, : steps - 31][is_live]
    assert len(first_steps) == 1000
    assert (table.get(keys[is_live]).data == first_steps[:, None] + np.arange(32)).all()


@pytest.mark.parametrize("on_disk", [False, True])
def test_stop_frees_all_but_the_pages_of_views(tmp_path, on_disk):
    storage = Memmap(tmp_path) if on_disk else None
    tables = [make_table(kind, max_size=COUNT, storage=storage, **KINDS[kind]) for kind in KINDS]
    with Server(tables) as server:
        handles = [server.attach(kind, seed=0) for kind in KINDS]
        for handle in handles:
            write(handle, 0)
        views = [sample.data for handle in handles[:2] for sample in handle.borrow(5)]
        numbers = [int(view[0]) for view in views]
        streams = [handle.stream() for handle in handles[2:]]
        with handles[0].reserve() as row:
            kept_row = row[...]
            kept_row[:] = 77
    for handle in handles:
        used = handle._attached().core.usage()
        assert used["index_bytes"] + used["rows_bytes"] + used["arena_bytes"] < MIB
    assert [set(view.tolist()) for view in views] == [{number} for number in numbers]
    assert (kept_row == 77).all()
    for stream in streams:
        stream.close()
