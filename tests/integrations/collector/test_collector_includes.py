"""The infos and versions that a collector adds to its steps."""

import functools
import os
import signal

import numpy as np
import pytest
from support import NUMBER, make_table

gymnasium = pytest.importorskip("gymnasium")

from counting import Counting, Remembering, record, vector  # noqa: E402
from gymnasium.vector import AutoresetMode, SyncVectorEnv  # noqa: E402

from shmreplay import Episodes, Server, SignatureError, Spec, Transitions, Windows  # noqa: E402
from shmreplay.integrations.gymnasium import Collector, Decision  # noqa: E402
from shmreplay.integrations.gymnasium.rollout import Rollout  # noqa: E402
from shmreplay.integrations.gymnasium.versions import TableVersions  # noqa: E402

MODES = [None, *AutoresetMode]
ACTED = {"observation": Counting.observation_space, "action": NUMBER}
INFO = {"half": Spec((), "float32"), "end": {"note": Spec((), str)}, "_end": Spec((), bool)}
BOTH = ("info", "weights_version")
TABLES = {
    "plain": {"signature": ACTED | {"info": INFO}},
    "windows": {"signature": ACTED | {"info": INFO}, "items": Windows(1)},
    "transitions": {"signature": ACTED | {"extras": {"info": INFO}}, "items": Transitions()},
    "whole": {"signature": ACTED | {"info": Spec((), object)}},
    "unsigned": {"signature": None},
    "inferred": {"signature": "infer"},
    "halves": {"signature": (Counting.observation_space, Spec((), "float32"))},
    "misspelt": {"signature": {"info": {"hlaf": NUMBER, "end": INFO["end"]}}},
    "lengths": {"signature": ACTED | {"info": {"episode": {"l": NUMBER}, "fresh": NUMBER}}},
    "versions": {"signature": ACTED | {"weights_version": NUMBER}},
    "aged": {
        "signature": ACTED | {"extras": {"weights_version": NUMBER, "value": NUMBER}},
        "items": Transitions(),
    },
}


