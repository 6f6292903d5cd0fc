"""From the values that users pass to arrays of exactly the declared shape and dtype.

The core converts the usual values, and alone knows which numbers the usual dtypes can hold. Here
the other values are put into a form that it takes, and every refusal gets its reason.
"""

from __future__ import annotations

import array as array_module
import itertools
import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmreplay import _core
from shmreplay.data.spec import MOST_AXES, MOST_ITEM_BYTES, Spec, dtype_name, is_boxed, least_shape
from shmreplay.errors import SignatureError

Array = NDArray[Any]
Lead = tuple[int | None, ...]
"""The sizes of the axes in front of a leaf's own. None is any size."""

_SCALAR_TYPES = frozenset((bool, int, float, complex, str, bytes, *np.sctypeDict.values()))
_DTYPES_OF_NUMBERS: dict[type, Any] = {int: np.dtype(np.int64), float: np.dtype(np.float64)}
_WIDEST_INTEGERS = {"i": "int64", "u": "uint64"}
_READ_WHOLE = (str, bytes, bytearray, memoryview, array_module.array)
_UNEVEN = "its rows differ in length; to store it as it is, declare the leaf as Spec((), object)"


def is_tensor(value: Any) -> bool:
    """Whether it is a torch tensor. This does not import torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> Array:
    """Reads a value as NumPy does, sharing the memory of an array or a CPU tensor.

    Raises ValueError for masked elements, whose hidden values NumPy would hand over.
    """
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        return _tensor_as_array(value)
    if type(value) is list and len(types := set(map(type, value))) == 1:  # as keys often come
        dtype = _DTYPES_OF_NUMBERS.get(types.pop())
        if dtype is not None and (flat := _core.convert(value, dtype, (None,))) is not None:
            return flat
    if _is_list(value):
        return np.asarray(_read_elements(value, MOST_AXES))
    array = np.asanyarray(value)
    _refuse_masked(array)
    return np.asarray(array)


def _is_list(value: Any) -> bool:
    """Whether NumPy reads it element by element, as it does a list."""
    if isinstance(value, (list, tuple, np.ndarray)):  # faster than a check against Sequence
        return not isinstance(value, np.ndarray)
    return isinstance(value, Sequence) and not isinstance(value, _READ_WHOLE)


def _refuse_masked(value: Any) -> None:
    # Only a masked array has `filled`, and NumPy 2 imports numpy.ma when it is first used.
    if hasattr(value, "filled") and np.ma.is_masked(value):
        raise ValueError("it has masked elements; pass value.filled(...)")


def _read_elements(value: Any, axes: int) -> Any:
    """Turns nested lists and object arrays into lists of scalars and of arrays of other dtypes."""
    if not _is_list(value):
        array = as_array(value)
        if array.dtype.kind != "O" or array.size == 0:
            return array
        value = array.tolist()
        if array.ndim == 0 and not _is_list(value):
            return value
    if axes == 0:
        raise ValueError("it has more levels of lists than the shape has axes")
    if _is_plain(value, axes):
        return value
    return [_read_elements(part, axes - 1) for part in value]


def _is_plain(values: Any, axes: int) -> bool:
    """Whether a list holds only scalars, lists of scalars or arrays. It spares a Python loop."""
    types = set(map(type, values))
    if types == {np.ndarray}:
        return not any(dtype.hasobject for dtype in {part.dtype for part in values})
    if axes > 1 and types <= {list, tuple}:
        types = set(map(type, itertools.chain.from_iterable(values)))
    return types <= _SCALAR_TYPES


def rows_of(value: Any) -> Any:
    """Returns the value in a form that iterates over its first axis, or None if it has no axis."""
    if _is_list(value):
        return value
    # A memoryview cannot iterate over several axes, and a data frame iterates over its labels.
    if not hasattr(value, "ndim") or isinstance(value, memoryview) or hasattr(value, "columns"):
        value = np.asanyarray(value)
    return value if value.ndim else None


def _tensor_as_array(tensor: Any) -> Array:
    if not tensor.is_cpu:
        raise ValueError(f"the tensor is on {tensor.device}; pass tensor.cpu()")
    dtype, torch = tensor.dtype, sys.modules["torch"]
    if dtype.is_floating_point and dtype.itemsize <= 2 and dtype != torch.float16:
        # torch gives NumPy no bfloat16 or float8, so their bits go as integers.
        integers = torch.int16 if dtype.itemsize == 2 else torch.uint8
        bits: Array = tensor.detach().resolve_neg().view(integers).numpy()
        return bits.view(Spec((), dtype).dtype)
    array: Array = tensor.numpy(force=True)
    return array


def coerce(value: Any, spec: Spec, name: str, lead: Lead = ()) -> Array:
    """Converts a value to a C-contiguous array that fits the spec, or raises SignatureError.

    Text comes as an object array. `name` is what an error calls the value.
    """
    shape, dtype = lead + spec.shape, spec.dtype
    boxed = is_boxed(dtype)
    array = None
    # An array that is too large for a leaf of varying size is refused before it is copied.
    if not boxed and (None not in spec.shape or type(value) is list):
        array = _core.convert(value, dtype, shape)
    if array is None and type(value) is np.ndarray and value.dtype == dtype and not boxed:
        array = value
    elif array is None:
        try:
            array = _box(value, dtype, shape) if boxed else _numbers(value, dtype, shape)
        except (ValueError, TypeError, RuntimeError) as error:
            raise SignatureError(f"{name} does not fit {spec}: {error}") from error
    if array.shape != shape and not _fits(array.shape, shape):
        raise SignatureError(f"{name} must have shape {shape}, not {array.shape}")
    if array.size * dtype.itemsize > MOST_ITEM_BYTES:
        check_size(math.prod(array.shape[len(lead) :]) * dtype.itemsize, name)
    if array.dtype != dtype and not boxed:
        return _cast(array, dtype, name)
    return array if array.flags.c_contiguous else array.copy()


def _fits(found: tuple[int, ...], shape: Lead) -> bool:
    for size, wanted in zip(found, shape, strict=False):
        if wanted is not None and size != wanted:
            return False
    return len(found) == len(shape)


def check_size(size: int, name: str) -> None:
    """Raises SignatureError if no item may take this many bytes."""
    if size > MOST_ITEM_BYTES:
        raise SignatureError(
            f"{name} takes {size:,} bytes, and the limit for an item is {MOST_ITEM_BYTES:,}; "
            "split it into several items"
        )


def _numbers(value: Any, dtype: np.dtype[Any], shape: Lead) -> Array:
    """Reads the value as an array of numbers, which has yet to be cast to the dtype."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if value is None or isinstance(value, str | bytes | Mapping):
        raise TypeError(f"it is {'None' if value is None else 'a ' + type(value).__name__}")
    # One level too many is let through, to get the error that shows both shapes.
    elements = _read_elements(value, len(shape) + 1)
    array = _join(elements)
    if array.size == 0 and (isinstance(elements, list | tuple) or array.dtype.kind == "O"):
        # An empty list cannot show the sizes of the axes below it.
        below = tuple(size or 0 for size in shape[array.ndim :])
        return np.zeros(array.shape + below, dtype)
    joined_floats = array is not elements and array.dtype.kind == "f"
    if joined_floats and dtype.kind in "iu" and float(abs(array).max(initial=0)) >= 2**53:
        array = np.array(elements, object)  # beside a float, a large integer has been rounded
    if array.dtype.kind == "O":
        return _unbox_numbers(array, dtype)
    if array.dtype.kind not in "biufc" and not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"it has dtype {array.dtype}")
    return array


