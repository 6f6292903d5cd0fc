"""One table of a checkpoint, and the checks of what the manifest and its lists say of it."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmreplay import _core
from shmreplay.checkpoint import manifest
from shmreplay.checkpoint.arrays import Progress, damaged
from shmreplay.checkpoint.lists import SavedList
from shmreplay.checkpoint.saved_rows import SavedRows
from shmreplay.checkpoint.skeleton import open_skeleton
from shmreplay.common.arguments import whole_number
from shmreplay.common.forks import lazy
from shmreplay.data.described import decode_flat
from shmreplay.data.formats import Format, make_format
from shmreplay.data.nests import Nest
from shmreplay.data.schema import Schema
from shmreplay.data.values import Array
from shmreplay.engine.config import ITEM_KINDS, KEY_SPAN, SELECTOR_KINDS, TableConfig
from shmreplay.errors import CheckpointError

Condition = tuple[str, Any, str]
"""The name of a list, what must hold of it, and the fault if that does not."""


class SavedTable:
    """One table of a checkpoint, made from its entry in the manifest."""

    def __init__(self, folder: str, entry: dict[str, Any], stamp: int | None) -> None:
        self.path = folder
        self.stamp = stamp
        """A table that has loaded these rows remembers it, and so can inherit them."""
        self.lineage = entry.get("lineage")
        self.config = config = _checked_config(entry["config"])
        has_schema = config.signature not in (None, "infer")
        self.schema = Schema.from_json(config.signature) if has_schema else None
        """None if the table had none, or had not inferred one yet."""
        if entry.get("long_double_bits") not in (None, manifest.long_double_bits(self.schema)):
            raise CheckpointError(
                f"{folder!r} has a longdouble leaf in another processor's format; load it on the "
                "kind of machine that saved it, and store that leaf as float64"
            )
        self.format = make_format(self.schema, config.items, config.leaf_options)
        """Its rows have the saved leaves, which in a Transitions table are not the schema's."""
        self.counters = _checked_counters(entry["counters"])
        self.finished = bool(entry["finished"])
        self.rows = whole_number("rows", entry["rows"], 0)
        if self.rows != len(self) and not (config.items and self.schema and len(self)):
            raise ValueError(f"{len(self)} items cannot have {self.rows} rows")
        self._files = self._open_lists(entry)
        self.data = self._open_rows(entry)

    def _open_lists(self, entry: dict[str, Any]) -> dict[str, SavedList]:
        items, given = self.config.items, entry["fields"] | entry["steps"]
        needed = ["key", "times_sampled"]
        if items and self.rows:
            needed += ["step", "next", "ending", "id"] + ["length"] * (items.kind == "episodes")
            needed += ["previous"] * ((items.frame_stack or 1) > 1)
        pairs = given["episode_item"]["count"] if "episode_item" in given else len(self)
        counts = dict.fromkeys(manifest.STEPS, self.rows) | dict.fromkeys(manifest.PAIRS, pairs)
        dtypes = manifest.FIELDS | manifest.STEPS
        return {
            name: SavedList(self.path, given[name], dtypes[name], counts.get(name, len(self)))
            for name in dict.fromkeys([*needed, *given])
        }

    def _open_rows(self, entry: dict[str, Any]) -> SavedRows:
        return SavedRows(self, entry, self.format.row, SavedList)

    def __len__(self) -> int:
        return self.counters["size"]

    @lazy
    def nbytes(self) -> int:
        """The size of the items' data, as it is stored."""
        return self.data.bytes_in(range(self.rows))

    def fields(self) -> dict[str, Array]:
        """Returns arrays over the items, oldest first, as a snapshot does."""
        return {name: array for name, array in self._lists.items() if name in manifest.FIELDS}

    def steps(self) -> dict[str, Array]:
        """Returns arrays over the rows of a sequence table, as a snapshot does."""
        return {name: array for name, array in self._lists.items() if name in manifest.STEPS}

    def field(self, name: str) -> Array:
        """Returns one of `fields` or `steps`, with its default if the table had none."""
        if name in self._lists:
            return self._lists[name]
        dtype = (manifest.FIELDS | manifest.STEPS)[name]
        return np.broadcast_to(np.array(name == "priority", dtype), len(self))

    def id_ranges(self) -> Array:
        """Returns what each row was known by in the table that was saved."""
        return self._files["id" if "id" in self._files else "key"].as_ranges()

    @lazy
    def skeleton(self) -> tuple[_core.Engine, Format]:
        """Of a sequence table, in the core, and the format that reads it."""
        return open_skeleton(self)

    @lazy
    def _lists(self) -> dict[str, Array]:
        lists = self._read_lists()
        self._check(self._item_conditions(lists))
        if self.config.items and self.rows:
            self._check(self._step_conditions(lists))
        return lists

    def _read_lists(self) -> dict[str, Array]:
        return {name: file.whole() for name, file in self._files.items()}

    def _check(self, conditions: Iterator[Condition]) -> None:
        for name, holds, fault in conditions:
            if not np.all(holds):
                raise damaged(self._files[name].path if name in self._files else self.path, fault)

    def _item_conditions(self, lists: dict[str, Array]) -> Iterator[Condition]:
        def given(name: str) -> Array:
            return lists.get(name, np.empty(0, manifest.FIELDS[name]))

        keys, times, forms = lists["key"], lists["times_sampled"], given("form")
        yield "key", _are_distinct(keys), "two items have the same key"
        yield "key", keys.min(initial=0) >= 0, "a key is negative"
        yield "priority", np.isfinite(given("priority")), "a priority is not finite"
        counted = (
            int(times.sum(dtype=np.uint64)) <= self.counters["sampled"]
            and np.count_nonzero(times) <= self.counters["unique_sampled"]
        )
        yield "times_sampled", counted, "it holds samples that the counters lack"
        yield "tie_rank", given("tie_rank") < 2**62, "a rank is out of range"
        ages = given("age")
        yield "age", ages < self.counters["inserted"], "an age is out of range"
        yield "age", ages[1:] < ages[:-1], "it is out of order"
        known = forms < (1 if self.config.items else manifest.SUMMED)
        if self.config.items and self.config.items.kind == "transitions":
            known |= forms == manifest.SUMMED
        yield "form", known, "a form is unknown"
        has_described = _core.FOREIGN in forms or not self.schema
        has_data = self.data.can_describe_items or not has_described or not len(self)
        yield "form", has_data, "an item has no data"
        items, episodes = given("episode_item"), given("episode")
        yield "episode_item", items[1:] >= items[:-1], "it is out of order"
        yield "episode_item", items < len(self), "it names an item that does not exist"
        yield "episode_item", len(items) <= len(episodes), "its episodes are missing"
        yield "episode", episodes < len(episodes), "an episode's number is out of range"

    def _step_conditions(self, lists: dict[str, Array]) -> Iterator[Condition]:
        assert self.config.items
        rows, own, following = np.arange(self.rows, dtype=np.int32), lists["step"], lists["next"]
        yield "step", own < self.rows, "it names a row past the steps"
        yield "step", _are_distinct(own), "two items have the same row"
        leads_on = (following == -1) | ((following > rows) & (following < self.rows))
        yield "next", leads_on, "a link does not lead to a later row"
        yield "next", _are_distinct(following[following >= 0]), "two links lead to the same row"
        yield "ending", lists["ending"] <= manifest.ENDED, "an ending is unknown"
        if "previous" in lists:
            leads_back = (lists["previous"] >= -1) & (lists["previous"] < rows)
            yield "previous", leads_back, "a link does not lead to an earlier row"
        if self.config.items.kind == "transitions":
            yield "next", following[own] >= 0, "a transition has no next observation"
        if "length" in lists:
            yield "length", lists["length"] > 0, "an item's length is wrong"

    def verify(self, progress: Progress | None = None) -> None:
        """Reads everything, and raises CheckpointError for any damage."""
        self.fields()
        done = 0
        for portion in self.data.portions():
            done += self.data.bytes_in(portion.rows)
            if progress:
                progress(done, self.nbytes)

    def read(self, places: Any) -> Nest:
        """Returns the batch that a handle would give of the items at these places in `fields`.

        Objects come as the bytes of their pickles. If any item does not fit the signature, the
        batch is a list, in which such an item is the pair (form, item). Only `verify` compares
        the data with its checksums.
        """
        places = np.asarray(places, np.int64)
        described = self.data.is_described[places]
        places = places % max(1, len(self))
        if described.any() or not self.schema:
            return [self._read_item(place) for place in places.tolist()]
        if not self.config.items:
            return self.schema.unflatten(self.data.gather(places, self.data.row.leaves))
        core, item_format = self.skeleton
        pinned = core.look_up(places, None, random=_core.Random(secrets.randbits(64)))
        return item_format.read(core, pinned, unpickle=False)

    def _read_item(self, place: int) -> Nest:
        if self.data.is_described[place]:
            schema, leaves = decode_flat(self.data.take_described(place))
            return schema.unflatten(leaves)
        assert self.schema
        return self.schema.unflatten([leaf[0] for leaf in self.schema.flatten(self.read([place]))])


