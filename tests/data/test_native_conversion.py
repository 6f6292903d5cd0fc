"""Arrays, tensors and lists are converted by one rule, and the usual ones with no Python."""

import importlib.util
import itertools
import os
import sys

import numpy as np
import pytest
from support import make_table, run_python

from shmreplay import Server, SignatureError, Spec, Table, Transitions, Windows, _core
from shmreplay.data import values
from shmreplay.handle import pieces

USUAL = ["bool", "uint8", "int32", "int64", "float32", "float64"]
DTYPES = [*USUAL, "int8", "int16", "uint16", "uint32", "uint64", "float16", "complex64", ">f4"]
EDGES = [2**bits + step for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63, 64) for step in (-1, 0, 1)]
INTEGERS = [0, 1, 2, -1, 2**60 + 2**36 + 1, *EDGES, *(-edge for edge in EDGES)]
FLOATS = [-0.0, 0.5, 1e-50, 65519.0, 65520.0, 3.4028235e38, 3.4028236e38, -1e39]
FLOATS += [np.inf, -np.inf, np.nan]
NUMBERS = [True, False, *INTEGERS, *map(float, INTEGERS), *FLOATS]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def by_the_rule(value, dtype):
    """Returns the bytes of the numbers if each is only rounded to a float, or else None."""
    dtype, given = np.dtype(dtype), np.array(value)
    if given.size > 21:  # only small whole numbers come in bulk
        return None if given.dtype.kind == "c" != dtype.kind else given.astype(dtype).tobytes()
    if isinstance(value, list) and dtype.kind in "biu":
        given = np.array(value, object)  # beside a float, NumPy would round a large integer
    numbers = [np.array(number)[()] for number in given.flat]
    if dtype.kind != "c" and any(np.iscomplexobj(number) for number in numbers):
        return None
    if dtype.kind in "biu":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        whole = [int(n) for n in numbers if (type(n) is int or np.isfinite(n)) and n % 1 == 0]
        fits = len(whole) == len(numbers) and least <= min(whole) and max(whole) <= most
        return np.array(whole, dtype).tobytes() if fits else None
    with np.errstate(all="ignore"):
        rounded = np.array([np.array(number).astype(dtype) for number in numbers])
    were_finite = [type(number) is int or np.isfinite(number) for number in numbers]
    return rounded.tobytes() if (np.isfinite(rounded) == were_finite).all() else None


def in_python(value, spec):
    """Returns the bytes that `coerce` makes of a tensor's array, or its reason to refuse."""
    convert = _core.convert
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            _core, "convert", lambda it, *rest: None if it is value else convert(it, *rest)
        )
        try:
            return values.coerce(value, spec, "x").tobytes()
        except SignatureError as error:
            return error


def check(value, shape, dtype, is_native=True):
    expected = by_the_rule(value, dtype)
    found = _core.convert(value, np.dtype(dtype), shape)
    if found is None:
        assert expected is None or not is_native, (value, dtype)
        try:
            found = values.coerce(value, Spec(shape, dtype), "x")
        except SignatureError:
            assert expected is None, (value, dtype)
            return
    assert (found.shape, found.dtype, found.flags.c_contiguous) == (shape, dtype, True)
    assert found.tobytes() == expected, (value, dtype)


