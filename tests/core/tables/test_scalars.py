"""Whole numbers as the frameworks hold them."""

import numpy as np
import pytest
from support import NUMBER


def test_a_floor_may_be_an_array_of_one_integer_but_not_of_anything_else(open_table):
    table = open_table(signature={"version": NUMBER}, version="version")
    table.extend({"version": np.arange(10)})
    for wrong in (np.array(7.0), np.array([7, 8]), np.array(True), np.True_):
        with pytest.raises(TypeError, match="below must be an integer"):
            table.expire(wrong)
    assert table.expire(np.array(7)) == 7
