"""How many items of a batch each shard gives."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence


def expected_counts(
    count: int, masses: Sequence[float], sizes: Sequence[int], credits: Sequence[int]
) -> list[float]:
    """Divides `count` in proportion to the masses, giving no shard more than its credit.

    What the shards with mass cannot give falls to those without, by size, just as one table whose
    priorities are all 0 is sampled uniformly. The credits must add up to at least `count`.
    """
    expected = [0.0] * len(masses)
    left = float(count)
    weightless = [0 if mass else size for mass, size in zip(masses, sizes, strict=True)]
    for weights in (masses, weightless):
        # From the shard with most credit for its weight; they are served in the opposite order.
        order = sorted(
            (math.log(weight) - math.log(credits[shard]), shard)
            for shard, weight in enumerate(weights)
            if weight and credits[shard]
        )
        totals = itertools.accumulate(weights[shard] for _, shard in order)
        for (_, shard), total in reversed(list(zip(order, totals, strict=True))):
            expected[shard] = min(credits[shard], left * (weights[shard] / total))
            left -= expected[shard]
    return expected


def rounded_counts(expected: Sequence[float], offset: float) -> list[int]:
    """Rounds each up or down and keeps their sum.

    With `offset` uniform in [0, 1), the mean of each count is exactly what was expected. Unlike a
    multinomial split it never passes a credit, so that credits do not bend the probabilities.
    """
    marks = map(math.floor, itertools.accumulate(expected, initial=offset))
    return [end - begin for begin, end in itertools.pairwise(marks)]
