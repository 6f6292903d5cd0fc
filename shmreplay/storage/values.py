"""From the values that users pass to arrays of exactly the declared shape and dtype."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmreplay.errors import SignatureError
from shmreplay.storage.spec import MOST_ITEM_BYTES, Spec, dtype_name, is_boxed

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
    shape = lead + spec.shape
    try:
        array = _box(value, spec, len(shape)) if is_boxed(spec.dtype) else _numbers(value, spec)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SignatureError(f"{name} does not fit {spec}: {error}") from error
    if array.shape == (0,) and isinstance(value, list | tuple) and shape:
        array = array.reshape(0, *(size or 0 for size in shape[1:]))
    if array.ndim != len(shape) or any(
        size is not None and size != found for size, found in zip(shape, array.shape, strict=True)
    ):
        raise SignatureError(f"{name} must have shape {shape}, not {array.shape}")
    check_size(math.prod(array.shape[len(lead) :]) * spec.dtype.itemsize, name)
    if array.dtype != spec.dtype and not is_boxed(spec.dtype):
        array = _cast(array, spec.dtype, name)
    return array if array.flags.c_contiguous else array.copy()


def check_size(size: int, name: str) -> None:
    if size > MOST_ITEM_BYTES:
        raise SignatureError(
            f"{name} takes {size:,} bytes, and the limit for an item is {MOST_ITEM_BYTES:,}; "
            "split it into several items"
        )


def _numbers(value: Any, spec: Spec) -> Array:
    if value is None or isinstance(value, Mapping | str | bytes):
        raise TypeError(f"it is {'None' if value is None else 'a ' + type(value).__name__}")
    array = as_array(value)
    if isinstance(value, list | tuple) and array.dtype.kind == "f" and spec.dtype.kind in "iu":
        array = np.array(value, object)  # beside a float, a large integer would be rounded
    if array.dtype.kind == "O":
        return _unbox_numbers(array, spec.dtype)
    if not np.can_cast(array.dtype, np.clongdouble) and not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"it has dtype {array.dtype}")
    return array


def _unbox_numbers(array: Array, dtype: np.dtype[Any]) -> Array:
    """For an object array, which is what NumPy makes of integers beyond 64 bits."""
    elements = array.ravel().tolist()
    whole = dtype.kind in "iu"
    for element in elements:
        if not isinstance(element, int | float | np.number | np.bool_):
            raise TypeError(f"it holds a {type(element).__name__}")
        if whole and not (
            np.mod(element, 1) == 0 and np.iinfo(dtype).min <= int(element) <= np.iinfo(dtype).max
        ):
            raise ValueError(f"{dtype.name} cannot hold {element}")
    try:
        numbers = [int(element) if whole else float(element) for element in elements]
    except OverflowError as error:
        raise ValueError(str(error)) from error
    return np.array(numbers, dtype if whole else np.float64).reshape(array.shape)


def _cast(array: Array, dtype: np.dtype[Any], name: str) -> Array:
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise SignatureError(f"{name} is complex, and {dtype.name} is not")
    if array.dtype.kind not in "biufc" or (array.dtype.itemsize < 4 and array.dtype.kind == "f"):
        array = array.astype(np.float32)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, order="C")
        if dtype.kind == "b":
            lost = (array != 0) & (array != 1)
        elif dtype.kind not in "iu":
            lost = np.isfinite(array) & ~np.isfinite(cast)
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


def _box(value: Any, spec: Spec, axes: int) -> Array:
    """An object array with that many axes: what lies deeper is an element."""
    shape: list[int] = []
    elements = [value]
    for _ in range(axes):
        if not all(isinstance(part, list | tuple) or np.ndim(part) for part in elements):
            raise ValueError(f"it needs {axes} levels of lists or array axes")
        lengths = {len(part) for part in elements}
        if len(lengths) > 1:
            raise ValueError("its rows differ in length")
        shape.append(lengths.pop() if lengths else 0)
        elements = [element for part in elements for element in part]
    if spec.dtype.kind != "O":
        elements = [_text(element, spec.dtype) for element in elements]
    return object_array(elements).reshape(shape)


def _text(element: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(element, np.ndarray) and element.ndim == 0:
        element = element.item()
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
