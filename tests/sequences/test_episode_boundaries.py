"""Small cases with their right values, for the faults that other replay buffers have had."""

import numpy as np
import pytest
from support import NUMBER, make_table, rows_in_chunks, stored_steps, usage

from shmreplay import (
    Episodes,
    Padded,
    Ragged,
    Server,
    Spec,
    Transitions,
    Windows,
    rate_limiters,
    selectors,
)

STEP = {"observation": NUMBER, "action": NUMBER}
ROBOT = {"observation": {"arm": {"camera": NUMBER, "angle": NUMBER}, "armed": NUMBER}, "action": ()}
FRAME = {"observation": Spec((84, 84), "uint8"), "action": NUMBER}


@pytest.fixture(scope="module")
def server():
    tables = [
        make_table("four", max_size=5, items=Windows(4)),
        make_table("five", max_size=200, items=Windows(5)),
        make_table("padded", items=Windows(4, stride=2, pad=True)),
        make_table("sparse", items=Windows(2, stride=3, pad=True)),
        make_table("weighted", items=Windows(2), sampler=selectors.Prioritized(1)),
        make_table("split", items=Episodes(max_length=3)),
        make_table("whole", items=Episodes()),
        make_table("one step", STEP, items=Transitions()),
        make_table("three steps", STEP, items=Transitions(3, 0.5)),
        make_table("arm", ROBOT, items=Transitions(frame_stack=2, stacked="arm")),
        make_table("camera", ROBOT, items=Transitions(frame_stack=2, stacked=["arm.camera"])),
        make_table("frames", FRAME, 1000, items=Transitions(3, frame_stack=4)),
        make_table(
            "paced",
            items=Windows(2, pad=True),
            sampler=selectors.Fifo(),
            max_times_sampled=1,
            rate_limiter=rate_limiters.Queue(2),
        ),
    ]
    with Server(tables) as running:
        yield running


@pytest.fixture
def attach(server):
    def empty(name):
        handle = server.attach(name, seed=0)
        handle.reset()
        return handle

    return empty


def contents(handle):
    return handle.get(handle.keys()).data


def test_a_window_never_splices_new_steps_onto_old(attach):
    handle = attach("four")
    with handle.stream() as stream:
        for step in range(13):
            stream.append(step)
        windows = handle.sample(500).data
    assert (np.diff(windows) == 1).all()
    assert set(windows[:, 0]) == {5, 6, 7, 8, 9}


def test_a_window_has_one_writer_and_one_episode(attach):
    handle = attach("five")
    with handle.stream() as one, handle.stream() as other:
        for episode in range(3):
            for time in range(6):
                one.append(100 + 10 * episode + time)
                other.append(200 + 10 * episode + time)
            one.end_episode()
            other.end_episode()
    starts = [w + e + t for e in (0, 10, 20) for t in (0, 1) for w in (100, 200)]
    assert contents(handle).tolist() == [list(range(start, start + 5)) for start in starts]


def test_short_episodes_do_not_shrink_the_batch(attach):
    handle = attach("five")
    with handle.stream() as stream:
        assert len(stream.extend(np.arange(100))) == 96
        stream.end_episode()
        assert len(stream.extend(np.arange(1000, 1004))) == 0
    for _ in range(50):
        windows = handle.sample(20).data
        assert windows.shape == (20, 5) and windows.flags.c_contiguous and windows.max() < 100


def test_padded_windows_cover_every_step(attach):
    handle = attach("padded")
    with handle.stream() as stream:
        for episode in ([1, 2, 3, 4, 5], [6], [7, 8, 9, 10]):
            stream.extend(episode)
            stream.end_episode()
    data = contents(handle)
    assert type(data) is Padded and data.mask.dtype == bool
    assert data.steps.tolist() == [[1, 2, 3, 4], [3, 4, 5, 0], [6, 0, 0, 0], [7, 8, 9, 10]]
    assert (data.mask == (data.steps > 0)).all()


def test_a_stride_above_the_length_stores_no_step_between_windows(attach):
    handle = attach("sparse")
    with handle.stream() as stream:
        stream.extend([1, 2, 3, 4, 5, 6, 7])
    assert contents(handle).steps.tolist() == [[1, 2], [4, 5], [7, 0]]
    assert stored_steps(handle) == 5
    assert usage(handle)["rows_in_use"] == rows_in_chunks(handle, 5)


def test_windows_are_sampled_by_priority(attach):
    handle = attach("weighted")
    with handle.stream() as stream:
        keys = stream.extend([1, 2, 3, 4], priority=1)
    assert handle.update_priorities(keys, [0, 1, 3]) == 3
    info, windows = handle.sample(4000)
    assert (info.probability == np.where(windows[:, 0] == 3, 0.75, 0.25)).all()
    assert set(windows[:, 0]) == {2, 3}
    assert abs(np.mean(windows[:, 0] == 3) - 0.75) < 0.03


