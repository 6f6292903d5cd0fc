"""Reading the new values that `handle.update` is given."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from shmreplay import _core
from shmreplay.data import nests
from shmreplay.data.fields import dotted
from shmreplay.data.nests import Nest, Path
from shmreplay.data.row_format import RowFormat
from shmreplay.data.values import Array, Lead, as_array, split_rows
from shmreplay.errors import SignatureError

_MOST_KNOWN_FIELDS = 64
_known_fields: WeakKeyDictionary[RowFormat, dict[Any, tuple[_core.Structure, tuple[int, ...]]]]
_known_fields = WeakKeyDictionary()
"""The nests of dicts that have been checked, by their top keys. The core takes them apart."""


StepValues = tuple[Array, Array, _core.RowPacker, list[Any], Lead, Array | None]
"""What the core's `update` takes: keys, starts, packer, values, lead, and how many steps each key
brings. The last is None if all bring alike, as the lead tells."""


def step_values(row: RowFormat, kind: str, keys: Any, fields: Nest, start: Any) -> StepValues:
    """Reads the arguments of an update of items of that kind. The core checks the leaves."""
    keys = as_array(keys)
    if keys.ndim != 1:
        raise ValueError(
            f"keys must have one axis, as info.key has, not the shape {keys.shape}; for one item "
            "pass [key], and give its fields a batch axis too"
        )
    starts = _starts(start, len(keys))
    leaves, values = given_leaves(row, fields)
    if not leaves:
        raise SignatureError(f"fields is empty; give some of {_mutable_names(row)}")
    packer = row.list_packer(leaves)
    if kind == "episodes":
        values, lengths = _join_episodes(row, dict(zip(leaves, values, strict=True)), len(keys))
        return keys, starts, packer, values, (int(lengths.sum()),), lengths
    lead = (len(keys), None) if kind == "windows" else (len(keys),)
    return keys, starts, packer, values, lead, None


def given_leaves(row: RowFormat, fields: Nest) -> tuple[tuple[int, ...], list[Any]]:
    """Returns the numbers of the leaves in `fields`, in order, and their values."""
    known = _known_fields.get(row) or _known_fields.setdefault(row, {})
    names = tuple(fields) if type(fields) is dict else ()
    if names in known:
        structure, leaves = known[names]
        values = structure.flatten(fields)
        if values is not None and type(None) not in map(type, values):
            return leaves, values
    given = dict(sorted(_given_leaves(row, row.schema.numbers, fields, ())))
    paths = [row.schema.paths[leaf] for leaf in given]
    if names and all(paths) and len(known) < _MOST_KNOWN_FIELDS:
        known[names] = _core.Structure(_dicts_of(paths)), tuple(given)
    return tuple(given), list(given.values())


def _dicts_of(paths: list[Path]) -> Nest:
    """Makes nested dicts that have each path's number at its end."""
    nest: dict[Any, Any] = {}
    for number, path in enumerate(paths):
        node = nest
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = number
    return nest


def _starts(start: Any, count: int) -> Array:
    if type(start) is int and start == 0:
        return np.zeros(count, np.int64)
    starts = as_array(start)
    if starts.dtype.kind not in "iu" and starts.size:
        raise TypeError(
            f"start must be a whole number of steps, or one for each key, not {start!r}"
        )
    if starts.shape not in ((), (count,)):
        raise ValueError(
            f"start must be one number, or one for each of the {count} keys, not of shape "
            f"{starts.shape}"
        )
    return np.broadcast_to(starts, (count,)).astype(np.int64)


def _given_leaves(
    row: RowFormat, structure: Nest, nest: Nest, path: Path
) -> Iterator[tuple[int, Any]]:
    """Yields the number and the value of each leaf that a part of `fields` has."""
    if nest is None:
        return
    if isinstance(structure, int):
        if structure not in row.roles.mutable:
            raise SignatureError(
                f"{nests.name_of(path)} is not mutable; give only {_mutable_names(row)}, or add "
                f"{dotted(path)!r} to the table's mutable="
            )
        yield structure, nest
        return
    declared = _children(structure) or {}
    given = _children(nest)
    if given is None:
        raise SignatureError(
            f"{nests.name_of(path) if path else 'fields'} must be a nest with some of "
            f"{_mutable_names(row)}, not a {type(nest).__name__}"
        )
    if isinstance(structure, tuple | list) and not isinstance(nest, Mapping):
        if len(given) != len(declared):
            raise SignatureError(
                f"{nests.name_of(path)} must have {len(declared)} parts, not {len(given)}; put "
                "None for those that stay as they are"
            )
        if type(nest) in (tuple, list):
            given = dict(zip(declared, nest, strict=True))
    for key, child in given.items():
        if key not in declared:
            raise SignatureError(
                f"{nests.name_of((*path, key))} is not in the signature; fields is nested as the "
                f"signature is, with some of {_mutable_names(row)}"
            )
        yield from _given_leaves(row, declared[key], child, (*path, key))


def _children(nest: Nest) -> dict[Any, Nest] | None:
    """Returns the parts of a container by their keys, or None for a leaf."""
    nest = nests.open_dataclass(nest)
    if isinstance(nest, Mapping):
        return dict(nest.items())
    if nests.is_namedtuple(nest):
        return dict(nest._asdict())
    return dict(enumerate(nest)) if isinstance(nest, tuple | list) else None


def _mutable_names(row: RowFormat) -> list[str]:
    return [dotted(row.schema.paths[leaf]) for leaf in row.roles.mutable]


def _join_episodes(row: RowFormat, given: dict[int, Any], count: int) -> tuple[list[Array], Array]:
    """Returns each leaf's steps end to end, and how many each key brings."""
    schema = row.schema
    values = []
    lengths = None
    for leaf, value in given.items():
        episodes, _ = split_rows(value, (count,), schema.names[leaf])
        steps = [schema.coerce(leaf, episode, (None,)) for episode in episodes]
        own_lengths = list(map(len, steps))
        if lengths is not None and own_lengths != lengths:
            raise SignatureError(
                f"{schema.names[leaf]} and {schema.names[min(given)]} must have as many steps as "
                "each other for each key; update them in separate calls"
            )
        lengths = own_lengths
        shape: Any = (0, *schema.specs[leaf].shape)
        values.append(np.concatenate([np.empty(shape, schema.specs[leaf].dtype), *steps]))
    return values, np.array(lengths, np.int64)
