"""The buffers for Stable-Baselines3 obey or refuse each argument and assignment."""

import pytest
from support import make_table

pytest.importorskip("stable_baselines3")

import torch
from gymnasium import spaces
from sb3_support import (
    GOALS,
    IMAGE,
    KINDS,
    VECTOR,
    assert_same_batches,
    ended,
    fill,
    make,
    noise,
    play,
)
from stable_baselines3.common import buffers

from shmreplay.errors import (
    OutOfSpaceError,
)
from shmreplay.integrations.sb3 import HerReplayBuffer, ReplayBuffer


@pytest.mark.parametrize("count", [5, 27])
@pytest.mark.parametrize("names", [("pos", "full"), ("full", "pos"), ("full",)])
def test_clearing_pos_and_full_drops_the_steps_that_sb3_drops(count, names):
    env = noise(VECTOR)
    steps = play(env, count + 3)
    both = [fill(make(kind, env), steps[:count]) for kind in KINDS]
    for buffer in both:
        for name in names:
            setattr(buffer, name, {"pos": 0, "full": False}[name])
        fill(buffer, steps[count:])
    assert both[0].size() == both[1].size()
    assert_same_batches(*both)


def test_other_assignments_are_obeyed_or_refused(shared):
    env, goal_env = noise(VECTOR), noise(GOALS)
    steps = ended(play(env, 12))
    ours = make(ReplayBuffer, env, 3)
    ours.buffer_size, ours.n_steps, ours.device = 20, 3, "cpu"
    fill(ours, steps).gamma = 0.5
    theirs = fill(make(buffers.NStepReplayBuffer, env, n_steps=3, gamma=0.5), steps)
    hindsight = fill(make(HerReplayBuffer, goal_env, env=goal_env), play(goal_env, 1))
    sharing = make(ReplayBuffer, env, table=f"{shared.name}/steps")
    for buffer, values in [
        (ours, {"pos": 3, "full": True, "n_steps": 2, "buffer_size": 5, "n_envs": 1, "gamma": 2}),
        (ours, {"rewards": 0, "dones": 0, "_get_samples": 0, "observation_space": IMAGE}),
        (ours, {"handle_timeout_termination": "no", "optimize_memory_usage": None}),
        (hindsight, {"goal_selection_strategy": "episode", "copy_info_dict": True, "her_ratio": 2}),
        (hindsight, {"n_steps": 2, "ep_length": 0}),
        (sharing, {"pos": 0, "full": False, "gamma": None, "n_steps": 2, "buffer_size": 5}),
    ]:
        for name, value in values.items():
            with pytest.raises((AttributeError, TypeError, ValueError), match=name):
                setattr(buffer, name, value)
    assert_same_batches(ours, theirs)
    hindsight.n_sampled_goal = 1
    assert hindsight.her_ratio == 0.5
    ours.to_torch = lambda array: torch.tensor(array).double()
    assert ours.sample(1).rewards.dtype == torch.float64
    ours.optimize_memory_usage = True
    with pytest.raises(TypeError, match="no array 'dones'"):
        ours.dones[0] = True


def test_what_cannot_work_is_refused_with_a_remedy():
    env, goal_env = noise(VECTOR), noise(GOALS)
    for options, message in [
        ({"goal_selection_strategy": "random"}, "must be 'future', 'final' or 'episode'"),
        ({"n_sampled_goal": -1}, "n_sampled_goal"),
        ({"table": "replay", "compress": True}, "the table decides"),
        ({"stack_axis": 0}, "needs a frame_stack"),
        ({"frame_stack": 2}, "has shape .* cannot hold 2 frames; .* n_stack"),
        ({"frame_stack": 3, "stack_axis": 1}, "axis 1 cannot hold"),
        ({"gamma": 2}, "gamma"),
    ]:
        with pytest.raises(ValueError, match=message):
            make(HerReplayBuffer, goal_env, env=goal_env, **options)
    with pytest.raises(ValueError, match="desired_goal"):
        make(HerReplayBuffer, env, env=env)
    with pytest.raises(TypeError, match=r"server\.attach"):
        make(ReplayBuffer, env, table=make_table())
    with pytest.raises(TypeError, match="buffer_size"):
        make(ReplayBuffer, env, 0.5)
    with pytest.raises(TypeError, match="override sample"):
        make(type("Augmenting", (ReplayBuffer,), {"_get_samples": lambda *_: None}), env)
    with pytest.raises(AttributeError, match="call sample"):
        make(ReplayBuffer, env).observations  # noqa: B018
    with pytest.raises(ValueError, match=r"must have shape \(3, 3\)"):
        fill(make(ReplayBuffer, env), play(noise(IMAGE), 1))
    huge = noise(spaces.Box(0, 255, (1000, 1000), "uint8"), n_envs=1)
    with pytest.raises(OutOfSpaceError, match="buffer_size"):
        fill(make(ReplayBuffer, huge, 10**7), play(huge, 1))
