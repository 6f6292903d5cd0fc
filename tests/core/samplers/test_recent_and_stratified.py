"""`Recent` and stratified batches draw as they say, and report it exactly."""

import os

import numpy as np
import pytest
from scipy import stats
from support import NUMBER, audit, make_table

from shmreplay import Server, Transitions, Windows, checkpointers, mix, selectors
from shmreplay.cli import config

STRATIFIED = selectors.Prioritized(1, stratified=True)


def assert_drawn_by(handle, weights, draws=40_000, value_of=lambda data: data):
    """`weights` has the value and the weight of each item that can be drawn."""
    values = np.array(sorted(weights))
    chances = np.array([weights[value] for value in values]) / sum(weights.values())
    info, data = handle.sample(draws)
    drawn = values.searchsorted(value_of(data))
    np.testing.assert_array_equal(values[drawn], value_of(data))
    np.testing.assert_allclose(info.probability, chances[drawn], rtol=1e-9)
    # The rare ones count as one, so that the test's approximation holds.
    bins = np.where(chances * draws < 5, chances.argmax(), np.arange(len(values)))
    expected = np.bincount(bins, chances * draws)
    seen = np.bincount(bins[drawn], minlength=len(expected))[expected > 0]
    assert len(seen) == 1 or stats.chisquare(seen, expected[expected > 0]).pvalue > 1e-5
    assert audit(handle) == []


def by_age(births, half_life):
    """For tables in which each item is the number of the inserts before it."""
    newest = max(births)
    return {birth: 0.5 ** ((newest - birth) / half_life) for birth in births}


def held(handle):
    return handle.get(handle.keys()).data.tolist()


@pytest.mark.parametrize("half_life", [1e-300, 0.3, 7, 400, 1e12, 1e300])
@pytest.mark.parametrize("remover", [selectors.Fifo(), selectors.Uniform()], ids=repr)
def test_weights_halve_with_and_without_gaps(serve, half_life, remover):
    table = make_table(max_size=700, sampler=selectors.Recent(half_life), remover=remover)
    handle = serve(table).attach("replay", seed=0)
    for part in np.split(np.arange(2000), [1, 3, 600]):
        keys = handle.extend(part)
        assert_drawn_by(handle, by_age(held(handle), half_life))
    for gone in (keys[-40:-30:3], keys[-5:], keys[-650:]):
        handle.delete(gone)
        assert_drawn_by(handle, by_age(held(handle), half_life))


def test_lap_10_000_is_as_the_first(serve):
    handle = serve(make_table(max_size=50, sampler=selectors.Recent(4))).attach("replay", seed=0)
    for laps in np.split(np.arange(500_000), [50, 100, 4000, 250_000]):
        keys = handle.extend(laps)
        assert_drawn_by(handle, by_age(laps[-50:].tolist(), 4))
        handle.delete(keys[-3:-2])
        assert_drawn_by(handle, by_age(held(handle), 4))


def test_old_items_are_drawn_exactly_while_far_newer_ones_are_claimed(serve):
    table = make_table(max_size=9000, sampler=selectors.Recent(1), max_times_sampled=1)
    handle = serve(table).attach("replay", seed=0)
    handle.delete(handle.extend(np.arange(8000))[3:-1])
    for _ in range(50):
        newest = handle.claim(1)
        assert (newest.data.item(), newest.info.probability.item()) == (7999, 1)
        older = handle.claim(1)
        assert older.info.probability.item() == pytest.approx(2 ** older.data.item() / 7)
        assert audit(handle) == []
        older.abandon()
        newest.abandon()


def test_expired_and_late_items_still_make_the_others_older(serve):
    signature = {"birth": NUMBER, "v": NUMBER}
    table = make_table(signature=signature, sampler=selectors.Recent(2), version="v")
    handle = serve(table).attach("replay", seed=0)
    handle.extend({"birth": [0, 1, 2, 3], "v": [5, 1, 5, 1]})
    handle.expire(3)
    handle.insert({"birth": 4, "v": 0})
    handle.extend({"birth": [5, 6, 7], "v": [5, 0, 5]})
    assert_drawn_by(handle, by_age([0, 2, 5, 7], 2), value_of=lambda data: data["birth"])


@pytest.mark.parametrize("items", [Windows(3), Transitions(2)], ids=repr)
def test_items_of_streams_age_in_the_order_of_their_keys(serve, tmp_path, items):
    is_window = isinstance(items, Windows)
    signature = NUMBER if is_window else {"observation": NUMBER, "action": NUMBER}
    table = make_table(signature=signature, max_size=300, items=items, sampler=selectors.Recent(50))
    handle = serve(table).attach("replay", seed=0)
    steps, no = np.arange(800).reshape(100, 8), np.zeros(8, bool)
    with handle.stream(8, autoreset=None if is_window else "next_step") as stream:
        if not is_window:
            stream.start(steps[0])
        for step in steps[1:]:
            stream.append(step) if is_window else stream.step(step, np.zeros(8), step, no, no)

    def first_step(data):
        return data[:, 0] if is_window else data["observation"]

    keys = handle.keys()
    values = first_step(handle.get(keys).data)
    weights = dict(zip(values.tolist(), 0.5 ** (np.arange(300)[::-1] / 50), strict=True))
    assert_drawn_by(handle, weights, value_of=first_step)
    handle.delete(keys[-9:-4])
    handle.save(tmp_path)
    handle.load(tmp_path)
    for value in values[-9:-4]:
        del weights[value]
    assert_drawn_by(handle, weights, value_of=first_step)


