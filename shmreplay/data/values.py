"""From the values that users pass to arrays of exactly the declared shape and dtype."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmreplay.data.spec import MOST_ITEM_BYTES, Spec, dtype_name, is_boxed
from shmreplay.errors import SignatureError

Array = NDArray[Any]
Lead = tuple[int | None, ...]
"""The sizes of the axes in front of a leaf's own. None is any size."""


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> Array:
    """Shares the memory of an array or a CPU tensor."""
    if type(value) is np.ndarray:
        return value
    if is_tensor(value):
        return _tensor_as_array(value)
    if hasattr(value, "filled") and np.ma.is_masked(value):
        raise ValueError("it has masked elements; pass value.filled(...)")
    return np.asarray(value)


def _tensor_as_array(tensor: Any) -> Array:
    if tensor.device.type != "cpu":
        raise ValueError(f"the tensor is on {tensor.device}; pass tensor.cpu()")
    tensor = tensor.detach().resolve_conj().resolve_neg()
    torch = sys.modules["torch"]
    if tensor.is_floating_point() and tensor.itemsize <= 2 and tensor.dtype != torch.float16:
        bits: Array = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.uint8).numpy()
        return bits.view(Spec((), tensor.dtype).dtype)
    array: Array = tensor.numpy()
    return array


def coerce(value: Any, spec: Spec, name: str, lead: Lead = ()) -> Array:
    """A C-contiguous array that fits the spec, or SignatureError. Text comes as an object array."""
    shape, dtype = lead + spec.shape, spec.dtype
    boxed = is_boxed(dtype)
    if type(value) is np.ndarray and value.dtype == dtype and not boxed:
        array = value
    else:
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
    if size > MOST_ITEM_BYTES:
        raise SignatureError(
            f"{name} takes {size:,} bytes, and the limit for an item is {MOST_ITEM_BYTES:,}; "
            "split it into several items"
        )


def _numbers(value: Any, dtype: np.dtype[Any], shape: Lead) -> Array:
    if value is None or isinstance(value, str | bytes | Mapping):
        raise TypeError(f"it is {'None' if value is None else 'a ' + type(value).__name__}")
    array = _from_lists(value, dtype, shape) if isinstance(value, list | tuple) else as_array(value)
    if array.dtype.kind == "O":
        return _unbox_numbers(array, dtype)
    if array.dtype.kind not in "biufc" and not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"it has dtype {array.dtype}")
    return array


def _from_lists(lists: Any, dtype: np.dtype[Any], shape: Lead) -> Array:
    first = lists
    for _ in range(len(shape) + 1):  # one level too many gets the error that shows both shapes
        first = first[0] if isinstance(first, list | tuple) and first else None
    if isinstance(first, list | tuple):  # refused before NumPy walks through all of it
        raise ValueError(f"it has more levels of lists than the shape {shape} has axes")
    array = np.asarray(lists)
    if array.size == 0:  # empty lists cannot show the sizes of the axes below them
        return array.reshape(array.shape + tuple(size or 0 for size in shape[array.ndim :]))
    if array.dtype.kind == "f" and dtype.kind in "iu" and float(abs(array).max()) >= 2**53:
        return np.array(lists, object)  # beside a float, a large integer has been rounded
    return array


def _unbox_numbers(array: Array, dtype: np.dtype[Any]) -> Array:
    """For an object array, which is what NumPy makes of integers beyond 64 bits."""
    elements = [part[()] if isinstance(part, np.ndarray) else part for part in array.flat]
    for element in elements:
        if not isinstance(element, int | float | np.integer | np.floating | np.bool_):
            raise TypeError(f"it holds a {type(element).__name__}")
    try:
        if dtype.kind not in "iu":
            return np.array(elements, np.float64).reshape(array.shape)
        limits = np.iinfo(dtype)
        for element in elements:
            if int(element) != element or not limits.min <= int(element) <= limits.max:
                raise ValueError(f"{dtype.name} cannot hold {element}")
    except OverflowError as error:
        raise ValueError(str(error)) from error
    return np.array(list(map(int, elements)), dtype).reshape(array.shape)


def _cast(array: Array, dtype: np.dtype[Any], name: str) -> Array:
    if dtype.isbuiltin == 1 and np.can_cast(array.dtype, dtype):
        return array.astype(dtype, order="C")
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise SignatureError(f"{name} is complex, and {dtype.name} is not")
    if array.dtype.kind not in "biufc" or (array.dtype.itemsize < 4 and array.dtype.kind == "f"):
        array = array.astype(np.float32)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, order="C")
        if dtype.kind == "b":
            lost = (array != 0) & (array != 1)
        elif dtype.kind not in "iu":
            # Some 8-bit floats have no infinity, and make NaN of it.
            lost = (np.isinf(cast) != np.isinf(array)) | (np.isnan(cast) != np.isnan(array))
        elif array.dtype.kind == "f":
            limits = np.iinfo(dtype)  # both bounds are powers of two, and so exact as floats
            inside = (array >= float(limits.min)) & (array < float(limits.max + 1))
            lost = ~inside | (array != np.trunc(array))
        else:
            lost = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
    if lost.any():
        raise SignatureError(
            f"{name} holds {array[lost].flat[0]}, which {dtype.name} cannot; convert the value "
            "or declare a wider dtype"
        )
    return cast


def _box(value: Any, dtype: np.dtype[Any], wanted: Lead) -> Array:
    """An object array with as many axes as are wanted: what lies deeper is an element."""
    if isinstance(value, np.ndarray) and wanted and value.ndim == len(wanted):
        shape, elements = list(value.shape), value.ravel().tolist()
    else:
        shape, elements = [], [value]
    for size in wanted[len(shape) :]:
        if not all(isinstance(part, list | tuple) or np.ndim(part) for part in elements):
            raise ValueError(f"it needs {len(wanted)} levels of lists or array axes")
        lengths = {len(part) for part in elements}
        if len(lengths) > 1:
            raise ValueError("its rows differ in length")
        shape.append(lengths.pop() if lengths else size or 0)
        elements = [element for part in elements for element in part]
    if dtype.kind != "O":
        elements = [_text(element, dtype) for element in elements]
    return object_array(elements).reshape(shape)


def _text(element: Any, dtype: np.dtype[Any]) -> Any:
    if getattr(element, "shape", None) == () and not isinstance(element, str | bytes):
        element = as_array(element).item()
    if not isinstance(element, str if dtype.kind == "U" else bytes | bytearray):
        raise TypeError(f"it holds a {type(element).__name__}, not {dtype_name(dtype)}")
    return element


def object_array(elements: list[Any]) -> Array:
    """One axis, whatever the elements are."""
    return np.fromiter(elements, object, len(elements))


def as_priorities(priorities: Any) -> Any:
    """None, one number or an array: the forms in which the core checks them."""
    if priorities is None or isinstance(priorities, float | int):
        return priorities
    return as_array(priorities)
