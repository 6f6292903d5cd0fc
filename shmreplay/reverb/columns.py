"""The values that a writer holds, and the selections of them that make up an item."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shmreplay.data.nests import Path
from shmreplay.data.values import Array
from shmreplay.reverb import forms, leaves
from shmreplay.reverb.destination import Episode
from shmreplay.reverb.leaves import Kind, Value

_new = object.__new__
_EXPIRED = (
    "a reference has expired: its column has received num_keep_alive_refs newer values, or was "
    "cleared by end_episode"
)


class Reference:
    """One value of one step. It lets go of the value when it expires."""

    __slots__ = ("episode", "kind", "value")

    def __init__(self, value: Value, kind: Kind, episode: Episode) -> None:
        self.value = value
        self.kind = kind
        self.episode = episode

    @property
    def expired(self) -> bool:
        return self.value is None

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.kind[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kind[1]

    def numpy(self) -> Array:
        if self.expired:
            raise RuntimeError(_EXPIRED)
        return np.array(self.value)


class TrajectoryColumn:
    """Some steps of one leaf, in any order. Indexing a leaf of `writer.history` gives one.

    Args:
        data_references: The steps, as iterating over a leaf of the history or a column gives them.
        squeeze: Whether the column is one step with no time axis.
        path: Where the leaf lies in a step, for error messages.

    Raises:
        ValueError: A step has no value, or the steps differ in dtype or shape.

    Example:
        >>> writer = client.trajectory_writer(num_keep_alive_refs=3)
        >>> for step in range(3):
        ...     writer.append(step)
        >>> column = shmreplay.TrajectoryColumn(reversed(list(writer.history)))
        >>> column.numpy()
        array([2, 1, 0])
    """

    __slots__ = ("_references", "is_squeezed")

    def __init__(
        self,
        data_references: Iterable[Reference],
        *,
        squeeze: bool = False,
        path: Path | None = None,
    ) -> None:
        references = list(data_references)
        name = f"the column at {path}" if path else "a column"
        if squeeze and len(references) != 1:
            raise ValueError(f"{name} needs one reference to be squeezed, not {len(references)}")
        for reference in references:
            if reference is None:
                raise ValueError(f"{name} cannot hold None: that step has no value, or has expired")
            if not isinstance(reference, Reference):
                raise TypeError(
                    f"{name} is made of the references that iterating over a writer's history "
                    f"gives, not of {type(reference).__name__}"
                )
            if reference.kind != references[0].kind:
                raise ValueError(
                    f"{name} cannot hold both {leaves.describe(references[0].kind)} and "
                    f"{leaves.describe(reference.kind)}"
                )
        self._references = references
        self.is_squeezed = bool(squeeze)

    def __len__(self) -> int:
        return len(self._references)

    def __iter__(self) -> Iterator[Reference]:
        return iter(self._references)

    def __getitem__(self, index: int | slice | Sequence[int]) -> TrajectoryColumn:
        if isinstance(index, slice):
            return column_of(self._references[index], False)
        numbers, squeeze = parse_index(index)
        return column_of([self._references[number] for number in numbers], squeeze)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the leaf that the column makes in an item."""
        step = self._first().shape
        return step if self.is_squeezed else (len(self), *step)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the steps."""
        return self._first().dtype

    def _first(self) -> Reference:
        if not self._references:
            raise ValueError("the column is empty")
        return self._references[0]

    def numpy(self) -> Array:
        """Copies the steps into one array.

        Raises:
            RuntimeError: A step has expired.
        """
        if self.is_squeezed or not self._references:
            return self._first().numpy()
        return leaves.stack_alike([reference.numpy() for reference in self._references])

    def __repr__(self) -> str:
        return f"TrajectoryColumn({len(self)} steps, squeeze={self.is_squeezed})"


def column_of(references: list[Reference], squeeze: bool) -> TrajectoryColumn:
    """Makes a column without the checks, from references that come from one leaf."""
    column = _new(TrajectoryColumn)
    column._references = references
    column.is_squeezed = squeeze
    return column


def parse_index(index: Any) -> tuple[list[int], bool]:
    """Returns the numbers in an integer or a list of them, and whether to squeeze."""
    if isinstance(index, list) or (isinstance(index, np.ndarray) and index.ndim == 1):
        return [operator.index(number) for number in index], False
    if not hasattr(index, "__index__"):
        raise TypeError(
            f"steps are selected by an integer, a slice or a list, not by a {type(index).__name__}"
        )
    return [operator.index(index)], True


def collect(columns: list[Any]) -> tuple[list[Value], int, list[Episode]]:
    """Returns the leaves of the item that these columns make, its form, and its episodes."""
    values = []
    episodes: dict[Episode, None] = {}
    squeezed = 0
    for column in columns:
        if not isinstance(column, TrajectoryColumn):
            raise TypeError(
                "the leaves of a trajectory must be columns, such as writer.history['x'][-1], "
                f"not {type(column).__name__}"
            )
        references = column._references
        for reference in references:
            if reference.value is None:
                raise ValueError(_EXPIRED)
            episodes[reference.episode] = None
        if column.is_squeezed:
            squeezed += 1
            values.append(references[0].value)
        elif references:
            values.append(leaves.stack_alike([reference.value for reference in references]))
        else:
            raise ValueError(f"column {len(values)} of the trajectory is empty")
    if not values:
        raise ValueError("a trajectory needs at least one column")
    if squeezed == len(values):
        return values, forms.UNTIMED, list(episodes)
    return values, forms.MIXED if squeezed else forms.STEPS, list(episodes)
