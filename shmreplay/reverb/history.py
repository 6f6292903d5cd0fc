"""The recent steps of a writer, as a column for each leaf that it has seen."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from shmreplay import _core
from shmreplay.data import nests
from shmreplay.data.nests import Nest, Path
from shmreplay.reverb import leaves
from shmreplay.reverb.columns import Reference, TrajectoryColumn, column_of, parse_index
from shmreplay.reverb.destination import Episode
from shmreplay.reverb.leaves import Flattener, Kind, Value, copy_of


class _NoSuchStepError(ValueError, IndexError):
    """Reverb raises ValueError for a step that is too old, and IndexError for one to come."""


class Timeline:
    """The count of steps, which the columns of one history share."""

    __slots__ = ("length",)

    def __init__(self) -> None:
        self.length = 0
        """The steps since the buffers were cleared, an open one included."""


class ColumnHistory:
    """A leaf of `writer.history`. Indexing it gives a `TrajectoryColumn`."""

    __slots__ = ("_alive", "_end", "_keep", "_kind", "_path", "_steps", "_timeline")

    def __init__(self, path: Path, keep: int, timeline: Timeline) -> None:
        self._path = path
        self._keep = keep
        self._timeline = timeline
        self._kind: Kind | None = None
        self._alive: collections.deque[Reference] = collections.deque()
        # The steps before `_end`, with None in the gaps. Later ones are all gaps.
        self._steps: collections.deque[Reference | None] = collections.deque(maxlen=keep)
        self._end = 0

    def __len__(self) -> int:
        return self._timeline.length

    def __iter__(self) -> Iterator[Reference | None]:
        return map(self._find, range(len(self)))

    def _find(self, step: int) -> Reference | None:
        if max(0, self._timeline.length - self._keep) <= step < self._end:
            back = self._end - step
            return self._steps[-back] if back <= len(self._steps) else None
        return None

    def __getitem__(self, index: int | slice | Sequence[int]) -> TrajectoryColumn:
        length = self._timeline.length
        if type(index) is int and self._end == length and -len(self._steps) <= index < 0:
            reference = self._steps[index]  # the usual case, and so the short way
            if reference is not None:
                return column_of([reference], True)
        elif isinstance(index, slice):
            # Unlike a list's, this slice is never quietly shorter than its start asks for.
            if index.start is not None and index.start < -length:
                raise self._missing(index.start + length, index)
            return column_of(self._select(range(*index.indices(length)), index), False)
        numbers, squeeze = parse_index(index)
        steps = [number + length if number < 0 else number for number in numbers]
        return column_of(self._select(steps, index), squeeze)

    def _select(self, steps: Sequence[int], index: Any) -> list[Reference]:
        held = self._steps
        first = self._end - len(held)
        oldest = max(first, self._timeline.length - self._keep)
        references = []
        for step in steps:
            reference = held[step - first] if oldest <= step < self._end else None
            if reference is None:
                raise self._missing(step, index)
            references.append(reference)
        return references

    def _last(self, offsets: range) -> list[Reference] | None:
        """Returns the steps at these negative indices, or None unless they all have values."""
        found: list[Any] = [self._find(self._timeline.length + offset) for offset in offsets]
        return found if all(found) else None

    def _missing(self, step: int, index: Any) -> Exception:
        if not 0 <= step < len(self):
            reason = f"the history has {len(self)} steps"
        elif step < len(self) - self._keep:
            reason = f"step {step} has expired, as num_keep_alive_refs is {self._keep}"
        else:
            reason = f"step {step} has None there"
        return _NoSuchStepError(f"cannot take [{index}] of {nests.name_of(self._path)}: {reason}")

    def _check(self, value: Value, step: int) -> None:
        name = nests.name_of(self._path)
        if self._end > step:
            raise ValueError(f"{name} has already been set in this step, which is still open")
        if self._kind not in (None, (value.dtype, value.shape)):
            assert self._kind
            raise ValueError(
                f"{name} (path {self._path}) is {leaves.describe((value.dtype, value.shape))}, and "
                f"its first value was {leaves.describe(self._kind)}; they must be the same"
            )

    def _resize(self, keep: int) -> None:
        self._keep = keep
        self._steps = collections.deque(self._steps, keep)
        while len(self._alive) > keep:
            self._alive.popleft().value = None

    def _clear(self) -> None:
        while self._alive:
            self._alive.pop().value = None
        self._steps.clear()
        self._end = 0

    def __repr__(self) -> str:
        return f"ColumnHistory(path={self._path}, steps={len(self)})"


class _Columns(dict[Path, ColumnHistory]):
    def __init__(self, keep: int, timeline: Timeline) -> None:
        self._keep, self._timeline = keep, timeline

    def __missing__(self, path: Path) -> ColumnHistory:
        return self.setdefault(path, ColumnHistory(path, self._keep, self._timeline))

    def plan(self, numbers: Nest, paths: list[Path]) -> StepPlan:
        columns = [self[path] for path in paths]
        return StepPlan(columns, _core.Structure(numbers).unflatten(columns))


class StepPlan:
    """Where the leaves of steps of one structure go."""

    def __init__(self, columns: list[ColumnHistory], nest: Nest) -> None:
        self.columns, self.nest = columns, nest
        self.merged = False


class History:
    def __init__(self, keep: int) -> None:
        self._timeline = Timeline()
        self._columns = _Columns(keep, self._timeline)
        self._flatten = Flattener(self._columns.plan).flatten
        self._structure: _core.Structure | None = None
        self._shown: list[ColumnHistory] = []
        self._episode = Episode()
        self.episode_steps = 0
        self.step_is_open = False

    def __len__(self) -> int:
        return self._timeline.length

    def nest(self) -> Nest:
        """Returns the columns, in the union of all the structures seen."""
        if self._structure is None:
            raise RuntimeError("there is no history before the first append")
        return self._structure.unflatten(self._shown)

    def append(self, data: Nest, partial_step: bool) -> None:
        """Adds a step. If it is refused, nothing has changed."""
        plan, given = self._flatten(data)
        self.append_leaves(plan, given, partial_step)

    def plan(self, numbers: Nest, paths: list[Path]) -> StepPlan:
        return self._columns.plan(numbers, paths)

    def append_leaves(self, plan: StepPlan, given: list[Any], partial_step: bool) -> None:
        step = self._timeline.length - self.step_is_open
        is_known = plan.merged
        cells = []
        for column, leaf in zip(plan.columns, given):  # noqa: B905 (strict= doubles the cost)
            if leaf is not None:
                value = copy_of(leaf, column._path)
                if (value.dtype, value.shape) != column._kind or column._end > step:
                    column._check(value, step)
                    is_known = False
                cells.append((column, value))
        if not is_known:
            self._add_columns(plan, cells)
        episode_steps = self.episode_steps + (not partial_step)
        try:
            self._store(cells, step, episode_steps, bool(partial_step))
        except BaseException:  # Ctrl-C must not leave half a step
            self._store(cells, step, episode_steps, bool(partial_step))
            raise

    def _store(
        self, cells: list[tuple[ColumnHistory, Value]], step: int, episode_steps: int, is_open: bool
    ) -> None:
        """Adds checked values. It can be repeated after an interrupt, as `_end` is set first."""
        episode = self._episode
        for column, value in cells:
            if column._end != step:
                if column._end > step:
                    continue
                gap = itertools.repeat(None, min(step - column._end, column._keep))
                column._end = step
                column._steps.extend(gap)
            reference = Reference(value, column._kind, episode)  # type: ignore[arg-type]
            column._end = step + 1
            column._steps.append(reference)
            column._alive.append(reference)
            while len(column._alive) > column._keep:
                column._alive.popleft().value = None
        self._timeline.length = step + 1
        self.step_is_open = is_open
        self.episode_steps = episode_steps

    def _add_columns(self, plan: StepPlan, cells: list[tuple[ColumnHistory, Value]]) -> None:
        """Takes in a step's new fields, and the first values of columns."""
        union = plan.nest
        if self._structure is not None:
            union = _merge(self.nest(), union, {column for column, _ in cells}, ())
        numbers, _, shown = leaves.take_apart(union)
        self._structure = _core.Structure(numbers)
        self._shown = shown
        plan.merged = True
        for column, value in cells:
            column._kind = (value.dtype, value.shape)

    def resize(self, path: Path, keep: int) -> None:
        self._columns[path]._resize(keep)

    def end_episode(self, clear_buffers: bool) -> None:
        self._episode = Episode()
        self.episode_steps = 0
        self.step_is_open = False
        if not clear_buffers:
            return
        try:
            self._clear()
        except BaseException:  # Ctrl-C must not leave some columns in the old episode
            self._clear()
            raise

    def _clear(self) -> None:
        self._timeline.length = 0
        for column in self._columns.values():
            column._clear()


