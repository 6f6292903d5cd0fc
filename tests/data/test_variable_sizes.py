"""Leaves whose size varies: arrays, text, bytes, objects, and items with no signature."""

import pickle
import threading

import numpy as np
import pytest
from support import NUMBER, make_table, run_python, usage

from shmreplay import Episodes, Ragged, Server, SignatureError, Spec, Table

TOKENS = Spec((None,), "int32")
TEXTS = ["", "plain", "é 漢 🎲", "nul\0\0", "\ud800 lone", "\ufeff\r\n"]


@pytest.fixture(scope="module")
def server():
    tables = [
        make_table("tokens", TOKENS),
        make_table("mixed", {"id": NUMBER, "tokens": TOKENS, "image": Spec((None, 2, None), "f2")}),
        make_table("text", {"str": Spec((), str), "bytes": Spec((), bytes)}),
        make_table("words", Spec((None, 2), str)),
        make_table("objects", {"id": NUMBER, "thing": Spec((), object)}),
        make_table("described", None),
        make_table("dialogues", TOKENS, items=Episodes()),
        make_table("two", [Spec((None,), "uint8")] * 2),
        Table.queue("queue", 2, signature={"tokens": TOKENS, "text": Spec((), str)}),
        Table.queue("described queue", 2),
    ]
    with Server(tables) as running:
        yield running


@pytest.fixture
def attach(server):
    def empty(name):
        handle = server.attach(name, seed=0)
        handle.reset()
        return handle

    return empty


def contents(handle):
    return handle.get(handle.keys()).data


def lists(ragged):
    return [array.tolist() for array in ragged]


def test_nothing_is_padded_to_the_longest(attach):
    handle, items = attach("tokens"), [np.arange(length) for length in (0, 15, 300)]
    handle.extend(items)
    data = contents(handle)
    assert type(data) is Ragged and lists(data) == lists(items)
    assert all(array.dtype == np.int32 and array.flags.writeable for array in data)
    assert 4 * 315 <= usage(handle)["arena_live_bytes"] <= 4 * 315 + 3 * 80


def test_fixed_and_varying_leaves_stay_together(attach):
    handle = attach("mixed")
    images = [np.full((n, 2, 3 - n), n, np.float16) for n in range(4)]
    handle.extend({"id": range(4), "tokens": [[n] * n for n in range(4)], "image": images})
    handle.extend(handle.sample(5).data)
    assert len(handle.extend({"id": [], "tokens": [], "image": []})) == 0
    data = handle.sample(50).data
    for number, tokens, image in zip(data["id"], data["tokens"], data["image"], strict=True):
        assert tokens.tolist() == [number] * number
        np.testing.assert_array_equal(image, images[number], strict=True)
    assert len(handle.get([]).data["image"]) == 0
    for change, cause in [
        ({"id": [1, 2]}, "'id' must have shape"),
        ({"tokens": [[1], [2]]}, "'tokens' must have 1 values"),
        ({"tokens": 1}, "'tokens' must be a list"),
        ({"image": [np.zeros((1, 3, 1))]}, r"'image' must have shape \(None, 2, None\)"),
    ]:
        with pytest.raises(SignatureError, match=cause):
            handle.extend({"id": [1], "tokens": [[1]], "image": images[:1]} | change)
    assert len(handle) == 9


