"""What a signature may be, and how items come back."""

import collections
import copy
import enum
import pickle
import types

import numpy as np
import pytest
from support import NUMBER, make_table, run_python

from shmreplay import Server, SignatureError, Spec

Transition = collections.namedtuple("Transition", "observation reward extras")
NEST = {
    "step": Transition({"b": NUMBER, "a": [NUMBER, (NUMBER,)], 7: NUMBER}, NUMBER, ()),
    "empty": [{}, [], None],
}


def item_of(*numbers):
    observation = {"b": numbers[0], "a": [numbers[1], (numbers[2],)], 7: numbers[3]}
    return {"step": Transition(observation, numbers[4], ()), "empty": [{}, [], None]}


def outline(nest):
    """With the exact type of each container, and each array as its numbers."""
    if isinstance(nest, dict):
        return {key: outline(child) for key, child in nest.items()}
    if isinstance(nest, tuple | list):
        return type(nest), list(map(outline, nest))
    return np.ravel(nest).tolist()


@pytest.fixture(scope="module")
def server():
    tables = [
        make_table("declared", NEST),
        make_table("with text", NEST | {"text": Spec((), str)}),
        make_table("described", None),
        make_table("no bytes", {"nothing": Spec((0, 3), "float32")}),
        *(make_table(f"inferred {name}", "infer") for name in ("nest", "batch", "late", "text")),
    ]
    with Server(tables) as running:
        yield running


def stored(handle, item):
    return handle.get([handle.insert(item)]).data


def test_a_nest_comes_back_with_its_structure(server):
    item = item_of(1, 2, 3, 4, 5)
    assert outline(stored(server.attach("declared"), item)) == outline(item)
    assert outline(stored(server.attach("inferred nest"), item)) == outline(item)
    assert outline(stored(server.attach("described"), item)[0]) == outline(item)
    assert outline(server.attach("declared").borrow(1)[0].data) == outline(item)
    item["text"] = "words"
    assert outline(stored(server.attach("with text"), item)) == outline(item)


def test_fields_match_by_name_whatever_their_order_or_container(server):
    class Key(str, enum.Enum):
        B = "b"

    Reversed = collections.namedtuple("Transition", "extras reward observation")
    observation = {np.int64(7): 4, "a": (2, [3]), Key.B: 1}
    for step in (
        Reversed([], 5, observation),
        (collections.OrderedDict(observation), 5, ()),
        {"reward": 5, "extras": (), "observation": types.MappingProxyType(observation)},
    ):
        found = stored(server.attach("declared"), {"empty": ({}, (), None), "step": step})
        assert outline(found) == outline(item_of(1, 2, 3, 4, 5))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda item: item.pop("empty"), "'empty' is missing"),
        (lambda item: item.update(more=1), "'more' is not in the signature"),
        (lambda item: item["step"].observation.pop(7), "'step.observation.7' is missing"),
        (lambda item: item["step"].observation["a"].pop(), "'step.observation.a' must be a list"),
        (lambda item: item["step"].observation.update(b=0.5), "'step.observation.b' holds 0.5"),
        (lambda item: item["step"].observation.update(b={"c": 1}), "'step.observation.b'.*dict"),
        (lambda item: item.update(step=item["step"]._replace(extras=(1,))), "'step.extras'"),
        (lambda item: item.update(empty=[{"x": 1}, [], None]), "'empty.0.x' is not in"),
        (lambda item: item.update(empty=[{}, [], 0]), "'empty.2' must be None"),
    ],
)
def test_a_nest_that_differs_is_refused_by_the_name_of_the_field(server, change, cause):
    handle, item = server.attach("declared"), item_of(1, 2, 3, 4, 5)
    before = handle.info
    change(item)
    with pytest.raises(SignatureError, match=cause):
        handle.insert(item)
    assert handle.info == before


def test_a_defaultdict_does_not_make_up_a_missing_field(server):
    item = item_of(1, 2, 3, 4, 5)
    item["step"] = item["step"]._replace(observation=collections.defaultdict(int, a=[2, (3,)]))
    with pytest.raises(SignatureError, match="missing"):
        server.attach("declared").insert(item)


