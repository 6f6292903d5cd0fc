"""Tables of formats 1 and 2, which are converted as they are read.

A whole save had no groups: each entry of `leaves` had its arrays. An incremental one had groups
as today, with its fields and orders compressed.

An item of a sequence table was `length` neighbouring rows from `start`. A transition had its
observation at the place `anchor`, and kept its own `reward` and `bootstrap_discount`. It ended with
its next observation or, with `future`, with its episode's last.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from shmreplay.checkpoint import manifest, ranges
from shmreplay.checkpoint.arrays import SavedArray, damaged
from shmreplay.checkpoint.columns import leaf_name
from shmreplay.checkpoint.lists import SavedList
from shmreplay.checkpoint.parts import DICTIONARY_COLUMNS
from shmreplay.checkpoint.saved_rows import Portion, SavedRows
from shmreplay.checkpoint.saved_table import Condition, SavedTable
from shmreplay.common.forks import delaying_forks, lazy
from shmreplay.data.row_format import RowFormat
from shmreplay.data.schema import Schema
from shmreplay.data.spec import Spec
from shmreplay.data.values import Array
from shmreplay.engine.config import TableConfig

_ITEM_FIELDS = ("key", "priority", "times_sampled", "form", "drawn_in_epoch", "tie_rank")
_RUN_FIELDS = dict.fromkeys(("start", "length", "anchor"), "uint32")
_RUN_FIELDS |= dict.fromkeys(("reward", "bootstrap_discount"), "float32")
_MOST_EXPANSION = 1 << 15  # a block of zstd takes at least 4 bytes, and gives at most 128 KiB


class OlderTable(SavedTable):
    def __init__(self, folder: str, entry: dict[str, Any], stamp: int | None) -> None:
        super().__init__(folder, entry, stamp)
        # It does not say which of its episodes began before a reset, so any may have.
        self.counters["cut_episodes"] = self.counters["episodes"]

    def _open_lists(self, entry: dict[str, Any]) -> dict[str, SavedList]:
        given = entry["fields"]
        dtypes = {name: manifest.FIELDS[name] for name in _ITEM_FIELDS}
        dtypes |= _RUN_FIELDS if self.config.items else {}
        files = {
            name: _open_list(self.path, given[name], dtypes[name], len(self)) for name in dtypes
        }
        for name in manifest.PAIRS if "episode" in given else ():
            files[name] = _open_list(self.path, given[name], "uint32", given["episode"]["shape"][0])
        return files

    def _open_rows(self, entry: dict[str, Any]) -> SavedRows:
        entry = entry | {"groups": _groups(entry)}
        if self.schema and self.config.items and self.config.items.kind == "transitions":
            return _TransitionRows(self, entry)
        return SavedRows(self, entry, self.format.row, _open_list)

    def _read_lists(self) -> dict[str, Array]:
        lists = super()._read_lists()
        defaults = {"priority": 1, "form": 0, "drawn_in_epoch": 0, "tie_rank": np.arange(len(self))}
        for name, default in defaults.items():
            if (lists[name] == default).all():
                del lists[name]
        if self.config.items:
            runs = {name: lists.pop(name) for name in _RUN_FIELDS}
            runs |= {name: runs[name].astype(np.int64) for name in ("start", "length", "anchor")}
            self._check(self._item_conditions(lists))
            self._check(self._run_conditions(runs))
            lists |= self._steps(runs, lists)
        if np.array_equal(lists.get("episode_item", ()), np.arange(len(self))):
            lists.pop("episode_item", None)
        return lists

    def _run_conditions(self, runs: dict[str, Array]) -> Iterator[Condition]:
        shape, length = self.config.items, runs["length"]
        assert shape
        yield "start", (runs["start"] + length).max(initial=0) == self.rows, "its steps are missing"
        shortest = 1 if shape.pad or shape.kind != "windows" else shape.length
        yield "length", length >= shortest, "an item's length is wrong"
        has_room = runs["anchor"] + (shape.kind == "transitions") < length
        yield "anchor", has_room, "an anchor lies outside its item"

    def _steps(self, runs: dict[str, Array], lists: dict[str, Array]) -> dict[str, Array]:
        """Returns the items' rows, and the steps' facts."""
        shape, rows = self.config.items, np.arange(self.rows)
        assert shape
        own, last = runs["start"] + runs["anchor"], runs["start"] + runs["length"] - 1
        goes_on = _covered(own, last, self.rows)
        steps = {"step": own, "id": rows, "next": np.where(goes_on, rows + 1, -1)}
        steps["ending"] = ending = np.zeros(self.rows, np.uint8)
        if (shape.frame_stack or 1) > 1:
            has_frame_before = _covered(runs["start"] + 1, last + 1, self.rows)
            steps["previous"] = np.where(has_frame_before, rows - 1, -1)
        if shape.kind != "transitions":
            _link_adjoining(steps["next"], runs, lists)
            ending[last[runs["length"] < shape.length]] = manifest.ENDED
            steps |= {"length": runs["length"]} if shape.kind == "episodes" else {}
        elif isinstance(self.data, _TransitionRows):
            is_observation = self.data.find_observations(goes_on, own)
            observations = np.flatnonzero(is_observation)
            linked = goes_on[observations[:-1]]
            steps["next"][:] = -1
            steps["next"][observations[:-1][linked]] = observations[1:][linked]
            counts = np.cumsum(is_observation)
            is_short = (counts[last] - counts[own] < shape.length) | (shape.future is not None)
            ending[last[is_short]] = manifest.ENDED
            # Only a terminal step gave 0.0. A discount that had come to zero gave -0.0.
            ending[last[runs["bootstrap_discount"].view(np.uint32) == 0]] = manifest.TERMINATED
            self.data.item_rewards = runs["reward"]
            if not self.data.has_rewards and shape.length > 1:
                steps["form"] = np.full(len(self), manifest.SUMMED)
        ending[steps["next"] >= 0] = 0
        dtypes = manifest.FIELDS | manifest.STEPS
        return {name: numbers.astype(dtypes[name]) for name, numbers in steps.items()}


def _covered(begins: Array, ends: Array, size: int) -> Array:
    """Returns a mask of the numbers below `size` that lie from some begin up to its end."""
    changes = np.bincount(begins, minlength=size + 1) - np.bincount(ends, minlength=size + 1)
    return np.cumsum(changes[:size]) > 0


def _link_adjoining(following: Array, runs: dict[str, Array], lists: dict[str, Array]) -> None:
    """Links the windows of an episode that share no step, and have none between them.

    Two floats numbered a window's first step in its stream, unless the first was 0.
    """
    with np.errstate(invalid="ignore"):  # a checkpoint may hold anything there
        low, high = (runs[name].astype(np.int64) for name in ("reward", "bootstrap_discount"))
    numbers = (high - 1) * 2**16 + low - 1
    episodes = np.full(len(low), -1)
    if "episode" in lists:
        episodes[lists["episode_item"]] = lists["episode"]
    order = np.argsort(episodes, kind="stable")
    one, other = order[:-1], order[1:]
    last, first = runs["start"][one] + runs["length"][one] - 1, runs["start"][other]
    adjoin = (episodes[one] == episodes[other]) & (episodes[one] >= 0) & (low[one] > 0)
    adjoin &= (numbers[one] + runs["length"][one]) % 2**32 == numbers[other]
    adjoin &= (last < first) & (following[last] < 0) & (following[first - 1] != first)
    following[last[adjoin]] = first[adjoin]


class _TransitionRows(SavedRows):
    """Shows the older rows of transitions as today's. The leaves up to the reward are the same.

    Rows could lack the reward. With `stack_axis` they had a step's number, and an observation that
    took several rows had its step's action, extras and reward in the first, not in its own.
    """

    def __init__(self, table: OlderTable, entry: dict[str, Any]) -> None:
        row, items = table.format.row, table.config.items
        step = dict(row.schema.signature)
        self.has_rewards = ["reward"] in (leaf["path"] for leaf in entry["leaves"])
        if not self.has_rewards:
            del step["reward"]
        if items and items.stack_axis is not None:
            step["step_number"] = Spec((), "uint32")
        older = RowFormat(Schema(step), table.config.leaf_options)
        super().__init__(table, entry, older, _open_list)
        self.row, self._reward = row, row.schema.numbers["reward"]
        self._number = older.schema.numbers.get("step_number")
        acted = ("action", "extras", "reward")
        self._acted = {leaf for leaf in older.fixed if older.schema.paths[leaf][0] in acted}
        self.item_rewards = np.empty(0, np.float32)

    def find_observations(self, goes_on: Array, own: Array) -> Array:
        """Returns a mask of the observations' own rows, among those that a transition has."""
        is_observation = np.roll(goes_on, 1)
        if self._number is not None and len(goes_on):
            [numbers] = super().take(np.arange(len(goes_on)), (self._number,))
            is_observation[1:] &= numbers[1:] != numbers[:-1]
        is_observation[own] = True
        return is_observation

    @lazy
    def _converted(self) -> tuple[Array, Array]:
        """For each row: the older row that has its action, and the reward that an item had."""
        following = self._table.field("next")
        linked = np.flatnonzero(following >= 0)
        action_rows, rewards = np.arange(len(following)), np.zeros(len(following), np.float32)
        action_rows[following[linked]] = linked + 1
        rewards[following[self._table.field("step")]] = self.item_rewards
        return action_rows, rewards

    def _convert(self, rows: Array, leaves: dict[int, Any]) -> dict[int, Any]:
        action_rows, rewards = (numbers[rows] for numbers in self._converted)
        moved = np.flatnonzero(action_rows != rows)
        acted = tuple(self._acted.intersection(leaves)) if len(moved) else ()
        for leaf, values in zip(acted, super().take(action_rows[moved], acted), strict=True):
            leaves[leaf] = leaves[leaf].copy()
            leaves[leaf][moved] = values
        return leaves if self.has_rewards else leaves | {self._reward: rewards}

    def is_stored_as(self, row: RowFormat, config: TableConfig) -> bool:
        is_moved = self._number is not None and self._acted.intersection(self._stored.packed)
        return super().is_stored_as(row, config) and not is_moved

    def portions(self, *, keep_stored: bool = False) -> Iterator[Portion]:
        for portion in super().portions(keep_stored=keep_stored):
            yield portion._replace(leaves=self._convert(np.asarray(portion.rows), portion.leaves))

    def take(self, rows: Array, leaves: tuple[int, ...]) -> list[Any]:
        saved = tuple(leaf for leaf in leaves if self.has_rewards or leaf != self._reward)
        found = self._convert(rows, dict(zip(saved, super().take(rows, saved), strict=True)))
        return [found[leaf] for leaf in leaves]


