"""A batch evicts what its items would have evicted one by one."""

import numpy as np
import pytest
from support import NUMBER, audit

from shmreplay import selectors


@pytest.mark.parametrize("remover", [selectors.MinHeap, selectors.MaxHeap, selectors.Lifo])
@pytest.mark.parametrize("max_size", [5, 300, 5000])
@pytest.mark.parametrize("levels", [3, 10**9])
def test_a_batch_leaves_the_same_items(local_table, remover, max_size, levels):
    together, singly = (
        local_table(signature=NUMBER, remover=remover(), max_size=max_size, name=name)
        for name in ("together", "singly")
    )
    random = np.random.default_rng(0)
    written = 0
    for count in (max_size - 1, 1500, 9, 700, 64, 1100):
        numbers, priorities = written + np.arange(count), random.integers(levels, size=count)
        written += count
        together.extend(numbers, priorities)
        for number, priority in zip(numbers, priorities, strict=True):
            singly.insert(number, priority)
        left = [table.get(table.keys()).data for table in (together, singly)]
        assert np.array_equal(*left)
        assert audit(together) == []
        for table in (together, singly):  # which scatters the free rows
            table.delete(table.keys()[::3])