def _merge(old: Nest, new: Nest, filled: set[ColumnHistory], path: Path) -> Nest:
    """Unites two nests of columns. A column that has only ever held None yields to a nest."""
    if old is new:
        return old
    for one, other in ((old, new), (new, old)):
        if isinstance(one, ColumnHistory) and one._kind is None and one not in filled:
            return other
    old, new = nests.open_dataclass(old), nests.open_dataclass(new)
    ours, theirs = _children(old), _children(new)
    if ours is not None and theirs is not None:
        for key, child in theirs.items():
            ours[key] = _merge(ours[key], child, filled, (*path, key)) if key in ours else child
        for model in (old, new):
            if isinstance(model, dict):
                return ours
            if list(_children(model) or ()) == list(ours):
                children = list(ours.values())
                return children if isinstance(model, list) else tuple.__new__(type(model), children)
    raise ValueError(
        f"{nests.name_of(path)} was {_describe(old)} before, and is now {_describe(new)}"
    )


def _children(nest: Nest) -> dict[Any, Nest] | None:
    if isinstance(nest, ColumnHistory):
        return None
    if isinstance(nest, dict):
        return dict(nest)
    return dict(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True))


def _describe(nest: Nest) -> str:
    children = _children(nest)
    return "a leaf" if children is None else f"a {type(nest).__name__} of {list(children)}"
