"""Nests: dicts, tuples, lists, namedtuples and dataclasses of leaves. None is an empty nest.

Leaves are numbered as Reverb numbers them: dicts by sorted key, and sequences by position.
A dataclass is handled as a namedtuple of its fields, from which the core builds it again.
Attaching goes through here, and cannot afford the time that importing optree takes.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import numbers
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shmreplay.errors import SignatureError

Nest = Any
Path = tuple[str | int, ...]

MOST_DEPTH = 32
MOST_LEAVES = 65_536

# A process gets its own classes back, and stand-ins for those that it has never shown us. Classes
# may share a name and fields, so each has an origin: "module:qualified name:serial number".
_Outline = tuple[str, tuple[str, ...]]
_origins: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_shown: weakref.WeakValueDictionary[tuple[str, _Outline], type] = weakref.WeakValueDictionary()
_serial_numbers: dict[tuple[str, _Outline], Iterator[int]] = {}
_latest_shown: dict[_Outline, type] = {}
_stand_ins: dict[tuple[str, _Outline], type] = {}


def is_namedtuple(nest: Nest) -> bool:
    """Whether it is a tuple with named fields."""
    return isinstance(nest, tuple) and hasattr(nest, "_fields")


def is_dataclass_nest(nest: Nest) -> bool:
    """Whether it is a dataclass that is no other kind of container, and no kind of leaf."""
    kind = type(nest)
    if not hasattr(kind, "__dataclass_fields__"):
        return False
    if isinstance(nest, Mapping | Sequence | numbers.Number) or hasattr(kind, "__array__"):
        return False
    if hasattr(nest, "shape") and hasattr(nest, "dtype"):
        return False
    return not kind.__module__.startswith("shmreplay.")  # such as the leaves of a pattern


def open_dataclass(nest: Nest, path: Path = ()) -> Nest:
    """Returns a dataclass as a namedtuple of its fields, and anything else as it is."""
    if not is_dataclass_nest(nest):
        return nest
    kind: type = type(nest)
    namedtuple = _namedtuple_for(kind)
    for field in namedtuple._fields:
        if not hasattr(nest, field):
            raise SignatureError(f"{name_of((*path, field))} is missing")
    return tuple.__new__(namedtuple, [getattr(nest, field) for field in namedtuple._fields])


def is_batch_dataclass(nest: Nest) -> bool:
    """Whether it is a dataclass that a signature or an item has had as a nest, as batches are."""
    if not is_dataclass_nest(nest):
        return False
    kind: type = type(nest)
    return (kind.__name__, _namedtuple_for(kind)._fields) in _latest_shown


def close_dataclass(fields: Any) -> Nest:
    """Makes a dataclass of a namedtuple from `open_dataclass`, and does not run its `__init__`."""
    nest = object.__new__(fields.__shmreplay_dataclass__)
    for name, value in zip(fields._fields, fields, strict=True):
        object.__setattr__(nest, name, value)
    return nest


@functools.lru_cache(maxsize=1024)
def _namedtuple_for(dataclass: type) -> Any:
    fields = tuple(field.name for field in dataclasses.fields(dataclass))
    namedtuple = _make_stand_in(dataclass.__name__, fields)
    namedtuple.__shmreplay_dataclass__ = dataclass  # see binding/structure.cpp
    return namedtuple


def name_of(path: Path) -> str:
    """Returns what a message calls this part of an item."""
    return "field " + repr(".".join(map(str, path))) if path else "the item"


def sorted_keys(mapping: Mapping[Any, Any]) -> list[Any]:
    """Returns the keys in the order in which their leaves are numbered: integers first."""
    return sorted(mapping.keys(), key=lambda key: (isinstance(key, str), key))


def transform(
    nest: Nest,
    change: Callable[[Path, Any], Any],
    unwrap: Callable[[Any], Any] = lambda node: node,
    *,
    open_dataclasses: bool = True,
) -> Nest:
    """Copies a nest into plain containers, calling `change(path, leaf)` on the leaves in order.

    `unwrap` may turn a node of some other type into a container.
    """
    nodes = 1

    def visit(node: Nest, path: Path) -> Nest:
        nonlocal nodes
        if type(node) is not dict:
            node = open_dataclass(unwrap(node), path) if open_dataclasses else unwrap(node)
        is_mapping = isinstance(node, (dict, Mapping))  # the first is quicker to test
        if is_mapping:
            nodes += len(node.keys())  # a TensorDict's own length is its batch size
        elif isinstance(node, tuple | list):
            nodes += len(node)
        if len(path) > MOST_DEPTH or nodes > MOST_LEAVES:
            raise SignatureError(
                f"a nest may be {MOST_DEPTH} levels deep and have {MOST_LEAVES:,} parts, and this "
                f"one is over the limit at {name_of(path[:4])}; store long lists as arrays"
            )
        if node is None:
            return None
        if is_mapping:
            keys = [_plain_key(key, path) for key in node.keys()]  # noqa: SIM118 (TensorDict)
            plain = dict.fromkeys(keys)
            for key in sorted_keys(plain):
                plain[key] = visit(node[key], (*path, key))
            return plain
        if is_namedtuple(node):
            _origin_of(type(node))
            fields = zip(node._fields, node, strict=True)
            return tuple.__new__(type(node), [visit(child, (*path, key)) for key, child in fields])
        if isinstance(node, tuple | list):
            children = [visit(child, (*path, place)) for place, child in enumerate(node)]
            return children if isinstance(node, list) else tuple(children)
        return change(path, node)

    return visit(nest, ())


def _plain_key(key: Any, path: Path) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if hasattr(key, "__index__"):
        return int(key)
    raise SignatureError(f"{name_of(path)} has the key {key!r}; keys must be strings or integers")


def match(structure: Nest, nest: Nest, path: Path = ()) -> Iterator[Any]:
    """Yields the parts of `nest` at the leaves of `structure`, or raises SignatureError."""
    if isinstance(structure, dict | tuple | list):
        nest = open_dataclass(nest, path)
    if structure is None:
        if nest is not None:
            raise SignatureError(f"{name_of(path)} must be None, not {type(nest).__name__}")
    elif isinstance(structure, dict):
        yield from _match_fields(structure, sorted_keys(structure), nest, path)
    elif is_namedtuple(structure) and (is_namedtuple(nest) or isinstance(nest, Mapping)):
        yield from _match_fields(structure._asdict(), structure._fields, nest, path)
    elif isinstance(structure, tuple | list):
        if not isinstance(nest, tuple | list) or len(nest) != len(structure):
            found = f"of {len(nest)}" if isinstance(nest, tuple | list) else type(nest).__name__
            raise SignatureError(
                f"{name_of(path)} must be a {type(structure).__name__} of {len(structure)}, "
                f"not {found}"
            )
        names = getattr(structure, "_fields", range(len(structure)))
        for name, child, value in zip(names, structure, nest, strict=True):
            yield from match(child, value, (*path, name))
    else:
        yield nest


def _match_fields(fields: dict[Any, Nest], order: Any, nest: Nest, path: Path) -> Iterator[Any]:
    given = nest._asdict() if is_namedtuple(nest) else nest
    if not isinstance(given, Mapping):
        raise SignatureError(
            f"{name_of(path)} must have the fields {list(fields)}, and is a {type(nest).__name__}"
        )
    keys = dict.fromkeys(given.keys())
    faults = [f"{name_of((*path, key))} is missing" for key in fields if key not in keys]
    faults += [
        f"{name_of((*path, key))} is not in the signature" for key in keys if key not in fields
    ]
    if faults:
        raise SignatureError("; ".join(faults[:8]))
    for key in order:
        yield from match(fields[key], given[key], (*path, key))


def to_json(structure: Nest) -> Any:
    """Describes a nest of plain containers, whose leaves are numbers, as JSON."""
    if isinstance(structure, dict):
        return {"dict": [[key, to_json(child)] for key, child in structure.items()]}
    if not isinstance(structure, tuple | list):
        return structure
    children = [to_json(child) for child in structure]
    if is_namedtuple(structure):
        fields = list(structure._fields)  # type: ignore[union-attr]
        kind = type(structure)
        origin = _origin_of(kind)
        return {"tuple": children, "name": kind.__name__, "fields": fields, "origin": origin}
    return {"list" if isinstance(structure, list) else "tuple": children}


def from_json(description: Any) -> Nest:
    """Rebuilds the nest that `to_json` described."""
    if not isinstance(description, dict):
        return description
    if "dict" in description:
        return {key: from_json(child) for key, child in description["dict"]}
    if "list" in description:
        return [from_json(child) for child in description["list"]]
    children = tuple(from_json(child) for child in description["tuple"])
    if "name" not in description:
        return children
    name, fields = description["name"], tuple(description["fields"])
    return _rebuild_namedtuple(name, fields, children, description.get("origin", ""))


def _origin_of(kind: Any) -> str:
    """Returns the origin of a namedtuple class, which from then on counts as shown."""
    origin, outline = _origins.get(kind), (kind.__name__, kind._fields)
    if origin is None:
        own = getattr(kind, "__shmreplay_dataclass__", kind)
        place = f"{own.__module__}:{own.__qualname__}"
        serial_number = next(_serial_numbers.setdefault((place, outline), itertools.count()))
        origin = _origins[kind] = f"{place}:{serial_number}"
    if _stand_ins.get((origin, outline)) is not kind:
        _shown[origin, outline] = _latest_shown[outline] = kind
    return origin


def _rebuild_namedtuple(
    name: str, fields: tuple[str, ...], children: tuple[Any, ...], origin: str = ""
) -> Nest:
    key = (origin, (name, fields))
    kind: Any = _shown.get(key)
    if kind is None and (name, fields) in _latest_shown:
        kind = _imported(origin, fields) or _latest_shown[name, fields]
    elif kind is None:
        kind = _stand_ins.get(key) or _stand_ins.setdefault(key, _make_stand_in(name, fields))
        _origins[kind] = origin
    return tuple.__new__(kind, children)


def _imported(origin: str, fields: tuple[str, ...]) -> Any:
    """Finds the class of that origin in a module that is loaded already, or returns None."""
    module, _, rest = origin.partition(":")
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(rest.partition(":")[0])
    if not isinstance(kind, type):
        return None
    kind = _namedtuple_for(kind) if dataclasses.is_dataclass(kind) else kind
    return kind if issubclass(kind, tuple) and getattr(kind, "_fields", None) == fields else None


def _make_stand_in(name: str, fields: tuple[str, ...]) -> Any:
    """Makes a namedtuple class with that name and those fields."""
    make_class: Any = collections.namedtuple
    stand_in = make_class("StandIn", fields, rename=True)
    stand_in.__name__ = stand_in.__qualname__ = name
    # No module holds the class, so pickle could not find it by name.
    stand_in.__reduce__ = lambda self: (
        _rebuild_namedtuple,
        (name, fields, tuple(self), _origins.get(stand_in, "")),
    )
    # A dataclass may have fields that begin with an underscore, which namedtuple has renamed.
    if len(set(fields)) == len(fields) and all(map(str.isidentifier, fields)):
        stand_in._fields = fields
        for place, field in enumerate(fields):
            if not hasattr(stand_in, field) and not field.startswith("__"):
                setattr(stand_in, field, property(operator.itemgetter(place)))
    return stand_in
