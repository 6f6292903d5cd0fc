"""The zero-copy pair: `reserve` and `borrow`."""

import os
import signal

import numpy as np
import psutil
import pytest
from core_support import (
    FORK,
    WIDTHS,
    blocked,
    forked,
    in_fork,
    stamped,
    stamped_signature,
    state,
    whole_ids,
)
from support import NUMBER, make_table, usage, wait_until

from shmreplay import (
    DeadlineExceededError,
    OutOfSpaceError,
    ServerStoppedError,
    SignatureError,
    Spec,
    Table,
    TableFinishedError,
    selectors,
)
from shmreplay.storage import Memmap, SharedMemory

PAIR = {"a": Spec((2,), "float32"), "b": Spec((2,), "float32")}
TABLES = [
    *(make_table(n, stamped_signature(n), 4, sampler=selectors.Fifo()) for n in WIDTHS),
    make_table("pair", PAIR, 2),
    make_table("varying", Spec((None,), "int64")),
    make_table("unsigned", None),
    make_table("inferring", "infer"),
    Table.queue("queue", 2, signature=NUMBER),
]


def contents(table):
    return table.get(table.keys()).data


def test_a_reserved_row_is_inserted_at_its_commit(empty):
    table = empty("pair")
    reservation = table.reserve(3.0)
    with reservation as item:
        item["a"][:] = 9
        keys = table.extend({"a": [[1, 1], [2, 2]], "b": np.ones((2, 2))})
        assert table.keys().tolist() == keys.tolist()
        assert table.info.num_evicted == 0
    assert table.keys().tolist() == [keys[1], reservation.key]
    assert contents(table)["a"].tolist() == [[2, 2], [9, 9]]
    assert table.get([reservation.key]).info.priority == 3


def test_a_reserved_row_shows_nothing_of_an_earlier_item(empty):
    table = empty("long")
    table.extend(stamped("long", range(1, 300)))
    with table.reserve() as item:
        assert whole_ids(item) == 0


def test_assigning_to_a_field_fills_it_or_abandons_the_row(empty):
    table = empty("pair")
    with table.reserve() as item:
        item["a"][:], item["b"][:] = 1, 2
        item["a"], item["b"] = item["b"], item["a"]
    with table.reserve() as item:
        item["a"] = [3, 4]
    np.testing.assert_equal(contents(table), {"a": [[2, 2], [3, 4]], "b": [[1, 1], [0, 0]]})
    before = state(table)
    for field, value in [("a", [1, 2, 3]), ("c", 1)]:
        with pytest.raises(SignatureError, match=field), table.reserve() as item:
            item[field] = value
    assert state(table) == before


def test_a_reservation_counts_against_inserts_only_and_an_exception_refunds_it(empty):
    queue = empty("queue")
    with pytest.raises(KeyError), queue.reserve(), queue.reserve():
        with pytest.raises(DeadlineExceededError, match="2 inserts reserved"):
            queue.insert(1, timeout=0)
        with pytest.raises(DeadlineExceededError):
            queue.sample(1, timeout=0)
        writing = blocked(queue, queue.extend, [1, 2])
        raise KeyError
    writing.result(30)
    assert contents(queue).tolist() == [1, 2]


def test_leaving_reserve_ends_the_life_of_its_views(empty):
    table = empty("pair")
    with table.reserve() as item:
        item["a"][:] = 1
    with pytest.raises(ValueError, match="read-only"):
        item["a"][:] = 2
    assert contents(table)["a"].tolist() == [[1, 1]]


def test_a_view_kept_from_an_abandoned_row_cannot_reach_another_item(empty):
    table = empty("short")
    with pytest.raises(KeyError), table.reserve() as item:
        kept = item["fill"][:]
        raise KeyError
    for number in range(20):
        table.insert(stamped("short", number))
        kept[:] = -1
        assert whole_ids(contents(table))[-1] == number


def test_a_table_that_is_finished_meanwhile_refuses_the_commit(empty):
    queue = empty("queue")
    with pytest.raises(TableFinishedError), queue.reserve():
        queue.finish()
    assert queue.info.num_inserted == 0


@pytest.mark.parametrize("name", ["varying", "unsigned", "inferring"])
def test_reserve_needs_a_row_of_known_size(empty, name):
    with pytest.raises(SignatureError, match=r"fixed size.*use insert"):
        empty(name).reserve()


