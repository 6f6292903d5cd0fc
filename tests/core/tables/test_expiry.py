"""Versions of each kind of item, late writes, and long passes. The model tests the rest."""

import random

import numpy as np
import pytest
from core_support import blocked, state
from support import NUMBER, audit, make_table, usage

from shmreplay import (
    Client,
    DeadlineExceededError,
    Episodes,
    Spec,
    Table,
    Transitions,
    Windows,
)

STEP = {"id": NUMBER, "v": Spec((), "int16")}
DTYPES = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]
CUTS = {
    "overlapping": Windows(5),
    "strided": Windows(5, 2, pad=True),
    "apart": Windows(2, 3),
    "tails": Windows(5, 2, pad=True, tails=True),
    "episodes": Episodes(),
    "parts": Episodes(max_length=3),
}
TRANSITION = {"observation": {"v": NUMBER}, "action": NUMBER, "extras": {"v": NUMBER}}
TABLES = [
    Table.queue("queue", 3, signature=STEP, version="v"),
    Table.queue("windows", 3, signature=STEP, version="v", items=Windows(2)),
    Table.queue("blobs", 3, signature=STEP | {"text": Spec((None,), "int64")}, version="v"),
    Table.queue("wide", 3, signature=STEP | {"text": Spec((2000,), "int64")}, version="v"),
    Table.queue("inferred", 3, signature="infer", version="v"),
    make_table("reverb", STEP, version="v"),
    make_table("unversioned", STEP, 1000, items=CUTS["overlapping"]),
    *(make_table(dtype, Spec((), dtype), version="") for dtype in DTYPES),
    *(make_table(name, STEP, 1000, items=items, version="v") for name, items in CUTS.items()),
    *(
        make_table(part, TRANSITION, items=Transitions(3, frame_stack=2), version=f"{part}.v")
        for part in ("observation", "extras")
    ),
]


def steps(*versions):
    return {"id": np.arange(len(versions)), "v": np.array(versions)}


def contents(handle):
    return handle.get(handle.keys()).data


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_integer_type_compares_by_its_value(empty, dtype):
    handle, limits = empty(dtype), np.iinfo(dtype)
    handle.extend(np.array([limits.max, limits.min, 1], dtype))
    assert [handle.expire(below) for below in (limits.min, 1, np.int8(2))] == [0, 1, 1]
    assert handle.expire(min(limits.max, 2**63 - 1)) == 0
    assert contents(handle).tolist() == [limits.max]


def write_random_episodes(handle, rng):
    """Two environments, whose versions rise and fall, by writes of every length."""
    with handle.stream(2) as stream:
        for _ in range(30):
            versions = np.array([rng.choices(range(12), k=2) for _ in range(rng.choice([1, 1, 4]))])
            stream.extend({"id": versions, "v": versions})
            stream.end_episode(where=np.array([rng.random() < 0.15 for _ in range(2)]))


def least_versions(handle):
    data = contents(handle)
    if isinstance(data, tuple):
        return np.where(data.mask, data.steps["v"], 99).min(axis=1).tolist()
    return [int(versions.min()) for versions in data["v"]]


@pytest.mark.parametrize("name", CUTS)
def test_a_run_of_steps_has_the_least_of_their_versions(empty, name, tmp_path):
    handle = empty(name)
    write_random_episodes(handle, random.Random(0))
    versions = least_versions(handle)
    handle.save(tmp_path)
    for below in (1, 2, 4):
        handle.expire(below)
        assert least_versions(handle) == [version for version in versions if version >= below]
    assert 0 < len(handle) < len(versions)

    handle.reset()
    handle.expire(2)
    write_random_episodes(handle, random.Random(0))
    assert least_versions(handle) == [version for version in versions if version >= 2]
    assert handle.info.num_inserted == len(versions) and audit(handle) == []

    handle.load(tmp_path)
    assert handle.expire(3) == sum(version < 3 for version in versions)
    handle.expire(100)
    assert usage(handle)["rows_in_use"] == 0


def test_a_load_reads_the_versions_of_a_table_that_had_none(empty, tmp_path):
    source, handle = empty("unversioned"), empty("overlapping")
    write_random_episodes(source, random.Random(1))
    source.save(tmp_path)
    handle.load(tmp_path)
    assert handle.expire(2) == sum(version < 2 for version in least_versions(source)) > 0


@pytest.mark.parametrize("part", ["observation", "extras"])
def test_a_transition_has_the_version_of_its_first_step(empty, part):
    handle, versions = empty(part), [5, 1, 5, 5, 1, 1, 5, 1]
    with handle.stream() as stream:
        stream.start({"v": versions[0]})
        for step in range(7):
            observation, extras = {"v": versions[step + 1]}, {"v": 6 - versions[step]}
            stream.step(step, 0.0, observation, step == 6, False, extras=extras)
    handle.expire(3)
    assert contents(handle)["action"].tolist() == ([1, 4, 5] if part == "extras" else [0, 2, 3, 6])