def python_calls(call):
    """Returns the functions of the package's conversion that ran."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename == values.__file__:
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return set(names) - {"as_priorities", "is_tensor"}


@pytest.mark.parametrize("target", DTYPES[:-1])
def test_every_edge_of_every_dtype(target):
    has_loop = target != "complex64"
    for source, number in itertools.product([*DTYPES, "longdouble"], NUMBERS):
        with np.errstate(all="ignore"):
            try:
                array = np.array([1] * 20 + [number], object).astype(source)
            except (OverflowError, ValueError):
                continue
        is_native = has_loop and source in USUAL
        check(array, (21,), target, is_native)
        check(array[::-2], (11,), target, is_native)
        check(array[-1], (), target, is_native=False)
        check([array[-1], False], (2,), target, is_native=False)
    for number in NUMBERS:
        is_native = has_loop and (type(number) is float or abs(number) <= 2**53)
        check(number, (), target, is_native)
        check([[1, number], (1.0, True)], (2, 2), target, is_native)


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_float16_rounds_as_numpy_does_at_and_beside_every_tie(source):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(source)
    ties = halves[:-1] + np.diff(halves) / 2
    near = [halves, ties, np.nextafter(ties, ties * 2), np.nextafter(ties, ties / 2)]
    numbers = np.concatenate([*near, *map(np.negative, near)])
    found = _core.convert(numbers, np.dtype("float16"), numbers.shape)
    assert found.tobytes() == numbers.astype("float16").tobytes()


@pytest.mark.parametrize("dtype", ["uint8", "float16", "complex64"])
def test_a_refusal_names_the_first_number_that_does_not_fit(dtype):
    with pytest.raises(SignatureError, match=r"x holds 1e\+300, which"):
        values.coerce(np.array([[0, 1, 1e300], [2e300, 0, 0]]), Spec((2, 3), dtype), "x")


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("step", [2, 3, 4, 5])
def test_long_lines_with_a_step(dtype, step):
    for length in (31, 32, 33, 100):
        array = (np.arange(3 * length * step) % 251).astype(dtype).reshape(3, -1)
        for lines in (array[:, step - 1 :: step], array[::-2, ::step]):
            assert _core.convert(lines, array.dtype, lines.shape).tobytes() == lines.tobytes()


def test_a_bool_array_may_hold_any_byte():
    check(np.array([0, 1, 7], np.uint8).view(bool), (3,), "int32")


@pytest.mark.parametrize("source", ["uint8", "int16", "float32", "float64", "complex128"])
def test_random_strides(source):
    random = np.random.default_rng(0)
    for _ in range(300):
        shape = random.integers(1, 12, random.integers(1, 5))
        array = random.integers(0, 200, shape).astype(source)
        array = array[tuple(slice(None, None, random.choice([1, 1, 2, -1, -3])) for _ in shape)]
        if random.random() < 0.5:
            array = array.transpose(random.permutation(array.ndim))
        if random.random() < 0.2:
            array = np.broadcast_to(array[..., None, :], (*array.shape[:-1], 3, array.shape[-1]))
        check(array, array.shape, source)
        check(array, array.shape, "float32", source in USUAL)
        check(list(array), array.shape, source)


def test_unaligned_and_long_arrays():
    unaligned = np.frombuffer(b"\0" + np.arange(40.0).tobytes(), np.float64, offset=1)
    check(unaligned[::2], (20,), "float64")
    check(unaligned, (40,), "float32", is_native=False)
    long = np.arange(600_000.0).reshape(-1, 6)
    assert (_core.convert(long[:, 1:], np.dtype("float32"), (100_000, 5)) == long[:, 1:]).all()
    long[-1, -1] = 1e300
    assert _core.convert(long, np.dtype("float32"), long.shape) is None


@pytest.mark.parametrize(
    "value",
    [
        [[1, 2], [3]],
        [[1, 2], [3, 4, 5]],
        [[1, 2], 3],
        [[1, 2], [3, [4]]],
        [[1, 2], [3, None]],
        [[1, 2], [3, "4"]],
        [[1, 2], b"34"],
        [[1, 2], np.zeros(3)],
        [[1, 2], np.zeros((1, 2))],
        [[1, 2], np.ma.masked_equal([3, 4], 4)],
        [[1, 2], [3, 4j]],
        [[1, 2], [3, np.timedelta64(4, "s")]],
        [[], []],
        np.zeros(4),
        5,
    ],
    ids=str,
)
def test_what_does_not_fit_is_left_to_python(value):
    assert _core.convert(value, np.dtype("float32"), (2, 2)) is None


def odd_tensors(torch):
    plain = torch.arange(6.0).reshape(2, 3)
    yield from (plain.to(getattr(torch, name)) for name in DTYPES[:-1])
    yield plain.bfloat16()
    yield plain.to(torch.float8_e4m3fn)
    yield plain.clone().requires_grad_() * 2
    yield torch.nn.Parameter(plain)
    yield torch.arange(20.0)[7:13].reshape(2, 3)
    yield plain.T.contiguous().T
    yield plain[:1].expand(2, 3)
    yield torch.complex(plain, plain).conj()
    yield torch.complex(plain, plain).conj().imag
    yield plain.double() * 1e300
    yield plain.to("meta")
    yield plain.to_sparse()
    yield plain.as_subclass(type("Tensor", (torch.Tensor,), {}))


@pytest.mark.parametrize("target", ["float32", "int64", "complex64", "bfloat16"])
def test_tensors_of_every_kind(torch, target):
    pytest.importorskip("ml_dtypes")
    spec = Spec((2, 3), target)
    with Server([make_table("t", spec)]) as server:
        table = server.attach("t")
        for tensor in odd_tensors(torch):
            expected = in_python(tensor, spec)
            if isinstance(expected, SignatureError):
                with pytest.raises(SignatureError) as caught:
                    table.insert(tensor)
                assert str(caught.value).endswith(str(expected).removeprefix("x"))
                continue
            keys = [
                table.insert(tensor),
                *table.extend([tensor, tensor]),
                *table.extend(tensor[None]),
            ]
            assert table.get(keys).data.tobytes() == 4 * expected
            long = tensor.expand(500, 2, 3).clone()
            assert table.get(table.extend(long)[-1:]).data.tobytes() == expected


def test_a_contiguous_negative_view_keeps_its_sign(torch):
    negative = torch.tensor([1 + 2j]).conj().imag
    assert negative.is_neg()
    assert negative.is_contiguous()
    assert values.coerce(negative, Spec((1,), "float32"), "x").tolist() == [-2]


@pytest.mark.parametrize("size", [3, 100_000])
def test_an_insert_outlives_its_tensors_storage(torch, size):
    tensor, others = torch.ones(size), []

    class Priority:
        """Is read after the leaves, and does what another thread might during a wait."""

        def __float__(self):
            tensor.data = torch.zeros(1)
            others.extend(torch.full((size,), 7.0) for _ in range(8))
            return 1.0

    with Server([make_table("t", Spec((size,), "float32"))]) as server:
        table = server.attach("t")
        table.insert(tensor, Priority())
        assert others
        assert (table.sample(1).data == 1).all()


@pytest.mark.parametrize("form", ["tensor", "list", "float64", "strided"])
def test_usual_values_need_no_python(form):
    framework = {"tensor": "torch", "jax": "jax.numpy"}.get(form, "numpy")
    make = {
        "list": np.ndarray.tolist,
        "float64": lambda array: array.astype(np.float64),
        "strided": lambda array: np.stack([array, array], -1)[..., 0],
    }.get(form, pytest.importorskip(framework).asarray)
    signature = {"observation": Spec((3,), "float32"), "action": Spec((), "int32")}
    observations = np.arange(6, dtype=np.float32).reshape(2, 3)
    step = {"observation": make(observations), "action": make(np.array([4, 5], np.int32))}
    item = {name: leaf[1] for name, leaf in step.items()}
    rewards, ends = make(np.array([1, 2], np.float32)), make(np.array([False, True]))
    goes_on = make(np.zeros(2, bool))
    tables = [make_table("plain", signature)]
    tables += [make_table("moves", signature, items=Transitions(1, 0.5))]
    tables += [make_table("pairs", signature, items=Windows(2))]
    with Server(tables) as server:
        plain, moves, pairs = map(server.attach, ["plain", "moves", "pairs"])
        with moves.stream(2, autoreset="next_step") as stream, pairs.stream() as steps:

            def write():
                plain.insert(item)
                plain.extend(step)
                steps.extend(step)
                stream.start(step["observation"])
                stream.step(step["action"], rewards, step["observation"], ends, goes_on)

            write()  # the first calls set things up
            stream.end_episode()
            steps.end_episode()
            for table in (plain, moves, pairs):
                table.delete(table.keys())
            assert not python_calls(write)
            found = moves.get(moves.keys()).data
        assert plain.get(plain.keys()).data["action"].tolist() == [5, 4, 5]
        assert pairs.sample(1).data["observation"].tolist() == [observations.tolist()]
        assert found["reward"].tolist() == [1, 2]
        assert found["bootstrap_discount"].tolist() == [0.5, 0]


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_arrays_need_no_python():
    # In a process of its own, since one that has used JAX cannot fork.
    code = f"import sys; sys.path[:0] = {[os.path.dirname(__file__), *sys.path]}\n"
    run_python(
        f"{code}import test_native_conversion as own; own.test_usual_values_need_no_python('jax')"
    )


def test_tensors_are_filled_with_no_python(torch):
    with Server([make_table("t", {"a": Spec((2,), "float32")})]) as server:
        table, out = server.attach("t"), {"a": torch.zeros(3, 2)}
        table.insert({"a": [1, 2]})
        table.sample(1)
        assert not python_calls(lambda: table.sample(3, out=out))
        assert out["a"].tolist() == [[1, 2]] * 3


class InFile:
    """As zarr's arrays: it has chunks and no length. It notes which chunks are decoded."""

    def __init__(self, array, chunk):
        self.array, self.shape, self.ndim, self.decoded = array, array.shape, array.ndim, []
        self.chunks = (chunk, *array.shape[1:])

    def __getitem__(self, times):
        self.decoded += {time // self.chunks[0] for time in range(len(self.array))[times]}
        return self.array[times]


@pytest.mark.parametrize("chunk", [1, 7, 30, 100, 500])
def test_a_chunk_is_decoded_once_to_check_and_once_to_write(monkeypatch, chunk):
    monkeypatch.setattr(pieces, "_BYTES_AT_ONCE", 4 * 8)
    monkeypatch.setattr(pieces, "_LEAST_READ_BYTES", 10 * 8)
    steps = InFile(np.arange(100), chunk)
    table = Table.queue("t", 100, signature=Spec((), "int64"), items=Windows(1))
    with Server([table]) as server, server.attach("t").stream() as stream:
        stream.extend(steps)
        assert server.attach("t").sample(100).data.ravel().tolist() == list(range(100))
    assert max(map(steps.decoded.count, steps.decoded)) <= 2


@pytest.mark.parametrize("numbers", [[1, 2**62], [1, 2**63], [0.5, 1.0], [1, 2.0], [True], [2**70]])
def test_a_list_keeps_the_dtype_that_numpy_picks(numbers):
    found = values.as_array(numbers)
    assert (found.dtype, found.tolist()) == (np.array(numbers).dtype, np.array(numbers).tolist())