def _are_distinct(numbers: Array) -> bool:
    if (numbers[1:] > numbers[:-1]).all():
        return True
    numbers = np.sort(numbers)
    return bool((numbers[1:] != numbers[:-1]).all())


def _checked_config(fields: dict[str, Any]) -> TableConfig:
    config = TableConfig.from_json(fields)
    if not isinstance(config.name, str):
        raise TypeError(f"a table's name must be text, not {config.name!r}")
    whole_number("max_size", config.max_size, 1)
    whole_number("max_times_sampled", config.max_times_sampled, 0)
    whole_number("key_floor", config.key_floor, 0, KEY_SPAN - 1)
    whole_number("key_span", config.key_span, 2, KEY_SPAN - config.key_floor)
    for selector in (config.sampler, config.remover):
        if selector.kind not in SELECTOR_KINDS:
            raise ValueError(f"there is no selector {selector.kind!r}")
    if not all(map(math.isfinite, (*config.limiter, *config.sampler[1:], *config.remover[1:]))):
        raise ValueError("the limiter and the selectors must have finite numbers")
    items = config.items
    if items:
        if items.kind not in ITEM_KINDS or config.signature is None:
            raise ValueError(f"there are no items {items.kind!r} with this signature")
        whole_number("length", items.length, 1)
        whole_number("frame_stack", items.frame_stack or 1, 1)
        if items.stack_axis is not None:
            whole_number("frame_stack", items.frame_stack, 1)
    return config


def _checked_counters(given: dict[str, Any]) -> dict[str, int]:
    counters = {
        name: whole_number(name, given[name], -(2**62) if name == "refunded" else 0, 2**62)
        for name in manifest.COUNTERS
    }
    for name in manifest.LATER_COUNTERS:
        counters[name] = whole_number(name, given.get(name, 0), 0, 2**62)
    if "min_version" in given:
        floor = given["min_version"]
        counters["min_version"] = whole_number("min_version", floor, -(2**63), 2**63 - 1)
    fates = ("size", "consumed", "evicted", "deleted", "expired")
    accounted = sum(counters[name] for name in fates)
    if accounted != counters["inserted"] or counters["refunded"] > counters["inserted"]:
        raise ValueError("its counters do not add up")
    return counters
