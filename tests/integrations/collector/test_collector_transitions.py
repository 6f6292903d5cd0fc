"""Stacked frames, vector rewards, hindsight and compression, through a collector."""

import functools

import numpy as np
import pytest
from support import NUMBER, make_table, stored_steps

gymnasium = pytest.importorskip("gymnasium")

from counting import Counting, record, vector  # noqa: E402
from gymnasium.vector import AutoresetMode, SyncVectorEnv  # noqa: E402
from gymnasium.wrappers import FrameStackObservation, TransformObservation  # noqa: E402

from shmreplay import Server, Spec, Transitions, mix  # noqa: E402
from shmreplay.integrations.gymnasium import Collector, Decision  # noqa: E402

MODES = [None, *AutoresetMode]
FRAME, STACK = gymnasium.spaces.Box(0, 255, (40, 40), np.uint8), Spec((4, 40, 40), "uint8")
STACKS = {"observation": STACK, "action": NUMBER}
COUNTED = {"observation": Counting.observation_space, "action": NUMBER}
TABLES = {
    "reset": {"signature": STACKS, "items": Transitions(frame_stack=4, stack_axis=0)},
    "zero": {
        "signature": STACKS | {"extras": {"weights_version": NUMBER}},
        "items": Transitions(frame_stack=4, stack_axis=0, frame_padding="zero"),
        "compress": True,
        "version": "extras.weights_version",
    },
    "whole": {"signature": STACKS, "items": Transitions(), "compress": True},
    "rewards": {
        "signature": COUNTED | {"reward": Spec((2,), "float32")},
        "items": Transitions(2, 0.5),
    },
    "hindsight": {"signature": COUNTED, "items": Transitions(future=[""])},
}


@pytest.fixture(scope="module")
def server():
    with Server([make_table(name, **TABLES[name]) for name in TABLES]) as server:
        yield server


def stacked(length, padding):
    """Frames that show the episode's length, its number and the step, as 50l + 10e + s."""

    def draw(state):
        return np.full(FRAME.shape, 50 * length + 10 * (state[1] % 5) + state[2], np.uint8)

    frames = TransformObservation(Counting(length), draw, FRAME)
    return FrameStackObservation(frames, 4, padding_type=padding)


def stacking(mode, padding):
    if mode is None:
        return stacked(4, padding)
    makers = [functools.partial(stacked, length, padding) for length in (2, 4)]
    return SyncVectorEnv(makers, autoreset_mode=mode)


def check_stacks(data, padding):
    """Returns how many episodes the steps come from."""
    now, later = (data[name][..., 0, 0].astype(int) for name in ("observation", "next_observation"))
    assert (data["observation"] == now[..., None, None]).all()
    for stacks, newest in [(now, now[:, -1:]), (later, now[:, -1:] + 1)]:
        first, wanted = newest // 10 * 10, newest + np.arange(-3, 1)
        assert (stacks == np.where(wanted >= first, wanted, first * (padding == "reset"))).all()
    return np.count_nonzero(now[:, -1] % 10 == 0)


@pytest.mark.parametrize("mode", MODES)
def test_stacks_are_written_as_they_are_and_each_frame_is_stored_once(server, mode, caplog):
    handle = server.attach("reset")
    record(handle, stacking(mode, "reset"), 11)
    episodes = check_stacks(handle.get(handle.keys()).data, "reset")
    assert len(handle) >= 11 and stored_steps(handle) == len(handle) + episodes
    assert not caplog.records


def test_workers_fill_a_compressed_and_versioned_table_of_stacks(server):
    class Policy:
        def load_state_dict(self, weights):
            self.action = weights

        def __call__(self, observations):
            return np.full(2, self.action)

    handle = server.attach("zero")
    options = {"weights": 0, "lockstep": True, "include": ["weights_version"]}
    with Collector(handle, lambda: stacking("SameStep", "zero"), Policy, **options) as collector:
        collector.collect(5)
        collector.update_weights(1)
        collector.collect(6)
    assert handle.expire(1) == 10
    data = handle.get(handle.keys()).data
    check_stacks(data, "zero")
    assert data["action"].tolist() == data["extras"]["weights_version"].tolist() == [1] * 12
    assert handle.info.compression_ratio > 2