def natural_array(value: Any) -> Array:
    """Reads the value with the dtype that NumPy picks, also for the elements of an object array."""
    return _join(_read_elements(value, MOST_AXES))


def _join(elements: Any) -> Array:
    try:
        return np.asarray(elements)
    except ValueError as error:
        raise ValueError(_UNEVEN) from error


def _unbox_numbers(array: Array, dtype: np.dtype[Any]) -> Array:
    """Converts the numbers that NumPy keeps as objects: huge integers, fractions and decimals."""
    elements = [part[()] if isinstance(part, np.ndarray) else part for part in array.flat]
    for element in elements:
        if not isinstance(element, numbers.Number | np.bool_):
            raise TypeError(f"it holds a {type(element).__name__}")
        if isinstance(element, complex | np.complexfloating) and dtype.kind != "c":
            raise TypeError(f"it is complex, and {dtype.name} is not")
    convert = _exact_integer if dtype.kind in "iu" else _nearest_float
    try:
        converted = [convert(element, dtype) for element in elements]
    except OverflowError as error:
        raise ValueError(str(error)) from error
    return np.array(converted, dtype if dtype.kind in "iu" else None).reshape(array.shape)


def _exact_integer(number: Any, dtype: np.dtype[Any]) -> int:
    limits = np.iinfo(dtype)
    if not limits.min <= int(number) <= limits.max or int(number) != number:
        raise ValueError(f"{dtype.name} cannot hold {number}")
    return int(number)