def test_a_long_episode_is_split_and_still_counts_as_one(attach):
    handle = attach("split")
    with handle.stream() as stream:
        stream.extend(np.arange(7))
        stream.end_episode()
        assert len(stream.end_episode()) == 0
        stream.extend([7, 8, 9])
    episodes = contents(handle)
    assert type(episodes) is Ragged
    assert [episode.tolist() for episode in episodes] == [[0, 1, 2], [3, 4, 5], [6], [7, 8, 9]]
    assert episodes.padded()[1].sum(axis=1).tolist() == [3, 3, 1, 3]
    assert handle.info.num_episodes == 2


def test_an_episode_may_have_a_hundred_thousand_steps(attach):
    handle = attach("whole")
    with handle.stream() as stream:
        for part in np.arange(100_000).reshape(10, -1):
            stream.extend(part)
    assert np.array_equal(handle.sample(1).data[0], np.arange(100_000))


def test_a_new_episodes_first_frame_is_never_a_successor(attach):
    handle = attach("one step")
    with handle.stream() as stream:
        stream.start(0)
        stream.step(0, 0.0, 1, False, False)
        stream.step(0, 0.0, 2, False, True)
        stream.start(100)
        stream.step(0, 0.0, 101, False, False)
    data = contents(handle)
    assert data["observation"].tolist() == [0, 1, 100]
    assert data["next_observation"].tolist() == [1, 2, 101]


@pytest.mark.parametrize(
    ("terminated", "truncated", "bootstrap"),
    [(False, True, [0.125, 0.25, 0.5]), (True, False, [0, 0, 0]), (True, True, [0, 0, 0])],
)
def test_n_steps_stop_at_the_end_of_the_episode(attach, terminated, truncated, bootstrap):
    handle = attach("three steps")
    with handle.stream() as stream:
        stream.start(0)
        stream.step(10, 1, 1, False, False)
        stream.step(11, np.float32(2), 2, np.False_, 0)
        stream.step(12, np.array(3.0), 3, np.array(terminated), int(truncated))
    data = contents(handle)
    assert data["reward"].tolist() == [2.75, 3.5, 3]
    assert data["bootstrap_discount"].tolist() == bootstrap
    assert data["reward"].dtype == data["bootstrap_discount"].dtype == np.float32
    assert data["action"].tolist() == [10, 11, 12]
    assert data["next_observation"].tolist() == [3, 3, 3]


@pytest.mark.parametrize(("table", "angle"), [("arm", [[1, 2]]), ("camera", [2])])
def test_stacked_names_a_leaf_or_all_the_leaves_of_a_part(attach, table, angle):
    handle = attach(table)
    first, second = ({"arm": {"camera": n, "angle": n}, "armed": n} for n in (1, 2))
    with handle.stream() as stream:
        stream.start(first)
        stream.step((), 0.0, second, False, False)
    seen = contents(handle)["next_observation"]
    assert (seen["arm"]["camera"].tolist(), seen["armed"].tolist()) == ([[1, 2]], [2])
    assert seen["arm"]["angle"].tolist() == angle


def test_stacked_frames_are_stored_once(attach):
    handle = attach("frames")
    frame = np.ones((84, 84), np.uint8)
    with handle.stream() as stream:
        stream.start(frame)
        for _ in range(3000):
            stream.step(0, 0.0, frame, False, False)
    used = usage(handle)
    assert used["rows_in_use"] * used["row_bytes"] < 1.02 * len(handle) * frame.nbytes


def test_borrowed_windows_are_read_only_and_outlive_their_items(attach):
    handle = attach("padded")
    with handle.stream() as stream:
        stream.extend([1, 2, 3, 4])
        ((_, window),) = handle.borrow(1)
        handle.reset()
        stream.extend(np.arange(500))
    assert window.steps.tolist() == [1, 2, 3, 4]
    assert not window.steps.flags.writeable and not window.mask.flags.writeable


def test_out_may_be_slices_of_larger_arrays(attach):
    handle = attach("padded")
    with handle.stream() as stream:
        stream.extend([1, 2, 3])
    steps, mask = np.full((4, 2), -1), np.ones((2, 8), bool)
    handle.sample(2, out=Padded(steps.T, mask[:, ::2]))
    assert steps.T.tolist() == [[1, 2, 3, 0]] * 2
    assert mask.sum() == 14 and not mask[:, 6].any()


def test_batches_join_pieces_of_windows(attach):
    handle = attach("paced")
    batches = handle.batches(3, timeout=0)
    with handle.stream() as stream:
        stream.extend([1, 2, 3])
        with pytest.raises(TimeoutError):
            next(batches)
        stream.end_episode()
        stream.append(4)
    assert next(batches).data.steps.tolist() == [[1, 2], [2, 3], [4, 0]]
