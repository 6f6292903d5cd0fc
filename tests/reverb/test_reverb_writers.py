import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reverb_support import drain, info, step

import shmreplay as reverb


def gaps(leaf):
    return [None if reference is None else reference.numpy().tolist() for reference in leaf]


def filled(client, count, keep=3, **options):
    writer = client.trajectory_writer(keep, **options)
    for number in range(count):
        writer.append(step(number))
    return writer


def test_steps_are_copied_when_they_are_appended(client, fresh):
    table, writer, reused = fresh("queue"), client.trajectory_writer(2), np.zeros(1)
    for reused[0] in (1, 2):
        writer.append(reused)
    writer.history[-1].numpy()[0] = 9
    writer.create_item(table, 1, writer.history[:])
    assert drain(client, table) == [[[[1], [2]]]]


def test_history_is_the_union_of_all_steps_with_none_in_the_gaps(client):
    Pair = collections.namedtuple("Pair", "left right")
    writer = client.trajectory_writer(9)
    with pytest.raises(RuntimeError):
        writer.history  # noqa: B018
    writer.append({"a": 1, "later": None, "extras": ()})
    writer.append({"b": Pair(2, [3])})
    writer.append({"a": 4, "b": Pair(None, [5, 6]), "later": {"x": 7}})
    writer.append({"b": None})
    history = writer.history
    assert gaps(history["a"]) == [1, None, 4, None]
    assert gaps(history["b"].left) == [None, 2, None, None]
    assert list(map(gaps, history["b"].right)) == [[None, 3, 5, None], [None, None, 6, None]]
    assert gaps(history["later"]["x"]) == [None, None, 7, None]
    assert history["extras"] == ()


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"new": 1, "obs": np.zeros(2)}, "'obs'.* float64 of shape"),
        ({"new": 1, "obs": np.zeros(3, "float32")}, r"'obs'.* shape \(3,\)"),
        ({"obs": np.zeros(2, "float32"), "reward": [1.0]}, "'reward' was a leaf"),
        ({"new": 1, "reward": object()}, "'reward' cannot be written"),
    ],
)
def test_a_refused_step_changes_nothing(client, bad, message):
    writer = filled(client, 1)
    with pytest.raises((ValueError, TypeError), match=message):
        writer.append(bad)
    writer.append(step(1))
    assert sorted(writer.history) == ["obs", "reward"]
    assert (gaps(writer.history["reward"]), writer.episode_steps) == ([0, 1], 2)


def test_an_open_step_is_usable_and_not_yet_counted(client, fresh):
    table, writer = fresh("queue"), client.trajectory_writer(2)
    writer.append({"obs": 1}, partial_step=True)
    writer.create_item(table, 1, writer.history["obs"][-1])
    assert writer.episode_steps == 0
    with pytest.raises(ValueError, match="already been set"):
        writer.append({"obs": 2, "action": 2})
    writer.append({"action": 3})
    writer.append({"obs": 4}, partial_step=True)
    assert (gaps(writer.history["action"]), writer.episode_steps) == ([3, None], 1)
    writer.end_episode()
    writer.append({"obs": 5})
    assert (gaps(writer.history["obs"]), drain(client, table)) == ([5], [[1]])


NUMBERS = st.integers(-8, 8)
BOUNDS = st.none() | NUMBERS
INDICES = (
    NUMBERS
    | NUMBERS.map(np.int64)
    | st.lists(NUMBERS, min_size=1, max_size=3)
    | st.builds(slice, BOUNDS, BOUNDS, st.sampled_from([None, 2, -1]))
)


@settings(max_examples=300)
@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7), INDICES)
def test_history_is_indexed_as_an_array_is_or_refuses(present, keep, index):
    writer = reverb.Client("no server is needed").trajectory_writer(keep)
    for number, there in enumerate(present):
        writer.append([number if there else None])
    usable = {n for n, there in enumerate(present) if there and n >= len(present) - keep}
    try:
        expected = np.arange(len(present))[index]
    except IndexError:
        expected = np.array(-1)
    too_early = isinstance(index, slice) and (index.start or 0) < -len(present)
    if too_early or not usable.issuperset(expected.flat):
        with pytest.raises(ValueError, match="cannot take"):
            writer.history[0][index]
    else:
        assert np.ravel(gaps(writer.history[0][index])).tolist() == expected.ravel().tolist()
        assert writer.history[0][index].is_squeezed == (expected.ndim == 0)


def test_references_expire_column_by_column(client):
    writer = client.trajectory_writer(1)
    writer.configure(("obs",), num_keep_alive_refs=3, max_chunk_length=None)
    writer.append(step(0))
    obs, reward = writer.history["obs"][0], writer.history["reward"][0]
    writer.append(step(1))
    assert obs.numpy().tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="expired"):
        reward.numpy()
    writer.end_episode()
    with pytest.raises(ValueError, match="expired"):
        writer.create_item("queue0", 1, obs)


def test_columns_can_be_built_from_references_of_one_kind(client):
    writer = client.trajectory_writer(2)
    writer.append([1, 2, 3.0])
    first, second, third = (next(iter(leaf)) for leaf in writer.history)
    column = reverb.TrajectoryColumn([second, first, second])
    assert (column.shape, column.dtype, column[1].shape) == ((3,), "int64", ())
    assert column[[2, 1]].numpy().tolist() == column[:2].numpy().tolist() == [2, 1]
    for references, squeeze in [([first, third], False), ([None], False), ([first] * 2, True)]:
        with pytest.raises(ValueError):
            reverb.TrajectoryColumn(references, squeeze=squeeze)


