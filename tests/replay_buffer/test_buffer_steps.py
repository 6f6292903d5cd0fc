"""What `ReplayBuffer.add` stores, without an environment to ask."""

import collections
from types import SimpleNamespace

import numpy as np
import pytest
from support import NUMBER, run_python, stored_steps, usage

import shmreplay
from shmreplay import OutOfSpaceError, ReplayBuffer, SignatureError, Spec


def items(replay):
    return replay.get(replay.keys()).data


def test_three_lines_and_every_call_of_a_handle():
    with ReplayBuffer(1e6, seed=0) as replay:
        assert (len(replay), replay.signature, replay.info.max_size) == (0, None, 1_000_000)
        replay.add(np.zeros(2, "float32"), 1, 0, np.ones(2, "float32"), False, False)
        replay.add(np.ones(2, "float32"), 0, 0.5, np.full(2, 2, "float32"), True)
        info, batch = replay.sample(256)
        assert batch["observation"].shape == (256, 2) and len(info.key) == 256
        outcomes = zip(batch["reward"].tolist(), batch["bootstrap_discount"] == 0, strict=True)
        assert set(outcomes) == {(0, False), (0.5, True)}  # an int first reward rounds no other

        assert isinstance(replay, shmreplay.TableHandle)
        assert replay.view({"r": "reward"}).sample(3).data["r"].shape == (3,)
        assert next(replay.batches(5)).data["action"].shape == (5,)
        assert [run["rewards"].tolist() for run in replay.episodes()] == [[0, 0.5]]
        with pytest.raises(AttributeError, match="no effect"):
            replay.capacity = 5
        with pytest.raises(TypeError, match="observation is None"):
            replay.add(None, 1, 0, np.ones(2), False)
        replay.finish()
        with pytest.raises(shmreplay.TableFinishedError):
            replay.add(np.zeros(2), 1, 0, np.ones(2), False)


def test_an_observation_that_does_not_follow_truncates_the_episode_before():
    with ReplayBuffer(4, n_step=3, discount=0.5) as replay:
        for observation, following in [(-1.0, 0.0), (0, 1), (1, 2), (7, np.nan), (np.nan, 9)]:
            replay.add(observation, 0, 1, following, False, following == 9)
        data = items(replay)  # less the first, which has made way
        np.testing.assert_equal(data["observation"], [0, 1, 7, np.nan])
        assert data["next_observation"].tolist() == [2, 2, 9, 9]
        assert data["reward"].tolist() == [1.5, 1, 1.5, 1]
        assert data["bootstrap_discount"].tolist() == [0.25, 0.5, 0.25, 0.5]


def test_arrays_may_be_reused_but_not_lost():
    with ReplayBuffer(10, n_step=2, discount=1) as replay:
        observation, following = np.zeros(1), np.zeros(1)
        for number in (0, 1, 5):
            observation[:], following[:] = number, number + 1
            replay.add(observation, 0, 1, following, number == 5)
            following[:] = 5  # as a reset in place would
        data = items(replay)
        assert data["observation"].ravel().tolist() == [0, 1, 5]
        assert data["next_observation"].ravel().tolist() == [2, 2, 6]

        for _ in range(2):  # an agent that stands still
            replay.add(following, 0, 1, following, False)
        following += 1
        with pytest.raises(ValueError, match=r"one array.*copy each observation"):
            replay.add(following, 0, 1, following, False)
        assert len(replay) == 4


def with_spaces(observation, action=NUMBER):
    return SimpleNamespace(observation_space=observation, action_space=action)


@pytest.mark.parametrize(
    ("space", "make_state", "observe"),
    [
        (Spec((2,), "float32"), np.array, lambda state: state),
        ({"a": (Spec((2,), "float32"),)}, np.array, lambda state: {"a": (state,)}),
        (Spec((2,), "float64"), np.array, lambda state: state[::-1]),
        (Spec((None,), "float64"), np.array, lambda state: state),
        (Spec((2,), "float64"), list, lambda state: state),
    ],
)
def test_an_overwritten_observation_is_noticed_although_it_is_converted(space, make_state, observe):
    state = make_state([0.0, 0.0])
    with ReplayBuffer(10, with_spaces(space)) as replay:
        for ends in (True, True, False, False):  # a bandit's contexts, and then standing still
            replay.add(observe(state), 0, 1, observe(state), ends)
            state[0] += ends
        observation = observe(state)
        state[0] += 1
        with pytest.raises(ValueError, match=r"one array.*copy each observation"):
            replay.add(observation, 0, 1, observe(state), False)
        assert len(replay) == 4


