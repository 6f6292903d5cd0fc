"""Fields: dotted paths, each of which selects all the leaves below it."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable
from typing import Any

from shmreplay.data.nests import Path
from shmreplay.data.schema import Schema

_MOST_NAMES_SHOWN = 30


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def field_names(argument: str, given: Any) -> list[str]:
    """Reads an argument that lists fields, or names a single one."""
    fields = [given] if isinstance(given, str) else given
    if not isinstance(fields, Collection) or isinstance(fields, bytes):
        raise TypeError(f"{argument} must list fields, such as ['extras.state'], not {given!r}")
    for field in fields:
        if isinstance(field, bool) or not isinstance(field, str | int):
            raise TypeError(f"{argument} must list dotted paths as strings, not {field!r}")
    return sorted({str(field) for field in fields})


def select_leaves(
    schema: Schema, fields: Iterable[str | int], argument: str, root: Path = ()
) -> list[int]:
    """Returns the numbers of the leaves that the fields select. The fields start at `root`."""
    paths = {
        leaf: path[len(root) :]
        for leaf, path in enumerate(schema.paths)
        if path[: len(root)] == root
    }
    leaves_within = collections.defaultdict(list)
    for leaf, path in paths.items():
        for end in range(len(path) + 1):
            leaves_within[dotted(path[:end])].append(leaf)
    selected = set()
    for field in fields:
        if str(field) not in leaves_within:
            owner = dotted(root) or "signature"
            names = [dotted(path) for path in paths.values()][:_MOST_NAMES_SHOWN]
            raise ValueError(f"{argument} names {field!r}, and the {owner}'s leaves are {names}")
        selected.update(leaves_within[str(field)])
    return sorted(selected)