def test_a_bad_item_is_refused_and_the_writer_goes_on(client, fresh):
    table, writer = fresh("step_queue"), filled(client, 2)
    obs, reward = writer.history["obs"], writer.history["reward"]
    for kind, priority, trajectory in [
        (TypeError, 1, [obs[-1], 1.0]),
        (TypeError, 1, [obs[-1], reward]),
        (TypeError, "1", [obs[-1], reward[-1]]),
        (ValueError, 1, {}),
        (ValueError, 1, [obs[-1], reward[1:1]]),
        (ValueError, float("nan"), [obs[-1], reward[-1]]),
        (reverb.SignatureError, 1, [obs[-1]]),
        (reverb.SignatureError, 1, [obs[-1:], reward[-1:]]),
    ]:
        with pytest.raises(kind):
            writer.create_item(table, priority, trajectory)
    writer.create_item(table, 1, (obs[0], reward[1]))
    assert drain(client, table) == [[[0, 0], 1]]


@pytest.mark.parametrize("kind", ["queue", "step_queue", "pair_queue"])
def test_only_a_time_axis_is_split_into_steps(client, fresh, kind):
    table, writer = fresh(kind), filled(client, 2, validate_items=False)
    obs, reward = writer.history["obs"], writer.history["reward"]
    for trajectory in ([obs[:], reward[:]], [obs[1], reward[1]], [obs[1], reward[:]]):
        writer.create_item(table, 1, trajectory)
    samples = client.sample(table, 3)
    np.testing.assert_equal([one.data for one in next(samples)], [[[0, 0], 0], [[1, 1], 1]])
    np.testing.assert_equal([one.data for one in next(samples)], [[[1, 1], 1]])
    with pytest.raises(ValueError, match="emit_timesteps=False"):
        next(samples)


def test_an_unvalidated_item_takes_the_fixed_layout_if_it_fits(module_server, client, fresh):
    table, writer = fresh("step_queue"), filled(client, 2, validate_items=False)
    handle = module_server.attach(table)
    writer.create_item(table, 1, {name: leaf[1] for name, leaf in writer.history.items()})
    assert handle.sample(1).data["reward"].tolist() == [1]
    writer.create_item(table, 1, writer.history["reward"][:])
    with pytest.raises(reverb.SignatureError):
        handle.sample(1)
    assert drain(client, table) == [[[0, 1]]]


def test_episodes_are_counted_as_reverb_counts_them(client, fresh):
    table, writer = fresh("plain"), filled(client, 1)

    def counts_after(index):
        writer.create_item(table, 1, writer.history["reward"][index])
        return info(client, table).num_episodes, info(client, table).num_deleted_episodes

    assert [counts_after(-1), counts_after(-1)] == [(1, 0), (1, 0)]
    writer.end_episode(clear_buffers=False)
    writer.append(step(1))
    assert (writer.episode_steps, counts_after(slice(-2, None))) == (1, (2, 0))
    assert [counts_after(-1) for _ in range(3)] == [(2, 0), (2, 0), (1, 1)]


def test_with_does_not_close_and_close_does(client):
    with client.trajectory_writer(1) as writer:
        writer.append(0)
    writer.append(1)
    writer.close()
    with pytest.raises(RuntimeError, match="closed"):
        writer.append(2)


@pytest.mark.parametrize("kind", ["queue", "step_queue", "pair_queue"])
def test_the_older_writer_takes_a_signature_of_a_step_or_of_an_item(client, fresh, kind):
    table = fresh(kind)
    with client.writer(3) as writer:
        writer.append(step(0))
        with pytest.raises(ValueError, match="holds 1 steps"):
            writer.create_item(table, 2, 1)
        writer.append_sequence({"obs": np.float32([[1, 1], [2, 2]]), "reward": np.float64([1, 2])})
        writer.create_item(table, 2, 1)
        writer.append(step(3))
        writer.create_item(table, num_timesteps=2, priority=1)
    assert info(client, table).num_episodes == 1
    assert drain(client, table) == [[[[1, 1], [2, 2]], [1, 2]], [[[2, 2], [3, 3]], [2, 3]]]
    with pytest.raises(ValueError, match="closed"):
        writer.close()
    with pytest.raises(RuntimeError, match="closed"):
        writer.append(step(4))


def test_the_older_writer_refuses_what_it_would_have_to_cast_or_guess(client, fresh):
    table, writer = fresh("queue"), client.writer(2)
    for sequence in ([np.zeros(2), np.zeros(3)], [1.0]):
        with pytest.raises(ValueError, match="first axis"):
            writer.append_sequence(sequence)
    writer.append(1)
    writer.append(2.0)
    with pytest.raises(ValueError, match="both int64"):
        writer.create_item(table, 2, 1)
    with pytest.raises(ValueError, match="2 leaves"):
        writer.append([1, 2])
    for arguments in [(0,), (2, False, 3), (2, False, 1, 0)]:
        with pytest.raises(ValueError):
            client.writer(*arguments)
    assert drain(client, table) == []
