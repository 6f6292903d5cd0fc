"""A Memmap table whose pages are not cached reads little more than it needs."""

import mmap
import sys

import numpy as np
import pytest
from support import ROOT, make_table

from shmreplay import Server, Spec, Transitions, storage

sys.path.append(str(ROOT))

from benchmarks.harness import page_cache

ROW_BYTES, ROWS, BATCH_SIZE = 1024, 16_384, 32
NOISE = np.random.default_rng(0).integers(0, 2**16, (ROWS // 2, ROW_BYTES // 4), np.int32)


def rows_numbered(numbers):
    return np.repeat(np.asarray(numbers, np.int32)[:, None], ROW_BYTES // 4, axis=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("memmap")


@pytest.fixture(scope="module")
def server(folder):
    row, rows = Spec((ROW_BYTES // 4,), "int32"), rows_numbered(range(ROWS))
    options = {"max_size": ROWS, "storage": storage.Memmap(folder, 2**30)}
    step = {"observation": row, "action": Spec((), "int8")}
    tables = [
        make_table("rows", row, **options),
        make_table("blobs", Spec((None,), "int32"), **options),
        make_table("compressed", row, compress=True, **options),
        make_table("steps", step, items=Transitions(), **options),
    ]
    with Server(tables) as running:
        running.attach("rows").extend(rows)
        running.attach("blobs").extend(rows)
        running.attach("compressed").extend(NOISE)
        with running.attach("steps").stream() as stream:
            stream.start(rows[0])
            for observation in rows[1:]:
                stream.step(0, 0.0, observation, False, False)
        yield running


def cold(folder, read):
    """Gives what `read` returns with an empty cache, and the bytes that came from the disk."""
    page_cache.evict(folder)
    before = page_cache.bytes_read()
    found = read()
    if page_cache.bytes_read() == before:
        pytest.skip("the temporary folder is not on a disk whose reads are counted")
    return found, page_cache.bytes_read() - before


READS = {
    "sample": lambda replay: list(replay.sample(BATCH_SIZE).data),
    "singly": lambda replay: [replay.sample(1).data[0] for _ in range(BATCH_SIZE)],
    "borrow": lambda replay: [item.data.copy() for item in replay.borrow(BATCH_SIZE)],
}


@pytest.mark.parametrize("name", ["rows", "blobs"])
@pytest.mark.parametrize("read", READS)
def test_a_cold_read_takes_only_the_pages_of_its_items(server, folder, name, read):
    replay = server.attach(name, seed=0)
    found, bytes_read = cold(folder, lambda: READS[read](replay))
    np.testing.assert_array_equal(found, rows_numbered([row[0] for row in found]))
    assert bytes_read <= BATCH_SIZE * 2 * mmap.PAGESIZE


def test_cold_transitions_take_only_the_pages_of_their_steps(server, folder):
    replay = server.attach("steps", seed=0)
    data, bytes_read = cold(folder, lambda: replay.sample(BATCH_SIZE).data)
    np.testing.assert_array_equal(data["next_observation"], data["observation"] + 1)
    assert bytes_read <= BATCH_SIZE * 3 * mmap.PAGESIZE


def test_cold_compressed_leaves_take_only_their_own_pages(server, folder):
    replay = server.attach("compressed", seed=0)
    (info, data), bytes_read = cold(folder, lambda: replay.sample(BATCH_SIZE))
    np.testing.assert_array_equal(data, NOISE[np.searchsorted(replay.keys(), info.key)])
    assert bytes_read <= BATCH_SIZE * 2 * mmap.PAGESIZE


def test_reads_in_order_keep_the_kernels_read_ahead(server, folder):
    replay = server.attach("rows")
    keys = replay.keys()[1000:1064]
    found, bytes_read = cold(folder, lambda: [replay.get([key]).data[0] for key in keys])
    np.testing.assert_array_equal(found, rows_numbered(range(1000, 1064)))
    assert bytes_read > len(keys) * ROW_BYTES + 2 * mmap.PAGESIZE
