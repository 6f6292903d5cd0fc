"""Tables and the handle: values, keys, priorities, counters, seeds, pickling and inference."""

import copy
import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from core_support import blocked, in_fork, in_thread
from local_tables import LocalTables
from support import NUMBER, make_table, usage

from shmreplay import (
    DeadlineExceededError,
    SampleInfo,
    ServerStoppedError,
    SignatureError,
    Spec,
    Table,
    selectors,
)
from shmreplay.rate_limiters import MinSize, Queue, SampleToInsertRatio


class Step(NamedTuple):
    action: object
    extras: object


DTYPES = ["bool", "int8", "uint8", "int16", "uint32", "int64", "uint64"]
DTYPES += ["float16", "float32", "float64", "complex64", "complex128"]
NEST = {"grid": Spec((2, 3), "float32"), "step": Step(NUMBER, ()), "list": [NUMBER, {}]}
PAIR = {"x": Spec((2,), "float32"), "n": NUMBER}
TABLES = [
    make_table("plain"),
    make_table("two", max_size=2, sampler=selectors.Prioritized(1)),
    make_table("heap", sampler=selectors.MinHeap()),
    make_table("max heap", sampler=selectors.MaxHeap()),
    make_table("nest", NEST),
    make_table("dtypes", {dtype: Spec((16,), dtype) for dtype in DTYPES}),
    make_table("scalars", {dtype: Spec((), dtype) for dtype in DTYPES}),
    make_table("ring", Spec((100,), "int64"), 1_000, sampler=selectors.Prioritized(1)),
    *(make_table(f"infer {number}", "infer") for number in range(4)),
]


def contents(table):
    return table.get(table.keys()).data


def test_every_dtype_comes_back_with_the_same_bits(empty):
    table, rng = empty("dtypes"), np.random.default_rng(0)
    item = {name: np.frombuffer(rng.bytes(256), name)[:16] for name in DTYPES}
    item["bool"] = item["uint8"] > 127
    table.insert(item)
    for data in (table.sample(1).data, table.borrow(1)[0].data, contents(table)):
        assert {name: (leaf.dtype, leaf.tobytes()) for name, leaf in data.items()} == {
            name: (leaf.dtype, leaf.tobytes()) for name, leaf in item.items()
        }


def test_python_numbers_at_the_edge_of_their_dtype_are_kept_exactly(empty):
    table = empty("scalars")
    item = dict.fromkeys(DTYPES, 1) | {"int8": -128, "uint8": 255, "int16": 7.0}
    item |= {"int64": 2**53 + 1, "uint64": 2**64 - 1, "float16": 65504, "float32": -math.inf}
    table.insert(item)
    table.extend({name: [value] for name, value in item.items()})
    assert {name: leaf.tolist() for name, leaf in contents(table).items()} == {
        name: [value] * 2 for name, value in item.items()
    }


GRID = np.arange(6).reshape(2, 3) / 10


@pytest.mark.parametrize(
    "grid",
    [
        GRID,
        GRID.tolist(),
        np.asfortranarray(GRID, "float32"),
        GRID[::-1].astype("float32")[::-1],
        np.repeat(GRID, 2, axis=1).astype("float32")[:, ::2],
        GRID.astype(">f4"),
    ],
    ids=["float64", "list", "transposed", "reversed", "strided", "big-endian"],
)
def test_a_nest_comes_back_with_its_structure_whatever_form_its_values_had(empty, grid):
    table = empty("nest")
    table.insert({"list": [np.int8(2), {}], "step": Step(1, ()), "grid": grid})
    data = table.sample(2).data
    assert (data["grid"] == GRID.astype("float32")).all()
    assert data["grid"].shape == (2, 2, 3)
    assert data["grid"].flags.c_contiguous
    assert data["step"]._fields == Step._fields
    np.testing.assert_equal((*data["step"], data["list"]), ([1, 1], (), [[2, 2], {}]))
    assert isinstance(data["list"], list)


