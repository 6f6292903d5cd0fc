"""Reservoir sampling.

For continual learning and fictitious self-play: the table holds an even sample of all that was ever
written. Give each item a random priority, and remove the lowest, which may be the new item itself.
"""

import numpy as np

from shmreplay import Server, Spec, Table, selectors

table = Table("reservoir", remover=selectors.MinHeap(), max_size=1000, signature=Spec((), "int64"))
random = np.random.default_rng(0)

with Server([table]) as server, server.attach("reservoir") as reservoir:
    for task in range(10):
        reservoir.extend(np.full(10_000, task), priorities=random.random(10_000))
    counts = np.bincount(reservoir.get(reservoir.keys()).data)
    assert len(counts) == 10 and abs(counts - 100).max() < 40
