"""What is fixed when a table is made, as plain data that passes between processes as JSON."""

from __future__ import annotations

import dataclasses
import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shmreplay import _core
from shmreplay.common.arguments import LARGEST_COUNT
from shmreplay.engine.items_config import ItemsConfig
from shmreplay.engine.selector_config import SelectorConfig
from shmreplay.errors import OutOfSpaceError
from shmreplay.storage import segments

SELECTOR_KINDS = tuple(_core.SelectorKind.__members__)
ITEM_KINDS = tuple(kind.name for kind in _core.ItemKind if kind != _core.ItemKind.plain)
KEY_SPAN = 2**63

Compress = bool | list[str] | dict[str, Any]
"""A dict gives each field True, False or the arguments of its `Jpeg`."""

_SPARE_ITEMS = 1 << 22  # for items that are being written, or are evicted and still pinned
_LARGEST_DEFAULT_BYTES = 256 << 30
_LARGEST_DEFAULT_FILE_BYTES = 1 << 40
_LEAST_INDEX_BYTES = 16  # of a row, for the limit on their number
_LEAST_BLOB_BYTES = 16
_SPARE_ROWS = 1 << 16  # one for each environment of a stream
_MOST_CHUNK_BYTES = 4096
_MOST_CHUNK_ROWS = 32
_LEAST_SHARED_CHUNK_ROWS = 8
_MOST_STEPS_SIDE_BY_SIDE = 8


class LimiterConfig(NamedTuple):
    samples_per_insert: float
    min_size_to_sample: int
    min_diff: float
    max_diff: float
    refunds_deletes: bool


class LeafOptions(NamedTuple):
    """Which fields of a signature are treated specially."""

    compress: Compress = False
    mutable: list[str] | None = None
    version: str | None = None


PLAIN_LEAVES = LeafOptions()