def test_an_item_is_copied_on_its_way_in_and_out(empty):
    table, item = empty("ring"), np.ones(100, "int64")
    table.insert(item)
    item[:] = 2
    table.sample(1).data[:] = 3
    assert (contents(table) == 1).all()


def test_sample_info_has_reverbs_fields_and_types(empty):
    table = empty("plain")
    key = table.insert(7, 2.5)
    info = table.sample(2).info
    assert type(key) is int
    assert [field.dtype for field in info] == ["int64", "float64", "int64", "float64", "int32"]
    np.testing.assert_equal(info, SampleInfo([key] * 2, [1, 1], [1, 1], [2.5, 2.5], [1, 2]))


def test_calls_on_nothing_do_nothing(empty):
    table = empty("nest")
    keys = table.extend({"grid": [], "step": Step([], ()), "list": [[], {}]})
    assert (keys.dtype, keys.shape) == ("int64", (0,))
    assert table.delete([]) == table.update_priorities([], []) == len(table) == 0
    assert table.get([]).data["grid"].shape == (0, 2, 3)


def test_get_keeps_the_order_asked_for_without_dead_keys_and_counts_nothing(empty):
    table = empty("two")
    a, b, c = table.extend([0, 1, 2])
    before = table.info
    found = table.get([c, a, b, c])
    assert (found.data.tolist(), found.info.key.tolist()) == ([2, 1, 2], [c, b, c])
    assert table.info == before
    assert table.get(np.array([b], "uint64")).info.times_sampled == 0


def test_a_late_priority_does_not_reach_the_slots_next_item(empty):
    table = empty("two")
    a = table.insert(0)
    for number in range(1, 600):
        table.insert(number, 2.0)
        if number >= 2:
            assert table.update_priorities([a], [9.0]) == table.delete([a]) == 0
    assert table.get(table.keys()).info.priority.tolist() == [2, 2]


def test_the_default_priority_is_the_highest_now_in_the_table_or_one(empty):
    table = empty("heap")

    def default():
        keys = table.extend([0, 0])
        priorities = set(table.get(keys).info.priority)
        table.delete(keys)
        return priorities

    assert default() == {1}
    keys = table.extend([0, 0, 0], [-3, 0, -1])
    assert default() == {1}
    table.update_priorities(keys, [0.25, 0.5, 8])
    assert default() == {8}
    table.delete(keys[2])
    assert default() == {0.5}
    table.update_priorities(keys[1], 0.125)
    assert default() == {0.25}


def test_the_last_of_duplicate_keys_wins_in_keys_of_any_shape(empty):
    table = empty("two")
    keys = table.extend([0, 1])
    table.update_priorities(np.tile(keys, (300, 1)), np.arange(600, 0, -1).reshape(300, 2))
    assert table.get(keys).info.priority.tolist() == [2, 1]
    assert set(table.sample(100).info.probability) == {2 / 3, 1 / 3}


@pytest.mark.parametrize("name", ["heap", "max heap"])
def test_an_update_sends_an_item_behind_its_equals_in_a_heap(empty, name):
    table = empty(name)
    table.extend([0, 1, 2], 5.0)
    drawn = []
    for _ in range(4):
        info, data = table.sample(1)
        table.update_priorities(info.key, info.priority)
        drawn += data.tolist()
    assert drawn == [0, 1, 2, 0]


def test_importance_weights_follow_the_formula():
    info = SampleInfo(None, np.array([0.5, 0.125, 1e-300]), np.array([2, 2, 2]), None, None)
    first_two = SampleInfo(None, info.probability[:2], 2, None, None)
    assert first_two.importance_weights(0.5, normalize=False).tolist() == [1, 2]
    assert first_two.importance_weights(0.5).tolist() == [0.5, 1]
    assert first_two.importance_weights(0).dtype == "float32"
    assert info.importance_weights(2).tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="beta"):
        info.importance_weights(math.nan)


