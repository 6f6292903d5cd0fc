"""Lists of integers that mostly count up, as an int64 array with a row (first, count) a range.

Keys, links and the order of rows are such lists, so a save stores and compares them in this form.
"""

from __future__ import annotations

import numpy as np

from shmreplay import _core
from shmreplay.data.values import Array

MISSING = -(2**62)
"""The first number of a range that stands for nothing. The whole range is negative."""


def from_numbers(numbers: Array, most: int = 2**62) -> Array:
    """Takes numbers of 32 or 64 bits. It stops once it has more than `most` ranges."""
    return _core.ranges_of(numbers, most)


def to_numbers(ranges: Array) -> Array:
    firsts, counts = ranges.T
    numbers = np.arange(counts.sum())
    numbers += firsts if len(ranges) == 1 else np.repeat(firsts - in_turn(counts)[:, 0], counts)
    return numbers


def in_turn(counts: Array) -> Array:
    """Returns ranges of these lengths that lie end to end from 0."""
    return np.stack([np.cumsum(counts) - counts, counts], axis=1)


def translate(ranges: Array, known: Array, targets: Array | None = None) -> Array:
    """Replaces each number that lies in the range `known[k]` by as far past `targets[k]`.

    The default gives a number's place among the known ones, which must be distinct. Other numbers
    become MISSING. No range of the result comes from two known ones.
    """
    targets = in_turn(known[:, 1])[:, 0] if targets is None else targets
    ascending = np.argsort(known[:, 0], kind="stable")
    ascending = ascending[known[ascending, 1] > 0]
    return _core.translate(ranges, known[ascending], targets[ascending])