def test_what_a_killed_process_reserved_and_borrowed_comes_back(empty):
    queue = empty("queue")
    queue.insert(1)
    ready = FORK.Event()

    def hold_and_wait():
        _views = queue.borrow(1)
        with queue.reserve(), queue.reserve():
            ready.set()
            signal.pause()

    with forked(hold_and_wait):
        assert ready.wait(30)
        writing = blocked(queue, queue.extend, [2, 3])
    writing.result(30)
    assert queue.sample(2).data.tolist() == [2, 3]
    wait_until(lambda: usage(queue)["rows_in_use"] == 0)


def test_a_forked_child_neither_commits_nor_abandons_a_reservation(empty):
    queue = empty("queue")
    reservation = queue.reserve()

    def commit():
        with pytest.raises(RuntimeError, match="belongs to the process that made it"):
            reservation.__exit__(None, None, None)

    with reservation as item:
        item[...] = 7
        in_fork(commit)
        in_fork(reservation.__exit__, KeyError)
        assert len(queue) == 0
    assert contents(queue).tolist() == [7]


def test_borrowing_is_sampling_without_a_copy(empty):
    table = empty("long")
    key = table.insert(stamped("long", 5), 2.0)
    first, second = table.borrow(2)
    assert (first.info, second.info) == ((key, 1.0, 1, 2.0, 1), (key, 1.0, 1, 2.0, 2))
    assert whole_ids(first.data) == 5
    assert np.shares_memory(first.data["fill"], second.data["fill"])


def test_a_borrowed_view_lies_in_a_read_only_mapping(empty):
    table = empty("short")
    table.insert(stamped("short", 5))
    view = table.borrow(1)[0].data["fill"]
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.setflags(write=True)
    permissions = [
        mapping.perms
        for mapping in psutil.Process().memory_maps(grouped=False)
        if view.ctypes.data in range(*(int(end, 16) for end in mapping.addr.split("-")))
    ]
    assert permissions == ["r--s"]


@pytest.mark.parametrize("length", WIDTHS)
def test_a_view_pins_its_row_for_as_long_as_any_part_of_it_is_referenced(empty, length):
    table = empty(length)
    table.insert(stamped(length, 5))
    part = table.borrow(1)[0].data["fill"][3:]
    table.extend(stamped(length, range(100, 700)), timeout=0)
    assert whole_ids(contents(table)) == [696, 697, 698, 699]
    table.reset()
    table.extend(stamped(length, range(700)))
    assert (part == 5).all()
    assert usage(table)["rows_in_use"] == 5
    del part
    assert usage(table)["rows_in_use"] == 4


def test_each_item_of_a_borrowed_list_is_released_on_its_own(empty):
    queue = empty("queue")
    queue.extend([1, 2])
    kept = queue.borrow(2)[1].data
    assert (kept, usage(queue)["rows_in_use"]) == (2, 1)


def test_a_forked_child_does_not_release_its_parents_views(empty):
    table = empty("short")
    table.insert(stamped("short", 5))
    borrowed = table.borrow(1)

    def drop_and_overwrite():
        borrowed.clear()
        table.extend(stamped("short", range(100, 700)))

    in_fork(drop_and_overwrite)
    wait_until(lambda: len(table._attached().core.clients()) == 2)  # the child is reaped
    table.extend(stamped("short", range(100, 700)))
    assert whole_ids(borrowed[0].data) == 5


def test_a_view_outlives_close_and_stop(serve, storage):
    server = serve(make_table("ring", stamped_signature("long"), 2, storage=storage))
    with server.attach("ring") as table:
        table.insert(stamped("long", 5))
        (borrowed,) = table.borrow(1)
    with server.attach("ring") as table:
        table.extend(stamped("long", range(100, 400)))
        with pytest.raises(ServerStoppedError), table.reserve() as item:
            server.stop()
            item["fill"][:] = 1
    assert whole_ids(borrowed.data) == 5


def test_pins_grow_the_storage_to_max_bytes_and_are_then_named(serve, storage):
    room = 20 * 8 * (WIDTHS["long"] + 1)
    limited = Memmap(storage.directory, room) if isinstance(storage, Memmap) else SharedMemory(room)
    server = serve(Table.queue("queue", 2, signature=stamped_signature("long"), storage=limited))
    queue = server.attach("queue")
    borrowed = []
    with pytest.raises(OutOfSpaceError) as caught:
        for number in range(21):
            queue.insert(stamped("long", number), timeout=0)
            borrowed += queue.borrow(1)
    count = len(borrowed)
    assert count >= 18
    assert f"max_bytes of {room}" in str(caught.value)
    assert f"process {os.getpid()} pins {count} items (borrowing)" in str(caught.value)
    assert [whole_ids(sample.data) for sample in borrowed] == list(range(count))
    borrowed.pop()
    queue.insert(stamped("long", 99), timeout=0)
    assert whole_ids(queue.sample(1).data) == [99]
