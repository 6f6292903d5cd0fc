"""Saving and loading the buffers for Stable-Baselines3, also from earlier releases."""

import copy
import lzma
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from support import run_python, with_own_mounts

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
from sb3_support import (
    GOALS,
    VECTOR,
    assert_same_batches,
    ended,
    fill,
    make,
    noise,
    play,
)
from stable_baselines3.common import buffers

from shmreplay.integrations.sb3 import HerReplayBuffer, ReplayBuffer, format_1


def test_a_pickle_holds_the_data_and_the_open_episodes():
    env = noise(VECTOR)
    steps = ended(play(env, 18))
    saved = fill(make(ReplayBuffer, env, n_steps=4), steps[:9])
    assert saved._store.has_waiting_steps()
    pickled = pickle.dumps(saved, pickle.HIGHEST_PROTOCOL)
    theirs = fill(make(buffers.NStepReplayBuffer, env, n_steps=4), steps)
    assert_same_batches(fill(saved, steps[9:]), theirs)
    del saved
    assert_same_batches(fill(pickle.loads(pickled), steps[9:]), theirs)


def test_a_loaded_hindsight_buffer_goes_on_with_its_episodes_or_truncates_them():
    env = noise(GOALS)
    steps = play(env, 14)
    ours, theirs = (
        fill(make(kind, env, env=env), steps[:7]) for kind in (HerReplayBuffer, sb3.HerReplayBuffer)
    )
    ours = copy.deepcopy(ours)
    with pytest.raises(RuntimeError, match="set_env"):
        ours.sample(1)
    ours.set_env(env)
    for buffer in (ours, theirs):
        fill(buffer, steps[7:])
        with pytest.warns(UserWarning, match="will be truncated"):
            buffer.truncate_last_trajectory()
    assert_same_batches(ours, theirs, draws=10_000)


def test_the_first_releases_pickles_load():
    """The file has both classes, each with an open episode, and must load for ever as it is."""
    with (Path(__file__).parent / "buffers-format-1.pickle").open("rb") as file:
        n_step, hindsight = pickle.load(file)
    n_step.add(np.array([[3.0]]), np.array([[4.0]]), np.array([1]), [8.0], [True], [{}])
    batch = n_step.sample(200)
    rows = np.hstack([batch.observations, batch.rewards, batch.dones, batch.discounts]).tolist()
    expected = {(0, 2, 0, 0.25), (1, 4, 0, 0.25), (2, 8, 1, 0.25), (3, 8, 1, 0.5)}
    assert set(map(tuple, rows)) == expected
    hindsight.set_env(noise(hindsight.observation_space))
    with pytest.warns(UserWarning, match="will be truncated"):
        hindsight.truncate_last_trajectory()
    assert set(hindsight.sample(200).observations["achieved_goal"][:, 0].tolist()) == {0, 1, 2}


@pytest.mark.parametrize("items_at_once", [1, 1024])
@pytest.mark.parametrize(
    "case",
    [
        *("single steps", "n-step", "n-step, wrapped", "n-step stacks", "n-step dict"),
        *("two axes", "hindsight"),
    ],
)
def test_pickles_of_format_1_give_what_a_new_buffer_gives(case, items_at_once, monkeypatch):
    """The file has each case's pickle, the steps that went into it, and some that came next."""
    monkeypatch.setattr(format_1, "_ITEMS_AT_ONCE", items_at_once)
    with lzma.open(Path(__file__).with_name("buffers-format-1-with-steps.pickle.xz")) as file:
        saved = pickle.load(file)[case]
    old = pickle.loads(pickle.dumps(pickle.loads(saved["pickled"])))
    env = noise(old.observation_space, n_envs=old.n_envs)
    options = {"n_steps": old.n_steps, "gamma": old.gamma}
    if case == "hindsight":
        old.set_env(env)
        options |= {"env": env, "copy_info_dict": True}
    new = fill(make(type(old), env, old.buffer_size * old.n_envs, **options), saved["added"])
    assert_same_batches(old, new, draws=4000)
    assert len(old._store) == len(new._store)
    later = ended(saved["later"])
    assert_same_batches(fill(old, later), fill(new, later), draws=6000)


TRAINER = """
    import os, signal, sys
    import numpy as np
    from stable_baselines3 import DQN
    from shmreplay import OutOfSpaceError
    from shmreplay.integrations.sb3 import ReplayBuffer

    np.random.seed(0)
    sys.path.insert(0, sys.argv[1])
    from sb3_support import IMAGE, noise, spaces

    def new_model(**keywords):
        env, sizes = noise(IMAGE, spaces.Discrete(2), 1), {"net_arch": [2]}
        return DQN("MlpPolicy", env, buffer_size=50_000, policy_kwargs=sizes,
                   replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=keywords)

    def add(model, count):
        frames = np.random.randint(0, 256, (count + 1, 1, 1, 36, 36), np.uint8)
        for before, after in zip(frames, frames[1:]):
            model.replay_buffer.add(before, after, [0], [1], [False], [{}])

    def reload(model):
        size = len(model.replay_buffer._store)
        model.save_replay_buffer(sys.argv[2])
        model.load_replay_buffer(sys.argv[2])
        model.replay_buffer.sample(1)
        assert len(model.replay_buffer._store) == size > 500
"""


def trainer(program, tmp_path):
    return TRAINER + program, Path(__file__).parent, tmp_path / "buffer.pkl"


@pytest.mark.parametrize("fills_its_room", [False, True])
def test_a_buffer_is_saved_and_loaded_with_a_full_tmpdir_and_no_second_room(
    fills_its_room, tmp_path
):
    (small_folder := tmp_path / "small").mkdir()
    program = f"""
    model = new_model(compress=True)
    try:
        add(model, {40_000 if fills_its_room else 15_000})
    except OutOfSpaceError:
        print("full")
    reload(model)
    assert not any("shmreplay" in name for name in os.listdir(os.environ["TMPDIR"]))
    """
    prefix = with_own_mounts(**{str(small_folder): "64k", "/dev/shm": "40m"})
    environment = os.environ | {"TMPDIR": str(small_folder)}
    result = run_python(*trainer(program, tmp_path), prefix=prefix, env=environment)
    assert ("full" in result.stdout) == fills_its_room


def test_a_handler_saves_the_buffer_after_sigterm_to_the_whole_job(tmp_path):
    program = """
    import psutil

    model = new_model()
    add(model, 1000)
    [server] = psutil.Process().children()

    def save(*_):
        try:
            server.wait(1)  # a server that ends on the signal has ended by then
        except psutil.TimeoutExpired:
            pass
        reload(model)
        print("saved")

    signal.signal(signal.SIGTERM, save)
    server.terminate()
    signal.raise_signal(signal.SIGTERM)
    """
    assert "saved" in run_python(*trainer(program, tmp_path)).stdout
