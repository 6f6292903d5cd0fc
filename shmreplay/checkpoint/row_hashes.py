"""Hashes of rows' values, by which an incremental save knows the rows that are already on disk.

A row that is found by its content needs no identity. So it is found after a load too, and a row
that was updated is not.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from shmreplay.data.spec import Spec, fixed_bytes, is_boxed, is_fixed
from shmreplay.data.values import Array

HASH_WORDS = 2
HASH_BYTES = 8 * HASH_WORDS
NOT_FOUND = -1

_MOST_COPIED_BYTES = 1024  # a longer value is hashed where it lies


def hash_rows(specs: Sequence[Spec], columns: Sequence[Any]) -> Array:
    """Returns 128 bits for each row, as two uint64. The columns are as ColumnWriter takes them."""
    pairs = zip(specs, columns, strict=True)
    summaries = [_summary(spec, values) for spec, values in pairs]
    if len(specs) == 1 and _is_hashed_alone(specs[0]):
        return summaries[0].view(np.uint64)
    return _hash_each(np.concatenate(summaries, axis=1)).view(np.uint64)


def _is_hashed_alone(spec: Spec) -> bool:
    return not is_fixed(spec) or fixed_bytes(spec) > _MOST_COPIED_BYTES


def _summary(spec: Spec, values: Any) -> Array:
    """Returns as many bytes for every row: those of its value, or else their hash."""
    if not is_fixed(spec):
        return _hash_each(values if not spec.shape else (_spelled(spec, v) for v in values))
    flat = np.ascontiguousarray(values).reshape(-1)
    rows = flat.view(np.uint8).reshape(len(values), fixed_bytes(spec))
    return _hash_each(rows) if _is_hashed_alone(spec) else rows


def _spelled(spec: Spec, value: Array) -> bytes:
    """Returns bytes that no other value of this leaf has."""
    if not is_boxed(spec.dtype):
        return repr(value.shape).encode() + value.tobytes()
    lengths = [len(element) for element in value.flat]
    return repr((value.shape, lengths)).encode() + b"".join(value.flat)


def _hash_each(buffers: Iterable[Any]) -> Array:
    digests = b"".join(map(xxhash.xxh3_128_digest, buffers))
    return np.frombuffer(digests, np.uint8).reshape(-1, HASH_BYTES)


class HashIndex:
    """Finds hashes in a list of them."""

    def __init__(self, hashes: Array) -> None:
        self._places = np.argsort(hashes[:, 0])
        self._first_words = hashes[:, 0][self._places]
        self._second_words = hashes[:, 1][self._places]

    def find(self, hashes: Array) -> Array:
        """Returns the place of each in the list, or NOT_FOUND."""
        places = np.full(len(hashes), NOT_FOUND, np.int64)
        if not len(self._places):
            return places
        ascending = np.argsort(hashes[:, 0])  # searching in order misses the cache far less
        first, second = hashes[:, 0][ascending], hashes[:, 1][ascending]
        nearest = np.minimum(np.searchsorted(self._first_words, first), len(self._places) - 1)
        equal = (self._first_words[nearest] == first) & (self._second_words[nearest] == second)
        places[ascending[equal]] = self._places[nearest[equal]]
        return places
