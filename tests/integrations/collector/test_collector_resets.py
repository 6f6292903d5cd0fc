"""Environments that reset otherwise than Gymnasium's own, or do not say how."""

import numpy as np
import pytest
from support import NUMBER

gymnasium = pytest.importorskip("gymnasium")

from counting import Counting, Remembering, record, vector  # noqa: E402
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper  # noqa: E402

from shmreplay import Episodes, Spec, Transitions  # noqa: E402
from shmreplay.integrations.gymnasium import Collector, WorkerError  # noqa: E402

ACTED = {"observation": Counting.observation_space, "action": NUMBER}
TABLES = [{"signature": "infer"}, {"signature": ACTED, "items": Transitions()}]


class SelfResetting(Counting):
    """Resets in the step that ends an episode, as gymnax's environments do."""

    def step(self, action):
        final, *results, _ = super().step(action)
        observation = self.reset()[0] if any(results[1:]) else final
        return observation, *results, {"final_observation": final}


class Undeclared(VectorEnv):
    """Two of them, with no metadata."""

    num_envs, action_space = 2, gymnasium.spaces.MultiDiscrete([3, 3])
    single_observation_space = Counting.observation_space
    single_action_space = Counting.action_space

    def __init__(self, gives_finals=True, lengths=(3, 5)):
        self.envs, self.gives_finals = list(map(SelfResetting, lengths)), gives_finals

    def reset(self, *, seed=None, options=None):
        return np.array([env.reset(seed=seed)[0] for env in self.envs]), {}

    def step(self, actions):
        *results, infos = zip(*(env.step(0) for env in self.envs), strict=True)
        finals = {"final_observation": np.array([info["final_observation"] for info in infos])}
        return *map(np.array, results), finals if self.gives_finals else {}


def moves(handle):
    data = handle.get(handle.keys()).data
    return (data["next_observation"] - data["observation"]).tolist()


def test_a_vector_environment_needs_a_mode_which_the_collector_can_give(open_table):
    handle = open_table(**TABLES[1])
    with pytest.raises(WorkerError, match=r"declares no autoreset mode.*Collector\(autoreset=\)"):
        Collector(handle, Undeclared)
    makers = [Undeclared, SelfResetting]
    with Collector(handle, makers, lockstep=True, autoreset="same_step") as collector:
        collector.collect(11)
    assert moves(handle) == [[0, 0, 1]] * 33


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(("make", "count"), [(Undeclared, 22), (SelfResetting, 11)])
def test_no_reset_observation_is_stored_as_a_final_one(open_table, table, make, count):
    handle = open_table(**table)
    record(handle, make(), 11, stated=AutoresetMode.SAME_STEP)
    assert moves(handle) == [[0, 0, 1]] * count


def test_a_mode_that_another_environment_left_in_the_base_class_does_not_count(
    open_table, monkeypatch
):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", AutoresetMode.NEXT_STEP)  # as ALE
    with pytest.raises(ValueError, match="declares no autoreset mode"):
        record(open_table(**TABLES[0]), Undeclared())


def test_without_final_observations_only_a_table_that_stores_none_is_filled(open_table):
    options = {"stated": AutoresetMode.SAME_STEP}
    for number, table in enumerate(TABLES):
        with pytest.raises(ValueError, match="has no 'final_obs'"):
            record(open_table(name=f"t{number}", **table), Undeclared(False), **options)
    handle = open_table(signature=ACTED, items=Episodes())
    record(handle, Undeclared(False), 5, **options)
    episodes = handle.get(handle.keys()).data["observation"]
    assert [episode[:, 2].tolist() for episode in episodes] == [[0, 1, 2], [0, 1, 2, 3, 4], [0, 1]]


def test_a_mode_that_the_environment_or_its_steps_contradict_is_refused(open_table):
    handle = open_table(**TABLES[0])
    with pytest.raises(ValueError, match="autoreset must be one of"):
        Collector(handle, Counting, autoreset=True)
    with pytest.raises(ValueError, match="the environment declares"):
        record(handle, vector("SameStep"), stated=AutoresetMode.NEXT_STEP)
    with pytest.raises(ValueError, match="so it was no reset"):
        record(handle, Undeclared(False, (1, 1)), stated=AutoresetMode.NEXT_STEP)
    misdeclared = VectorWrapper(vector("SameStep"))
    misdeclared.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    for env in (misdeclared, SelfResetting()):
        with pytest.raises(ValueError, match="its mode is autoreset='same_step'"):
            record(handle, env)


@pytest.fixture
def breakout(monkeypatch):
    ale = pytest.importorskip("ale_py.vector_env")
    monkeypatch.setattr(VectorEnv, "metadata", {})
    options = {"num_threads": 1, "img_height": 20, "img_width": 20}
    return lambda **more: ale.AtariVectorEnv("breakout", 2, **options, **more)


class Firing(Remembering):
    def __init__(self):
        self.weights, self.age = 1, 0

    def __call__(self, observations):
        return super().__call__(observations[:, 0, 0])


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("items", [None, Transitions(frame_stack=4, stack_axis=0)])
def test_a_lost_life_ends_an_episode_and_costs_no_step(open_table, breakout, mode, items):
    frames = Spec((4, 20, 20), "uint8")
    signature = {"observation": frames, "action": NUMBER, "extras": NUMBER}
    signature |= {} if items else {"next_observation": frames}
    handles = [
        open_table(name=name, signature=signature, items=items, max_size=300) for name in "ab"
    ]
    # Long enough for the first game to end, with a real reset.
    episodes = record(
        handles[0], breakout(life_loss_info=True, autoreset_mode=mode), 130, policy=Firing()
    )
    record(handles[1], breakout(autoreset_mode=mode), 130, policy=Firing())
    by_life, by_game = (handle.get(handle.keys()).data for handle in handles)
    assert len(episodes) == 10 and len(handles[0]) == (258 if mode == "NextStep" else 260)
    assert np.count_nonzero(by_life["extras"] == 0) == 12  # the policy was told of each start
    for name in ("observation", "next_observation"):
        np.testing.assert_array_equal(by_life[name], by_game[name])


def test_games_that_are_stepped_out_of_order_are_refused(open_table, breakout):
    with pytest.raises(ValueError, match="omit batch_size"):
        record(open_table(**TABLES[0]), breakout(batch_size=1))