class Informing(Counting):
    """Has an info at each step, more at an episode's end, and another one at a reset."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"half": -1.0, "fresh": True}

    def step(self, action):
        *results, _ = super().step(action)
        return *results, info_at(self.state[2].item(), self.length)


def info_at(step, length):
    return {"half": step / 2} | ({"end": {"note": f"after {step}"}} if step == length else {})


def informing(mode):
    if mode is None:
        return Informing(3)
    return SyncVectorEnv([functools.partial(Informing, n) for n in (2, 3)], autoreset_mode=mode)


def expected_infos(observations):
    assert len(observations) >= 7
    return [info_at(step + 1, name % 10) for name, _, step in np.reshape(observations, (-1, 3))]


@pytest.fixture(scope="module")
def server():
    with Server([make_table(name, **TABLES[name]) for name in TABLES]) as server:
        yield server


def recorded(server, table, env, **options):
    handle = server.attach(table)
    record(handle, env, **({"include": ("info",)} | options))
    return handle.get(handle.keys()).data


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("table", ["plain", "windows", "transitions"])
def test_the_declared_keys_of_each_step_s_own_info_are_stored(server, table, mode, caplog):
    data = recorded(server, table, informing(mode))
    found, infos = data.get("extras", data)["info"], expected_infos(data["observation"])
    assert found["half"].ravel().tolist() == [info["half"] for info in infos]
    assert found["_end"].ravel().tolist() == ["end" in info for info in infos]
    notes = [info["end"]["note"] if "end" in info else "" for info in infos]
    assert found["end"]["note"].ravel().tolist() == notes
    assert not caplog.records


@pytest.mark.parametrize("mode", MODES)
def test_an_info_is_stored_whole_inferred_or_transformed(server, mode):
    data = recorded(server, "whole", informing(mode))
    assert data["info"].tolist() == expected_infos(data["observation"])
    items = recorded(server, "unsigned", informing(mode))
    assert [item["info"] for item in items] == expected_infos([i["observation"] for i in items])

    data = recorded(server, "inferred", informing(mode), include=BOTH)
    assert list(data["info"]) == ["half"] and not data["weights_version"].any()
    assert (data["info"]["half"] == (data["observation"][:, 2] + 1) / 2).all()

    def transform(step):
        return step["observation"], step["info"]["half"]

    observations, halves = recorded(server, "halves", informing(mode), transform=transform)
    assert halves.tolist() == [info["half"] for info in expected_infos(observations)]


def test_what_a_vector_wrapper_adds_outlasts_a_same_step_reset(server):
    class Lengths(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            *results, terminated, truncated, info = self.env.step(actions)
            ended = terminated | truncated
            added = {"episode": {"l": ended * [2, 3]}, "_episode": ended} if ended.any() else {}
            return *results, terminated, truncated, info | added

    data = recorded(server, "lengths", Lengths(informing(AutoresetMode.SAME_STEP)))
    lengths, steps = data["observation"][:, 0] % 10, data["observation"][:, 2] + 1
    assert data["info"]["episode"]["l"].tolist() == np.where(steps == lengths, steps, 0).tolist()
    assert not data["info"]["fresh"].any()


def test_a_key_that_no_step_has_is_warned_of_once(server, caplog):
    assert not recorded(server, "misspelt", Informing(3))["info"]["hlaf"].any()
    (warning,) = caplog.messages
    assert "field 'info.hlaf'" in warning


@pytest.mark.parametrize("first_weights", [None, {"value": 0}])
def test_the_version_counts_the_updates_behind_each_action(server, first_weights):
    handle = server.attach("versions")
    handle.reset()
    options = {"weights": first_weights, "lockstep": True, "include": "weights_version"}
    with Collector(handle, lambda: vector("SameStep"), Remembering, **options) as collector:
        collector.collect(1)
        for updates in ([1], [2, 3]):
            for value in updates:
                collector.update_weights({"value": value})
            collector.collect(1)
        if first_weights:
            os.kill(collector.pids[0], signal.SIGKILL)
        collector.collect(1)
    data = handle.get(handle.keys()).data
    assert data["weights_version"].tolist() == data["action"].tolist() == [0, 0, 1, 1, 3, 3, 3, 3]


@pytest.mark.parametrize(("floor", "first"), [(8, 8), (2, 5), (None, 5)])
def test_after_a_restart_versions_go_on_from_the_table_s(open_table, tmp_path, floor, first):
    handle = open_table(**TABLES["versions"], version="weights_version")
    steps = {"observation": np.zeros((3, 3)), "action": [0] * 3, "weights_version": [3, 5, 4]}
    handle.extend(steps)
    if floor:
        handle.expire(floor)
    handle.save(tmp_path / "saved")
    handle.reset()
    handle.load(tmp_path / "saved")
    options = {"lockstep": True, "include": "weights_version"}
    with Collector(handle, Counting, Remembering, **options) as collector:
        assert collector.weights_version == first
        collector.collect(1)
        collector.update_weights({"value": 0})
        collector.collect(1)
        assert handle.get(handle.keys()[-2:]).data["weights_version"].tolist() == [first, first + 1]
        handle.expire(20)  # as after a load, or by a learner that keeps its own count
        collector.update_weights({"value": 0})
        collector.collect(1)
    assert handle.get(handle.keys()).data["weights_version"].tolist() == [20]


@pytest.mark.parametrize(
    "table",
    [
        TABLES["versions"] | {"items": Windows(2, pad=True)},
        TABLES["versions"] | {"items": Episodes()},
        {"signature": ACTED | {"extras": {"weights_version": NUMBER}}, "items": Transitions()},
        {"signature": None},
        {"signature": "infer"},
        {"signature": {"age": NUMBER}, "version": "age"},
    ],
)
def test_the_highest_version_is_found_in_each_kind_of_table(open_table, monkeypatch, table):
    handle, include = open_table(**table), ("weights_version",)
    transform = (lambda step: {"age": step["weights_version"]}) if "version" in table else None
    versions = TableVersions(handle, transform is not None, include)
    assert versions.highest() == 0
    step, stamps = Rollout.step, iter([1, 2, 7, 3, 3, 3, 3])
    monkeypatch.setattr(Rollout, "step", lambda rollout: step(rollout, next(stamps)))
    record(handle, Counting(), transform=transform, include=include)
    assert versions.highest() == 7


def test_flags_take_booleans_and_nothing_can_be_assigned(server):
    handle = server.attach("unsigned")
    with pytest.raises(TypeError, match="lockstep must be True or False"):
        Collector(handle, Counting, lockstep="no")
    with Collector(handle, Counting, lockstep=True) as collector:
        with pytest.raises(TypeError, match="wait must be True or False"):
            collector.collect(1, wait=5)
        for name in ("lockstep", "weights", "weights_version", "num_workers", "steps"):
            with pytest.raises(AttributeError):
                setattr(collector, name, 1)
        assert collector.steps == 0


def test_in_transitions_the_version_joins_the_policy_s_extras(server):
    def extras_with(extras):
        options = {"policy": lambda _: Decision(0, extras), "include": ("weights_version",)}
        return recorded(server, "aged", Counting(), **options)["extras"]

    extras = extras_with({"value": 4})
    assert (extras["value"].tolist(), extras["weights_version"].tolist()) == ([4] * 7, [0] * 7)
    for bad in (None, 4, {"value": 4, "weights_version": 9}):
        with pytest.raises(SignatureError, match="a dict of the other fields"):
            extras_with(bad)


@pytest.mark.parametrize(
    ("table", "include", "error", "message"),
    [
        ("plain", ["infos"], ValueError, "include takes .* not 'infos'"),
        ("plain", None, TypeError, "include must list"),
        ("plain", (), SignatureError, "has 'info'; add it to include"),
        ("plain", BOTH, SignatureError, "'weights_version', so the signature must"),
        ("transitions", BOTH, SignatureError, "'weights_version', so the signature's 'extras'"),
    ],
)
def test_an_include_that_the_table_cannot_store_is_refused(server, table, include, error, message):
    with pytest.raises(error, match=message):
        Collector(server.attach(table), Counting, include=include)
