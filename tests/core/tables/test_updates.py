"""`mutable=` and `update`."""

import collections
import dataclasses

import numpy as np
import pytest
from core_support import forked, stop_while_it_holds_the_lock
from support import NUMBER, audit, make_table

from shmreplay import Episodes, Server, SignatureError, Spec, Table, Transitions, Windows

VALUE = Spec((), "float32")
STEP = {"number": NUMBER, "state": {"value": VALUE, "logits": Spec((3,), "float32")}}
WIDE = {"first": Spec((20_000,), "int64"), "second": Spec((20_000,), "int64"), "number": NUMBER}
Pair = collections.namedtuple("Pair", ["fixed", "changing"])


@dataclasses.dataclass
class State:
    value: object
    logits: object


@pytest.fixture(scope="module")
def shared_server():
    moves = {"observation": NUMBER, "action": NUMBER, "extras": {"value": VALUE, "age": NUMBER}}
    mixed = {"pixels": Spec((2000,), "uint8"), "latent": Spec((500,), "float32")}
    tables = [
        make_table("plain", STEP, mutable=["state"]),
        make_table("frozen", STEP),
        make_table("inferred", "infer", mutable="state.value"),
        make_table("pairs", [NUMBER, Pair(NUMBER, VALUE)], mutable=["1.changing"]),
        make_table("mixed", mixed | {"note": Spec((), str)}, mutable=["latent"], compress=True),
        make_table("windows", STEP, mutable=["state"], items=Windows(4, 2, pad=True)),
        make_table("episodes", STEP, mutable=["state"], items=Episodes()),
        make_table("moves", moves, mutable=["extras.value"], items=Transitions(2, frame_stack=2)),
        make_table("wide", WIDE, mutable=["first", "second"]),
        Table.queue("queue", 4, signature=STEP, mutable=["state"]),
    ]
    with Server(tables) as running:
        yield running


def steps(count):
    state = {"value": np.zeros(count), "logits": np.ones((count, 3))}
    return {"number": np.arange(count), "state": state}


def values(handle):
    return handle.get(handle.keys()).data["state"]["value"]


def test_only_the_given_leaves_of_the_given_items_change(empty):
    table = empty("plain")
    keys = table.extend(steps(5), priorities=[1, 2, 3, 4, 5])
    table.delete(keys[4:])
    before = table.info
    assert table.update(keys[[3, 1, 4, 3]], {"state": {"value": [7, 8, 9, 10]}}) == 3
    info, data = table.get(keys)
    assert data["state"]["value"].tolist() == [0, 8, 0, 10]
    assert (data["state"]["logits"] == 1).all()
    assert data["number"].tolist() == [0, 1, 2, 3]
    assert info.priority.tolist() == [1, 2, 3, 4]
    assert table.keys().tolist() == keys[:4].tolist()
    assert table.info == before
    assert table.update([], {"state": {"value": []}}) == 0


def test_a_leaf_between_two_that_are_given_stays_as_it_is(local_table):
    table = local_table(signature=dict.fromkeys("abc", NUMBER), mutable=list("abc"))
    keys = table.extend({"a": [1, 2], "b": [3, 4], "c": [5, 6]})
    table.update(keys, {"a": [7, 8], "c": [9, 0]})
    np.testing.assert_equal(table.get(keys).data, {"a": [7, 8], "b": [3, 4], "c": [9, 0]})


def test_a_full_queue_takes_updates_and_stays_full(empty):
    queue = empty("queue")
    keys = queue.extend(steps(4))
    queue.update(keys, {"state": State(np.arange(4), None)}, timeout=0)
    assert not queue._attached().core.can_insert(1)
    assert queue.sample(4).data["state"]["value"].tolist() == [0, 1, 2, 3]


def test_what_was_borrowed_or_reserved_does_not_change(empty):
    table = empty("plain")
    with table.reserve() as item:
        item["state"]["value"][...] = 2
    (borrowed,) = table.borrow(1)
    table.update(table.keys(), {"state": {"value": [3]}})
    assert borrowed.data["state"]["value"] == item["state"]["value"] == 2
    assert not borrowed.data["state"]["value"].flags.writeable
    assert values(table).tolist() == [3]


