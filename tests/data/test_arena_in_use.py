"""The arena over a long life, and under writers that race, readers that pin, and kills."""

import collections
import multiprocessing
import time

import numpy as np
import pytest
from support import NUMBER, make_table, usage, wait_until

from shmreplay import OutOfSpaceError, Server, Spec, selectors, storage

FORK = multiprocessing.get_context("fork")
TOKENS = Spec((None,), "int32")
CAPACITY = 200


@pytest.fixture(scope="module")
def server():
    tables = [
        make_table("fifo", TOKENS, CAPACITY),
        make_table("uniform", TOKENS, CAPACITY, remover=selectors.Uniform()),
        make_table("ring", Spec((1000,), "int32"), CAPACITY),
        make_table("small", TOKENS, storage=storage.SharedMemory(1 << 20)),
        make_table("declared", {"id": NUMBER, "tokens": TOKENS, "text": Spec((), str)}, 8),
        make_table("described", None, 8),
    ]
    with Server(tables) as running:
        yield running


@pytest.mark.parametrize("remover", ["fifo", "uniform"])
def test_a_hundred_laps_keep_the_arena_near_its_live_bytes(server, remover):
    handle, rng = server.attach(remover, seed=0), np.random.default_rng(0)
    tokens, lengths = np.arange(32_000, dtype=np.int32), {}
    for _ in range(100):
        lap = rng.integers(0, 32_001, CAPACITY).tolist()
        lengths.update((handle.insert(tokens[:length]), length) for length in lap)
        live = 4 * sum(lengths[key] for key in handle.keys().tolist())
        assert usage(handle)["arena_bytes"] <= 1.5 * live
    info, data = handle.get(handle.keys())
    assert all(np.array_equal(a, tokens[: lengths[k]]) for k, a in zip(info.key, data, strict=True))


def test_a_hundred_laps_of_the_ring_take_the_memory_of_the_first(server):
    handle, lap = server.attach("ring"), np.ones((CAPACITY, 1000), np.int32)
    for _ in range(100):
        handle.extend(lap)
        handle.sample(32)
    used = usage(handle)
    assert used["rows_in_use"] == CAPACITY
    assert used["rows_bytes"] <= 2 * lap.nbytes + (2 << 20)


def test_a_full_arena_refuses_an_item_and_loses_none(server):
    handle, quarter = server.attach("small"), np.arange(1 << 16, dtype=np.int32)
    keys = [handle.insert(quarter) for _ in range(3)]
    for item in (quarter, np.tile(quarter, 8)):
        with pytest.raises(OutOfSpaceError, match="max_bytes"):
            handle.insert(item)
    assert handle.keys().tolist() == keys
    assert all(np.array_equal(found, quarter) for found in handle.get(keys).data)
    handle.delete(keys)
    handle.insert(np.tile(quarter, 3))  # the three blocks have merged


def item_of(number):
    return {"id": number, "tokens": np.full(number * 37 % 9000, number, "i4"), "text": str(number)}


def check(item):
    right = item_of(int(item["id"]))
    assert np.array_equal(item["tokens"], right["tokens"]) and item["text"] == right["text"]


def write_and_borrow(handle, first):
    held = collections.deque(maxlen=5)
    for number in range(first, first + 10**7):
        handle.insert(item_of(number))
        held.append(handle.borrow(1)[0].data)
        check(held[0])


@pytest.mark.parametrize("table", ["declared", "described"])
def test_racing_writers_killed_at_any_moment_tear_nothing_and_leak_nothing(server, table):
    handle, rng = server.attach(table, seed=0), np.random.default_rng(0)
    held = []
    for round_number in range(6):
        inserted = handle.info.num_inserted
        clients = [
            FORK.Process(target=write_and_borrow, args=(handle, (3 * round_number + n) * 10**7))
            for n in range(3)
        ]
        try:
            for client in clients:
                client.start()
            wait_until(lambda: handle.info.num_inserted > inserted + 100)  # noqa: B023
            held += handle.borrow(3)
            time.sleep(rng.random() / 200)
        finally:
            for client in clients:
                client.kill()
                client.join()
        assert [client.exitcode for client in clients] == [-9] * 3
        held += handle.borrow(8)
        assert len(handle) == 8
    while held:
        check(held.pop().data)
    handle.delete(handle.keys())
    wait_until(lambda: usage(handle)["rows_in_use"] == 0)
    assert usage(handle)["arena_live_bytes"] == 0