def test_tables_that_store_their_stacks_differently_mix(server):
    handles = [server.attach("reset"), server.attach("whole")]
    for handle in handles:
        record(handle, stacking("NextStep", "reset"))
    check_stacks(mix(dict.fromkeys(handles, 1)).sample(64).data, "reset")


class TwoAgents(gymnasium.Wrapper):
    """The second gets ten times the reward. The first is terminated from the start."""

    def step(self, action):
        state, reward, terminated, truncated, info = self.env.step(action)
        return state, [reward, 10 * reward], [True, terminated], [False, truncated], info


class VectorOfTwoAgents(gymnasium.vector.VectorWrapper):
    def step(self, actions):
        state, reward, terminated, truncated, info = self.env.step(actions)
        flags = np.c_[[True] * 2, terminated], np.c_[[False] * 2, truncated]
        return state, np.outer(reward, [1, 10]), *flags, info


@pytest.mark.parametrize("mode", MODES)
def test_vector_rewards_are_summed_and_an_episode_terminates_with_all_its_agents(server, mode):
    handle = server.attach("rewards")
    env = TwoAgents(Counting(3)) if mode is None else VectorOfTwoAgents(vector(mode))
    episodes = record(handle, env, 12)
    assert {episode[:2] for episode in episodes} <= {(66, 3), (165, 5)} and len(episodes) >= 4
    data = handle.get(handle.keys()).data
    (name, episode, step), reached = data["observation"].T, data["next_observation"][:, 2]
    summed = np.where(reached - step == 2, step + 1 + 0.5 * (step + 2), step + 1)
    assert data["reward"].tolist() == np.outer(summed, [1, 10]).tolist()
    is_terminal = (reached == name % 10) & (episode % 2 == 0)
    assert (data["bootstrap_discount"] == np.where(is_terminal, 0, 0.5 ** (reached - step))).all()


@pytest.mark.parametrize("mode", MODES)
def test_goals_come_from_the_rest_of_the_same_episode(server, mode):
    handle = server.attach("hindsight", seed=0)
    record(handle, Counting(5) if mode is None else vector(mode), 12)
    data = handle.sample(500).data
    ahead = data["future_observation"] - data["observation"]
    assert not ahead[:, :2].any() and (ahead[:, 2] == data["future_offset"]).all()
    assert set(data["future_offset"]) == {1, 2, 3, 4, 5}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("include", [(), ("weights_version",)])
@pytest.mark.parametrize("has_extras", [False, True])
def test_an_inferred_signature_holds_what_a_declared_one_does(
    local_table, mode, include, has_extras
):
    def policy(observation):
        age = observation[..., 2].copy()
        return Decision(age, {"age": age}) if has_extras else age

    extras = dict.fromkeys([*["age"] * has_extras, *include], NUMBER)
    signature = COUNTED | ({"extras": extras} if extras else {})
    found = []
    for given in (signature, "infer"):
        handle = local_table(signature=given, items=Transitions(2))
        record(handle, vector(mode) if mode else Counting(), policy=policy, include=include)
        found.append(handle.get(handle.keys()).data)
    assert len(handle) >= 7
    np.testing.assert_equal(*found)


def test_workers_race_to_infer_a_signature(open_table):
    handle = open_table(signature="infer", items=Transitions())
    with Collector(handle, Counting, num_workers=2, lockstep=True) as collector:
        collector.collect(40)
        data = handle.sample(64, timeout=60).data
    assert (data["next_observation"] - data["observation"] == [0, 0, 1]).all()
