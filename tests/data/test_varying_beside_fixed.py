"""The core takes apart and puts together a nest that has leaves of both kinds."""

import collections
import sys
import types

import numpy as np
import pytest
from support import make_table

from shmreplay import Ragged, SignatureError, Spec, Table, mix

Pair = collections.namedtuple("Pair", "text number")
TOKENS = Spec((None,), "int32")
# The two kinds take turns, and there are more leaves than the core keeps on its stack.
SIGNATURE = {
    "a": TOKENS,
    "b": Spec((2,), "int64"),
    "c": Pair(Spec((), str), Spec((), "float32")),
    "d": [TOKENS, Spec((), "int8")] * 3,
}


def item(n):
    return {"a": [n] * n, "b": [n, -n], "c": Pair("é" * n, n / 2), "d": [[n + 1], n] * 3}


def as_items(data):
    def row(n):
        a, b, c, d = data.values()
        pair = Pair(c.text[n], c.number[n])
        return {"a": a[n].tolist(), "b": b[n].tolist(), "c": pair, "d": [x[n].tolist() for x in d]}

    return [row(n) for n in range(len(data["b"]))]


@pytest.mark.parametrize("compress", [False, True])
def test_each_leaf_keeps_its_place_through_every_call(serve, compress):
    queue = serve(Table.queue("q", 20, signature=SIGNATURE, compress=compress)).attach("q")
    keys = [queue.insert(item(0)), queue.insert(item(1))]
    keys.append(queue.insert(types.MappingProxyType(item(2))))  # which only Python can take apart
    batch, items = queue.get(keys).data, [item(n) for n in range(3)]
    assert as_items(batch) == items
    queue.extend(batch)
    queue.extend(types.MappingProxyType(batch | {"a": tuple(batch["a"])}))
    queue.extend(batch | {"a": list(batch["a"])})
    assert as_items(queue.sample(3).data) == items
    with queue.claim(3) as claim:
        assert as_items(claim.data) == items
    assert as_items(next(queue.batches(6)).data) == items * 2


def test_a_view_may_repeat_and_reorder_them(serve):
    replay = serve(make_table("t", SIGNATURE)).attach("t")
    replay.insert(item(2))
    data = replay.view(["d.2", "b", "c.text", "a", "d.2"]).sample(1).data
    assert [np.asarray(leaf[0]).tolist() for leaf in data] == [[3], [2, -2], "éé", [2, 2], [3]]
    assert isinstance(data[0], Ragged)


def test_a_mix_joins_them_from_tables_whose_blobs_differ(serve):
    other = {"first": Spec((), bytes), "text": Spec((), str), "z": TOKENS, "b": SIGNATURE["b"]}
    server = serve(make_table("t", SIGNATURE), make_table("other", other, compress=True))
    server.attach("t").insert(item(2))
    server.attach("other").insert({"first": b"x", "text": "hi", "z": [9], "b": [7, 8]})
    views = {server.attach("t").view(["a", "b", "c.text"]): 1}
    views[server.attach("other").view(["z", "b", "text"])] = 2
    tokens, pairs, texts = mix(views).sample(3).data
    assert [each.tolist() for each in tokens] == [[2, 2], [9], [9]] and tokens.spec == TOKENS
    assert (pairs.tolist(), texts.tolist()) == ([[2, -2], [7, 8], [7, 8]], ["éé", "hi", "hi"])


def test_columns_of_other_lengths_are_refused_whole(serve):
    replay = serve(make_table("t", {"a": TOKENS, "b": TOKENS, "n": Spec((), "int8")})).attach("t")
    good = {"a": [[1], [2]], "b": [[3], []], "n": [5, 6]}
    for name, message in [("b", "must have 2 values, not 1"), ("n", r"shape \(2,\), not \(1,\)")]:
        with pytest.raises(SignatureError, match=message):
            replay.extend(good | {name: good[name][:1]})
    assert len(replay) == 0


def test_a_usual_write_runs_no_python_for_its_leaves(serve):
    replay = serve(make_table("t", SIGNATURE)).attach("t")
    one, calls = item(2), []
    two = {"a": [[1], [2, 3]], "b": np.ones((2, 2)), "c": Pair(["x", "y"], [1, 2])}
    two["d"] = [[[1], [2]], [3, 4]] * 3
    replay.insert(one)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        replay.insert(one), replay.extend(two)
    finally:
        sys.setprofile(None)
    assert set(calls) <= {"insert", "extend", "as_priorities"}
