"""Real Gymnasium environments and wrappers, in each of their modes."""

import numpy as np
import pytest
from support import make_table

from shmreplay import Server, Transitions

gym = pytest.importorskip("gymnasium")
spaces, AutoresetMode = gym.spaces, gym.vector.AutoresetMode

NUMBER = spaces.Box(0, 10**6, (1,), np.int32)
OBSERVATIONS = {
    "box": (NUMBER, lambda n: np.array([n], np.int32)),
    "discrete": (spaces.Discrete(10**6), lambda n: n),
    "tuple": (
        spaces.Tuple([NUMBER, spaces.Discrete(2)]),
        lambda n: (np.array([n], np.int32), n % 2),
    ),
    "dict": (
        spaces.Dict(number=NUMBER, mission=spaces.Text(9)),
        lambda n: {"number": np.array([n], np.int32), "mission": f"go{n}"},
    ),
}


class Counting(gym.Env):
    """Observes 1000 * length + 10 * episode + time. Even episodes terminate; odd are truncated."""

    action_space = spaces.Discrete(100)

    def __init__(self, length, kind):
        self.observation_space, self.observe = OBSERVATIONS[kind]
        self.length, self.episode = length, -1

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.observe(1000 * self.length + 10 * self.episode), {}

    def step(self, action):
        self.time += 1
        ends, number = self.time == self.length, 1000 * self.length + 10 * self.episode + self.time
        return self.observe(number), number, ends and self.episode % 2 == 0, ends, {}


def numbers_in(observations):
    if isinstance(observations, dict):
        numbers = numbers_in(observations["number"])
        assert observations["mission"].tolist() == [f"go{number}" for number in numbers]
        return numbers
    return (observations[0] if isinstance(observations, tuple) else observations).ravel().tolist()


@pytest.fixture(scope="module")
def server():
    cartpole = gym.make("CartPole-v1")
    step = {"observation": cartpole.observation_space, "action": cartpole.action_space}
    tables = [
        make_table(padding, step, 200, items=Transitions(frame_stack=4, frame_padding=padding))
        for padding in ("first", "zero")
    ]
    for kind, (space, _) in OBSERVATIONS.items():
        step = {"observation": space, "action": Counting.action_space}
        tables.append(make_table(kind, step, items=Transitions(discount=0.5)))
    with Server(tables) as running:
        yield running


@pytest.mark.parametrize(("padding", "in_gymnasium"), [("first", "reset"), ("zero", "zero")])
def test_stacks_equal_what_the_actor_saw(server, padding, in_gymnasium):
    env = gym.make("CartPole-v1", max_episode_steps=15)
    env = gym.wrappers.FrameStackObservation(env, 4, padding_type=in_gymnasium)
    env.action_space.seed(0)
    handle, before, after = server.attach(padding), [], []
    with handle.stream() as stream:
        for episode in range(8):
            stack, _ = env.reset(seed=episode)
            stream.start(stack[-1])
            terminated = truncated = False
            while not (terminated or truncated):
                action = env.action_space.sample()
                before.append(stack)
                stack, reward, terminated, truncated, _ = env.step(action)
                after.append(stack)
                stream.step(action, reward, stack[-1], terminated, truncated)
    data = handle.get(handle.keys()).data
    assert np.array_equal(data["observation"], before)
    assert np.array_equal(data["next_observation"], after)
    assert data["observation"].dtype == np.float32 and data["observation"].flags.c_contiguous


@pytest.mark.parametrize("kind", OBSERVATIONS)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_transition_joins_a_final_observation_to_a_reset_one(server, mode, kind):
    lengths = (3, 5, 1)
    # Without copies, the environments write each step into the same arrays.
    envs = gym.vector.SyncVectorEnv(
        [lambda length=length: Counting(length, kind) for length in lengths],
        autoreset_mode=mode,
        copy=False,
    )
    handle, actions = server.attach(kind), np.array(lengths)
    handle.reset()
    with handle.stream(3, autoreset=envs.metadata["autoreset_mode"]) as stream:
        stream.start(envs.reset()[0])
        for _ in range(20):
            observations, rewards, terminated, truncated, info = envs.step(actions)
            final = info.get("final_obs")
            stream.step(
                actions, rewards, observations, terminated, truncated, final_observation=final
            )
            if mode is AutoresetMode.DISABLED and truncated.any():
                ended = terminated | truncated
                stream.start(envs.reset(options={"reset_mask": ended})[0], where=ended)
    data = handle.get(handle.keys()).data
    found = zip(
        numbers_in(data["observation"]),
        numbers_in(data["next_observation"]),
        *(data[field].tolist() for field in ("action", "reward", "bootstrap_discount")),
        strict=True,
    )
    expected = []
    for length in sorted(lengths):
        for step in range(20):
            episode, time = divmod(step, length + (mode is AutoresetMode.NEXT_STEP))
            number = 1000 * length + 10 * episode + time
            is_terminal = time == length - 1 and episode % 2 == 0
            if time < length:
                expected.append((number, number + 1, length, number + 1, 0 if is_terminal else 0.5))
    assert sorted(found) == expected
