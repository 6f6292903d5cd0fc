"""The buffers under Stable-Baselines3's algorithms, and what they take from a model."""

import pickle

import pytest
from support import run_python

pytest.importorskip("stable_baselines3")

import stable_baselines3 as sb3
from gymnasium import spaces
from sb3_support import (
    GOALS,
    IMAGE,
    VECTOR,
    assert_same_batches,
    ended,
    fill,
    make,
    noise,
    play,
    small,
)
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from shmreplay.integrations.sb3 import HerReplayBuffer, ReplayBuffer


@pytest.mark.filterwarnings("ignore:The last trajectory")
@pytest.mark.parametrize(
    ("algorithm", "kind", "make_env", "options"),
    [
        (
            sb3.DQN,
            ReplayBuffer,
            lambda: VecFrameStack(noise(IMAGE, spaces.Discrete(3)), 2),
            {"optimize_memory_usage": True, "replay_buffer_kwargs": {"frame_stack": 2}},
        ),
        (
            sb3.SAC,
            ReplayBuffer,
            lambda: VecNormalize(noise(spaces.Dict(joints=VECTOR))),
            {"replay_buffer_kwargs": {"n_steps": 3}},
        ),
        (sb3.TD3, HerReplayBuffer, lambda: noise(GOALS), {}),
    ],
)
def test_algorithms_train_save_and_resume(algorithm, kind, make_env, options, tmp_path):
    env = make_env()
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    model = algorithm(policy, env, replay_buffer_class=kind, **small(), **options).learn(48)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model = algorithm.load(tmp_path / "model", env)
    model.load_replay_buffer(tmp_path / "buffer")
    updates = model._n_updates
    model.learn(48)
    assert type(model.replay_buffer) is kind
    assert model.replay_buffer.size() == 32
    assert model._n_updates > updates > 0


def sac(env=None, kind=ReplayBuffer, **options):
    return sb3.SAC("MlpPolicy", env or noise(VECTOR), replay_buffer_class=kind, **small() | options)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
@pytest.mark.parametrize("options", [{"n_steps": 3}, {"replay_buffer_kwargs": {"n_steps": 3}}])
def test_the_buffer_takes_the_models_gamma_and_n_steps(options, tmp_path):
    class Subclass(ReplayBuffer):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)

    env = noise(VECTOR)
    steps = ended(play(env, 12))
    theirs = fill(sac(kind=None, gamma=0.9, n_steps=3).replay_buffer, steps)
    model = sac(kind=Subclass, gamma=0.9, **options)
    assert_same_batches(fill(model.replay_buffer, steps), theirs)

    sac(gamma=0.5, **options).save(tmp_path / "model")
    model = sb3.SAC.load(tmp_path / "model", env, gamma=0.9)
    assert_same_batches(fill(model.replay_buffer, steps), theirs)
    (tmp_path / "buffer").write_bytes(pickle.dumps(fill(make(ReplayBuffer, env, n_steps=3), steps)))
    model.load_replay_buffer(tmp_path / "buffer")
    assert_same_batches(model.replay_buffer, theirs)


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_a_model_that_disagrees_with_its_buffer_is_not_built(shared):
    sums = f"{shared.name}/sums"
    for options, keywords, message in [
        ({"gamma": 0.9}, {"n_steps": 3, "gamma": 0.8}, "gamma=0.9, and its buffer gamma=0.8"),
        ({"n_steps": 3}, {"n_steps": 2}, "n_steps=3, and its buffer n_steps=2"),
        ({"gamma": 0.5, "n_steps": 3}, {"table": sums}, r"Transitions\(n_step=3\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            sac(replay_buffer_kwargs=keywords, **options)


def test_a_saved_model_loads_without_shmreplay(tmp_path):
    sac(replay_buffer_kwargs={"frame_stack": 3}).save(tmp_path / "model")
    program = """
        import sys
        sys.modules["shmreplay"] = None
        from stable_baselines3 import SAC

        plain = {"replay_buffer_class": None, "replay_buffer_kwargs": {}, "n_steps": 1}
        SAC.load(sys.argv[1], custom_objects=plain).predict([0, 0, 0])
    """
    run_python(program, tmp_path / "model")