def test_ages_survive_saves_and_restarts_whatever_the_keys(tmp_path):
    checkpointer = checkpointers.DefaultCheckpointer(tmp_path)
    table, births = make_table(sampler=selectors.Recent(5)), []
    name = f"ages-{os.getpid()}"
    for run in range(4):
        with Server([table.replace()], name=name, checkpointer=checkpointer, resume=True) as server:
            handle = server.attach("replay", seed=0)
            keys = handle.extend(np.arange(10) + 10 * run)
            handle.delete(keys[[0, 4, 8, 9]])
            births += [10 * run + birth for birth in (1, 2, 3, 5, 6, 7)]
            assert_drawn_by(handle, by_age(births, 5))
            server.checkpoint()


def test_going_back_to_a_checkpoint_forgets_the_later_inserts(serve, tmp_path):
    handle = serve(make_table(sampler=selectors.Recent(3))).attach("replay", seed=0)
    handle.extend(np.arange(5))
    handle.save(tmp_path)
    handle.extend(np.arange(5, 9))
    handle.load(tmp_path)
    handle.extend(np.arange(5, 8))
    assert_drawn_by(handle, by_age(range(8), 3))


def test_items_of_another_sampler_take_their_ages_from_their_keys(serve, tmp_path):
    server = serve(make_table("a"), make_table("b"), make_table(sampler=selectors.Recent(3)))
    a, b, recent = (server.attach(name, seed=0) for name in ("a", "b", "replay"))
    a.delete(a.extend(np.arange(6))[[1, 2]])
    a.save(tmp_path)
    b.load(tmp_path)
    b.extend(np.arange(6, 9))
    b.save(tmp_path)
    recent.load(tmp_path)
    assert_drawn_by(recent, by_age([0, 3, 4, 5, 6, 7, 8], 3))
    recent.save(tmp_path)
    a.load(tmp_path)
    assert held(a) == held(recent)


@pytest.mark.parametrize("size", [1, 7, 256, 1000])
@pytest.mark.parametrize("priority", [2.5, 0])
def test_a_batch_has_one_item_of_each_stratum(serve, size, priority):
    handle = serve(make_table(max_size=3 * size, sampler=STRATIFIED)).attach("replay", seed=0)
    handle.extend(np.arange(3 * size), priority)
    for batch in (handle.sample(size), next(handle.batches(size))):
        assert sorted(batch.data // 3) == list(range(size))
        np.testing.assert_allclose(batch.info.probability, 1 / (3 * size))


def test_each_row_of_a_stratified_batch_is_an_ordinary_draw(serve):
    handle = serve(make_table(max_size=30, sampler=STRATIFIED)).attach("replay", seed=0)
    priorities = np.random.default_rng(0).random(30) + 0.2
    handle.extend(np.arange(30), priorities)
    chances = priorities / priorities.sum()
    batches = np.array([handle.sample(300).data for _ in range(3000)])
    counts = np.array([np.bincount(batch, minlength=30) for batch in batches])
    assert np.abs(counts - 300 * chances).max() < 2
    np.testing.assert_allclose(counts.mean(axis=0), 300 * chances, atol=0.06)
    for row in (0, 255, 256, 299):
        seen = np.bincount(batches[:, row], minlength=30)
        assert stats.chisquare(seen, 3000 * chances).pvalue > 1e-5
    handle.delete(handle.keys()[::2])
    assert_drawn_by(handle, {value: priorities[value] for value in range(1, 30, 2)})


def test_both_keep_their_own_chances_in_a_mix(serve):
    server = serve(
        make_table("a", sampler=selectors.Recent(1)), make_table("b", sampler=STRATIFIED)
    )
    a, b = server.attach("a"), server.attach("b")
    a.extend([0, 1, 2])
    b.extend([3, 4], [1, 3])
    info, data = mix({a: 1, b: 1}, seed=0).sample(800)
    assert info.probability == pytest.approx(np.array([1 / 7, 2 / 7, 4 / 7, 0.25, 0.75])[data])
    assert np.bincount(data)[3:].tolist() == [100, 300]


@pytest.mark.parametrize(
    ("declare", "error", "words"),
    [
        (lambda: selectors.Recent(0), ValueError, "above 0"),
        (lambda: selectors.Recent(float("inf")), ValueError, "finite"),
        (lambda: selectors.Recent(True), TypeError, "half_life"),
        (lambda: selectors.Prioritized(1, stratified="no"), TypeError, "stratified"),
        (lambda: make_table(remover=selectors.Recent(5)), ValueError, "is a sampler"),
        (lambda: make_table(remover=STRATIFIED), ValueError, "one item at a time"),
        (lambda: make_table(sampler=STRATIFIED, max_times_sampled=2), ValueError, "max_times"),
    ],
)
def test_what_cannot_work_is_refused_when_it_is_declared(declare, error, words):
    with pytest.raises(error, match=words):
        declare()


@pytest.mark.parametrize(
    ("written", "sampler"),
    [
        ('type = "recent", half_life = 1e4', selectors.Recent(10_000)),
        ('type = "prioritized", priority_exponent = 1, stratified = true', STRATIFIED),
    ],
)
def test_a_file_declares_them_and_the_info_tells_them(tmp_path, written, sampler):
    path = tmp_path / "server.toml"
    path.write_text(
        f'[tables.t]\nsampler = {{ {written} }}\nremover = "fifo"\nmax_size = 5\n'
        'rate_limiter = { type = "min_size", min_size_to_sample = 1 }'
    )
    (table,) = config.read(path)["tables"]
    assert table.sampler == sampler
    options = table.info.sampler_options
    assert vars(getattr(options, options.WhichOneof("distribution"))) == vars(sampler)
