"""Whether saved items fit a table, and what they become under its changed configuration."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shmreplay.checkpoint import manifest
from shmreplay.checkpoint.saved_table import SavedTable
from shmreplay.checkpoint.skeleton import reached_rows
from shmreplay.data.attachment import Attachment
from shmreplay.data.schema import schema_difference
from shmreplay.data.values import Array
from shmreplay.engine.config import TableConfig
from shmreplay.engine.items_config import ItemsConfig
from shmreplay.errors import CheckpointError

_ONLY_SUMS = "an older release kept only the sums of its rewards"


class Contents(NamedTuple):
    """What a table is to keep of the saved items, in the form that the core's Loader takes."""

    fields: dict[str, Array]
    steps: dict[str, Array]
    counters: dict[str, int]
    rows: Array | None
    """A mask of the saved rows that the items need, or None for all."""


def misfit(saved: SavedTable, table: Attachment, reason: object) -> CheckpointError:
    return CheckpointError(
        f"table {saved.config.name!r} of {saved.path!r} does not fit table "
        f"{table.config.name!r}: {reason}"
    )


def check_fit(saved: SavedTable, table: Attachment, allow_pickle: bool) -> None:
    """Raises CheckpointError unless the saved items can go into the table."""
    reason = _items_difference(saved, table.config.items)
    if reason:
        raise misfit(saved, table, f"{reason}; give the table the same items=")
    old, new = saved.config.items, table.config.items
    if old and new and new.before > old.before and not _has_whole_past(saved):
        raise misfit(
            saved,
            table,
            f"it was saved with before={old.before}, and may lack steps that before={new.before} "
            f"reaches; load it with before={old.before}, and write its episodes() to this table",
        )
    if "reward" in (table.config.mutable or ()) and _has_sums(saved):
        raise misfit(saved, table, f"{_ONLY_SUMS}, so take 'reward' out of mutable")
    reason = _signature_difference(saved, table)
    if reason:
        raise misfit(saved, table, f"{reason}; give the table the signature that it was saved with")
    if saved.schema and table.format is None:
        try:
            table.format_for(saved.schema)
        except ValueError as error:  # the table's options name fields that the signature lacks
            raise misfit(saved, table, error) from None
    specs = saved.schema.specs if saved.schema else []
    if not allow_pickle and any(spec.dtype.kind == "O" for spec in specs):
        raise CheckpointError(
            f"table {saved.config.name!r} of {saved.path!r} holds pickled objects, which can run "
            "any code when they are sampled; if you trust it, pass allow_pickle=True"
        )
    keys, config = saved.field("key"), table.config
    if len(keys) and not (
        config.key_floor <= int(keys.min()) <= int(keys.max()) < config.key_floor + config.key_span
    ):
        raise misfit(saved, table, "its keys belong to another shard; load it into that one")


def _has_sums(saved: SavedTable) -> bool:
    return manifest.SUMMED in saved.fields().get("form", ())


def _has_whole_past(saved: SavedTable) -> bool:
    """Whether each item's episode is there from its start: nothing has left, and none has a gap."""
    if len(saved) == 0:
        return True
    if saved.counters["inserted"] != len(saved) or saved.counters["cut_episodes"]:
        return False
    following = saved.field("next")
    steps = np.union1d(saved.field("step"), following[following >= 0])  # and no extra frames
    return int(np.count_nonzero(following[steps] < 0)) == _count_episodes(saved.fields())


def _items_difference(table: SavedTable, wanted: ItemsConfig | None) -> str | None:
    saved = table.config.items
    if not (saved and wanted and saved.kind == wanted.kind):
        kinds = [items.kind if items else "single items" for items in (saved, wanted)]
        return None if saved == wanted else f"it holds {kinds[0]}, not {kinds[1]}"
    free = {"stride", "tails", "keep_rewards", "before"}  # no saved item depends on these
    if saved.kind != "windows" and not _has_sums(table):
        free |= {"length", "discount"}
    for name, old, new in zip(saved._fields, saved, wanted, strict=True):
        if name not in free and old != new:
            shown = "n_step" if (saved.kind, name) == ("transitions", "length") else name
            why = f", and {_ONLY_SUMS}" * (shown in ("n_step", "discount"))
            return f"its {saved.kind} have {shown} {old!r}, not {new!r}{why}"
    return None


