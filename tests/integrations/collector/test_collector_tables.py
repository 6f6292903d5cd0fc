"""What a collector stores, for each kind of environment and table."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import make_table

gymnasium = pytest.importorskip("gymnasium")

from counting import Counting, Remembering, vector  # noqa: E402

from shmreplay import Episodes, Server, SignatureError, Spec, Transitions, Windows  # noqa: E402
from shmreplay.integrations.gymnasium import Collector  # noqa: E402

CALLS = 24
OBSERVED, NUMBER, FLAG = Counting.observation_space, Spec((), "int64"), Spec((), bool)
ACTED = {"observation": OBSERVED, "action": NUMBER, "extras": NUMBER}
STEP = ACTED | {"reward": Spec((), "float32"), "next_observation": OBSERVED}
STEP |= {"terminated": FLAG, "truncated": FLAG}
TABLES = {
    "plain": {"signature": STEP},
    "inferred": {"signature": "infer"},
    "unsigned": {"signature": None},
    "transitions": {"signature": ACTED, "items": Transitions(discount=0.5)},
    "windows": {"signature": ACTED, "items": Windows(3)},
    "episodes": {"signature": STEP, "items": Episodes()},
}
# One worker for each: a single environment, then episodes of 3 and 5 in each autoreset mode.
ENVIRONMENTS = [
    lambda: Counting(4),
    lambda: vector("NextStep"),
    lambda: vector("SameStep"),
    lambda: vector("Disabled"),
]
# Under next-step autoreset, 6 and 4 of the calls only reset an environment.
STEPS_BY_LENGTH = {4: [24], 3: [18, 24, 24], 5: [20, 24, 24]}


@pytest.fixture(scope="module")
def server():
    with Server([make_table(name, max_size=1000, **TABLES[name]) for name in TABLES]) as server:
        yield server


def collected(server, table):
    replay = server.attach(table)
    with Collector(replay, ENVIRONMENTS, Remembering, lockstep=True) as collector:
        collector.collect(CALLS)
        assert collector.steps == sum(map(sum, STEPS_BY_LENGTH.values()))
        episodes = collector.take_episodes()
        assert len(episodes) == sum(n // size for size, ns in STEPS_BY_LENGTH.items() for n in ns)
        assert {episode[:2] for episode in episodes} == {(6, 3), (10, 4), (15, 5)}
        assert {episode.worker for episode in episodes} == {0, 1, 2, 3}
        assert collector.take_episodes() == []
    return replay.get(replay.keys()).data


def check_steps(steps):
    identity, episode, step = steps["observation"].T
    counts = {}
    for one in set(identity):
        length, own = one % 10, identity == one
        assert (episode * length + step)[own].tolist() == list(range(own.sum()))
        counts.setdefault(length, []).append(own.sum())
    assert {length: sorted(found) for length, found in counts.items()} == STEPS_BY_LENGTH
    np.testing.assert_array_equal(
        steps["next_observation"] - steps["observation"], [[0, 0, 1]] * len(step)
    )
    np.testing.assert_array_equal(steps["reward"], step + 1)
    np.testing.assert_array_equal(steps["extras"], step)
    last = step + 1 == identity % 10
    if "terminated" in steps:
        np.testing.assert_array_equal(steps["terminated"], last & (episode % 2 == 0))
        np.testing.assert_array_equal(steps["truncated"], last & (episode % 2 == 1))
    else:
        expected = np.where(last & (episode % 2 == 0), 0, 0.5)
        np.testing.assert_array_equal(steps["bootstrap_discount"], expected)


@pytest.mark.parametrize("table", ["plain", "inferred", "unsigned", "transitions"])
@pytest.mark.sampled(4)
def test_every_step_is_stored_once_and_none_joins_an_end_to_a_reset(server, table):
    data = collected(server, table)
    if table == "unsigned":
        data = {name: np.array([item[name] for item in data]) for name in STEP}
    check_steps(data)


def test_episodes_are_whole_and_closing_stores_the_open_ones(server):
    data = collected(server, "episodes")
    for observations in data["observation"]:
        assert observations[:, 2].tolist() == list(range(len(observations)))
        assert len(np.unique(observations[:, :2], axis=0)) == 1
    check_steps({name: np.concatenate(list(leaf)) for name, leaf in data.items()})


def test_windows_stay_within_an_episode_and_hold_only_the_declared_fields(server):
    data = collected(server, "windows")
    assert set(data) == set(ACTED)
    assert (np.diff(data["observation"], axis=1) == [0, 0, 1]).all()
    assert len(data["action"]) == sum(
        steps // length * (length - 2) + max(0, steps % length - 2)
        for length, counts in STEPS_BY_LENGTH.items()
        for steps in counts
    )


def test_a_transform_fills_any_signature_from_dict_observations_in_subprocesses(open_table):
    def make_one():
        space = gymnasium.spaces.Dict(state=OBSERVED, note=gymnasium.spaces.Text(9))
        return gymnasium.wrappers.TransformObservation(
            Counting(2), lambda state: {"state": state.copy(), "note": f"at{state[2]}"}, space
        )

    replay = open_table(signature=(Spec((), str), OBSERVED))
    with Collector(
        replay,
        lambda: gymnasium.vector.AsyncVectorEnv(
            [make_one] * 2, shared_memory=False, autoreset_mode="SameStep"
        ),
        transform=lambda step: tuple(step["next_observation"][key] for key in ("note", "state")),
        lockstep=True,
    ) as collector:
        collector.collect(4)
    notes, states = replay.get(replay.keys()).data
    assert notes.tolist() == ["at1", "at1", "at2", "at2"] * 2
    assert states[:, 2].tolist() == [1, 1, 2, 2] * 2


def test_bad_arguments_are_refused_before_any_worker_starts(server, open_table):
    plain = server.attach("plain")
    with pytest.raises(TypeError, match="make_env must be a function"):
        Collector(plain, Counting())
    with pytest.raises(ValueError, match="make_policy lists 1 functions for 2 workers"):
        Collector(plain, Counting, [Remembering], num_workers=2)
    with pytest.raises(ValueError, match="num_workers"):
        Collector(plain, Counting, num_workers=0)
    with ThreadPoolExecutor() as pool, pytest.raises(TypeError, match="inside the factory"):
        Collector(plain, lambda: pool)
    with pytest.raises(ValueError, match="takes no transform"):
        Collector(server.attach("transitions"), Counting, transform=dict)
    with pytest.raises(SignatureError, match="pass a transform"):
        Collector(open_table(signature={"obs": OBSERVED}), Counting)
