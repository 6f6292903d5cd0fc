"""The random selectors draw as they say. Each test also shows that it would reject a near miss."""

import numpy as np
import pytest
from core_support import in_fork
from scipy.special import chdtrc  # scipy.stats takes many times as long to import
from support import make_table

from shmreplay import selectors
from shmreplay.selectors import Fifo, Prioritized, Uniform, WithoutReplacement

EXPONENTS = [0, 0.6, 1, 2, -1]
REMOVERS = {"uniform": Uniform(), "weighted": Prioritized(1), "epochs": WithoutReplacement()}
TABLES = [
    make_table("uniform", max_size=500),
    make_table("epochs", sampler=WithoutReplacement()),
    make_table("once", sampler=Prioritized(1), max_times_sampled=1),
    make_table("limited", sampler=Prioritized(1), max_times_sampled=10**6),
    *(make_table(f"power {e}", max_size=500, sampler=Prioritized(e)) for e in EXPONENTS),
    *(make_table(f"by {n}", max_size=4, sampler=Fifo(), remover=r) for n, r in REMOVERS.items()),
]


def assert_drawn_from(values, weights, *, but_not):
    counts = np.bincount(values, minlength=len(weights))

    def p_value(weights):
        """Of Pearson's chi-squared test."""
        expected = np.divide(weights, np.sum(weights)) * len(values)
        return chdtrc(len(counts) - 1, np.sum((counts - expected) ** 2 / expected))

    assert p_value(weights) > 1e-6
    assert p_value(but_not) < 1e-12


def tilted(weights, by):
    return weights * np.linspace(1 - by, 1 + by, len(weights))


def test_uniform_ignores_priority_and_the_holes_that_removals_leave(empty):
    table = empty("uniform")
    table.delete(table.extend(np.zeros(700))[::2])
    table.delete(np.setdiff1d(table.keys(), table.extend(np.arange(100), np.arange(100.0))))
    batch = table.sample(300_000)
    assert_drawn_from(batch.data, np.ones(100), but_not=tilted(np.ones(100), 0.06))
    assert (batch.info.probability == 1 / 100).all()


@pytest.mark.parametrize("exponent", EXPONENTS)
def test_prioritized_follows_priority_to_the_exponent_after_updates(empty, exponent):
    table = empty(f"power {exponent}")
    priorities = np.random.default_rng(0).permutation(np.geomspace(0.3, 3, 100))
    table.update_priorities(table.extend(np.arange(100), 50.0), priorities)
    batch = table.sample(300_000)
    weights = priorities**exponent
    assert_drawn_from(batch.data, weights, but_not=priorities ** (exponent + 0.06))
    np.testing.assert_allclose(batch.info.probability, (weights / weights.sum())[batch.data])
    assert (batch.info.priority == priorities[batch.data]).all()