def _groups(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a table's columns as today's groups. Dictionaries could have a group of their own."""
    if "groups" in entry:
        return [
            group | {"columns": [], "order": None} if "dictionary" in group["columns"] else group
            for group in entry["groups"]
        ]
    leaves = enumerate(entry["leaves"])
    columns = {leaf_name(leaf): arrays for leaf, arrays in leaves if "values" in arrays}
    if entry["described"] is not None:
        columns["described"] = entry["described"]
    columns |= entry.get("columns", {})
    names = [name for name in columns if name not in DICTIONARY_COLUMNS]
    part = {"rows": entry["rows"], "columns": columns}
    return [{"columns": names, "order": None, "parts": [part]}]


def _open_list(folder: str, entry: dict[str, Any], dtype: Any, count: int) -> SavedList:
    if "zstd" in entry:
        return _CompactList(folder, entry, dtype, count)
    return SavedList(folder, entry | {"as": np.dtype(dtype).name, "count": count}, dtype, count)


class _CompactList(SavedList):
    """One zstd frame with the first byte of every number, then every second byte, and so on."""

    def __init__(self, folder: str, entry: dict[str, Any], dtype: Any, count: int) -> None:
        self._file = SavedArray(folder, entry["zstd"], np.uint8, (None,))
        self.path, self._dtype, self._count = self._file.path, np.dtype(dtype), int(count)
        self._has_differences = entry["differences"]
        if entry["shape"] != [count] or count > len(self._file) * _MOST_EXPANSION:
            raise ValueError(f"{entry['zstd']['file']} should hold {count} numbers")

    def as_ranges(self) -> Array:
        return ranges.from_numbers(self.whole())

    def whole(self) -> Array:
        with delaying_forks():
            import zstandard

        frame, size = self._file.whole().tobytes(), self._dtype.itemsize
        try:
            if zstandard.frame_content_size(frame) != self._count * size:
                raise damaged(self.path, f"it does not hold {self._count} numbers")
            data = zstandard.ZstdDecompressor().decompress(frame)
        except zstandard.ZstdError as error:
            raise damaged(self.path, error) from None
        planes = np.frombuffer(data, np.uint8).reshape(size, self._count)
        bits = np.stack(list(planes), axis=1).reshape(-1).view(f"u{size}")
        if self._has_differences:
            bits = np.cumsum(bits, dtype=bits.dtype)
        return np.asarray(bits.view(self._dtype))
