"""Rows come back as they went in, whichever loop their size and their table's choose."""

import numpy as np
import pytest
from support import make_table

from shmreplay import Spec


@pytest.mark.parametrize("widths", [(1, 12, 100), (3, 167, 567), (1, 1023), (1, 1024)])
def test_rows_survive_as_a_table_outgrows_the_caches(serve, widths):
    random, count = np.random.default_rng(0), (20 << 20) // sum(widths)
    signature = [Spec((width,), "uint8") for width in widths]
    replay = serve(make_table("t", signature, max_size=count)).attach("t")
    columns = [random.integers(0, 256, (count, width), np.uint8) for width in widths]
    # Writes of many lengths begin and end at every place in a cache line.
    for rows in np.split(np.arange(count), np.sort(random.integers(0, count, 500))):
        replay.extend([column[rows] for column in columns])
    for found, column in zip(replay.get(replay.keys()).data, columns, strict=True):
        assert np.array_equal(found, column)