def test_padded_gives_one_array_and_a_mask():
    ragged = Ragged([np.array(row, np.int32) for row in ([1, 2], [], [3])], TOKENS)
    array, mask = ragged.padded()
    assert (array.dtype, array.tolist()) == (np.int32, [[1, 2], [0, 0], [3, 0]])
    assert (mask.dtype, mask.tolist()) == (bool, (array > 0).tolist())
    array, mask = ragged.padded(-1, length=3, side="left")
    assert array.tolist() == [[-1, 1, 2], [-1, -1, -1], [-1, -1, 3]]
    assert mask.tolist() == (array > 0).tolist()
    assert ragged[1:].padded()[0].tolist() == [[0], [3]]
    assert ragged[:0].padded(length=4.0)[0].shape == (0, 4)
    assert lists(pickle.loads(pickle.dumps(ragged))) == lists(ragged)
    for options, cause in [
        ({"length": 1}, "the longest has 2"),
        ({"side": "both"}, "side"),
        ({"fill": 0.5}, "fill holds 0.5"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ragged.padded(**options)
    with pytest.raises(ValueError, match="None"):
        Ragged([], Spec((3,), "int32"))


@pytest.mark.parametrize(
    ("shape", "sizes", "padded", "masked"),
    [
        ((None, 3), [(1, 3), (2, 3)], (2, 2, 3), (2, 2)),
        ((3, None), [(3, 1), (3, 2)], (2, 3, 2), (2, 3, 2)),
        ((None, None, 2), [(1, 4, 2), (3, 1, 2)], (2, 3, 4, 2), (2, 3, 4)),
    ],
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_mask_has_the_axes_up_to_the_last_that_varies(shape, sizes, padded, masked, side):
    arrays = [np.arange(1.0, np.prod(size) + 1).reshape(size) for size in sizes]
    array, mask = Ragged(arrays, Spec(shape, float)).padded(np.nan, side=side)
    assert (array.shape, mask.shape) == (padded, masked)
    assert array[mask].ravel().tolist() == [x for part in arrays for x in part.flat]
    assert np.isnan(array[~mask]).all()


def test_episodes_of_varying_steps_pad_on_both_axes(attach):
    handle = attach("dialogues")
    with handle.stream() as stream:
        stream.extend([[1], [2, 3]])
        stream.end_episode()
        stream.append([4, 5, 6])
    array, mask = contents(handle).padded(side="left")
    assert array.tolist() == [[[0, 0, 1], [0, 2, 3]], [[0, 0, 0], [4, 5, 6]]]
    assert (mask == (array > 0)).all()


def test_text_and_bytes_come_back_exactly(attach):
    handle, data = attach("text"), [b"", b"\0", b"a\0\0", b"\xff\xfe", bytearray(b"x"), b"y" * 999]
    handle.extend({"str": TEXTS, "bytes": data})
    handle.insert({"str": np.str_("numpy"), "bytes": np.array(b"0-d")})
    found = contents(handle)
    assert found["str"].dtype == found["bytes"].dtype == object
    assert found["str"].tolist() == [*TEXTS, "numpy"]
    assert found["bytes"].tolist() == [*data, b"0-d"]
    for item in ({"str": b"a", "bytes": b"a"}, {"str": "a", "bytes": "a"}, {"str": 1, "bytes": 1}):
        with pytest.raises(SignatureError, match=r"it holds a \w+, not (str|bytes)"):
            handle.insert(item)


def test_arrays_of_text_keep_their_shapes(attach):
    handle = attach("words")
    handle.extend([[["a", "bb"], ["", "c"]], np.array([["d", "e"]]), [], np.empty((0, 2), str)])
    data = contents(handle)
    assert [array.shape for array in data] == [(2, 2), (1, 2), (0, 2), (0, 2)]
    assert data.padded("")[0][:2].tolist() == [[["a", "bb"], ["", "c"]], [["d", "e"], ["", ""]]]
    for item in ("ab", ["ab"], [["a", "b"], ["c"]], [["a", "b", "c"]], np.empty((0, 3), str)):
        with pytest.raises(SignatureError):
            handle.insert(item)


def test_any_object_is_one_element_and_reaches_other_processes(attach, server):
    handle, things = attach("objects"), [None, [1, 2], (3, 4), {"a": {5}}, "text", b"", [[], []]]
    handle.extend({"id": range(len(things)), "thing": things})
    assert contents(handle)["thing"].tolist() == things
    key = handle.insert({"id": 0, "thing": np.eye(2)})
    assert handle.get([key]).data["thing"][0].tolist() == [[1, 0], [0, 1]]
    offset = 40
    key = handle.insert({"id": 0, "thing": lambda x: x + offset})
    code = """
        import sys, shmreplay
        print(shmreplay.attach(sys.argv[1]).get([int(sys.argv[2])]).data["thing"][0](2))
    """
    assert run_python(code, f"{server.name}/objects", key).stdout == "42\n"


def test_with_no_signature_every_item_is_its_own(attach):
    handle = attach("described")
    items = [
        np.arange(6, dtype=np.uint8).reshape(2, 3).T,
        np.float16(0.5),
        2**53 + 1,
        "text",
        b"\0",
        np.array([["a", "bc"]]),
        np.empty((0, 2), str),
    ]
    handle.extend([*items, {"a": [], "b": (None, {})}, None])
    *found, empty, none = contents(handle)
    assert (empty, none) == ({"a": [], "b": (None, {})}, None)
    for value, item in zip(found, items, strict=True):
        assert np.shape(value) == np.shape(item) and np.all(value == item)
    assert [value.dtype for value in found[:3]] == [np.uint8, np.float16, np.int64]
    for batch in ({"x": np.zeros(2)}, (np.zeros(2), np.zeros(2)), np.zeros(2)):
        with pytest.raises(TypeError, match="a list of items"):
            handle.extend(batch)
    assert type(handle.sample(3).data) is list


@pytest.mark.parametrize("table", ["queue", "described queue"])
def test_batches_join_pieces_of_varying_items(attach, table):
    handle = attach(table)
    batches = handle.batches(3, timeout=0)
    for number in range(3):
        with pytest.raises(TimeoutError):
            next(batches)
        handle.insert({"tokens": np.full(number, number), "text": str(number)})
    data = next(batches).data
    if table == "described queue":
        data = {name: [item[name] for item in data] for name in data[0]}
    assert (lists(data["tokens"]), list(data["text"])) == ([[], [1], [2, 2]], ["0", "1", "2"])


@pytest.mark.parametrize("table", ["tokens", "described"])
def test_borrowing_copies_nothing_and_the_view_never_changes(attach, table):
    handle, tokens = attach(table), np.arange(1000, dtype=np.int32)
    handle.insert(tokens)
    view, again = (sample.data for sample in handle.borrow(2))
    assert view.ctypes.data == again.ctypes.data and view.flags.aligned
    with pytest.raises(ValueError):
        view.flags.writeable = True
    part = view[500:]
    del view, again
    handle.reset()
    handle.extend([-tokens] * 300)
    assert np.array_equal(part, tokens[500:])
    handle.reset()
    assert usage(handle)["arena_live_bytes"] >= tokens.nbytes
    del part
    assert usage(handle)["arena_live_bytes"] == 0


def nested(depth):
    return 0 if depth == 0 else [nested(depth - 1)]


def test_what_is_past_a_limit_or_cannot_be_pickled_is_refused_and_changes_nothing(attach):
    huge = np.broadcast_to(np.uint8(0), (2**20, 2**20))  # a copy of it could not even be made
    half = np.zeros(2**31 + 1, np.uint8)  # never touched, so it takes no memory
    endless = {}
    endless["a"] = endless["b"] = endless
    doubling = []
    for _ in range(30):
        doubling = [doubling, doubling]
    deep = []
    for _ in range(100_000):
        deep = [deep]
    for table, item, cause in [
        ("tokens", np.broadcast_to(np.uint8(0), 2**40), "limit for an item"),
        ("described", huge, "limit for an item"),
        ("two", [half, half], "limit for an item"),
        ("described", [half, half], "limit for an item"),
        ("described", nested(33), "32 levels"),
        ("described", endless, "32 levels"),
        ("described", doubling, "65,536 parts"),
        ("described", list(range(70_000)), "store long lists as arrays"),
        ("tokens", doubling, "levels of lists"),
        ("tokens", deep, "levels of lists"),
        ("described", {"x": object()}, r"'x'.*Spec\(\(\), object\)"),
        ("objects", {"id": 0, "thing": threading.Lock()}, "'thing' cannot be pickled"),
        ("objects", {"id": 0, "thing": (x for x in ())}, "'thing' cannot be pickled"),
        ("objects", {"id": 0, "thing": deep}, "'thing' cannot be pickled"),
    ]:
        handle = attach(table)
        before = handle.info
        with pytest.raises(SignatureError, match=cause):
            handle.insert(item)
        assert handle.info == before
        assert usage(handle)["arena_live_bytes"] == usage(handle)["rows_in_use"] == 0
    handle = attach("described")
    assert handle.get([handle.insert(nested(32))]).data == [nested(32)]
    with pytest.raises(ValueError, match="limit for an item"):
        make_table(signature=Spec((2**16, 2**16, 2), "uint8"))
