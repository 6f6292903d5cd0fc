"""Finding a saved table's columns in its entry of the manifest, whichever way they were written."""

from __future__ import annotations

from typing import Any

from shmreplay.checkpoint.columns import open_column
from shmreplay.checkpoint.parts import Column, Group, Part, SplitColumn
from shmreplay.data.spec import Spec


def leaf_name(leaf: int) -> str:
    return f"leaf{leaf}"


def names_in(entry: dict[str, Any]) -> list[str]:
    """Lists the columns that a table's entry has."""
    if "groups" in entry:
        return [name for group in entry["groups"] for name in group["columns"]]
    return list(_whole_entries(entry))


def _whole_entries(entry: dict[str, Any]) -> dict[str, Any]:
    leaves = enumerate(entry["leaves"])
    found = {leaf_name(leaf): arrays for leaf, arrays in leaves if "values" in arrays}
    if entry["described"] is not None:
        found["described"] = entry["described"]
    found.update(entry.get("columns", {}))
    return found


class TableColumns:
    """Opens exactly the columns in `wanted`, which gives the spec and the rows of each."""

    def __init__(
        self, folder: str, entry: dict[str, Any], wanted: dict[str, tuple[Spec, int]]
    ) -> None:
        if sorted(names_in(entry)) != sorted(wanted):
            raise ValueError(f"a table has the columns {names_in(entry)}, not {list(wanted)}")
        self._folder = folder
        self._wanted = wanted
        self._whole = {} if "groups" in entry else _whole_entries(entry)
        self._columns: dict[str, Column] = {
            name: open_column(folder, arrays, *wanted[name]) for name, arrays in self._whole.items()
        }
        groups = map(self._open_group, entry.get("groups", []))
        self._groups = {tuple(group.specs): group for group in groups}
        for group in self._groups.values():
            self._columns |= {name: SplitColumn(group, name) for name in group.specs}

    def _open_group(self, entry: dict[str, Any]) -> Group:
        specs = {name: self._wanted[name][0] for name in entry["columns"]}
        (rows,) = {self._wanted[name][1] for name in specs}
        return Group(self._folder, entry, specs, rows)

    def __getitem__(self, name: str) -> Column:
        return self._columns[name]

    def parts_of(self, specs: dict[str, Spec]) -> list[Part]:
        """Lists the parts that hold just these columns. Whole columns make one part."""
        group = self._groups.get(tuple(specs))
        if group and group.specs == specs:
            return group.parts
        if any(name not in self._whole or self._wanted[name][0] != specs[name] for name in specs):
            return []
        rows = self._wanted[next(iter(specs))][1]
        return [Part(self._folder, {"rows": rows, "columns": self._whole}, specs)]
