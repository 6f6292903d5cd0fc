"""Fields: dotted paths, each of which selects all the leaves below it."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from shmreplay.data.nests import Path
from shmreplay.data.schema import Schema

_MOST_NAMES_SHOWN = 30


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def field_names(argument: str, given: Any) -> list[str]:
    """Reads an argument that lists fields, or names a single one."""
    fields = [given] if isinstance(given, str) else given
    # Of a dict such as {"image": True, "state": False}, iterating would take both.
    if not isinstance(fields, Collection) or isinstance(fields, bytes | Mapping):
        raise TypeError(f"{argument} must list fields, such as ['arm.camera'], not {given!r}")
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
            raise _unknown_field(argument, field, root, list(paths.values()))
        selected.update(leaves_within[str(field)])
    return sorted(selected)


def _unknown_field(argument: str, field: str | int, root: Path, paths: list[Path]) -> ValueError:
    owner = dotted(root) or "signature"
    if paths == [()]:
        choices = "is a single leaf, which '' names"
    else:
        names = [dotted(path) for path in paths[:_MOST_NAMES_SHOWN]]
        choices = f"has the leaves {names}" + ", and the paths start there" * bool(root)
    return ValueError(f"{argument} names {field!r}, but the {owner} {choices}")
