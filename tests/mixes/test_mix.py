"""Several tables sampled as one."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from interrupts import each_place
from support import NUMBER, audit, make_table, wait_until

from shmreplay import (
    DeadlineExceededError,
    Episodes,
    Server,
    ServerStoppedError,
    SignatureError,
    Spec,
    Table,
    TableFinishedError,
    Transitions,
    Windows,
    mix,
    rate_limiters,
    selectors,
)
from shmreplay.handle.mix_keys import MixKeys

VARYING = {"tokens": Spec((None,), "int32"), "text": Spec((), str)}
MOVE = {"observation": NUMBER, "action": NUMBER}
SCALAR = Spec((), "float32")
PAIRS = {
    "varying": {"signature": VARYING},
    "unsigned": {"signature": None},
    "padded": {"items": Windows(3, 3, pad=True)},
    "episodes": {"items": Episodes()},
}
TABLES = [
    *(make_table(name) for name in ("a", "b", "c")),
    *(make_table(name, sampler=selectors.Prioritized(1.0)) for name in ("p", "p2")),
    *(Table.queue(name, 100, signature=NUMBER) for name in ("queue", "queue2")),
    *(Table.queue(name, 2, signature=NUMBER) for name in ("short", "short2")),
    *(make_table(kind + end, **PAIRS[kind]) for kind in PAIRS for end in ("", "2")),
    *(make_table(name, signature="infer") for name in ("infer", "infer2")),
    make_table("heap", sampler=selectors.MaxHeap()),
    make_table("ratio", rate_limiter=rate_limiters.SampleToInsertRatio(1, 1, 2)),
    make_table("floats", signature=SCALAR),
    make_table("objects", signature=Spec((), object)),
    make_table("moves", signature=MOVE, items=Transitions(discount=0.5)),
    make_table(
        "recorded",
        signature=MOVE
        | {"next_observation": NUMBER, "reward": SCALAR, "bootstrap_discount": SCALAR},
    ),
]


@pytest.fixture(scope="module")
def server():
    with Server(TABLES) as server:
        yield server


@pytest.fixture
def filled(server):
    """`filled(name, items)` gives the handle of a table that holds just those."""

    def attach(name, items=(), priorities=None):
        handle = server.attach(name, seed=0)
        handle.reset()
        if len(items):
            handle.extend(items, priorities)
        return handle

    return attach


def priorities_of(handle):
    return handle.get(handle.keys()).info.priority.tolist()


def test_a_batch_has_each_share_in_the_order_given_by_name_or_handle(server, filled):
    a, _, c = filled("a", [1]), filled("b", [2]), filled("c", [3])
    mixed = mix({c: 0.2, f"{server.name}/b": 0.1, a: 0.7, "queue": 0})
    a.close()
    for _ in range(20):
        info, data = mixed.sample(10)
        assert data.tolist() == [3, 3, 2] + [1] * 7
        assert mixed.source(info.key).tolist() == [0, 0, 1] + [2] * 7
    assert mixed.source(info.key.reshape(2, 5)).shape == (2, 5)
    assert [field.dtype for field in info] == [field.dtype for field in c.sample(1).info]


def test_a_share_that_is_not_whole_is_rounded_with_the_exact_mean(filled):
    mixed = mix({filled("a", [0]): 1, filled("b", [1]): 10, filled("c", [2]): 29}, seed=0)
    counts = np.array([np.bincount(mixed.sample(5).data, minlength=3) for _ in range(4000)])
    expected = np.array([1, 10, 29]) / 8
    assert (abs(counts - expected) < 1).all()
    assert (abs(counts.mean(0) - expected) < 4 * 0.5 / np.sqrt(len(counts))).all()


def test_a_seed_repeats_the_draws_and_the_tables_draw_apart(server, filled):
    filled("a", range(100)), filled("b", range(100))

    def draws(seed):
        return mix({server.attach("a"): 1, "b": 1}, seed=seed).sample(21).data.tolist()

    assert draws(1) == draws(1) != draws(2)
    assert draws(1)[:5] not in (draws(1)[10:15], draws(1)[11:16])


def test_tables_with_the_same_keys_are_never_confused(filled, tmp_path):
    p = filled("p", [0, 1, 2], 1.0)
    p.save(tmp_path)
    with Server([make_table("p", sampler=selectors.Prioritized(1.0))]) as other:
        twin = other.attach("p")
        twin.load(tmp_path)
        twin.insert(3, 1.0)  # whose key is far from the loaded ones
        assert twin.keys()[:3].tolist() == p.keys().tolist()
        mixed = mix({p: 1, twin: 1}, seed=0)
        info, data = mixed.sample(200)
        assert len(set(info.key.tolist())) == 7 and info.key.min() >= 0
        with pytest.raises(ValueError, match="not a key of table 'p'"):
            p.update_priorities(info.key, np.zeros(200))
        with pytest.raises(ValueError, match="not a key of this mix"):
            mixed.update_priorities(p.keys(), np.zeros(3))
        unused = pickle.loads(pickle.dumps(mixed))
        assert unused.update_priorities(info.key, 10 * mixed.source(info.key) + data) == 200
        assert (priorities_of(p), priorities_of(twin)) == ([0, 1, 2], [10, 11, 12, 13])
        twin.delete(twin.keys())
        assert mixed.update_priorities(info.key, np.arange(200)) == 100
        assert priorities_of(p) == [np.flatnonzero(data[:100] == n)[-1] for n in range(3)]


@pytest.mark.parametrize("tables", [1, 2, 3, 8, 1024])
def test_any_key_of_a_table_is_found_again_and_round_ones_stay_apart(tables):
    starts = [0, 2**63 - 3, *(2**bit for bit in range(40, 63)), *range(2**53, 2**63, 2**58)]
    table_keys = np.unique(np.add.outer(starts, [0, 1, 2]))
    keys = MixKeys(tables)
    places = sorted({0, tables // 2, tables - 1})
    mixed = np.array([keys.of_table(place, table_keys) for place in places])
    assert mixed.min() >= 0 and len(np.unique(mixed)) == mixed.size
    for place, own in zip(places, mixed, strict=True):
        keys.of_table(place, np.array([2**63 - 1 if place else 0]))  # which changes the guesses
        ((found, indexes, guesses),) = keys.split(own)
        others, rows = keys.in_other_laps(guesses)
        candidates, rows = np.r_[guesses, others], np.r_[indexes, rows]
        is_live = np.isin(candidates, table_keys)
        assert found == place and candidates.min() >= 0
        assert sorted(rows[is_live]) == list(range(len(own)))
        assert (candidates[is_live] == table_keys[rows[is_live]]).all()


def test_weights_correct_for_priorities_and_leave_the_mixture_alone(filled):
    tables = [filled("p", [0, 1], [1, 3]), filled("a", range(7)), filled("heap", range(5))]
    tables.append(filled("queue", range(30)))
    info, data = mix(dict.fromkeys(tables, 1)).sample(40)
    assert info.table_size.tolist() == [2] * 10 + [7] * 10 + [5] * 10 + list(range(30, 20, -1))
    expected = [*np.where(data[:10], 2 / 3, 2), *[1] * 30]
    np.testing.assert_allclose(info.importance_weights(1, normalize=False), expected, rtol=1e-6)


def test_a_bad_update_changes_no_table(filled):
    a, p = filled("a", [0], 1.0), filled("p", [1], 1.0)
    mixed = mix({a: 1, p: 1})
    keys = mixed.sample(2).info.key
    for error, bad in [
        (ValueError, (keys, [5, -1])),
        (ValueError, (keys, [5, np.nan])),
        (ValueError, (keys, [5])),
        (ValueError, (keys, np.ma.array([5, 5], mask=[0, 1]))),
        (TypeError, (keys.astype("int32"), [5, 5])),
        (ValueError, ([keys[0], 0], [5, 5])),
    ]:
        with pytest.raises(error):
            mixed.update_priorities(*bad)
    assert priorities_of(a) == priorities_of(p) == [1]
    assert mixed.update_priorities(keys.astype("uint64"), [-1, 5]) == 2
    assert mixed.update_priorities([], []) == 0
    with pytest.raises(TypeError, match="64 bits"):
        mixed.source(keys.astype("int32"))
    with pytest.raises(ValueError, match="7 is not a key of this mix"):
        mixed.source([keys[0], 7])


@pytest.mark.parametrize(
    ("shares", "error", "message"),
    [
        (["a", "b"], TypeError, "a dict from each table"),
        ({}, ValueError, "from 1 to 1,024 tables"),
        ({TABLES[0]: 1}, TypeError, "names or the handles"),
        ({"a": "1"}, TypeError, "the share of 'a'"),
        ({"a": np.inf}, ValueError, "the share of 'a'"),
        ({"a": 1, "b": -1}, ValueError, "at least 0"),
        ({"a": 0}, ValueError, "above 0"),
        ({"a": 1, "floats": 1}, SignatureError, "'a' and 'floats' do not mix.*int64.*float32"),
        ({"moves": 1, "varying": 1}, SignatureError, "field 'action' is .* and absent"),
        ({"objects": 1, "unsigned": 1}, SignatureError, "only one has a signature"),
    ],
)
def test_what_cannot_be_mixed_is_refused(server, shares, error, message):
    with pytest.raises(error, match=message):
        mix(shares)


def test_an_inferred_signature_is_compared_once_it_is_known(filled):
    same, other = filled("infer"), filled("infer2")
    good, bad = (mix({table: 1, filled("a", [1]): 1}) for table in (same, other))
    with pytest.raises(DeadlineExceededError, match="table 'infer'"):
        good.sample(2, timeout=0)
    same.insert(5), other.insert(5.0)
    assert good.sample(2).data.tolist() == [5, 1]
    with pytest.raises(SignatureError, match="do not mix"):
        bad.sample(2)
    assert other.info.num_sampled == 0


def test_every_kind_of_leaf_and_item_mixes(filled):
    def batch_of(kind, write):
        tables = [filled(kind), filled(kind + "2")]
        write(tables[0], [1]), write(tables[1], [2, 3])
        return mix(dict.fromkeys(tables, 1)).sample(2).data

    def as_episode(handle, steps):
        with handle.stream() as stream:
            stream.extend(steps)

    data = batch_of("varying", lambda table, run: table.insert({"tokens": run, "text": str(run)}))
    assert data["tokens"].padded()[0].tolist() == [[1, 0], [2, 3]]
    assert data["text"].tolist() == ["[1]", "[2, 3]"]
    assert batch_of("unsigned", lambda table, run: table.insert(run)) == [[1], [2, 3]]
    steps, mask = batch_of("padded", as_episode)
    assert steps.tolist() == [[1, 0, 0], [2, 3, 0]] and (mask == (steps > 0)).all()
    assert [episode.tolist() for episode in batch_of("episodes", as_episode)] == [[1], [2, 3]]


def test_plain_recordings_mix_with_transitions_and_fill_out(filled):
    moves, recorded = filled("moves"), filled("recorded")
    recorded.insert(dict.fromkeys(recorded.signature, 9))
    with moves.stream() as stream:
        stream.start(1)
        stream.step(2, 3.0, 4, False, False)
    mixed = mix({recorded: 1, moves: 1})
    expected = {"observation": 1, "action": 2, "reward": 3, "next_observation": 4}
    expected = {name: [9, value] for name, value in expected.items()}
    out = {name: np.zeros(4, spec.dtype)[::2] for name, spec in recorded.signature.items()}
    for data in (mixed.sample(2).data, mixed.sample(2, out=out).data, out):
        found = {name: leaf.tolist() for name, leaf in data.items()}
        assert found == expected | {"bootstrap_discount": [9, 0.5]}
    with pytest.raises(SignatureError, match="in out"):
        mixed.sample(4, out=out)
    assert moves.info.num_sampled == 2


def test_rows_drawn_before_a_timeout_come_with_later_batches_of_any_size(filled):
    queue, late = filled("queue", range(100)), filled("queue2")  # full, so a writer may be waiting
    mixed = mix({queue: 1, late: 1})
    with pytest.raises(DeadlineExceededError, match=r"0\.01 s .* 'queue2': 4 more items needed"):
        mixed.sample(8, timeout=0.01)
    assert queue.info.num_sampled == 4
    late.extend(range(10, 20))
    assert pickle.loads(pickle.dumps(mixed)).sample(2).data.tolist() == [4, 10]
    assert mixed.sample(2, out=np.zeros(2, "int64")).data.tolist() == [0, 11]
    assert next(mixed.batches(8)).data.tolist() == [1, 2, 3, 5, 12, 13, 14, 15]


def test_rows_that_were_drawn_are_kept_when_another_reader_is_first(filled):
    # Each share of the queue is there until the other has been drawn.
    a, queue, again = filled("a", [0]), filled("queue"), filled("queue", [1, 2, 3])
    mixed, out = mix({a: 1, "b": 0, queue: 2, again: 2}), np.full(5, -1)
    with pytest.raises(DeadlineExceededError):
        mixed.sample(5, out=out, timeout=0)
    assert (a.info.num_sampled, queue.info.num_sampled) == (1, 2) and (out == -1).all()
    queue.insert(4)
    info, data = mixed.sample(5)
    assert (data.tolist(), mixed.source(info.key).tolist()) == ([0, 1, 2, 3, 4], [0, 2, 2, 3, 3])


def test_retrying_does_not_skip_a_table_whose_share_is_under_a_row(filled):
    mixed = mix({filled("a", [1]): 3, filled("queue"): 1}, seed=0)
    with pytest.raises(DeadlineExceededError):
        for _ in range(100):
            mixed.sample(1, timeout=0)
    for _ in range(30):
        with pytest.raises(DeadlineExceededError):
            mixed.sample(1, timeout=0)


def test_one_writer_of_two_short_queues_never_waits_for_the_mix_for_good(filled):
    first, second = filled("short"), filled("short2")

    def write():
        second.extend(range(10, 15))
        first.extend(range(5))

    with ThreadPoolExecutor() as pool:
        pool.submit(write)
        batch = mix({first: 1, second: 1}).sample(10, timeout=20)
    assert batch.data.tolist() == [*range(5), *range(10, 15)]


def test_a_ratio_limiter_paces_only_its_own_rows(filled):
    ratio = filled("ratio")
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: (ratio.extend(np.ones(21, int)), ratio.finish()))
        batches = list(mix({filled("a", [0]): 1, ratio: 1}).batches(20, drop_last=True, timeout=20))
    assert [batch.data.tolist() for batch in batches] == [[0] * 10 + [1] * 10] * 2


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_end_with_the_rest_of_the_first_table_to_be_drained(filled, prefetch, drop_last):
    plenty, few = filled("queue", range(50)), filled("queue2", [-1, -2, -3])
    few.finish()
    mixed = mix({plenty: 2, few: 1})
    found = [b.data.tolist() for b in mixed.batches(6, prefetch=prefetch, drop_last=drop_last)]
    assert found == [[0, 1, 2, 3, -1, -2], [4, 5, -3]][: 2 - drop_last]
    sampled = plenty.info.num_sampled
    with pytest.raises(TableFinishedError, match="'queue2' is finished"):
        mixed.sample(30)
    assert plenty.info.num_sampled == sampled


def test_a_wait_ends_when_another_table_is_drained_or_the_mix_is_closed(filled):
    empty, other = filled("queue"), filled("queue2")
    mixed = mix({empty: 1, other: 1})
    batches = mixed.batches(2)
    with ThreadPoolExecutor() as pool:

        def ended_by(action, call):
            waiting = pool.submit(call)
            wait_until(empty._attached().core.waiters)
            action()
            return waiting.exception(20)

        assert isinstance(ended_by(other.finish, lambda: mixed.sample(2)), TableFinishedError)
        other.reset()
        assert isinstance(ended_by(batches.close, batches.__next__), StopIteration)
        batches = mixed.batches(2)
        assert "mix is closed" in str(ended_by(mixed.close, lambda: mixed.sample(2)))
    empty.insert(1), other.insert(2)
    assert next(batches).data.tolist() == [1, 2]


def test_a_stopped_server_is_an_error(filled):
    with Server([make_table("brief")]) as brief:
        brief.attach("brief").insert(1)
        mixed = mix({filled("a", [1]): 1, "brief": 1})
    with pytest.raises(ServerStoppedError):
        mixed.sample(2)


def test_a_forked_child_gets_none_of_the_rows_held_and_threads_share_the_rest(filled):
    queue, late = filled("queue", range(100)), filled("queue2")
    mixed = mix({queue: 1, late: 1})
    with pytest.raises(DeadlineExceededError):
        mixed.sample(2, timeout=0)
    late.extend(range(100, 200))
    late.finish()
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(mixed.sample(2).data.tolist()))
    child.start()
    child.join()
    found = results.get()
    assert found == [1, 100]

    def drain():
        found.extend([number for batch in mixed.batches(4) for number in batch.data.tolist()])

    threads = [threading.Thread(target=drain) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(found) == list(range(200))


@pytest.mark.parametrize("has_timed_out", [False, True])
def test_after_ctrl_c_a_mix_goes_on_and_loses_at_most_the_batch_in_hand(filled, has_timed_out):
    with ThreadPoolExecutor(1) as other_thread:
        for interrupt in each_place():
            first, second = filled("queue", range(-90, 10)), filled("queue2")
            batches = mix({first: 1, second: 1}).batches(4, timeout=0)
            if has_timed_out:
                with pytest.raises(DeadlineExceededError):
                    next(batches)
            second.extend(range(10, 16))
            first.finish(), second.finish()
            found = []
            interrupt(lambda: found.append(next(batches)))  # noqa: B023
            found += other_thread.submit(list, batches).result(20)
            rows = np.array([batch.data for batch in found])
            assert (rows[:, :2] < 10).all() and (rows[:, 2:] >= 10).all()
            assert len(np.unique(rows)) == rows.size >= 8
    assert audit(first) == audit(second) == []
