"""A Ragged as one array of values, with offsets."""

import itertools

import numpy as np
import pytest
from support import make_table

from shmreplay import Episodes, Ragged, Spec, Windows

TOKENS = Spec((None,), "int32")


@pytest.mark.parametrize("shape", [(None,), (None, 2), (3, None), (2, None, 3)])
@pytest.mark.parametrize("lengths", [[2, 0, 3], [4], [0], []])
def test_the_offsets_cut_the_values_back_into_the_elements(shape, lengths):
    random, axis = np.random.default_rng(0), shape.index(None)
    arrays = [random.random([size or length for size in shape], "float32") for length in lengths]
    values, offsets = Ragged(arrays, Spec(shape, "float32")).packed()
    assert (values.dtype, offsets.dtype) == ("float32", "int32")
    assert values.shape == tuple(size or sum(lengths) for size in shape)
    assert offsets.tolist() == [0, *itertools.accumulate(lengths)]
    for array, (begin, end) in zip(arrays, itertools.pairwise(offsets), strict=True):
        np.testing.assert_array_equal(values.take(np.arange(begin, end), axis), array)
        assert not np.shares_memory(values, array)


def test_text_windows_and_episodes_are_packed(serve):
    server = serve(
        make_table("words", Spec((None,), str)),
        make_table("windows", TOKENS, items=Windows(2, 2)),
        make_table("episodes", TOKENS, items=Episodes()),
    )

    def packed(name):
        handle = server.attach(name)
        return handle.get(handle.keys()).data.packed()

    server.attach("words").extend([["a", "bc"], ["def"]])
    assert [part.tolist() for part in packed("words")] == [["a", "bc", "def"], [0, 2, 3]]
    for name in ("windows", "episodes"):
        for episode in ([[1], [2, 3]], [[], [4]]):
            with server.attach(name).stream() as stream:
                stream.extend(episode)
    steps, first_steps = packed("episodes")
    assert first_steps.tolist() == [0, 2, 4]
    for values, offsets in (packed("windows"), steps.packed()):
        assert (values.tolist(), offsets.tolist()) == ([1, 2, 3, 4], [0, 1, 3, 3, 4])


def test_what_cannot_be_packed_is_refused():
    images = Ragged([np.ones((1, 2)), np.ones((0, 0)), np.ones((2, 2))], Spec((None, None), float))
    assert images.packed()[0].shape == (3, 2)
    with pytest.raises(ValueError, match=r"sizes \(2,\) and \(3,\); use padded"):
        Ragged([*images, np.ones((1, 3))], images.spec).packed()
    with pytest.raises(ValueError, match="int32 offsets cannot reach 2,147,483,648"):
        Ragged([np.broadcast_to(np.int32(0), 2**30)] * 2, TOKENS).packed()
