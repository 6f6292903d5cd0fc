"""Batches of `WithoutReplacement` that run from one epoch into the next."""

import numpy as np
import pytest
from support import audit

from shmreplay import selectors


@pytest.fixture
def filled(local_table):
    def make(size, **changes):
        table = local_table(sampler=selectors.WithoutReplacement(), max_size=size, **changes)
        table.extend(np.arange(size))
        return table

    return make


@pytest.mark.parametrize(("size", "batch"), [(100, 32), (7, 6), (7, 7), (700, 600), (9001, 9000)])
@pytest.mark.parametrize("way", ["sample", "batches"])
def test_no_batch_repeats_an_item_and_every_epoch_is_whole(filled, size, batch, way):
    table = filled(size)
    iterator = table.batches(batch)
    draws = [(table.sample(batch) if way == "sample" else next(iterator)).data for _ in range(50)]
    assert [len(set(draw.tolist())) for draw in draws] == [batch] * 50
    epochs = np.concatenate(draws)[: 50 * batch // size * size].reshape(-1, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert audit(table) == []


@pytest.mark.parametrize(("size", "batch"), [(20, 13), (700, 450)])
@pytest.mark.parametrize("times", [2, 3])
def test_nor_does_one_whose_items_come_and_go(filled, size, batch, times):
    table, rng = filled(size, max_times_sampled=times), np.random.default_rng(0)
    for _ in range(200):
        assert len(set(table.sample(batch).info.key.tolist())) == batch
        table.delete(rng.permutation(table.keys())[:2])
        table.extend(np.arange(size - len(table)))
    assert table.info.epoch > 50 and table.info.num_consumed > 20 * size
    assert audit(table) == []


def test_a_batch_that_is_larger_than_the_table_repeats_as_little_as_epochs_allow(filled):
    table = filled(10)
    epochs = np.concatenate([table.sample(25).data for _ in range(20)]).reshape(-1, 10)
    assert (np.sort(epochs) == np.arange(10)).all()


def test_an_epoch_begins_with_any_of_the_items_that_the_batch_lacks(filled):
    """Items are numbered by their place in the epoch before, where a bias would show."""
    table = filled(5)
    epochs = np.concatenate([table.sample(3).data for _ in range(15_000)]).reshape(-1, 5)
    places = np.take_along_axis(np.argsort(epochs[:-1]), epochs[1:], axis=1)
    for first, held in ((0, 2), (1, 1), (2, 0)):  # how many the batch has when the epoch begins
        counts = np.bincount(places[first::3, 0], minlength=5)
        assert not counts[5 - held :].any()
        free = counts[: 5 - held]
        assert (abs(free - free.mean()) < 5 * np.sqrt(free.mean())).all()
    for place in range(5):
        counts = np.bincount(epochs[:, place])
        assert (abs(counts - counts.mean()) < 5 * np.sqrt(counts.mean())).all()
