"""A batch of arrays whose sizes differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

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
        shape = self._largest_shape()
        if length is not None:
            if whole_number("length", length, 0) < shape[varying[0]]:
                raise ValueError(f"length is {length}, and the longest has {shape[varying[0]]}")
            shape[varying[0]] = length
        if is_boxed(self.spec.dtype):
            array = np.full(shape, fill, object)
        else:
            array = np.full(shape, coerce(fill, Spec((), self.spec.dtype), "fill"))
        mask = np.zeros(shape[: varying[-1] + 1], bool)
        _place(self, array, mask, side == "left")
        return array, mask

    def _largest_shape(self) -> list[int]:
        shapes = [
            part._largest_shape() if isinstance(part, Ragged) else part.shape for part in self
        ]
        return [len(self), *map(max, zip(least_shape(self.spec), *shapes, strict=True))]


def _place(part: Any, array: Array, mask: Array, at_end: bool) -> None:
    """Copies an array or a Ragged to the start or the end of each axis, and marks it as real."""
    if isinstance(part, Ragged):
        first_row = len(array) - len(part) if at_end else 0
        for row, child in enumerate(part, first_row):
            _place(child, array[row], mask[row], at_end)
        return
    region = tuple(
        slice(room - size, room) if at_end else slice(size)
        for size, room in zip(part.shape, array.shape, strict=True)
    )
    array[region] = part
    mask[region[: mask.ndim]] = True