def _nearest_float(number: Any, dtype: np.dtype[Any]) -> complex:
    rounded = complex(number) if dtype.kind == "c" else float(number)
    if math.isinf(rounded.real) and rounded.real != number.real:
        raise ValueError(f"{dtype.name} cannot hold {number}")
    return rounded


def _cast(array: Array, dtype: np.dtype[Any], name: str) -> Array:
    """Casts numbers that the core did not take as they came, or says which one would change."""
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise SignatureError(f"{name} is complex, and {dtype.name} is not")
    if not array.size or (dtype.isbuiltin == 1 and np.can_cast(array.dtype, dtype)):
        return array.astype(dtype, order="C")
    if array.dtype.kind not in "biufc" or (array.dtype.itemsize < 4 and array.dtype.kind == "f"):
        array = array.astype(np.float32)
    cast = _cast_or_none(array, dtype)
    if cast is not None:
        return cast
    flat = array.reshape(-1)
    while len(flat) > 1:  # to the first number that does not fit
        first, second = np.array_split(flat, 2)
        flat = first if _cast_or_none(first, dtype) is None else second
    raise SignatureError(
        f"{name} holds {flat[0]}, which {dtype.name} cannot; convert the value or declare a "
        "wider dtype"
    )


def _cast_or_none(array: Array, dtype: np.dtype[Any]) -> Array | None:
    if dtype.kind in "biu" or dtype.name in ("float16", "float32", "float64"):
        usual = _WIDEST_INTEGERS.get(array.dtype.kind, array.dtype.char)
        return _core.convert(
            np.require(array, usual, ["ALIGNED", "ENSUREARRAY"]), dtype, array.shape
        )
    # The others are floats, which may round but not overflow. Some of 8 bits make NaN of infinity.
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, order="C")
        overflows = (np.isinf(cast) != np.isinf(array)) | (np.isnan(cast) != np.isnan(array))
    return None if overflows.any() else cast


def _box(value: Any, dtype: np.dtype[Any], wanted: Lead) -> Array:
    """Makes an object array with as many axes as are wanted. What lies deeper is an element."""
    if isinstance(value, np.ndarray) and wanted and value.ndim == len(wanted):
        _refuse_masked(value)
        shape, elements = list(value.shape), value.ravel().tolist()
    else:
        shape, elements = [], [value]
    for size in wanted[len(shape) :]:
        parts = list(map(rows_of, elements))
        if any(part is None for part in parts):
            raise ValueError(f"it needs {len(wanted)} levels of lists or array axes")
        lengths = {len(part) for part in parts}
        if len(lengths) > 1:
            raise ValueError(_UNEVEN)
        shape.append(lengths.pop() if lengths else size or 0)
        elements = [element for part in parts for element in part]
    if dtype.kind != "O":
        elements = [_text(element, dtype) for element in elements]
    return object_array(elements).reshape(shape)


def _text(element: Any, dtype: np.dtype[Any]) -> Any:
    if getattr(element, "shape", None) == () and not isinstance(element, str | bytes):
        element = as_array(element).item()
    if not isinstance(element, str if dtype.kind == "U" else bytes | bytearray):
        raise TypeError(f"it holds a {type(element).__name__}, not {dtype_name(dtype)}")
    return element


def blank(spec: Spec, lead: tuple[int, ...] = ()) -> Any:
    """Makes the smallest value that fits: zeros, empty text or None."""
    shape = lead + least_shape(spec)
    if not is_boxed(spec.dtype):
        return np.zeros(shape, spec.dtype)
    element = {"U": "", "S": b"", "O": None}[spec.dtype.kind]
    return np.full(shape, element, object) if shape else element


def split_rows(value: Any, lead: Lead, name: str) -> tuple[list[Any], Lead]:
    """A value for each row, in C order, and the leading sizes with every None settled."""
    rows = [value]
    settled = []
    for size in lead:
        parts = list(map(rows_of, rows))
        for given, part in zip(rows, parts, strict=True):
            if part is None:
                kind = type(given).__name__
                raise SignatureError(
                    f"{name} must be a list with a value for each item, not a {kind}"
                )
            size = len(part) if size is None else size
            if len(part) != size:
                raise SignatureError(f"{name} must have {size} values, not {len(part)}")
        settled.append(size or 0)
        rows = [row for part in parts for row in part]
    return rows, tuple(settled)


def object_array(elements: list[Any]) -> Array:
    """Makes an object array with one axis, whatever the elements are."""
    return np.fromiter(elements, object, len(elements))


def as_priorities(priorities: Any) -> Any:
    """Converts priorities to a form that the core checks: None, one number or an array."""
    if priorities is None or isinstance(priorities, float | int):
        return priorities
    return as_array(priorities)
