"""`stream.step(observation=...)`, which finds the starts of episodes by itself."""

import itertools

import numpy as np
import pytest
from interrupts import real_interrupts
from support import audit

from shmreplay import DeadlineExceededError, SignatureError, Spec, Transitions, rate_limiters

NUMBER = Spec((), "int64")
STEP = {"observation": NUMBER, "action": NUMBER}
ENVIRONMENTS = 5


def pairs(table):
    data = table.get(table.keys()).data
    return list(zip(data["observation"].tolist(), data["next_observation"].tolist(), strict=True))


def rows(table):
    data = table.get(table.keys()).data
    names = ("action", "observation", "next_observation", "reward", "bootstrap_discount")
    return sorted(zip(*(data[name].tolist() for name in names), strict=True))


@pytest.mark.parametrize("mode", ["disabled", "next_step", "same_step"])
@pytest.mark.parametrize("options", [{}, {"n_step": 3}, {"frame_stack": 2}, {"future": [""]}])
def test_random_histories_give_the_items_of_starts_and_steps(local_table, mode, options):
    ours, plain = (
        local_table(signature=STEP, max_size=5000, items=Transitions(**options)) for _ in range(2)
    )
    stream = ours.stream(ENVIRONMENTS, autoreset=mode)
    by_hand = plain.stream(ENVIRONMENTS, autoreset="disabled")
    rng = np.random.default_rng(0)
    numbers = iter(np.arange(10**5).reshape(-1, ENVIRONMENTS))
    observation = next(numbers)
    starts, resets = np.ones(ENVIRONMENTS, bool), np.zeros(ENVIRONMENTS, bool)
    for _ in range(300):
        moves, breaks, terminated, truncated = rng.random((4, ENVIRONMENTS)) < [
            [0.9],
            *[[0.07]] * 3,
        ]
        if rng.random() < 0.5:
            moves[:] = True
        observation = np.where(breaks, next(numbers), observation)
        starts, resets = starts | breaks, resets & ~breaks
        terminated, truncated = terminated & ~resets, truncated & ~resets
        action, reached, fresh = next(numbers), next(numbers), next(numbers)
        ends = terminated | truncated
        given, finals = reached, None
        if mode == "same_step":
            given, finals = np.where(ends, fresh, reached), reached
        flags = (terminated, truncated)
        more = {"observation": observation, "final_observation": finals, "where": moves}
        stream.step(action, action / 2, given, *flags, **more)

        steps = moves & ~resets
        by_hand.end_episode(where=steps & starts)
        by_hand.start(observation, where=steps & starts)
        by_hand.step(action, action / 2, reached, *flags, where=steps)
        assert stream.waiting.tolist() == by_hand.waiting.tolist()
        starts = np.where(moves, ends | resets, starts)
        resets = np.where(moves, ends & (mode == "next_step"), resets)
        observation = np.where(moves, given, observation)
    assert len(ours) > 1000 and rows(ours) == rows(plain) and audit(ours) == []


@pytest.mark.parametrize("fixed", [False, True])
def test_observations_of_varying_size_are_compared_too(local_table, fixed):
    observation = {"points": Spec((None, None), "int8")} | ({"number": NUMBER} if fixed else {})
    signature = {"observation": observation, "action": NUMBER, "extras": Spec((), str)}
    table = local_table(signature=signature, items=Transitions(2, 1.0))

    def seen(*shape):
        return {"points": np.ones(shape, "int8")} | ({"number": 0} if fixed else {})

    with table.stream() as stream:
        for number, (before, after) in enumerate([(1, 2), (2, 3)]):
            more = {"observation": seen(before, 2), "extras": "x" * number}
            stream.step(0, 1, seen(after, 2), False, False, **more)
        stream.step(0, 5, seen(1, 1), False, False, observation=seen(2, 3), extras="")
    data = table.get(table.keys()).data
    assert data["reward"].tolist() == [2, 1, 5]
    assert [each.shape for each in data["observation"]["points"]] == [(1, 2), (2, 2), (2, 3)]


def test_other_writes_between_never_join_the_wrong_observations(local_table):
    table = local_table(signature=STEP, items=Transitions())
    stream = table.stream()
    stream.step(0, 0, 1, False, False, observation=0)
    stream.step(0, 0, 2, False, False)
    stream.step(0, 0, 3, False, False, observation=1)
    stream.end_episode()
    stream.step(0, 0, 4, False, False, observation=3)
    stream.extend([4], [0], [0], [5], [False], [False])
    stream.step(0, 0, 6, False, False, observation=4)
    assert pairs(table) == [(0, 1), (1, 2), (1, 3), (3, 4), (4, 5), (4, 6)]