@dataclass(frozen=True)
class TableConfig:
    """A table's definition. Pickles and checkpoints hold its fields, so they keep their names."""

    name: str
    sampler: SelectorConfig
    remover: SelectorConfig
    max_size: int
    max_times_sampled: int
    limiter: LimiterConfig
    signature: Any
    """A schema as JSON, "infer" or None."""
    items: ItemsConfig | None
    directory: str | None
    max_bytes: int | None
    preallocate: bool
    key_floor: int = 0
    key_span: int = KEY_SPAN
    """Keys lie from key_floor up to key_floor + key_span, so that shards can tell theirs apart."""
    compress: Compress = False
    mutable: list[str] | None = None
    version: str | None = None

    @property
    def leaf_options(self) -> LeafOptions:
        return LeafOptions(self.compress, self.mutable, self.version)

    @property
    def priority_exponents(self) -> list[float]:
        """The powers to which the table raises a priority, each of which must stay finite."""
        return [each.exponent for each in (self.sampler, self.remover) if each.weighs_priorities]

    def to_json(self) -> dict[str, Any]:
        """Leaves out the leaf options that are not in use, which format 1 does not have."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for name, default in PLAIN_LEAVES._asdict().items():
            if fields[name] is default:
                del fields[name]
        return fields | {
            "sampler": self.sampler.to_json(),
            "remover": self.remover.to_json(),
            "limiter": self.limiter._asdict(),
            "items": self.items and self.items.to_json(),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> TableConfig:
        parts: dict[str, Any] = {
            "sampler": SelectorConfig(**fields["sampler"]),
            "remover": SelectorConfig(**fields["remover"]),
            "limiter": LimiterConfig(**fields["limiter"]),
            "items": fields["items"] and ItemsConfig(**fields["items"]),
        }
        return cls(**(fields | parts))

    def full_rows(self) -> int:
        """Counts the rows of a full table that takes one more item; for sequences, roughly."""
        items = self.items
        if items is None or items.kind == "episodes":
            return self.max_size + 1
        if items.kind == "windows":
            reach = items.before + items.length
            return self.max_size * min(items.stride, reach) + reach
        return self.max_size + items.before + items.length + (items.frame_stack or 1)

    def byte_limit(self, row_bytes: int = 0) -> int:
        """Returns `max_bytes`, or its default."""
        if self.max_bytes is not None:
            return self.max_bytes
        wanted = _LARGEST_DEFAULT_FILE_BYTES if self.directory else _LARGEST_DEFAULT_BYTES
        if self.signature != "infer":  # the limit is set before any signature is inferred
            wanted = max(wanted, 2 * self.full_rows() * row_bytes)
        default = min(wanted, segments.total_bytes(self.directory))
        return _mappable(default, self.full_rows() * row_bytes if self._has_known_size() else None)

    def _has_known_size(self) -> bool:
        """Says whether `full_rows` rows, of their fixed leaves alone, are all of a full table."""
        if not isinstance(self.signature, dict) or self.compress:
            return False
        if self.items and self.items.kind == "episodes":
            return False
        return not any(
            None in leaf["shape"] or leaf["dtype"] in ("str", "bytes", "object")
            for leaf in self.signature["leaves"]
        )

    def chunk_shape(self, row_bytes: int, has_blobs: bool) -> tuple[int, bool]:
        """Chooses how many steps a chunk holds, as a power of 2, and whether environments share it.

        Long chunks make writes cheap, but a chunk is freed only with the last item that needs it.
        """
        items = self.items
        if items is None:
            return 0, False
        spare_rows = self.byte_limit(row_bytes) // max(1, row_bytes) - self.full_rows()
        # An item covers its chunks one by one, so long windows that overlap need long chunks.
        overlap = items.before + (items.length if items.kind == "windows" else 1)
        overlap //= items.stride if items.kind == "windows" else 1
        rows = min(math.isqrt(overlap), spare_rows // 64)
        # Otherwise long chunks waste little only if neighbours leave together.
        consumed_in_order = not self.max_times_sampled or self.sampler.takes_oldest
        if not (self.remover.takes_oldest and consumed_in_order) or has_blobs:
            return max(1, rows).bit_length() - 1, False

        by_bytes = min(_MOST_CHUNK_ROWS, _MOST_CHUNK_BYTES // max(1, row_bytes))
        rows = max(rows, min(by_bytes, self.max_size // 16, spare_rows // 8192))
        # Side by side, a vector step is one copy, but each step of an item is a cache miss.
        is_short = items.length <= _MOST_STEPS_SIDE_BY_SIDE and items.future is None
        reaches_back = items.before or (items.frame_stack or 1) > 1
        side_by_side = items.kind == "transitions" and is_short and not reaches_back
        if side_by_side and rows >= _LEAST_SHARED_CHUNK_ROWS:
            return max(
                rows, min(8 * by_bytes, self.max_size // 256, spare_rows // 1024)
            ).bit_length() - 1, True
        return max(1, rows).bit_length() - 1, False

    def key_range(self) -> tuple[int, int]:
        """Returns where a new table's keys may begin, and how many numbers follow.

        The name chooses a region of the lower half. So a table can refuse the keys of another, or
        of a mix, and still knows those that it gave out before a restart.
        """
        if self.key_span < KEY_SPAN:
            return self.key_floor, self.key_span
        span = 1 << _core.KEY_REGION_BITS
        regions = KEY_SPAN // 2 // span
        return (1 + zlib.crc32(ascii(self.name).encode()) % (regions - 2)) * span, span

    def _row_limit(self, row_bytes: int) -> int:
        # The index takes address space for its limits, so a lower max_bytes must lower them too.
        least_bytes = row_bytes or (1 if self.signature == "infer" else _LEAST_BLOB_BYTES)
        rows_that_fit = self.byte_limit(row_bytes) // least_bytes
        most = min(LARGEST_COUNT - 1, rows_that_fit + 4 * self.max_size + _SPARE_ROWS)
        least_index = min(self.full_rows(), rows_that_fit) * _LEAST_INDEX_BYTES
        rows = min(most, _mappable(segments.total_bytes(), least_index) // _LEAST_INDEX_BYTES)
        return rows if self.items else min(rows, 4 * self.max_size + _SPARE_ITEMS)

    def to_core(self, row_bytes: int = 0, row_limit: int | None = None) -> _core.EngineConfig:
        """Returns the core's configuration. `row_bytes` is 0 if rows have no known size."""
        key_floor, key_span = self.key_range()
        return _core.EngineConfig(
            max_size=self.max_size,
            max_times_sampled=self.max_times_sampled,
            sampler=(_core.SelectorKind[self.sampler.kind], *self.sampler[1:]),
            remover=(_core.SelectorKind[self.remover.kind], *self.remover[1:]),
            limiter=self.limiter,
            item_kind=_core.ItemKind[self.items.kind if self.items else "plain"],
            items=self.items,
            row_limit=row_limit or self._row_limit(row_bytes),
            full_rows=self.full_rows(),
            max_bytes=self.byte_limit(row_bytes),
            preallocate=self.preallocate,
            key_floor=key_floor,
            key_span=key_span,
            compress=self.compress,
            has_mutable_leaves=bool(self.mutable),
            versioned=self.version is not None,
            version_is_observed=(self.version or "").partition(".")[0] == "observation",
        )


