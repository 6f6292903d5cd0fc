"""What NumPy reads as numbers goes in under every kind of signature, and masked values never do."""

import array
import collections
import decimal
import fractions
import pickle
import warnings

import numpy as np
import pytest
from support import make_table

from shmreplay import Server, SignatureError, Spec, Windows

MATRIX = np.arange(14.0).reshape(2, 7)
MASKED = np.ma.masked_equal(MATRIX, 9)
SIGNATURES = {
    "fixed": {"x": Spec((2, 7), "float32")},
    "varying": {"x": Spec((None, 7), "float32")},
    "inferred": "infer",
    "none": None,
}
BATCHED = {"rows": {"x": Spec((7,), "float32")}, "ragged": {"x": Spec((None,), "float32")}}
OTHERS = {"text": Spec((2,), str), "integers": Spec((2,), "int64")}


@pytest.fixture(scope="module")
def attach():
    tables = [make_table(*entry) for entry in (SIGNATURES | BATCHED | OTHERS).items()]
    tables += [make_table(f"unused {number}", "infer") for number in range(40)]
    with Server(tables) as server:
        unused = (f"unused {number}" for number in range(40))
        yield lambda name: server.attach(next(unused) if name == "new" else name)


def column(rows):
    """As pandas and pyarrow give a column of lists."""
    return np.fromiter(rows, object)


