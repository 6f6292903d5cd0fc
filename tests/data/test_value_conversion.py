"""A value goes in exactly or is refused, whichever way it takes into the table."""

import itertools
import math
import warnings

import numpy as np
import pytest
from support import make_table

from shmreplay import Server, SignatureError, Spec

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
NARROW_FLOATS = {"bfloat16": 2.0**127, "float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}
LIMITS = [2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0)]
NUMBERS = [
    *(0, 1, 2, 2**53 + 1, 2**60 + 2**36 + 1, 10**30, 10**400, *LIMITS),
    *(-1, -128, -129, -(2**31), -(2**31) - 1, -(2**63), -(2**63) - 1),
    *(0.5, -0.0, 0.1, 1e-60, 65504.0, 65520.0, 3.4e38, 3.5e38, 1e300, 2.0**63, 2.0**64),
    *(math.inf, -math.inf, math.nan, True, 1 + 2j, 1e300j),
]


@pytest.fixture(scope="module")
def attach():
    tables = [make_table(dtype, {"x": Spec((), dtype)}) for dtype in DTYPES]
    tables += [make_table(f"{dtype} rows", {"x": Spec((2,), dtype)}) for dtype in DTYPES]
    tables += [make_table(f"{dtype} arena", {"x": Spec((None,), dtype)}) for dtype in DTYPES]
    tables += [make_table(dtype, "infer", 300) for dtype in NARROW_FLOATS]
    tables += [
        make_table("matrix", Spec((2, 3), "float32")),
        make_table("matrix arena", Spec((None, 3), "float32")),
        make_table("bytes", Spec((), bytes)),
        make_table("inferred", "infer"),
        make_table("described", None),
    ]
    with Server(tables) as server:
        yield {table.name: server.attach(table.name) for table in tables}.__getitem__


def stored(handle, item):
    return handle.get([handle.insert(item)]).data


def right_value(number, dtype):
    """What a leaf must hold for this Python number, or None if it must refuse it."""
    kind = np.dtype(dtype).kind
    if isinstance(number, complex) and kind != "c":
        return None
    if kind in "biu":
        least, most = (0, 1) if kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return int(number) if least <= number <= most and number == int(number) else None
    if number == 10**400:
        return None
    with np.errstate(over="ignore"):
        rounded = np.array(number).astype(dtype).item()
    return rounded if abs(rounded) != math.inf or abs(number) == math.inf else None


def forms_of(number):
    """The number itself, and a NumPy scalar of every dtype that holds it exactly."""
    yield number
    for dtype in DTYPES:
        if (held := right_value(number, dtype)) is not None and (held == number or held != held):
            yield np.dtype(dtype).type(held)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_number_of_every_type_goes_in_exactly_or_is_refused(attach, dtype):
    scalars, rows, arena = attach(dtype), attach(f"{dtype} rows"), attach(f"{dtype} arena")
    for given in itertools.chain.from_iterable(map(forms_of, NUMBERS)):
        right = right_value(given.item() if isinstance(given, np.generic) else given, dtype)
        pair = np.array([given, given])
        ways = [(scalars, given), (scalars, pair[0, ...]), (rows, pair), (arena, pair)]
        ways += [(rows, [given, given]), (rows, pair.astype(pair.dtype.newbyteorder()))]
        for handle, value in ways:
            if right is None:
                size = handle.info.num_inserted
                with pytest.raises(SignatureError, match="field 'x'"):
                    handle.insert({"x": value})
                assert handle.info.num_inserted == size
            else:
                found = np.ravel(stored(handle, {"x": value})["x"][0])
                assert found.dtype == dtype
                assert found[-1].item() == right or (right != right and np.isnan(found[-1])), value


@pytest.mark.parametrize(
    ("dtype", "given", "right"),
    [
        ("int64", [2**53 + 1, 1.0], [2**53 + 1, 1]),
        ("int64", [np.uint64(2**53 + 1), np.int64(-1)], [2**53 + 1, -1]),
        ("int64", [np.array(2**53 + 1), np.array(1.0)], [2**53 + 1, 1]),
        ("uint64", [2**64 - 1, 1], [2**64 - 1, 1]),
        ("uint64", [2**64 - 1, -1], None),
        ("int64", [2**53 + 1, 0.5], None),
        ("int64", [2**53 + 1, math.inf], None),
        ("float32", [10**30, np.complex64(1j)], None),
        ("float32", [1.0, None], None),
        ("uint8", range(2), [0, 1]),
    ],
)
def test_numbers_in_one_list_do_not_round_each_other(attach, dtype, given, right):
    handle = attach(f"{dtype} rows")
    if right is None:
        with pytest.raises(SignatureError, match="field 'x'"):
            handle.insert({"x": given})
    else:
        assert stored(handle, {"x": given})["x"].tolist() == [right]


def test_nothing_is_widened(attach):
    item = {
        "uint8": np.array([255], np.uint8),
        "float16": np.array([0x7E01, 0x8000, 1], np.uint16).view(np.float16),  # NaN, -0, tiny
        "bool": np.array([True, False]),
        "int64": np.array([2**53 + 1]),
        "uint64": np.array([2**64 - 1], np.uint64),
    }
    inferred, described = stored(attach("inferred"), item), stored(attach("described"), item)[0]
    for dtype, value in item.items():
        declared = stored(attach(f"{dtype} arena"), {"x": value})["x"][0]
        for found in (inferred[dtype], described[dtype], declared):
            assert (found.dtype, found.tobytes()) == (value.dtype, value.tobytes())


