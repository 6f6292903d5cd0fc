"""The scenarios of giving memory back, of taking it again, and of the arena."""

import contextlib

from crash_scenarios import (
    SELECTORS,
    VARIABLE,
    item,
    items,
    scenario,
    small_table,
)

from shmreplay import (
    OutOfSpaceError,
    Spec,
    storage,
)

MEBIBYTE = 1 << 17  # in elements


def keeper_of_a_large_item(handle):
    """Its item lies between pages that go. Afterwards it takes whatever the victim left."""
    keys = handle.extend(list(items(1, 7, MEBIBYTE)))
    handle.update_priorities(keys[:1], [2.0])
    [borrowed] = handle.borrow(1)
    yield
    handle.extend(list(items(20, 2, MEBIBYTE)))
    assert (borrowed.data == item(1, MEBIBYTE)).all()


def data_bytes(handle):
    usage = handle._attached().core.usage()
    return usage["rows_bytes"] + usage["arena_bytes"]


def reset_gives_memory_back(handle):
    before = data_bytes(handle)
    yield
    handle.reset()
    assert data_bytes(handle) < before
    yield


def insert_takes_memory_again(handle):
    handle.reset()
    handle.extend(list(items(8, 2, MEBIBYTE)))
    before = data_bytes(handle)
    yield
    for number in (10, 11):
        handle.insert(item(number, MEBIBYTE))
        yield
    assert data_bytes(handle) > before


LARGE_TABLES = {
    suffix: small_table(Spec((length,), "int64"), 7, sampler=SELECTORS["max_heap"])
    for suffix, length in {"_rows": MEBIBYTE, "_blobs": None}.items()
}
for suffix, table in LARGE_TABLES.items():
    stride = 7 if suffix == "_blobs" else 1
    for act in (reset_gives_memory_back, insert_takes_memory_again):
        scenario(table, suffix, bystander=keeper_of_a_large_item, stride=stride)(act)


# The arena.


@scenario(small_table(VARIABLE, max_size=8), repairs=True)
def split_and_merge_blobs(handle):
    keys = [handle.insert(item(number, 40)) for number in range(5)]
    handle.delete([keys[1], keys[3]])
    yield
    handle.delete([keys[2]])  # merges on both sides
    yield
    handle.insert(item(8, 10))  # splits the free block
    yield
    handle.delete([keys[4]])  # lowers the top
    yield


@scenario(small_table(None, max_size=2))
def insert_a_long_blob_with_no_signature(handle):
    handle.extend([{"text": "one"}, (item(2), 2.0)])
    yield
    handle.insert({"tokens": item(3, 20_000)})
    yield


@scenario(small_table(VARIABLE, max_size=2, storage=storage.SharedMemory(64 << 10)), batch=3)
def extend_in_several_groups(handle, count):
    yield
    handle.extend([item(number, 60) for number in range(count)])
    yield


@scenario(small_table(VARIABLE, storage=storage.SharedMemory(64 << 10)))
def run_out_of_space(handle):
    handle.insert(item(1, 5000))
    yield
    with contextlib.suppress(OutOfSpaceError):
        handle.insert(item(2, 5000))
    assert len(handle) == 1
    yield