def test_an_inferred_signature(empty):
    table = empty("inferred")
    assert table.update([1], {"state": {"value": [1.0]}}) == 0
    with pytest.raises(ValueError, match=r"mutable names 'state\.value'"):
        table.insert({"number": 1})
    table.update(table.extend(steps(2)), {"state": {"value": [4, 5]}})
    assert values(table).tolist() == [4, 5]


@pytest.mark.parametrize(
    "nest",
    [
        lambda value: [None, Pair(None, value)],
        lambda value: (None, (None, value)),
        lambda value: {1: {"changing": value}},
    ],
)
def test_parts_of_tuples(empty, nest):
    table = empty("pairs")
    key = table.insert([1, Pair(2, 3.0)])
    table.update([key], nest([4.0]))
    assert [leaf.tolist() for leaf in table.sample(1).data[1]] == [[2], [4]]


def test_beside_compressed_and_varying_leaves(empty):
    table = empty("mixed")
    key = table.insert({"pixels": np.full(2000, 7), "latent": np.zeros(500), "note": "a"})
    table.update([key], {"latent": np.ones((1, 500))})
    for data in (table.sample(1).data, table.borrow(1)[0].data):
        assert (data["latent"] == 1).all()
        assert (data["pixels"] == 7).all()
    assert table.info.compression_ratio > 10


def test_windows_share_their_steps_and_padding_is_skipped(empty):
    table = empty("windows")
    with table.stream() as stream:
        stream.extend(steps(7))
    keys = table.keys()  # of steps 0 to 3, 2 to 5, and 4 to 6
    new = [[1, 2], [3, 4], [5, 6]]
    assert table.update(keys, {"state": {"value": new}}, start=[1, 0, 2]) == 3
    found = table.get(keys).data.steps["state"]["value"]
    assert found.tolist() == [[0, 1, 3, 4], [3, 4, 0, 0], [0, 0, 5, 0]]
    table.update(keys[2:], {"state": {"value": [[9]]}}, start=3)
    with pytest.raises(ValueError, match="a window has only 4 steps"):
        table.update(keys, {"state": {"value": new}}, start=[0, 0, 3])
    np.testing.assert_array_equal(table.get(keys).data.steps["state"]["value"], found)


def test_episodes_take_lists_and_long_ones_go_in_pieces(empty):
    table = empty("episodes")
    with table.stream() as stream:
        for length in (3, 5000):
            stream.extend(steps(length))
            stream.end_episode()
    keys = table.keys()
    table.update(keys, {"state": {"value": [[7], np.arange(4998)]}}, start=[2, 1])
    short, long = values(table)
    assert short.tolist() == [0, 0, 7]
    assert long.tolist() == [0, *range(4998), 0]

    table.update(keys[::-1], {"state": table.get(keys[::-1]).data["state"]})
    with pytest.raises(ValueError, match="its episode has only 3 steps"):
        table.update(keys[::-1], {"state": {"value": [np.ones(5000), np.ones(4)]}})
    with pytest.raises(SignatureError, match="as many steps"):
        table.update(keys[:1], {"state": {"value": [[1]], "logits": [np.ones((2, 3))]}})
    np.testing.assert_array_equal(values(table)[1], long)


