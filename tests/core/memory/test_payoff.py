"""Compression that does not pay is skipped, and taken up again when the data changes."""

from pathlib import Path

import numpy as np
import pytest
from pixel_scenes import frames
from support import make_table, run_python, usage

from shmreplay import Server, Spec

SHAPE = (64, 64)
FRAME = Spec(SHAPE, "uint8")
LEAVES = 3000


@pytest.fixture(scope="module")
def shared_server():
    signatures = {
        "frames": FRAME,
        "two": {"camera": FRAME, "rendered": FRAME, "small": Spec((1024,), "uint8")},
        "varying": Spec((None,), "uint8"),
        "many": [Spec((1024,), "uint8")] * LEAVES,
    }
    tables = [make_table(name, spec, 5000, compress=True) for name, spec in signatures.items()]
    with Server(tables) as running:
        yield running


def noisy(count, shape=SHAPE):
    """zstd could save an eighth of these."""
    return np.random.default_rng(count).integers(0, 128, (count, *shape), np.uint8)


def stored_sizes(table, keys):
    core = table._attached().core
    pinned = core.look_up(np.asarray(keys), None)
    return core.stored_blobs(pinned.rows())[1]


def write(table, values):
    """Returns the share of its size that each value takes."""
    keys = table.extend(values)
    assert np.array_equal(table.get(keys).data, values)
    return stored_sizes(table, keys) / values[0].nbytes


def test_frames_that_shrink_little_are_stored_as_they_are(empty):
    table = empty("frames")
    assert write(table, noisy(600)).min() > 1
    assert usage(table)["dictionary_bytes"] == 0


NOISE = {
    "even": "random.integers(0, 128, (2500, 64, 64), np.uint8)",
    "still camera": "np.arange(4096).reshape(64, 64) // 17 + random.integers(0, 8, (2500, 64, 64))",
}


@pytest.mark.parametrize("noise", NOISE)
def test_their_writer_soon_stops_trying(shared_server, noise):
    code = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parents[1])!r})
import numpy as np, shmreplay, watched_zstd
table = shmreplay.attach(sys.argv[1] + "/frames")
for seed in range(2):
    watched_zstd.calls["compress"].clear()
    random = np.random.default_rng(seed)
    values = {NOISE[noise]}
    table.extend(values)
print(sum(size for _, size in watched_zstd.calls["compress"]) / values.nbytes)
"""
    assert 0 < float(run_python(code, shared_server.name).stdout) < 0.01


LATER = {
    "alone": lambda count: noisy(count) // 64,
    "with a dictionary": lambda count: frames(range(count), frames_in_a_scene=10**6, shape=SHAPE),
    "with a dictionary, from 6 environments": lambda count: frames(
        np.arange(count) % 6 * 10**6 + np.arange(count), frames_in_a_scene=10**6, shape=SHAPE
    ),
}


@pytest.mark.parametrize("kind", LATER)
def test_frames_that_shrink_again_are_compressed_again(empty, kind):
    table = empty("frames")
    write(table, noisy(2000))
    assert np.median(write(table, LATER[kind](1500))[700:]) < 0.4


def test_noisy_environments_do_not_hide_the_others(empty):
    values, is_blank = noisy(2560), np.arange(2560) % 64 >= 48
    values[is_blank] = 0
    assert write(empty("frames"), values)[is_blank][-400:].max() < 0.1


def test_each_leaf_is_judged_by_itself(empty):
    table = empty("two")
    rendered = frames(range(800), shape=SHAPE)
    values = {"camera": noisy(800), "rendered": rendered, "small": noisy(800, (1024,))}
    keys = table.extend(values)
    np.testing.assert_equal(table.get(keys).data, values)
    assert (
        5120 < stored_sizes(table, keys)[400:].min() <= stored_sizes(table, keys)[400:].max() < 5400
    )


def test_a_long_value_is_tried_after_many_short_ones_that_failed(empty):
    table = empty("varying")
    for value in noisy(600, (1024,)):
        table.insert(value)
    assert stored_sizes(table, [table.insert(np.zeros(100_000, np.uint8))])[0] < 1000


def test_thousands_of_leaves_come_back_in_their_places(empty):
    table = empty("many")
    values = noisy(LEAVES, (3, 1024))
    values[::3] //= 64
    keys = table.extend(list(values))
    assert np.array_equal(table.get(keys[[2, 0, 2, 1]]).data, values[:, [2, 0, 2, 1]])
