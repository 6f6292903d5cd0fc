"""Listing, reading and drawing stay right in large, sparse and busy tables."""

import itertools

import numpy as np
import pytest
from core_support import forked
from support import make_table, usage, wait_until

from shmreplay import Windows, selectors

SIZE = 70_000  # which is listed in three pieces
TABLES = [
    make_table("ring", max_size=SIZE),
    make_table("windows", max_size=SIZE, items=Windows(3)),
    make_table("copy", max_size=SIZE),
    make_table("windows copy", max_size=SIZE, items=Windows(3)),
    make_table("random remover", max_size=SIZE, remover=selectors.Uniform()),
    make_table("small ring", max_size=4096),
]


@pytest.fixture(scope="module")
def storage():
    return None


def count_up(table, batch=997):
    writer = table.stream() if table._attached().config.items else table
    for first in itertools.count(0, batch):
        writer.extend(np.arange(first, first + batch))


def sample_for_ever(table):
    while True:
        data = table.sample(64).data
        assert data.ndim == 1 or (np.diff(data) == 1).all()


def first_steps(data):
    if data.ndim == 1:
        return data
    assert (np.diff(data) == 1).all()
    return data[:, 0]


@pytest.mark.parametrize(("name", "copy_name"), [("ring", "copy"), ("windows", "windows copy")])
def test_keys_and_saves_beside_a_busy_writer_are_of_one_instant(empty, tmp_path, name, copy_name):
    table, copy = empty(name), empty(copy_name)
    with forked(count_up, table) as writer, forked(sample_for_ever, table) as sampler:
        wait_until(lambda: len(table) == SIZE)
        offsets = set()
        for _ in range(10):
            keys = table.keys()
            assert len(keys) == SIZE and (np.diff(keys) == 1).all()
            info, data = table.get(keys[::-7])
            offsets.update((info.key - first_steps(data)).tolist())
            assert (np.diff(info.key) == -7).all()  # those that have gone are the oldest
        for _ in range(2):
            table.save(tmp_path)
            copy.load(tmp_path)
            info, data = copy.get(copy.keys())
            assert (first_steps(data) == np.arange(-SIZE, 0) + copy.info.num_inserted).all()
            offsets.update((info.key - first_steps(data)).tolist())
        assert len(offsets) == 1
        assert writer.is_alive() and sampler.is_alive()


def test_keys_and_deletes_beside_a_writer_that_evicts_at_random(empty):
    table = empty("random remover")
    with forked(count_up, table) as writer:
        wait_until(lambda: len(table) == SIZE)
        for _ in range(10):
            keys = table.keys()
            assert len(keys) == SIZE and (np.diff(keys) > 0).all()
        deleted = table.delete(keys[::2])
        assert not np.isin(table.keys(), keys[::2]).any() and len(table.get(keys[::2]).data) == 0
        assert table.info.num_deleted == deleted
        assert writer.is_alive()


def test_a_ring_keeps_its_order_and_its_size_under_samplers(empty):
    table = empty("small ring")
    table.extend(np.arange(4096))
    with forked(sample_for_ever, table), forked(sample_for_ever, table):
        wait_until(lambda: table.info.num_sampled)
        for first in range(4096, 100_000, 1000):
            table.extend(np.arange(first, first + 1000))
            assert (table.get(table.keys()).data == np.arange(first - 3096, first + 1000)).all()
    wait_until(lambda: usage(table)["rows_in_use"] == 4096)
    assert usage(table)["rows_bytes"] <= 2 << 20


def assert_uniform(table):
    live = first_steps(table.get(table.keys()).data)
    info, data = table.sample(200 * len(live))
    drawn, counts = np.unique(first_steps(data), return_counts=True)
    assert drawn.tolist() == sorted(live) and (info.probability == 1 / len(live)).all()
    freedom = len(live) - 1
    chi_squared = ((counts - 200) ** 2 / 200).sum()
    assert abs(chi_squared - freedom) < 6 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("kept", ["scattered", "clustered"])
@pytest.mark.parametrize("name", ["ring", "windows"])
def test_uniform_draws_stay_uniform_in_a_sparse_table(empty, tmp_path, name, kept):
    table = empty(name)
    writer = table.stream() if name == "windows" else table
    writer.extend(np.arange(SIZE + 20_000))
    keys = table.keys()
    if kept == "scattered":
        survivors = np.random.default_rng(0).choice(keys, SIZE // 100, replace=False)
    else:
        survivors = np.concatenate([keys[:400], keys[30_000:60_000:150], keys[-100:]])
    table.delete(np.setdiff1d(keys, survivors))
    assert_uniform(table)
    table.save(tmp_path)
    writer.extend(np.arange(SIZE + 20_000, SIZE + 20_300))
    assert_uniform(table)
    table.load(tmp_path)
    assert_uniform(table)
    table.reset()
    writer.extend(np.arange(SIZE + 20_300, SIZE + 20_600))
    assert_uniform(table)