def test_100_laps_of_the_ring_take_no_more_rows_than_the_first(empty):
    table, items = empty("ring"), np.zeros((100, 100), "int64")
    table.extend(np.zeros((2_000, 100), "int64"))
    rows = set()
    for _ in range(1_000):
        table.extend(items)
        rows |= {sample.data.ctypes.data for sample in table.borrow(8)}
    assert (max(rows) - min(rows)) / usage(table)["row_bytes"] < 1_300
    assert usage(table)["rows_in_use"] == 1_000


@pytest.mark.parametrize(
    "sampler", [selectors.Uniform(), selectors.Prioritized(1), selectors.WithoutReplacement()]
)
def test_the_same_calls_with_the_same_seed_draw_the_same_items(sampler):
    table = make_table(sampler=sampler, remover=selectors.Uniform())
    server = LocalTables(*(table.replace(name) for name in "abcde"))

    def run(name, seed):
        handle, drawn = server.attach(name, seed=seed), []
        for _ in range(20):
            handle.extend(np.arange(30), np.arange(30) + 1)
            drawn += [*handle.sample(5).data, int(handle.borrow(1)[0].data)]
            drawn += [*next(handle.batches(5)).data]
        return drawn

    runs = [run(name, seed) for name, seed in zip("abcde", (1, 1, 2, None, None), strict=True)]
    assert runs[0] == runs[1]
    assert len(set(map(tuple, runs))) == 4


def test_forked_and_unpickled_copies_draw_sequences_of_their_own(empty):
    table = empty("plain")
    table.extend(np.arange(100))

    def draw(handle):
        return tuple(handle.sample(20).data)

    pickled = pickle.dumps(table)
    draws = [in_fork(draw, table), in_fork(draw, table), draw(copy.deepcopy(table))]
    draws += [draw(pickle.loads(pickled)), draw(pickle.loads(pickled)), draw(table)]
    assert len(set(draws)) == 6


def test_a_pickle_names_its_own_server(serve, monkeypatch):
    own, other = serve(make_table()), serve(make_table())
    pickled = pickle.dumps(own.attach("replay"))
    monkeypatch.setenv("SHMREPLAY_SERVER", other.name)
    pickle.loads(pickled).insert(1)
    assert (len(own.attach("replay")), len(other.attach("replay"))) == (1, 0)
    own.stop()
    with pytest.raises(ServerStoppedError, match=own.name):
        pickle.loads(pickled).insert(1)
    with pytest.raises(TypeError, match=r"pass server\.attach"):
        pickle.dumps(other)


def test_a_fork_beside_a_waiting_thread_gives_a_handle_that_works(empty):
    table = empty("plain")
    reading = blocked(table, table.sample, 1)
    assert in_fork(table.insert, 7) == reading.result(30).info.key


def test_a_closed_handle_raises_and_leaves_the_others_open(empty):
    other = empty("plain")
    with empty("plain") as table:
        table.insert(1)
    table.close()
    for call in (lambda: table.insert(1), lambda: table.sample(1), table.keys, table.__len__):
        with pytest.raises(ValueError, match="is closed; attach again"):
            call()
    assert other.sample(1).data == 1


def test_the_first_insert_of_any_process_fixes_an_inferred_signature(empty):
    table = empty("infer 0")
    assert table.signature is None
    reading = blocked(table, table.sample, 1)
    in_fork(table.insert, {"x": np.ones(2, "float32"), "n": 7})
    np.testing.assert_equal(reading.result(30).data, {"x": [[1, 1]], "n": [7]})
    assert table.signature == table.info.signature == PAIR
    with pytest.raises(SignatureError, match="x"):
        table.insert({"x": np.ones(3, "float32"), "n": 7})
    table.reset()
    assert table.signature == PAIR