@pytest.mark.parametrize(("name", "batch_size"), [("power 1", 1), ("limited", 100)])
def test_draws_that_are_made_one_by_one_follow_priority_too(empty, name, batch_size):
    table = empty(name)
    weights = np.arange(1.0, 6)
    table.extend(np.arange(5), weights)
    values = np.concatenate([table.sample(batch_size).data for _ in range(30_000 // batch_size)])
    assert_drawn_from(values, weights, but_not=weights**0.85)


@pytest.mark.parametrize("name", ["uniform", "power 1"])
def test_the_draws_of_a_batch_are_independent(empty, name):
    table = empty(name)
    table.extend(np.arange(4))
    pairs = table.sample(200_000).data.reshape(-1, 2) @ [4, 1]
    assert_drawn_from(pairs, np.ones(16), but_not=1 + np.eye(4).ravel() / 8)


def test_a_consumed_item_gives_its_weight_up_to_the_rest_of_the_batch(empty):
    table = empty("once")
    seconds = []
    for _ in range(5_000):
        table.extend([0, 1, 2], [1.0, 2.0, 5.0])
        seconds.append(table.sample(3).data[1])
    exact = [2 / 8 * 1 / 6 + 5 / 8 * 1 / 3, 1 / 8 * 2 / 7 + 5 / 8 * 2 / 3, 5 / 56 + 2 / 8 * 5 / 6]
    assert_drawn_from(seconds, exact, but_not=np.ones(3))


@pytest.mark.parametrize("exponent", [0, 1, -1])
def test_priority_zero_has_no_weight_unless_all_are_zero(empty, exponent):
    table = empty(f"power {exponent}")
    keys = table.extend(np.arange(10), np.arange(10) == 7)
    assert set(table.sample(10_000).data) == {7}
    table.update_priorities(keys[7], 0)
    batch = table.sample(100_000)
    assert_drawn_from(batch.data, np.ones(10), but_not=tilted(np.ones(10), 0.08))
    assert (batch.info.probability == 0.1).all()


def test_the_tree_search_never_lands_past_the_filled_part(empty):
    table = empty("power 1")
    rng = np.random.default_rng(0)
    keys = table.extend(np.arange(100))
    for _ in range(200):
        table.update_priorities(keys, 10 ** rng.uniform(-20, 20, 100))
        batch = table.sample(10_000)
        assert (keys[batch.data] == batch.info.key).all()
        assert (batch.info.probability > 0).all()


def test_a_huge_priority_leaves_no_rounding_error_behind(empty):
    table = empty("power 1")
    keys = table.extend([0, 1, 2], [1e-9, 3e-9, 1e18])
    table.sample(1)
    table.delete(keys[2])
    batch = table.sample(100)
    np.testing.assert_allclose(batch.info.probability, np.array([0.25, 0.75])[batch.data])


def test_priorities_that_one_process_sets_hold_in_another(empty):
    table = empty("power 1")
    keys = table.extend([0, 1])
    assert in_fork(table.update_priorities, keys, [1, 3]) == 2
    batch = table.sample(100)
    assert set(zip(batch.data, batch.info.probability, strict=True)) == {(0, 0.25), (1, 0.75)}


@pytest.mark.parametrize("remover", REMOVERS)
def test_a_random_remover_chooses_among_all_items_and_the_newcomer(empty, remover):
    table = empty(f"by {remover}")
    priorities = np.arange(1.0, 6)
    evicted = []
    for _ in range(6_000):
        keys = table.extend(np.arange(5), priorities)
        evicted.append(10 - table.get(keys).data.sum())
        table.delete(keys)
    weights = priorities if isinstance(REMOVERS[remover], selectors.Prioritized) else np.ones(5)
    assert_drawn_from(evicted, weights, but_not=tilted(weights, 0.3))


def test_every_order_of_an_epoch_is_as_likely(empty):
    table = empty("epochs")
    table.extend(np.arange(4))
    orders = table.sample(4 * 48_000).data.reshape(-1, 4)
    _, numbers = np.unique(orders @ [64, 16, 4, 1], return_inverse=True)
    assert (np.sort(orders) == np.arange(4)).all()
    assert_drawn_from(numbers, np.ones(24), but_not=tilted(np.ones(24), 0.12))
    assert table.info.epoch == 48_000


def test_learners_share_an_epoch(empty):
    table = empty("epochs")
    table.extend(np.arange(50))
    theirs = in_fork(table.sample, 30).data
    assert sorted([*theirs, *table.sample(20).data]) == list(range(50))
    assert table.info.epoch == 1


def test_an_item_inserted_mid_epoch_joins_it_and_one_deleted_leaves_it(empty):
    table = empty("epochs")
    keys = table.extend(np.arange(10))
    undrawn = sorted(set(range(10)) - set(table.sample(6).data))
    table.insert(10)
    table.delete(keys[undrawn.pop()])
    rest = table.sample(4)
    assert sorted(rest.data) == [*undrawn, 10]
    assert (rest.info.probability == 1 / 10).all()
    assert table.info.epoch == 1
