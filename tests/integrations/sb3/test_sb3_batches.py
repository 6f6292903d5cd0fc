"""The batches of the buffer for Stable-Baselines3, against those of its own buffers."""

import numpy as np
import pytest

pytest.importorskip("stable_baselines3")

from gymnasium import spaces
from sb3_support import (
    IMAGE,
    TORQUE,
    VECTOR,
    assert_same_batches,
    ended,
    fill,
    make,
    noise,
    parts,
    play,
)
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, VecTransposeImage

from shmreplay.handle.transition_stream import TransitionStream
from shmreplay.integrations.sb3 import ReplayBuffer

COLOUR = spaces.Box(0, 255, (20, 24, 3), "uint8")
DEPTH = spaces.Box(0, 9, (20, 24, 1), "float32")
FLAT_DEPTH = spaces.Box(0, 9, (20, 24), "float32")
MIXED = spaces.Dict(
    {
        "arm.angle": spaces.Box(-1, 1, (2, 2), "float64"),
        "gear": spaces.Discrete(5),
        "keys": spaces.MultiBinary(3),
        "dials": spaces.MultiDiscrete([3, 4]),
    }
    | {dtype: spaces.Box(0, 100, (1,), dtype) for dtype in ("int8", "uint16", "uint64", "float16")}
)


@pytest.mark.parametrize(
    ("theirs", "observation_space", "action_space", "options"),
    [
        (buffers.ReplayBuffer, VECTOR, TORQUE, {}),
        (buffers.ReplayBuffer, spaces.Discrete(99), TORQUE, {"handle_timeout_termination": False}),
        (buffers.DictReplayBuffer, MIXED, spaces.Discrete(4), {}),
    ],
)
def test_batches_equal_sb3s_after_the_buffer_wraps(
    theirs, observation_space, action_space, options
):
    env = noise(observation_space, action_space)
    steps = play(env, 40) + play(env, 10)  # the second reset is one that `add` is not told of
    ours, theirs = (fill(make(kind, env, 62, **options), steps) for kind in (ReplayBuffer, theirs))
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    assert_same_batches(ours, theirs)


def test_n_step_batches_equal_sb3s_even_where_rewards_are_clipped():
    env = noise(VECTOR)
    steps, options = ended(play(env, 18)), {"n_steps": 3, "gamma": 0.9}
    ours = fill(make(ReplayBuffer, env, **options), steps)
    theirs = fill(make(buffers.NStepReplayBuffer, env, **options), steps)
    assert_same_batches(ours, theirs)
    normalizer = VecNormalize(env, clip_reward=0.7, clip_obs=1.0)
    play(normalizer, 20)
    assert_same_batches(ours, theirs, normalizer)

    for buffer in (ours, theirs):
        buffer.reset()
    with pytest.raises(ValueError, match="empty"):
        ours.sample(1)
    obs, next_obs, actions, rewards, _, _ = steps[0]
    unfinished = [(obs, next_obs, actions, rewards, np.zeros(3, bool), [{}] * 3)]
    assert_same_batches(fill(ours, unfinished), fill(theirs, unfinished))


@pytest.mark.parametrize(
    ("space", "theirs", "options"),
    [
        (IMAGE, buffers.NStepReplayBuffer, {"n_steps": 2}),
        (spaces.Dict({"front.rgb": IMAGE, "joints": VECTOR}), buffers.DictReplayBuffer, {}),
        (spaces.Dict(colour=COLOUR, depth=DEPTH), buffers.DictReplayBuffer, {}),
        (spaces.Dict(depth=DEPTH, rgb=COLOUR, flat=FLAT_DEPTH), buffers.DictReplayBuffer, {}),
    ],
)
def test_stacked_frames_come_back_whole_and_are_stored_once(space, theirs, options, caplog):
    env = VecTransposeImage(VecFrameStack(noise(space), 4))
    steps = ended(play(env, 12))
    ours = fill(make(ReplayBuffer, env, frame_stack=4, compress=True, **options), steps)
    assert_same_batches(ours, fill(make(theirs, env, **options), steps), draws=500)
    assert not caplog.records
    frame_bytes = sum(part.nbytes for part in parts(space.sample()).values() if part.ndim > 1)
    frames = ours._store.table._attached().core.usage()["compressed_raw_bytes"] / frame_bytes
    assert 36 < frames <= 36 + sum(step[4].sum() for step in steps)


def test_an_interrupted_add_never_joins_the_wrong_observations(monkeypatch):
    env = noise(VECTOR)
    steps = play(env, 6)
    ours = fill(make(ReplayBuffer, env), steps[:2])
    store_step = TransitionStream.step

    def interrupted(*arguments, **options):
        store_step(*arguments, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TransitionStream, "step", interrupted)
        fill(ours, steps[2:3])
    assert_same_batches(fill(ours, steps[2:]), fill(make(buffers.ReplayBuffer, env), steps))