def test_a_transition_has_the_extras_of_its_first_step(empty):
    table = empty("moves")
    with table.stream() as stream:
        stream.start(0)
        for step in range(5):
            stream.step(step, 1.0, step + 1, False, False, extras={"value": 0, "age": step})
    keys = table.keys()
    table.update(keys[1::2], {"extras": {"value": [1, 3]}})
    extras = table.get(keys).data["extras"]
    assert extras["value"].tolist() == [0, 1, 0, 3, 0]
    assert extras["age"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"fields": {"number": [1, 2]}}, SignatureError, "number.* is not mutable"),
        ({"fields": {"value": [1, 2]}}, SignatureError, r"not in the signature.*state\.value"),
        ({"fields": {"state": [1, 2]}}, SignatureError, "not in the signature"),
        ({"fields": np.ones(2)}, SignatureError, "must be a nest"),
        ({"fields": {}}, SignatureError, "fields is empty"),
        ({"fields": {"state": {"value": [1]}}}, SignatureError, "shape"),
        ({"fields": {"state": State([1, 2], np.ones((2, 4)))}}, SignatureError, "logits"),
        ({"keys": np.array([1, 2], np.int32)}, TypeError, "64"),
        ({"keys": 5}, ValueError, "one axis"),
        ({"start": 1}, ValueError, "only 1 step"),
        ({"start": -1}, ValueError, "negative"),
        ({"start": 0.5}, TypeError, "whole number"),
        ({"start": [0, 0, 0]}, ValueError, "each of the 2 keys"),
    ],
)
def test_a_bad_update_changes_nothing(empty, change, error, message):
    table = empty("plain")
    good = {"keys": table.extend(steps(2)), "fields": {"state": {"value": [1, 2]}}}
    with pytest.raises(error, match=message):
        table.update(**(good | change))
    assert values(table).tolist() == [0, 0]


def test_what_cannot_be_mutable_is_refused(empty):
    with pytest.raises(ValueError, match="has no mutable fields"):
        empty("frozen").update([1], {"number": [1]})
    with pytest.raises(ValueError, match="numbers of fixed size"):
        make_table(signature={"text": Spec((), str)}, mutable=["text"])
    with pytest.raises(ValueError, match="cannot be mutable"):
        make_table(signature=STEP, mutable=["number"], version="number")
    with pytest.raises(ValueError, match="the limit is"):
        make_table(signature={"large": Spec((1 << 27,), "uint8")}, mutable=["large"])


def update_for_ever(table, keys):
    new = np.zeros((len(keys), 20_000), np.int64)
    while True:
        new += 1
        table.update(keys, {"first": new, "second": new})


def assert_whole(data):
    for first, second in zip(data["first"], data["second"], strict=True):
        assert (first == first[0]).all()
        assert (second == first[0]).all()


def test_a_reader_never_waits_for_a_stopped_updater_and_never_sees_half_a_step(empty):
    table = empty("wide")
    zeros = np.zeros((4, 20_000), np.int64)
    keys = table.extend({"first": zeros, "second": zeros, "number": np.arange(4)})
    attachment = table._attached()
    pinned = attachment.core.look_up(keys, None)
    seen = set()
    for _ in range(5):
        with forked(update_for_ever, table, np.tile(keys, 4)) as updater:
            wanted = len(seen) + 4
            while len(seen) < wanted:
                data = table.sample(4).data
                assert_whole(data)
                assert_whole(attachment.format.read(attachment.core, pinned))
                seen.add((updater.pid, int(data["first"][0, 0])))
            stop_while_it_holds_the_lock(table, updater)
            while_stopped = attachment.format.read(attachment.core, pinned)
            assert_whole(while_stopped)
        np.testing.assert_array_equal(table.get(keys).data["first"], while_stopped["first"])
        assert audit(table) == []


def test_nests_with_the_same_top_keys_are_each_read_for_themselves():
    number = Spec((), "int64")
    signature = {"a": {"x": number, "y": number, "fixed": number}, "b": number}
    with Server([make_table("t", signature, mutable=["a.x", "a.y", "b"])]) as server:
        table = server.attach("t")
        keys = [table.insert({"a": {"x": 0, "y": 0, "fixed": 0}, "b": 0})]
        table.update(keys, {"a": {"x": [1]}, "b": [2]})
        table.update(keys, {"a": {"x": [3]}, "b": [4]})
        table.update(keys, {"a": {"y": [5]}, "b": [6]})
        table.update(keys, {"a": {"y": [7]}, "b": None})
        with pytest.raises(SignatureError, match="not mutable"):
            table.update(keys, {"a": {"fixed": [8]}, "b": [9]})
        assert table.get(keys).data == {"a": {"x": [3], "y": [7], "fixed": [0]}, "b": [6]}