class Foreign:
    """As a pyarrow array, it has nothing but a way to become an array."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return self.values


class Frame(Foreign):
    """As a data frame, it has no dtype, and iterates over its labels."""

    columns, ndim, shape = range(7), 2, MATRIX.shape

    def __len__(self):
        return 2

    def __iter__(self):
        return iter(self.columns)


class Series(Foreign):
    """As a series of pandas, it has a dtype that NumPy does not know."""

    shape, dtype = (2,), object()


READABLE = {
    "column of arrays": column(MATRIX),
    "column of lists": column(MATRIX.tolist()),
    "column of columns": column(MATRIX.astype(object)),
    "objects": MATRIX.astype(object),
    "memoryview": memoryview(MATRIX),
    "deque": collections.deque(array.array("d", row) for row in MATRIX),
    "foreign": Foreign(column(MATRIX)),
    "frame": Frame(MATRIX),
    "series": Series(column(MATRIX)),
    "nothing masked": column(np.ma.array(MATRIX)),
}


@pytest.mark.parametrize("form", READABLE)
def test_what_numpy_reads_as_numbers_is_stored(attach, form):
    item = {"x": READABLE[form]}
    for table in ("fixed", "varying", "new", "none"):
        handle = attach(table)
        data = handle.get([handle.insert(item)]).data
        found = data[0]["x"] if table == "none" else data["x"][0]
        assert found.tolist() == MATRIX.tolist()
    for table in (*BATCHED, "new"):
        handle = attach(table)
        found = handle.get(handle.extend(item)).data["x"]
        assert [row.tolist() for row in found] == MATRIX.tolist()


def test_an_empty_column_adds_nothing(attach):
    assert len(attach("rows").extend({"x": column([])})) == 0


def test_a_memoryview_has_the_spec_of_its_numbers():
    assert Spec.like(memoryview(MATRIX)) == Spec((2, 7), "float64")


def test_a_column_of_text_is_text_unless_it_also_holds_numbers(attach):
    handle = attach("new")
    with pytest.raises(SignatureError, match=r"Spec\(\(\), object\)"):
        handle.extend(column(["a", 1]))
    assert handle.get(handle.extend(Foreign(column(["a", "b\0"])))).data.tolist() == ["a", "b\0"]


def test_decimals_and_fractions_are_numbers(attach):
    integers, rows = attach("integers"), attach("rows")
    whole = [decimal.Decimal(2**53 + 1), fractions.Fraction(4, 2)]
    assert integers.get([integers.insert(whole)]).data.tolist() == [[2**53 + 1, 2]]
    with pytest.raises(SignatureError, match="cannot hold 1/2"):
        integers.insert([1, fractions.Fraction(1, 2)])
    assert rows.get([rows.insert({"x": [decimal.Decimal("0.5")] * 7})]).data["x"].sum() == 3.5
    with pytest.raises(SignatureError, match="cannot hold"):
        rows.insert({"x": [decimal.Decimal("1e400")] * 7})


HIDING = {
    "array": MASKED,
    "list": list(MASKED),
    "tuple": tuple(MASKED),
    "deque": collections.deque(MASKED),
    "column": column(MASKED),
    "elements": [list(row) for row in MASKED],
    "objects": MASKED.astype(object),
    "foreign": Foreign(MASKED),
    "list of foreign": [Foreign(row) for row in MASKED],
}


@pytest.mark.parametrize("form", HIDING)
def test_masked_elements_are_refused_at_any_depth(attach, form):
    value = HIDING[form]
    writes = [(table, "insert", {"x": value}) for table in SIGNATURES]
    writes += [(table, "extend", {"x": value}) for table in BATCHED]
    writes += [(table, "extend", {"x": [MATRIX, value]}) for table in ("fixed", "varying")]
    writes += [("none", "extend", [{"x": MATRIX}, {"x": value}])]
    for table, call, data in writes:
        handle = attach(table)
        before = handle.info
        with pytest.raises(SignatureError, match="masked"):
            getattr(handle, call)(data)
        assert handle.info == before


def test_masked_text_and_priorities_are_refused(attach):
    words = np.ma.array(["a", "b"], mask=[False, True])
    with pytest.raises(SignatureError, match="masked"):
        attach("text").insert(words)
    with pytest.raises(ValueError, match="masked"):
        attach("rows").extend({"x": MATRIX}, [1.0, np.ma.array(2.0, mask=True)])


@pytest.mark.parametrize(
    ("batch", "where"),
    [
        ([np.zeros(4), np.ones(4)], "the batch"),
        ([{"x": np.zeros(4)}, {"x": np.arange(4)}], "the batch"),
        ({"x": [np.zeros(4), np.ones(4)]}, "field 'x'"),
    ],
)
def test_a_first_batch_that_could_be_a_list_of_items_warns_of_both_readings(attach, batch, where):
    handle = attach("new")
    with pytest.warns(UserWarning, match=f"{where} .* has 2 parts.* meant 2 items") as caught:
        assert len(handle.extend(batch)) == 4
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        handle.extend(batch)


@pytest.mark.filterwarnings("error")
def test_a_first_write_with_one_reading_does_not_warn(attach):
    attach("new").extend((np.zeros(4), np.ones(4)))
    attach("new").extend([np.zeros((4, 3)), np.ones(4)])
    attach("new").insert([np.zeros(4), np.ones(4)])


def test_a_stream_s_first_batch_warns_too(open_table):
    with open_table(signature="infer", items=Windows(2)).stream() as stream:  # noqa: SIM117
        with pytest.warns(UserWarning, match="meant 2 items"):
            stream.extend([np.zeros(4), np.ones(4)])


def test_an_error_says_that_the_first_item_fixed_the_type(attach):
    first = attach("new")
    item = {"reward": 0, "note": "a"}
    first.insert(item)
    for handle in (first, pickle.loads(pickle.dumps(first))):
        with pytest.raises(SignatureError, match=r"first item fixed field 'reward' as .*'float32'"):
            handle.insert(item | {"reward": 0.5})
        for change in ({"note": 1}, {"more": 1}, {"reward": [1, 2]}):
            with pytest.raises(SignatureError, match=r"first item fixed.*declare the signature"):
                handle.insert(item | change)
    with pytest.raises(SignatureError) as raised:
        attach("integers").insert([0, 0.5])
    assert "first item" not in str(raised.value)