def test_a_first_list_of_numbers_is_an_array_in_any_nest_unless_a_space_decides():
    pair = collections.namedtuple("Pair", "flags place")
    seen = collections.OrderedDict(arm=pair([np.True_, np.False_], [0.5, 1]))
    with ReplayBuffer(10) as replay:
        replay.add(seen, 0, 0, seen, False)
        specs = pair(Spec((2,), bool), Spec((2,), "float64"))
        assert replay.signature["observation"] == {"arm": specs}
    with ReplayBuffer(10, with_spaces(NUMBER, (NUMBER, NUMBER))) as replay:
        replay.add(0, [1, 2], 0, 1, False, extras=[3, 4])
        assert items(replay)["action"] == (1, 2) and items(replay)["extras"].tolist() == [[3, 4]]


def test_common_mistakes_are_named():
    seen = np.zeros(4)
    with ReplayBuffer(10) as replay:
        for _ in range(2):  # before the signature is fixed, and after
            with pytest.raises(SignatureError, match=r"pass env.reset\(\)\[0\]"):
                replay.add((seen, {}), 0, 1.0, seen, False)
            with pytest.raises(SignatureError, match=r"The order is add\(observation, action"):
                replay.add(seen, seen + 1, 0, 1.0, False)
            replay.add(seen, 0, 1.0, seen, True)
        info, _ = replay.sample(1)
        with pytest.raises(TypeError, match=r"info\.key"):
            replay.update_priorities(info, [1.0])


def test_the_first_add_that_is_taken_fixes_the_signature():
    with ReplayBuffer(10) as replay:
        with pytest.raises(SignatureError, match="without env= takes the steps of one environ"):
            replay.add(np.zeros((4, 2)), np.zeros(4), np.zeros(4), np.ones((4, 2)), np.zeros(4))
        with pytest.raises(SignatureError, match="the step starts from is unlike"):
            replay.add(np.zeros(3), 0, 0, np.ones(2), False)
        assert replay.signature is None
        seen = {"grid": [[0.5, 1], [2, 3]], "cards": (1, True)}
        replay.add(seen, [1, 0], 1, seen, False, extras={"value": 0.25})
        assert replay.signature == {
            "observation": {
                "grid": Spec((2, 2), "float64"),
                "cards": (Spec((), "int64"), Spec((), bool)),
            },
            "action": Spec((2,), "int64"),
            "extras": {"value": Spec((), "float64")},
        }
        with pytest.raises(SignatureError, match=r"'action' holds 0\.5.*first add"):
            replay.add(seen, [0.5, 0], 1, seen, False, extras={"value": 0.25})
        with pytest.raises(SignatureError, match="extras"):
            replay.add(seen, [1, 0], 1, seen, False)
        assert items(replay)["extras"]["value"].tolist() == [0.25]


def test_priorities_and_seeds():
    draws = []
    for _ in range(2):
        with ReplayBuffer(10, priority_exponent=0.5, seed=3) as replay:
            for number, priority in enumerate([1, 9, None]):
                replay.add(number, 0, 0, number + 1, False, priority=priority)
            info, data = replay.sample(100)
            assert set(np.round(info.probability * 7, 5)) == {1, 3}
            replay.update_priorities(replay.keys(), [0, 0, 1])
            assert set(replay.sample(20).data["observation"]) == {2}
            draws.append(data["observation"].tolist())
    assert draws[0] == draws[1]


@pytest.mark.parametrize("stack_axis", [None, 0])
def test_compressed_stacks_store_each_frame_once(stack_axis):
    frames = np.arange(23, dtype="uint8")[:, None, None] + np.zeros((40, 40), "uint8")
    stacks = np.stack([frames[np.maximum(np.arange(-2, 1) + time, 0)] for time in range(23)])
    given = frames if stack_axis is None else stacks
    with ReplayBuffer(100, frame_stack=3, stack_axis=stack_axis, compress=True) as replay:
        for time in range(22):
            replay.add(given[time], 0, 0, given[time + 1], False)
        data = items(replay)
        assert (data["observation"] == stacks[:-1]).all()
        assert (data["next_observation"] == stacks[1:]).all()
        assert stored_steps(replay) == 23
        assert usage(replay)["compressed_raw_bytes"] == frames.nbytes


