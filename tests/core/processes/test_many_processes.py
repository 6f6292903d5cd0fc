"""Many processes and threads on one tiny table, some of them killed."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.pool
import random
import time

import numpy as np
import pytest
from core_support import FORK, WIDTHS, forked, stamped, stamped_signature, whole_ids
from support import audit, make_table, usage, wait_until

from shmreplay import Table, TableFinishedError, rate_limiters, selectors

WRITERS, READERS = 8, 2
START_METHODS = ("fork", "spawn", "forkserver")
TABLES = [
    table
    for length, signature in ((length, stamped_signature(length)) for length in WIDTHS)
    for table in (
        make_table(f"{length} ring", signature, 8),
        make_table(
            f"{length} paced ring",
            signature,
            8,
            sampler=selectors.Prioritized(1),
            rate_limiter=rate_limiters.SampleToInsertRatio(4, 2, 500),
        ),
        Table.queue(f"{length} queue", 8, signature=signature),
    )
]


@pytest.fixture(scope="module")
def pools():
    """They outlive the servers, so that their workers start once."""
    multiprocessing.set_forkserver_preload(["numpy", "psutil", "pytest", "shmreplay"])
    kinds = {method: multiprocessing.get_context(method).Pool for method in START_METHODS}
    kinds["threads"] = multiprocessing.pool.ThreadPool
    # A spawned worker costs an interpreter's start, so there the writers take turns in two.
    sizes = dict.fromkeys(kinds, WRITERS + READERS) | {"spawn": 2 + READERS}
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(kind(sizes[name])) for name, kind in kinds.items()}


@pytest.fixture(params=[*START_METHODS, "threads"])
def pool(request, pools):
    return pools[request.param]


def write(table, length, first, count):
    """Writes consecutive ids by all three calls."""
    for number in range(first, first + count, 5):
        table.insert(stamped(length, number))
        table.extend(stamped(length, range(number + 1, number + 4)))
        with table.reserve() as item:
            item["id"][...] = item["fill"][...] = number + 4


def read_ring(table, length):
    """The id that was seen under each key."""
    seen = {}
    out = stamped(length, range(8))
    with contextlib.suppress(TableFinishedError):
        while True:
            (borrowed,) = table.borrow(1)
            before = whole_ids(borrowed.data)
            for batch in (table.sample(8), table.sample(8, out=out), table.get(table.keys())):
                for key, number in zip(batch.info.key, whole_ids(batch.data), strict=True):
                    assert seen.setdefault(key, number) == number
            table.update_priorities(batch.info.key, batch.data["id"] % 7)
            assert whole_ids(borrowed.data) == before
    return seen


def read_queue(table, batch_size):
    return [number for batch in table.batches(batch_size) for number in whole_ids(batch.data)]


def run(pool, table, length, each, readers):
    """What the readers return, once every writer has written `each` items."""
    reading = [pool.apply_async(call, (table, argument)) for call, argument in readers]
    writing = [pool.apply_async(write, (table, length, w * each, each)) for w in range(WRITERS)]
    try:
        # A reader that ends now has failed, and the writers would wait for it.
        wait_until(lambda: all(w.ready() for w in writing) or any(r.ready() for r in reading), 90)
    finally:
        table.finish()
    results = [reader.get(30) for reader in reading]
    for writer in writing:
        writer.get(30)
    return results


@pytest.mark.parametrize("length", WIDTHS)
def test_readers_of_a_ring_of_eight_never_see_a_torn_row(empty, pool, length):
    table = empty(f"{length} paced ring")  # whose limiter keeps both sides at work together
    seen, seen_too = run(pool, table, length, 500, [(read_ring, length)] * READERS)
    assert all(seen[key] == seen_too[key] for key in seen.keys() & seen_too.keys())
    assert len(seen | seen_too) >= 8
    assert table.info.num_inserted == 4_000
    assert table.info.num_sampled >= 15_000


@pytest.mark.parametrize("length", WIDTHS)
def test_a_queue_delivers_each_item_exactly_once_and_in_order(empty, pool, length):
    table = empty(f"{length} queue")
    shares = run(pool, table, length, 250, [(read_queue, 3), (read_queue, 11)])
    assert sorted(itertools.chain(*shares)) == list(range(WRITERS * 250))
    for share, writer in itertools.product(shares, range(WRITERS)):
        own = [number for number in share if number // 250 == writer]
        assert own == sorted(own)


@pytest.mark.parametrize("length", WIDTHS)
@pytest.mark.sampled(2)
def test_100_000_draws_beside_two_unchecked_writers_hold_one_id_each(empty, length):
    table = empty(f"{length} ring")
    with forked(write, table, length, 0, 10**12), forked(write, table, length, 10**12, 10**12):
        wait_until(lambda: table.info.num_inserted > 100)
        draws, ids = 0, set()
        while draws < 100_000 or len(ids) < 100:  # so the writers ran meanwhile
            ids.update(whole_ids(table.sample(50).data))
            draws += 50


def keep_busy(tables, started, seed):
    """Makes every kind of call, and never waits."""
    rng = random.Random(seed)
    borrowed = None
    for turn in itertools.count():
        if turn == 4:
            started.send(None)
        length, table = rng.choice(tables)
        with contextlib.suppress(TimeoutError), table.reserve(timeout=0) as item:
            item["id"][...] = item["fill"][...] = turn
            table.extend(stamped(length, range(3)), timeout=0)
        with contextlib.suppress(TimeoutError):
            borrowed = table.borrow(1, timeout=0)[0]
            keys = table.sample(2, timeout=0).info.key
            table.update_priorities(np.repeat(keys, 200), np.arange(400.0))
            table.delete(borrowed.info.key)


@pytest.mark.slow
def test_200_kills_of_busy_clients_hang_nobody_and_leak_no_capacity(empty):
    kinds = ("ring", "queue")
    tables = [(length, empty(f"{length} {kind}")) for length in WIDTHS for kind in kinds]
    rng = random.Random(0)
    for seed in range(0, 200, 2):
        hears, started = FORK.Pipe(duplex=False)
        with forked(keep_busy, tables, started, seed), forked(keep_busy, tables, started, seed + 1):
            started.close()
            hears.recv(), hears.recv()
            time.sleep(rng.uniform(0, 0.002))
        hears.close()
        for _, table in tables:
            whole_ids(table.get(table.keys(timeout=30), timeout=30).data)
            assert audit(table) == []

    for length, table in tables:
        info = table.info
        gone = info.num_consumed + info.num_evicted + info.num_deleted
        assert info.num_inserted == info.current_size + gone > 100
        table.delete(table.keys())
        wait_until(lambda table=table: usage(table)["rows_in_use"] == 0)
        table.extend(stamped(length, range(8)), timeout=0)
        assert whole_ids(table.get(table.keys()).data) == list(range(8))
