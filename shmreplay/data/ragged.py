"""A batch of arrays whose sizes differ."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.common.arguments import whole_number
from shmreplay.data.spec import Spec, is_boxed, least_shape
from shmreplay.data.values import Array, coerce


class Ragged(Sequence[Any]):
    """A sequence of arrays whose sizes differ: the batch of a leaf with None in its shape.

    Where the steps of a window or an episode vary in size too, each element is itself a Ragged.

    Args:
        arrays: The elements.
        spec: What each of them fits.

    Raises:
        ValueError: The spec has no None in its shape.

    Example:
        >>> from shmreplay import Ragged, Spec
        >>> tokens = Ragged([np.array([5, 6]), np.array([7])], Spec((None,), "int64"))
        >>> array, mask = tokens.padded(fill=-1)
        >>> array.tolist(), mask.tolist()
        ([[5, 6], [7, -1]], [[True, True], [True, False]])
        >>> values, offsets = tokens.packed()
        >>> values.tolist(), offsets.tolist()
        ([5, 6, 7], [0, 2, 3])
    """

    def __init__(self, arrays: Iterable[Any], spec: Spec) -> None:
        if None not in spec.shape:
            raise ValueError(f"the spec of a Ragged needs None in its shape, unlike {spec}")
        self._arrays = list(arrays)
        self.spec = spec

    def __len__(self) -> int:
        return len(self._arrays)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._arrays)

    def __getitem__(self, index: Any) -> Any:
        found = self._arrays[index]
        return Ragged(found, self.spec) if isinstance(index, slice) else found

    def __repr__(self) -> str:
        return f"Ragged({len(self)} of {self.spec})"

    def padded(
        self, fill: Any = 0, *, length: int | None = None, side: str = "right"
    ) -> tuple[Array, Array]:
        """Pads the elements into one array, with each varying axis as long as its longest.

        Args:
            fill: The value of the padding.
            length: The size of the first axis that varies. Nothing is ever cut off.
            side: Where the padding goes: "left" or "right".

        Returns:
            The array, and a mask that is True at the real values. The mask has the batch axis and
            those up to the last that varies.

        Raises:
            SignatureError: The dtype cannot hold `fill`.
            ValueError: An element is longer than `length`.
        """
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {side!r}")
        varying = [axis + 1 for axis, size in enumerate(self.spec.shape) if size is None]
        dtype = np.dtype(object) if is_boxed(self.spec.dtype) else self.spec.dtype
        padder = _core.Padder(self, Ragged, dtype, least_shape(self.spec))
        shape = padder.largest_shape()
        if length is not None:
            length = whole_number("length", length, 0)
            if length < shape[varying[0]]:
                raise ValueError(f"length is {length}, and the longest has {shape[varying[0]]}")
            shape[varying[0]] = length
        if type(fill) in (int, float, bool):
            padding = _remembered_padding(fill, dtype, repr(fill))
        else:
            padding = _padding(fill, dtype)
        return padder.pad(shape, varying[-1] + 1, padding, side == "left")

    def packed(self) -> tuple[Any, Array]:
        """Joins the elements end to end, along the first axis that varies, with no padding.

        Where each element is a Ragged, the values of episodes are a Ragged of all their steps, and
        each step of a window is a sequence of its own.

        Returns:
            The values, and their int32 offsets, which start at 0 as `cu_seqlens` does. Along that
            axis, sequence n lies from `offsets[n]` up to `offsets[n + 1]`.

        Raises:
            ValueError: The elements differ in a later axis too, or int32 cannot hold their length.
        """
        axis = self.spec.shape.index(None)
        parts = self._arrays
        if parts and type(parts[0]) is not np.ndarray and all(isinstance(p, Ragged) for p in parts):
            steps = Ragged(itertools.chain.from_iterable(parts), parts[0].spec)
            return steps.packed() if axis else (steps, _core.offsets_along(parts, 0))
        dtype = object if is_boxed(self.spec.dtype) else self.spec.dtype
        offsets = _core.offsets_along(parts, axis)
        if not offsets[-1]:
            return np.empty(least_shape(self.spec), dtype), offsets
        if self.spec.shape.count(None) > 1:
            # An empty element need not have the others' sizes in a later axis that varies.
            parts = [part for part in parts if part.shape[axis]]
            later_sizes = sorted({part.shape[axis + 1 :] for part in parts})
            if len(later_sizes) > 1:
                raise ValueError(
                    f"only axis {axis} is packed, and after it the elements have the sizes "
                    f"{later_sizes[0]} and {later_sizes[-1]}; use padded()"
                )
        return np.concatenate(parts, axis, dtype=dtype, casting="unsafe"), offsets


def cut(steps: Array | Ragged, lengths: Array, spec: Spec) -> Ragged:
    """Cuts steps along their first axis, into sequences of these lengths. Nothing is copied."""
    if isinstance(steps, Ragged):
        bounds = itertools.pairwise([0, *lengths.cumsum().tolist()])
        return Ragged([steps[begin:end] for begin, end in bounds], spec)
    return Ragged(_core.split_array(steps, lengths), spec)


def concatenate(parts: Sequence[Any]) -> Any:
    """Joins batches of one leaf: arrays, Raggeds or lists."""
    if isinstance(parts[0], np.ndarray):
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        return np.concatenate(parts, out=_core.empty_batch(shape, parts[0].dtype))
    joined = itertools.chain.from_iterable(parts)
    return Ragged(joined, parts[0].spec) if isinstance(parts[0], Ragged) else list(joined)


def _padding(fill: Any, dtype: np.dtype[Any]) -> Array:
    return np.full((), fill, object) if dtype.hasobject else coerce(fill, Spec((), dtype), "fill")


@functools.lru_cache(maxsize=64)
def _remembered_padding(fill: float, dtype: np.dtype[Any], _text: str) -> Array:
    """The text tells apart numbers that are equal, such as 0.0 and -0.0."""
    return _padding(fill, dtype)