def _mappable(default: int, needed: int | None) -> int:
    """Lowers a default limit that `ulimit -v` would not let a process map beside its own memory.

    `needed` is what a full table takes of it, if that is known.
    """
    space = segments.address_space()
    if space is None or default <= space // 3:
        return default
    if needed is None or needed > space // 4:
        return space // 16
    return min(max(2 * needed, space // 64), space // 4)


def check_limit(config: TableConfig, row_bytes: int) -> None:
    """Refuses a table that its `max_bytes` would keep from being full."""
    data_bytes, limit = config.full_rows() * row_bytes, config.byte_limit(row_bytes)
    if data_bytes > limit and limit != segments.total_bytes(config.directory):
        is_ulimit = config.max_bytes is None and segments.address_space()
        cause = "`ulimit -v`" if is_ulimit else "max_bytes"
        raise OutOfSpaceError(
            f"table {config.name!r} needs {data_bytes} bytes when full, and its {cause} "
            f"leaves {limit} bytes free; raise {cause} or lower max_size"
        )


def check_room(
    tables: list[tuple[TableConfig, int]], given_back: Sequence[tuple[str | None, int]] = ()
) -> None:
    """Refuses tables, each given with the size of its row, that could not all be full at once.

    `given_back` lists bytes that will be free by then, each with its directory.
    """
    needs: dict[str | None, int] = {None: 0}
    by_device: dict[int, str | None] = {os.stat(segments.SHARED_MEMORY).st_dev: None}
    for config, row_bytes in tables:
        check_limit(config, row_bytes)
        device = os.stat(config.directory or segments.SHARED_MEMORY).st_dev
        place = by_device.setdefault(device, config.directory)
        needs[place] = needs.get(place, 0) + config.full_rows() * row_bytes
        needs[None] += config.to_core(row_bytes).full_index_bytes()
    for directory, needed in needs.items():
        free = segments.free_bytes(directory)
        free += sum(size for place, size in given_back if place == directory)
        if needed > free:
            names = ", ".join(repr(config.name) for config, _ in tables)
            remedy = (
                "choose a directory with more room"
                if directory
                else "enlarge it (docker run --shm-size), run `shmreplay clean`, use storage.Memmap"
            )
            raise OutOfSpaceError(
                f"when full, {names} would need {needed} bytes in "
                f"{directory or segments.SHARED_MEMORY}, which has {free} bytes free; {remedy} or "
                "lower max_size"
            )
