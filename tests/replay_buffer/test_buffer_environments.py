"""`ReplayBuffer` with real Gymnasium environments, in each autoreset mode."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from shmreplay import ReplayBuffer, SignatureError, Spec

gym = pytest.importorskip("gymnasium")
spaces, AutoresetMode = gym.spaces, gym.vector.AutoresetMode

NUMBER = spaces.Box(0, 10**6, (1,), np.int32)
OBSERVATIONS = {
    "box": (NUMBER, lambda n: np.array([n], np.int32)),
    "tuple": (spaces.Tuple([spaces.Discrete(10**6), NUMBER]), lambda n: (n, np.array([n], "i"))),
    "dict": (
        spaces.Dict(number=NUMBER, mission=spaces.Text(9)),
        lambda n: {"number": np.array([n], np.int32), "mission": f"go{n}"},
    ),
}


class Counting(gym.Env):
    """Logs its true transitions. Even episodes terminate, and odd ones are truncated."""

    action_space = spaces.Discrete(100)

    def __init__(self, length, kind, log):
        self.observation_space, self.observe = OBSERVATIONS[kind]
        self.length, self.episode, self.log = length, -1, log

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        self.number = 10_000 * self.length + 10 * self.episode
        return self.observe(self.number), {}

    def step(self, action):
        self.number += 1
        ends = self.number % 10 == self.length
        terminated = ends and self.episode % 2 == 0
        self.log.append((self.number - 1, action, self.number, self.number, terminated))
        return self.observe(self.number), self.number, terminated, ends and not terminated, {}


def numbers_in(observations):
    if isinstance(observations, dict):
        numbers = numbers_in(observations["number"])
        assert observations["mission"].tolist() == [f"go{number}" for number in numbers]
        return numbers
    return (observations[0] if isinstance(observations, tuple) else observations).ravel().tolist()


def transitions(replay):
    data = replay.get(replay.keys()).data
    before, after = numbers_in(data["observation"]), numbers_in(data["next_observation"])
    columns = (before, data["action"], data["reward"], after, data["bootstrap_discount"] == 0)
    return sorted(zip(*columns, strict=True))


def vector(kind, mode, log):
    makers = [lambda length=length: Counting(length, kind, log) for length in (1, 3, 4)]
    return gym.vector.SyncVectorEnv(makers, autoreset_mode=mode)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_a_vector_stores_exactly_its_true_transitions(kind, mode):
    log = []
    envs = vector(kind, mode, log)
    with ReplayBuffer(1000, envs) as original:
        replay = pickle.loads(pickle.dumps(original))  # which has no `envs` to ask
        observation, _ = envs.reset()
        for time in range(40):
            action = np.arange(3) + time
            outcome = envs.step(action)
            following, reward, terminated, truncated, info = outcome
            replay.add(observation, action, reward, following, terminated, truncated, info)
            observation, ended = following, terminated | truncated
            if time % 9 == 8:
                observation, _ = envs.reset()
            elif mode == AutoresetMode.DISABLED and ended.any():
                observation, _ = envs.reset(options={"reset_mask": ended})
        assert transitions(replay) == sorted(log)


@pytest.mark.parametrize("wrapped", [False, True])
def test_so_does_a_single_environment(wrapped):
    log = []
    env = Counting(3, "dict", log)
    env = gym.Wrapper(gym.wrappers.Autoreset(env)) if wrapped else env
    with ReplayBuffer(1000, env) as replay:
        observation, _ = env.reset()
        for action in range(20):
            following, reward, *flags, info = env.step(action)
            replay.add(observation, action, reward, following, *flags, info)
            observation = env.reset()[0] if any(flags) and not wrapped else following
        assert transitions(replay) == sorted(log)


def test_a_single_environments_final_observation_is_taken_from_its_info():
    with ReplayBuffer(10) as replay:
        replay.add(1, 0, 0, 10, False, True, {"final_observation": 2})
        replay.add(10, 0, 0, 11, False, False, {"lives": 3})
        assert transitions(replay) == [(1, 0, 0, 2, False), (10, 0, 0, 11, False)]


def test_the_spaces_decide_the_dtypes_and_leave_room_for_extras_and_priorities():
    envs = vector("box", AutoresetMode.SAME_STEP, [])
    declared = {"observation": Spec((1,), "int32"), "action": Spec((), "int64")}
    with ReplayBuffer(10, envs, priority_exponent=1) as replay:
        assert replay.signature == declared
        step = (np.zeros((3, 1)), [0.0, 1, 2], [0, 0, 0], np.ones((3, 1)))
        extras = {"value": np.arange(3, dtype="float32")}
        replay.add(*step, [False] * 3, extras=extras, priority=[1, 2, 3])
        assert replay.signature == declared | {"extras": {"value": Spec((), "float32")}}
        info, data = replay.get(replay.keys())
        assert info.priority.tolist() == (data["extras"]["value"] + 1).tolist() == [1, 2, 3]
        with pytest.raises(SignatureError, match="or the info to a ReplayBuffer"):
            replay.add(*step, [True] * 3, extras=extras)
        assert len(replay) == 3


def test_recorded_steps_take_the_spaces_dtypes_too():
    with ReplayBuffer(10, Counting(3, "box", [])) as replay:
        replay.stream().extend(np.zeros((1, 1)), np.zeros(1), [1], np.ones((1, 1)), [0], [1])
        assert replay.sample(1).data["observation"].dtype == np.int32


def test_a_vector_must_declare_its_mode():
    envs = SimpleNamespace(single_observation_space=NUMBER, single_action_space=NUMBER, num_envs=2)
    with pytest.raises(ValueError, match="declares no autoreset mode"):
        ReplayBuffer(10, envs)
    envs.metadata = {"autoreset_mode": "same_step"}
    with ReplayBuffer(10, envs) as replay:
        info = {"final_observation": np.array([None, np.array([5])], object)}
        replay.add([[1], [4]], [[0], [0]], [0, 0], [[2], [9]], [False, True], False, info)
        assert replay.get(replay.keys()).data["next_observation"].tolist() == [[2], [5]]


def test_what_could_not_hold_the_spaces_is_refused_at_once():
    with pytest.raises(ValueError, match="cannot hold 4 frames"):
        ReplayBuffer(10, Counting(3, "box", []), frame_stack=4, stack_axis=0)
