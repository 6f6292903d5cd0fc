"""What needs no cluster."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import run_python


@pytest.fixture(scope="module")
def split(ray_example):
    from shmreplay.integrations.ray import split

    return split


shards = st.lists(
    st.tuples(
        st.sampled_from([0, 5e-324, 1e-9, 0.3, 1, 7, 1e290]), st.integers(1, 99), st.integers(0, 40)
    ),
    min_size=1,
    max_size=8,
)


@given(shards=shards, count=st.integers(0, 100))
def test_counts_add_up_respect_credits_and_average_what_is_expected(split, shards, count):
    masses, sizes, credits = zip(*shards, strict=True)
    count = min(count, sum(credits))
    expected = split.expected_counts(count, masses, sizes, credits)
    counts = np.array([split.rounded_counts(expected, (n + 0.5) / 128) for n in range(128)])
    assert (counts.sum(1) == count).all()
    assert ((counts >= 0) & (counts <= credits)).all()
    assert counts.mean(0) == pytest.approx(expected, abs=1 / 128)


@pytest.mark.parametrize(
    ("masses", "credits", "expected"),
    [
        ((1, 3, 4), (99, 99, 99), (2, 6, 8)),
        ((1, 3, 4), (99, 99, 4), (3, 9, 4)),
        ((1, 3, 4), (99, 0, 0), (16, 0, 0)),
        ((0, 3, 0), (99, 99, 99), (0, 16, 0)),
        ((0, 0, 0), (99, 99, 99), (8, 4, 4)),
        ((0, 3, 0), (99, 10, 99), (4, 10, 2)),
    ],
)
def test_a_batch_goes_by_mass_within_credits_and_then_by_size(split, masses, credits, expected):
    assert split.expected_counts(16, masses, (20, 10, 10), credits) == pytest.approx(expected)


def test_without_ray_the_package_imports_and_the_integration_names_its_extra():
    result = run_python(
        """
        import sys
        sys.modules["ray"] = None
        import shmreplay
        try:
            import shmreplay.integrations.ray
        except ImportError as error:
            print(error)
        """
    )
    assert "pip install 'shmreplay[ray]'" in result.stdout