def _signature_difference(saved: SavedTable, table: Attachment) -> str | None:
    if saved.config.signature == "infer" and not len(saved):
        return None
    if saved.schema is None:
        return None if table.config.signature is None else "it has no signature"
    if table.config.signature is None:
        return "it has a signature, and the table has none"
    return schema_difference(saved.schema, table.schema) if table.schema else None


def adapt(saved: SavedTable, config: TableConfig) -> Contents:
    """Leaves out what the table would not have kept, and counts it as gone."""
    fields, steps = saved.fields(), saved.steps()
    counters = dict(saved.counters)
    if config.version != saved.config.version:  # the floor was for another field
        counters.pop("min_version", None)
    keep = np.ones(len(saved), bool)
    if config.max_times_sampled:
        keep = fields["times_sampled"] < config.max_times_sampled
        counters["consumed"] += len(saved) - int(keep.sum())
    # Other removers choose in the core, which needs room for every item until they have.
    if config.remover.takes_oldest and len(saved) > config.max_size:
        evicted = np.flatnonzero(keep)[: -config.max_size]
        keep[evicted] = False
        counters["evicted"] += len(evicted)
    rows = None
    if not keep.all():
        fields, rows = _select(fields, keep), keep
        counters["deleted_episodes"] += _count_episodes(saved.fields()) - _count_episodes(fields)
        if config.items:
            rows = reached_rows(saved, fields, config.items)
            numbers = np.append(np.where(rows, np.cumsum(rows) - 1, -1), -1).astype(np.int32)
            fields["step"] = numbers[fields["step"]].astype(np.uint32)
            steps = {name: array[rows] for name, array in steps.items()}
            steps |= {name: numbers[steps[name]] for name in ("next", "previous") if name in steps}
    if config.limiter != saved.config.limiter or rows is not None:
        counters["refunded"] = counters["inserted"] - _counted_inserts(saved, fields, config)
    counters["refunded"] %= 2**64
    return Contents(fields, steps, counters, rows)


def _select(old: dict[str, Array], keep: Array) -> dict[str, Array]:
    """Returns the fields of the items to keep."""
    fields = {name: array[keep] for name, array in old.items() if name not in manifest.PAIRS}
    pairs = keep
    if "episode_item" in old:
        pairs = keep[old["episode_item"]]
        fields["episode_item"] = (np.cumsum(keep)[old["episode_item"][pairs]] - 1).astype(np.uint32)
    if "episode" in old:
        _, numbers = np.unique(old["episode"][pairs], return_inverse=True)
        fields["episode"] = numbers.astype(np.uint32)
    return fields


def _count_episodes(fields: dict[str, Array]) -> int:
    if "episode" not in fields:
        return len(fields["key"])
    in_episodes = len(np.unique(fields.get("episode_item", fields["key"])))
    return len(fields["key"]) - in_episodes + len(np.unique(fields["episode"]))


def _counted_inserts(saved: SavedTable, fields: dict[str, Array], config: TableConfig) -> int:
    """Returns how many inserts a changed limiter is to count.

    Held to a history that it did not govern, it could block one side for as long again.
    """
    limiter, sampled = config.limiter, saved.counters["sampled"] + saved.counters["forfeited"]
    if limiter.refunds_deletes:
        return sampled + min(config.max_size, int(np.count_nonzero(fields["times_sampled"] == 0)))
    ratio = limiter.samples_per_insert
    counted = saved.counters["inserted"] - saved.counters["refunded"]
    balance = counted * ratio - sampled
    lowest = min(limiter.min_diff, len(fields["key"]) * ratio)
    if balance < lowest:
        return math.ceil((sampled + lowest) / ratio)
    if balance > limiter.max_diff:
        return max(0, math.floor((sampled + limiter.max_diff) / ratio))
    return counted
