"""The ranges by which a save compares lists, against the lists themselves."""

import numpy as np
import pytest

from shmreplay.checkpoint import ranges


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_numbers_come_back_from_their_ranges(dtype):
    highest = min(np.iinfo(dtype).max, 2**62)
    numbers = np.array([3, 4, 5, 5, highest - 1, highest, 0, 1, 9], dtype)
    found = ranges.from_numbers(numbers)
    assert found[:, 1].tolist() == [3, 1, 2, 2, 1]
    assert ranges.to_numbers(found).tolist() == numbers.tolist()
    assert len(ranges.from_numbers(numbers, 2)) == 3


def test_translating_ranges_translates_each_number():
    random = np.random.default_rng(0)
    for _ in range(300):
        known = ranges.in_turn(random.integers(0, 6, 8))[random.permutation(8)[:5]]
        given = np.stack([random.integers(-3, 30, 4), random.integers(1, 15, 4)], axis=1)
        places = {number: place for place, number in enumerate(ranges.to_numbers(known))}
        found = ranges.translate(given, known)
        assert found[:, 1].all()
        expected = [places.get(number, -1) for number in ranges.to_numbers(given)]
        assert np.maximum(ranges.to_numbers(found), -1).tolist() == expected