def restart_the_first(stream):
    stream.end_episode(where=[True, False, False])
    stream.start([1, 0, 0], where=[True, False, False])


def extend_the_first(stream):
    zeros, flags = [[0] * 3], [[False] * 3]
    stream.extend([[1] * 3], zeros, zeros, [[5] * 3], flags, flags, where=[[True, False, False]])


def have_a_start_refused(stream):
    with pytest.raises(RuntimeError, match="in the middle of an episode"):
        stream.start([7, 7, 7])


@pytest.mark.parametrize("between", [restart_the_first, extend_the_first, have_a_start_refused])
def test_other_writes_leave_the_environments_alone_that_they_store_nothing_of(local_table, between):
    table = local_table(signature=STEP, items=Transitions(2))
    zeros, flags = [0] * 3, [False] * 3
    with table.stream(3, autoreset="next_step") as stream:
        stream.step(zeros, zeros, [1, 11, 21], [False, True, False], flags, observation=[0, 10, 20])
        between(stream)
        stream.step(zeros, zeros, [2, 90, 22], flags, flags, observation=[1, 11, 21])
    # The second environment has only been reset, and the episode of the third has gone on.
    assert sorted(pair for pair in pairs(table) if pair[0] >= 10) == [(10, 11), (20, 22), (21, 22)]


def test_a_refused_step_can_be_repeated_and_breaks_nothing(local_table):
    limiter = rate_limiters.Queue(1)
    table = local_table(
        signature=STEP, items=Transitions(2, 1.0), rate_limiter=limiter, max_times_sampled=1
    )
    stream = table.stream()
    for number in range(2):
        stream.step(0, 1, number + 1, False, False, observation=number)
    with pytest.raises(SignatureError, match="'observation' must have shape"):
        stream.step(0, 1, 3, False, False, observation=[2, 2])
    with pytest.raises(DeadlineExceededError):
        stream.step(0, 1, 3, False, False, observation=2, timeout=0)
    assert pairs(table) == [(0, 2)] and stream.waiting == 1
    table.sample(1)
    stream.step(0, 1, 3, False, False, observation=2)
    assert pairs(table) == [(1, 3)]


def test_ctrl_c_never_joins_the_wrong_observations(local_table):
    table = local_table(signature=STEP, max_size=100_000, items=Transitions(2, 1.0))
    stream, numbers = table.stream(), itertools.count()

    def step():
        number = next(numbers)
        stream.step(0, 1, number + 1, False, False, observation=number)

    with real_interrupts() as interrupt:
        for _ in range(200):
            interrupt(step, 1e-4)
    data = table.get(table.keys()).data
    assert (data["next_observation"] - data["observation"] == data["reward"]).all()
    assert set(data["reward"]) == {1, 2}  # some steps were lost, and so were breaks


def test_a_step_that_ends_an_episode_is_no_reset(local_table):
    table = local_table(signature=STEP, items=Transitions())
    stream = table.stream(autoreset="next_step")
    stream.step(0, 0, 1, True, False, observation=0)
    stream.step(0, 0, 2, True, False, observation=1)  # reset() was called, and gave 1 too
    stream.step(0, 0, 7, False, False, observation=2)
    stream.step(0, 0, 8, False, False, observation=7)
    assert pairs(table) == [(0, 1), (1, 2), (7, 8)]


def test_a_step_that_could_be_a_reset_or_not_is_refused(local_table):
    table = local_table(signature=STEP, items=Transitions())
    zeros, flags = [0, 0], [False, False]
    with table.stream(2, autoreset="next_step") as stream:
        stream.start([0, 10])
        stream.step(zeros, zeros, [1, 11], [False, True], flags)
        stream.step(zeros, zeros, [2, 0], flags, flags, observation=[1, 0], where=[True, False])
        with pytest.raises(RuntimeError, match=r"environment 1 .* may be its reset"):
            stream.step(zeros, zeros, [3, 20], flags, flags, observation=[2, 11])
        stream.step(zeros, zeros, [3, 20], flags, flags)
        stream.step(zeros, zeros, [4, 21], flags, flags, observation=[3, 20])
    assert sorted(pairs(table)) == [(0, 1), (1, 2), (2, 3), (3, 4), (10, 11), (20, 21)]