def test_another_process_gets_an_equivalent_namedtuple_that_pickles(server):
    handle = server.attach("declared")
    handle.reset()
    handle.insert(item_of(1, 2, 3, 4, 5))
    code = """
        import pickle, sys, shmreplay
        handle = shmreplay.attach(sys.argv[1])
        data = handle.sample(1).data
        step = data["step"]
        assert (type(step).__name__, step._fields[0]) == ("Transition", "observation")
        assert type(handle.signature["step"]) is type(step)
        assert type(pickle.loads(pickle.dumps(step))) is type(step)
        handle.extend(data | {"step": step._replace(reward=[6])})
        print(pickle.dumps(data).hex())
    """
    pickled = bytes.fromhex(run_python(code, f"{server.name}/declared").stdout)
    assert outline(pickle.loads(pickled)) == outline(item_of(1, 2, 3, 4, 5))
    assert handle.get(handle.keys()).data["step"].reward.tolist() == [5, 6]
    assert handle.info.signature is NEST


def test_a_row_may_have_no_bytes(server):
    handle = server.attach("no bytes")
    handle.insert({"nothing": []})
    handle.extend({"nothing": np.zeros((2, 0, 3))})
    assert handle.sample(4).data["nothing"].shape == (4, 0, 3)
    assert handle.borrow(1)[0].data["nothing"].shape == (0, 3)


def test_the_first_batch_fixes_an_inferred_signature_for_everyone(server):
    handle = server.attach("inferred batch")
    handle.extend({"x": np.zeros((4, 2), ">i2"), "done": np.zeros(4, bool)})
    assert handle.signature == {"x": Spec((2,), "int16"), "done": Spec((), bool)}
    with pytest.raises(SignatureError, match="'x' must have shape"):
        pickle.loads(pickle.dumps(handle)).insert({"x": np.zeros(3, "int16"), "done": False})


def test_a_refused_first_item_fixes_nothing(server):
    handle = server.attach("inferred late")
    for write, item, cause in [
        (handle.insert, {"x": object()}, r"Spec\(\(\), object\)"),
        (handle.insert, {"x": np.array([{}])}, r"Spec\(\(\), object\)"),
        (handle.insert, {"x": 2**64}, "'x'"),
        (handle.insert, {"x": np.datetime64(0, "s")}, "'x'.*dtype"),
        (handle.insert, {0.5: 1}, "keys must be"),
        (handle.insert, {"x": ()}, "no leaves"),
        (handle.extend, {"x": [1, 2]}, "pass arrays"),
        (handle.extend, {"x": np.zeros(2), "y": np.zeros(3)}, "'y' must have shape"),
    ]:
        with pytest.raises(SignatureError, match=cause):
            write(item)
        assert handle.signature is None


def test_inferred_text_may_have_any_length(server):
    handle = server.attach("inferred text")
    handle.insert(("a", b"b", np.array(["c", "d"])))
    assert handle.signature == (Spec((), str), Spec((), bytes), Spec((2,), str))
    text, data, pair = stored(handle, ("longer", b"\0\0", ["x" * 99, ""]))
    assert [text[0], data[0], pair.tolist()] == ["longer", b"\0\0", [["x" * 99, ""]]]


def test_spec_like_describes_an_example():
    example = Transition(np.zeros((2, 3), "uint8"), 0.0, [1, True, "a", b"b", 1j, {1}, None])
    kinds = ("int64", bool, str, bytes, "complex128", object)
    extras = [*(Spec((), kind) for kind in kinds), None]
    assert Spec.like(example) == Transition(Spec((2, 3), "uint8"), Spec((), "float64"), extras)


@pytest.mark.parametrize("dtype", ["float32", np.uint8, bool, str, bytes, object, ">f8", "U7"])
def test_a_spec_is_a_plain_value(dtype):
    spec = Spec([None, np.int32(3)], dtype)
    assert spec.shape == (None, 3) and spec.dtype.isnative
    assert len({spec, eval(repr(spec)), pickle.loads(pickle.dumps(spec)), copy.copy(spec)}) == 1


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"),
    [
        ((-1,), "float32", "None"),
        ((2.5,), "float32", "integer"),
        (None, "float32", "a shape is"),
        ("float32", (3,), "a shape is"),
        ((1,) * 25, "float32", "24 axes"),
        ((), None, "needs a dtype"),
        ((), "flot32", "flot32"),
        ((), "datetime64[s]", "cannot have dtype"),
        ((), [("x", "int8")], "cannot have dtype"),
        ((), dict, "object"),
    ],
)
def test_a_bad_spec_is_refused(shape, dtype, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        Spec(shape, dtype)


@pytest.mark.parametrize("leaf", [3, "float32", np.float32, str])
def test_a_leaf_that_is_no_spec_is_named(leaf):
    with pytest.raises(ValueError, match=r"field 'a\.b'.* is no spec"):
        make_table(signature={"a": {"b": leaf}})