class ArrayLike:
    """As a tensor of JAX or TensorFlow."""

    def __init__(self, array):
        self.array, self.shape, self.ndim = array, array.shape, array.ndim

    def __len__(self):
        return len(self.array)

    def __iter__(self):
        return (ArrayLike(self.array[row, ...]) for row in range(len(self)))

    def __array__(self, dtype=None, copy=None):
        return self.array


def arrangements(matrix):
    unaligned = np.zeros(matrix.nbytes + 1, np.uint8)[1:].view(matrix.dtype).reshape(matrix.shape)
    unaligned[...] = matrix
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        subclass = np.matrix(matrix)
    return [
        np.asfortranarray(matrix),
        matrix[::-1, ::-1].copy()[::-1, ::-1],
        np.repeat(matrix, 2, axis=1)[:, ::2],
        matrix.astype(matrix.dtype.newbyteorder()),
        np.frombuffer(matrix.tobytes(), matrix.dtype).reshape(matrix.shape),
        unaligned,
        subclass,
        np.ma.array(matrix),
        ArrayLike(matrix),
        memoryview(matrix),
        matrix.astype(object),
        matrix.tolist(),
        tuple(matrix),
    ]


@pytest.mark.parametrize("table", ["matrix", "matrix arena"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_an_array_may_lie_in_memory_in_any_way(attach, table, dtype):
    handle, matrix = attach(table), np.arange(6, dtype=dtype).reshape(2, 3)
    for value in arrangements(matrix):
        assert stored(handle, value)[0].tolist() == matrix.tolist()
    broadcast = np.broadcast_to(matrix, (4, 2, 3))
    for batch in (broadcast, ArrayLike(broadcast)):
        assert np.array_equal(handle.get(handle.extend(batch)).data, broadcast)


def test_text_may_come_in_another_librarys_tensor(attach):
    words = ArrayLike(np.array([b"a", b"b\0"], object))
    assert attach("bytes").get(attach("bytes").extend(words)).data.tolist() == [b"a", b"b\0"]


@pytest.mark.parametrize("table", ["matrix", "matrix arena"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (0.0, "shape"),
        (np.zeros(3, np.float32), "shape"),
        (np.zeros((3, 2), np.float32), "shape"),
        (np.zeros((1, 2, 3), np.float32), "shape"),
        ([[1, 2, 3], [4, 5]], "rows differ in length"),
        (None, "None"),
        ("123", "str"),
        ({"x": 1}, "dict"),
        ({1, 2}, "set"),
        (np.full((2, 3), "1"), "dtype"),
        (np.zeros((2, 3), "datetime64[s]"), "dtype"),
        (np.zeros((2, 3), "timedelta64[s]"), "dtype"),
        (np.zeros((2, 3), [("x", "float32")]), "dtype"),
        (np.ma.masked_equal(np.eye(2, 3), 0), "masked"),
    ],
)
def test_what_is_no_such_array_is_refused_with_its_cause(attach, table, value, cause):
    handle = attach(table)
    before = handle.info
    with pytest.raises(SignatureError, match=f"the item.*{cause}"):
        handle.insert(value)
    assert handle.info == before


def test_one_bad_value_keeps_a_whole_batch_out(attach):
    for handle, batch in [
        (attach("uint8"), np.array([1, 2, 256])),
        (attach("float32"), np.array([1, 2, 1e39])),
        (attach("uint8 arena"), [[1], [], [256]]),
    ]:
        before = handle.info
        with pytest.raises(SignatureError, match="field 'x' holds"):
            handle.extend({"x": batch})
        assert handle.info == before


@pytest.mark.parametrize(("name", "largest"), NARROW_FLOATS.items())
def test_narrow_floats_keep_their_bits_and_refuse_what_they_cannot_hold(attach, name, largest):
    pytest.importorskip("ml_dtypes")
    handle, dtype = attach(name), np.dtype(name)
    every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    found = handle.get(handle.extend(every.reshape(-1, 256))).data
    assert (found.dtype, found.tobytes()) == (dtype, every.tobytes())
    assert (stored(handle, np.full(256, largest)).astype(float) == largest).all()
    for number in [2 * largest] + [math.inf] * name.endswith("fn"):  # "fn" has no infinity
        with pytest.raises(SignatureError, match=f"which {name} cannot"):
            handle.insert(np.full(256, number))
    for target in DTYPES:
        for number in (1, -1, 0.5, largest):
            item, right = {"x": dtype.type(number)}, right_value(number, target)
            if right is None:
                with pytest.raises(SignatureError, match=f"which {target} cannot"):
                    attach(target).insert(item)
            else:
                assert stored(attach(target), item)["x"].item() == right


def test_cpu_tensors_go_in_as_arrays_do(attach):
    torch = pytest.importorskip("torch")
    matrix = torch.arange(6.0).reshape(2, 3)
    for handle in (attach("matrix"), attach("matrix arena")):
        for value in (
            matrix.T.contiguous().T,
            matrix.clone().requires_grad_(),
            matrix.long(),
            list(matrix),
        ):
            assert stored(handle, value)[0].tolist() == matrix.tolist()
        assert np.array_equal(handle.get(handle.extend(matrix[None])).data, matrix[None].numpy())
        with pytest.raises(SignatureError, match=r"tensor\.cpu"):
            handle.insert(matrix.to("meta"))
    assert stored(attach("int64"), {"x": torch.tensor(2**53 + 1)})["x"].tolist() == [2**53 + 1]
    with pytest.raises(SignatureError, match="holds 256"):
        attach("uint8").insert({"x": torch.tensor(256)})
    assert Spec.like(matrix) == Spec(matrix.shape, torch.float32) == Spec((2, 3), "float32")
    assert stored(attach("described"), matrix)[0].tolist() == matrix.tolist()