def test_lossy_frames_still_follow_each_other():
    noise = np.random.default_rng(0).integers(20, size=(4, 32, 32, 3), dtype="uint8")
    frames = noise + np.arange(0, 200, 50, dtype="uint8")[:, None, None, None]
    with ReplayBuffer(10, n_step=3, compress={"observation": shmreplay.Jpeg(90)}) as replay:
        for time in range(3):
            replay.add(frames[time], 0, 1, frames[time + 1], False)
        assert len(replay) == 1
        errors = replay.sample(1).data["next_observation"][0] - frames[3].astype(int)
        assert 0 < abs(errors).mean() < 10


def test_a_loop_that_samples_too_early_is_told_so():
    code = """
        import pytest, shmreplay

        replay = shmreplay.ReplayBuffer(10, n_step=2, min_size=2)
        for _ in range(2):
            for number in range(3):
                with pytest.raises(ValueError, match=r"wait for ever.*len\\(replay\\) >= 2"):
                    replay.sample(4)
                with pytest.raises(shmreplay.DeadlineExceededError):
                    replay.sample(4, timeout=0)
                replay.add(number, 0, 0, number + 1, False)
            assert set(replay.sample(50).data["observation"]) == {0, 1}
            replay.reset()
        replay.finish()
        with pytest.raises(shmreplay.TableFinishedError):
            replay.sample(4)
    """
    run_python(code)  # since this process may have threads and children


def test_no_step_from_before_a_reset_turns_up_in_a_buffer_that_was_finished():
    with ReplayBuffer(10, n_step=3) as replay:
        replay.add(0, 0, 0, 1, False)
        replay.finish()
        replay.reset()
        replay.add(1, 0, 0, 2, True)
        assert items(replay)["observation"].tolist() == [1]


def test_its_items_are_saved_and_loaded(tmp_path):
    with ReplayBuffer(10, n_step=2) as first, ReplayBuffer(10, n_step=2, name="other") as second:
        for number in range(3):
            first.add(number, 0, 1, number + 1, number == 2)
        first.save(tmp_path)
        second.load(tmp_path)
        np.testing.assert_equal(items(second), items(first))
        second.add(7, 0, 1, 8, True)
        assert items(second)["observation"].tolist() == [0, 1, 2, 7]
        mixed = shmreplay.mix({first: 1, second: 1}).sample(200).data
        assert set(mixed["observation"]) == {0, 1, 2, 7}


def test_it_refuses_the_keys_of_another_buffer():
    def keys_of_another():
        with ReplayBuffer(10) as other:
            return other.add(0, 0, 0, 1, True)

    with ReplayBuffer(10) as replay, pytest.raises(ValueError, match="from another table"):
        for _ in range(4):  # one pair of buffers in 1,022 cannot tell
            replay.update_priorities(keys_of_another(), [2.0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"capacity": 0}, ValueError, "capacity must be from 1"),
        ({"capacity": 1.5}, TypeError, "capacity must be an integer"),
        ({"min_size": 11}, ValueError, "min_size must be from 1 to 10"),
        ({"env": "CartPole-v1"}, TypeError, "pass gymnasium.make"),
        ({"name": "a/b"}, ValueError, "cannot contain '/'"),
        ({"name": ""}, ValueError, "name of a buffer"),
        ({"n_step": 0}, ValueError, "n_step"),
        ({"discount": 2}, ValueError, "discount"),
        ({"priority_exponent": "high"}, TypeError, "exponent"),
        ({"stack_axis": 0}, ValueError, "needs a frame_stack"),
        ({"seed": -1}, ValueError, "seed"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ReplayBuffer(**({"capacity": 10} | arguments))


def test_a_buffer_that_could_not_be_full_is_refused():
    class Camera:
        observation_space, action_space = Spec((2**24,), "uint8"), NUMBER

    with pytest.raises(OutOfSpaceError, match="max_size is its capacity"):
        ReplayBuffer(1e7, Camera())
    image = np.zeros(2**24, "uint8")
    with ReplayBuffer(1e7) as replay, pytest.raises(OutOfSpaceError, match="is its capacity"):
        replay.add(image, 0, 0, image, False)