def test_a_first_insert_that_is_refused_fixes_no_signature(empty):
    table = empty("infer 1")
    with pytest.raises(ValueError, match="finite"):
        table.insert(np.ones(5), math.nan)
    with pytest.raises(SignatureError):
        table.extend({"x": np.ones((2, 5)), "n": np.ones(3)})
    with pytest.raises(SignatureError, match="no leaves"):
        table.insert({})
    table.extend({"x": np.ones((3, 2), "float32"), "n": np.arange(3)})
    assert table.signature == PAIR


def test_out_waits_for_a_signature_to_be_inferred(empty):
    table, out = empty("infer 2"), np.zeros(2, "int64")
    with pytest.raises(DeadlineExceededError, match="1 more item needed"):
        table.sample(2, out=out, timeout=0)
    reading = in_thread(table.sample, 2, out=out)
    table.insert(7)
    assert reading.result(30).data.tolist() == out.tolist() == [7, 7]


def test_of_racing_first_inserts_one_fixes_the_signature(empty):
    table = empty("infer 3")
    racers = [in_thread(table.insert, np.ones(length)) for length in range(1, 7)]
    errors = [racer.exception(30) for racer in racers]
    assert sum(isinstance(error, SignatureError) for error in errors) == 5
    assert table.signature == Spec((errors.index(None) + 1,), "float64")


def test_a_table_answers_before_during_and_after_its_server(serve):
    table = make_table(signature=PAIR, rate_limiter=SampleToInsertRatio(2, 3, 4))
    before = table.info
    assert (before.name, before.current_size, before.signature) == ("replay", 0, PAIR)

    def answers():
        return table.can_insert(5), table.can_insert(6), table.can_sample(4), table.can_sample(5)

    assert answers() == (True, False, False, False)
    server = serve(table)
    assert (table.info, answers()) == (before, (True, False, False, False))
    assert table.info.signature is server.attach("replay").signature is PAIR
    server.attach("replay").extend({"x": np.ones((3, 2)), "n": [1, 2, 3]})
    assert answers() == (False, False, True, False)
    last = table.info
    assert last.current_size == last.rate_limiter_info.insert_stats.completed == 3
    assert pickle.loads(pickle.dumps(table)).info == table.replace().info == before
    server.stop()
    assert table.info == last
    with pytest.raises(ServerStoppedError):
        table.can_sample(1)
    assert len(serve(table).attach("replay")) == table.info.current_size == 0


def test_replace_inherits_all_that_it_is_not_given():
    table = make_table(sampler=selectors.Prioritized(0.5), max_times_sampled=3)
    changed = table.replace(name="other", max_times_sampled=0, rate_limiter=MinSize(7)).info
    assert (changed.name, changed.max_times_sampled, changed.max_size) == ("other", 0, 100)
    assert changed.rate_limiter_info.min_size_to_sample == 7
    assert changed.sampler_options.prioritized.priority_exponent == 0.5
    assert changed.signature is NUMBER
    assert table.info.max_times_sampled == 3


@pytest.mark.parametrize(("make", "order"), [(Table.queue, "fifo"), (Table.stack, "lifo")])
def test_queues_and_stacks_are_made_of_reverbs_parts(make, order):
    info = make("name", 5).info
    for options in (info.sampler_options, info.remover_options):
        assert (options.WhichOneof("distribution"), options.is_deterministic) == (order, True)
    limiter = info.rate_limiter_info
    assert (info.max_times_sampled, limiter.min_diff, limiter.max_diff) == (1, 0, 5)


def test_tables_can_share_one_selector_and_one_limiter():
    fifo, limiter = selectors.Fifo(), Queue(2)
    server = LocalTables(
        *(Table(name, fifo, fifo, 2, limiter, 1, signature=NUMBER) for name in "ab")
    )
    for name, items in [("a", [1, 2]), ("b", [3, 4])]:
        server.attach(name).extend(items, timeout=0)
    assert [server.attach(name).sample(2).data.tolist() for name in "ab"] == [[1, 2], [3, 4]]
