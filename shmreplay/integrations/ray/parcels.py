"""Items on their way to a shard."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import zstandard

from shmreplay.data.formats import Format
from shmreplay.data.nests import Nest
from shmreplay.data.values import Array, Lead
from shmreplay.engine.config import TableConfig
from shmreplay.integrations.ray.checks import checked_priorities

_BYTES_AN_OBJECT = 100


@dataclasses.dataclass
class Parcel:
    """Items that have been checked."""

    priorities: Array
    """NaN stands for the default."""
    fixed: list[Array]
    """A leaf under `Jpeg` has files, which the shard keeps as they are."""
    blobs: list[list[bytes]]

    @classmethod
    def of(
        cls, config: TableConfig, item_format: Format, items: Nest, lead: Lead, priorities: Any
    ) -> Parcel:
        """Checks every item, so that a bad one keeps all out, whichever shards they would go to."""
        row = item_format.row
        _, values, lead, sections = item_format.payload(items, lead)
        if sections is None:
            values = row.schema.flatten(values)
        fixed = []
        for leaf, value in zip(row.fixed, values, strict=True):
            array = row.schema.coerce(leaf, value, lead)
            lead = array.shape[: len(lead)]
            array = array if lead else array[np.newaxis]
            frames = row.roles.frames.get(leaf)
            fixed.append(frames.as_files(array) if frames else array)
        count = (lead[0] or 0) if lead else 1
        given = np.array(np.nan) if priorities is None else checked_priorities(config, priorities)
        if given.shape not in ((), lead):
            shapes = f" or have shape ({count},)" if lead else ""
            raise ValueError(f"priorities must be one number{shapes}, not {given.shape}")
        blobs = [[s if type(s) is bytes else s.tobytes() for s in blob] for blob in sections or ()]
        return cls(np.full(count, given), fixed, blobs)

    @classmethod
    def joined(cls, parcels: list[Parcel]) -> Parcel:
        columns = zip(*([it.priorities, *it.fixed] for it in parcels), strict=True)
        priorities, *fixed = map(np.concatenate, columns)
        return cls(priorities, fixed, [blob for it in parcels for blob in it.blobs])

    def __len__(self) -> int:
        return len(self.priorities)

    def __getitem__(self, rows: slice) -> Parcel:
        return Parcel(self.priorities[rows], [leaf[rows] for leaf in self.fixed], self.blobs[rows])

    def copy(self) -> Parcel:
        """Returns one that shares no memory with the caller's arrays."""
        return Parcel(self.priorities, [leaf.copy() for leaf in self.fixed], self.blobs)

    def size(self) -> int:
        """About how many bytes of memory it takes."""
        sizes = [array.nbytes for array in (self.priorities, *self.fixed)]
        sizes += [len(file) for leaf in self.fixed if leaf.dtype.hasobject for file in leaf.flat]
        sizes += [len(section) for blob in self.blobs for section in blob]
        return sum(sizes) + _BYTES_AN_OBJECT * len(sizes)

    def runs(self) -> Iterator[Parcel]:
        """Divides it into parts in which all the items have a priority, or none has."""
        changes = np.flatnonzero(np.diff(np.isnan(self.priorities))) + 1
        for begin, end in itertools.pairwise([0, *changes, len(self)]):
            yield self[begin:end]

    def compressed(self) -> bytes:
        """Only a shard knows its dictionaries, but a parcel's frames resemble each other too."""
        return zstandard.compress(pickle.dumps(self, 5), 1)

    @staticmethod
    def decompressed(frame: bytes) -> Parcel:
        parcel: Parcel = pickle.loads(zstandard.decompress(frame))
        return parcel