@pytest.mark.parametrize("name", ["queue", "blobs", "wide"])
def test_a_late_insert_gets_a_key_from_a_full_queue(empty, name):
    handle = empty(name)

    def batch(*versions):
        text = {} if name == "queue" else {"text": np.ones((len(versions), 2000), int)}
        return steps(*versions) | text

    handle.expire(5)
    keys = handle.extend(batch(1, 5, 4, 6, 7, 0, 0), timeout=0).tolist()
    keys.append(handle.insert({leaf: values[0] for leaf, values in batch(4).items()}, timeout=0))
    assert len(set(keys)) == 8 and handle.keys().tolist() == [keys[1], keys[3], keys[4]]
    with pytest.raises(DeadlineExceededError) as error:
        handle.extend(batch(1, 5, 1), timeout=0)
    assert (len(error.value.keys), handle.info.num_expired) == (1, 6)
    handle.sample(3)
    assert len(handle.extend(batch(5, 5, 5), timeout=0)) == 3


def test_a_late_window_gets_a_key_from_a_full_queue(empty):
    handle = empty("windows")
    handle.expire(5)
    with handle.stream() as stream:
        assert len(stream.extend(steps(1, 1, 1, 5, 5, 5, 5, 1), timeout=0)) == 7
        assert len(stream.append({"id": 0, "v": 6}, timeout=0)) == 1
        with pytest.raises(DeadlineExceededError):
            stream.append({"id": 0, "v": 6}, timeout=0)
        assert len(stream.extend(steps(2, 2, 7))) == 3
        writer = blocked(handle, stream.append, {"id": 0, "v": 8})
        assert handle.expire(6) == 3
        assert len(writer.result(30)) == 1
    assert (contents(handle)["v"].tolist(), handle.info.num_expired) == ([[7, 8]], 11)


def test_expiry_gives_a_waiting_writer_room(empty):
    handle = empty("queue")
    handle.extend(steps(1, 2, 3))
    writer = blocked(handle, handle.extend, steps(4, 5))
    assert handle.expire(3) == 2
    writer.result(30)
    assert handle.sample(3).data["v"].tolist() == [3, 4, 5]


def test_a_floor_can_come_before_an_inferred_signature(empty):
    handle = empty("inferred")
    assert handle.expire(2) == 0
    handle.extend(steps(1, 2))
    assert contents(handle)["v"].tolist() == [2]


def test_reverbs_items_expire_unless_they_do_not_fit_the_signature(empty, shared_server):
    handle, client = empty("reverb"), Client(shared_server.name)
    handle.expire(2)
    for version in (1, 2, 3):
        client.insert({"id": np.int64(0), "v": np.int16(version)}, {"reverb": 1.0})
    with client.trajectory_writer(2, validate_items=False) as writer:
        writer.append({"v": np.int16(0)})
        writer.create_item("reverb", 1.0, {"v": writer.history["v"][-1]})
    assert (len(handle), handle.expire(2**63 - 1), len(handle)) == (3, 2, 1)


def test_a_long_pass_goes_in_pieces_and_one_with_nothing_to_do_in_one(local_table, storage):
    # A coordinator would take over a pass that was held up for a second.
    handle = local_table(max_size=100_000, version="", storage=storage)
    handle.extend(np.random.default_rng(0).permutation(100_000))
    core = handle._attached().core
    core.time_lock(True)
    assert handle.expire(60_000) == 60_000
    assert core.time_lock(True)[0] > 20
    assert (handle.expire(60_000), core.time_lock(False)[0]) == (0, 1)
    assert contents(handle).min() == 60_000 and audit(handle) == []


def test_the_floor_is_saved_and_a_claimed_item_below_it_does_not_survive_a_load(empty, tmp_path):
    handle = empty("queue")
    handle.extend(steps(1, 2, 3))
    with handle.claim(1):
        assert handle.expire(3) == 1
        handle.save(tmp_path)
    handle.reset()
    assert handle.info.min_version is None
    handle.load(tmp_path)
    assert (handle.info.min_version, handle.info.num_expired, len(handle)) == (3, 2, 1)
    assert len(handle.extend(steps(3, 4), timeout=0)) == 2
    with pytest.raises(DeadlineExceededError):
        handle.extend(steps(5), timeout=0)


def test_bad_floors_are_refused_and_change_nothing(empty):
    handle = empty("queue")
    handle.extend(steps(1, 2))
    before = state(handle)
    for below, error in [
        (2.5, TypeError),
        (None, TypeError),
        (True, TypeError),
        (2**63, ValueError),
    ]:
        with pytest.raises(error, match="below"):
            handle.expire(below)
    assert state(handle) == before
