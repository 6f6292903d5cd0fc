"""Reverb's view of a value: lists are nests, None is a leaf, and nothing is ever cast."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from shmreplay import _core
from shmreplay.data import nests
from shmreplay.data.nests import Nest, Path
from shmreplay.data.spec import Spec, dtype_name, is_boxed
from shmreplay.data.values import Array, as_array, object_array

Value = Any
"""A C-contiguous array or a NumPy scalar that nobody changes. Strings are in object arrays."""
Kind = tuple[np.dtype[Any], tuple[int, ...]]
"""The dtype and shape of a value."""
Plan = TypeVar("Plan")

_NUMBER_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))
_NUMBER_TYPES = frozenset(dtype.type for dtype in _NUMBER_DTYPES)
_PYTHON_NUMBERS = {float: np.float64, bool: np.bool_}
_REMEMBERED_STRUCTURES = 8
_NONE = object()


def take_apart(nest: Nest) -> tuple[Nest, list[Path], list[Any]]:
    """Returns the nest with each leaf's number in its place, the leaves' paths, and the leaves."""
    paths: list[Path] = []
    leaves: list[Any] = []

    def number(path: Path, leaf: Any) -> int:
        paths.append(path)
        leaves.append(None if leaf is _NONE else leaf)
        return len(leaves) - 1

    numbers = nests.transform(nest, number, lambda node: _NONE if node is None else node)
    return numbers, paths, leaves


def map_leaves(nest: Nest, make: Callable[[int], Any]) -> Nest:
    """Returns a nest of the same structure, with `make(number)` for each leaf."""
    numbers, paths, _ = take_apart(nest)
    return _core.Structure(numbers).unflatten([make(number) for number in range(len(paths))])


class Flattener(Generic[Plan]):
    """Takes nests apart natively when they repeat a structure, which a writer's nests do.

    `make_plan(numbers, paths)` works out what its owner needs to know about a structure.
    """

    def __init__(self, make_plan: Callable[[Nest, list[Path]], Plan]) -> None:
        self._make_plan = make_plan
        self._known: list[tuple[type, _core.Structure, Plan]] = []
        self._leaf_types: set[type] = set()

    def flatten(self, nest: Nest) -> tuple[Plan, list[Any]]:
        for root_type, structure, plan in self._known:
            leaves = structure.flatten(nest) if type(nest) is root_type else None
            # The core takes whatever lies at a leaf's place for a leaf, even another nest.
            if leaves is not None and self._leaf_types.issuperset(map(type, leaves)):
                return plan, leaves
        numbers, paths, leaves = take_apart(nest)
        plan = self._make_plan(numbers, paths)
        self._leaf_types.update(map(type, leaves))
        newest = (type(nest), _core.Structure(numbers), plan)
        self._known = [newest, *self._known[: _REMEMBERED_STRUCTURES - 1]]
        return plan, leaves


def outline(numbers: Nest, paths: list[Path]) -> tuple[_core.Structure, list[Path]]:
    """Makes the plan for a `Flattener` whose owner only names leaves, and rebuilds nests."""
    return _core.Structure(numbers), paths


def copy_of(leaf: Any, path: Path) -> Value:
    """Returns the value that Reverb would store for the leaf."""
    kind = type(leaf)
    if kind is np.ndarray:
        if leaf.dtype in _NUMBER_DTYPES:
            return leaf.copy()
    elif kind in _NUMBER_TYPES:
        return leaf
    elif kind in _PYTHON_NUMBERS:
        return _PYTHON_NUMBERS[kind](leaf)
    try:
        array = np.array(leaf, object) if isinstance(leaf, str | bytes) else as_array(leaf)
        if array.dtype.kind in "biufc" or not is_boxed(Spec((), array.dtype).dtype):
            return array.astype(array.dtype.newbyteorder("="), order="C")
        return object_array([_as_bytes(element) for element in array.flat]).reshape(array.shape)
    except TypeError as error:
        raise TypeError(f"{nests.name_of(path)} cannot be written: {error}") from None


def _as_bytes(element: Any) -> bytes:
    if isinstance(element, str):
        return element.encode()
    if isinstance(element, bytes):
        return bytes(element)
    raise TypeError(
        f"it holds a {type(element).__name__}, and Reverb's calls take arrays, numbers of up to 64 "
        "bits and strings; handle.insert can store any object"
    )


def as_value(leaf: Any) -> Array:
    """Makes an array of a leaf that was read. A lone string becomes one with no axes."""
    return np.array(leaf, object) if isinstance(leaf, str | bytes) else np.asarray(leaf)


def stack(values: Sequence[Value], name: str) -> Array:
    """Stacks values, and refuses those of several kinds, which NumPy would cast."""
    kinds = dict.fromkeys((value.dtype, value.shape) for value in values)
    if len(kinds) > 1:
        first, second, *_ = map(describe, kinds)
        raise ValueError(f"{name} cannot be stacked: it holds both {first} and {second}")
    return stack_alike(values)


def stack_alike(values: Sequence[Value]) -> Array:
    # np.array is several times as fast, but takes an object array with no axes for an object.
    return np.stack(values) if values[0].dtype.hasobject else np.array(values)


def fits(dtype: np.dtype[Any], shape: tuple[int, ...], spec: Spec) -> bool:
    return (
        (dtype == spec.dtype or (dtype.hasobject and is_boxed(spec.dtype)))
        and len(shape) == len(spec.shape)
        and all(size in (None, found) for size, found in zip(spec.shape, shape, strict=True))
    )


def describe(kind: tuple[np.dtype[Any], Sequence[int | None]]) -> str:
    dtype, shape = kind
    return f"{'string' if dtype.hasobject else dtype_name(dtype)} of shape {tuple(shape)}"
