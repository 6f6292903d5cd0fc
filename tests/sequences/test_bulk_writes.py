"""Recorded steps: what real files hold, what is refused, and writes that go in pieces."""

import collections
import tracemalloc

import numpy as np
import pytest
from recorded_episodes import bits
from support import NUMBER, make_table, usage

from shmreplay import (
    DeadlineExceededError,
    Episodes,
    Server,
    SignatureError,
    Spec,
    Table,
    TableFinishedError,
    Transitions,
    Windows,
)
from shmreplay.handle import pieces

VECTOR = Spec((3,), "float32")
STEP = {"observation": VECTOR, "action": NUMBER}
NUMBERS = {"observation": NUMBER, "action": NUMBER}
THINGS = {"observation": {"thing": Spec((), object), "words": Spec((None,), str)}, "action": NUMBER}


@pytest.fixture(scope="module")
def server():
    tables = [
        make_table("steps", STEP, 100_000, items=Transitions(3, 0.9)),
        make_table("numbers", NUMBERS, items=Transitions(2, 1.0)),
        make_table("things", THINGS, items=Transitions()),
        make_table("wide", Spec((256,), "float32"), 50, items=Windows(2)),
        make_table("windows", Spec((), "uint8"), 100_000, items=Windows(2)),
        make_table("text", Spec((), str), items=Episodes()),
        make_table("inferred", "infer", items=Episodes()),
        make_table("chunks", items=Windows(3, 2, pad=True, tails=True)),
        Table.queue("queue", 5, signature=NUMBERS, items=Transitions(3, 1.0)),
        make_table("finishing", Spec((), "uint8"), items=Windows(1)),
    ]
    with Server(tables) as running:
        yield running


@pytest.fixture
def attach(server):
    def empty(name):
        handle = server.attach(name)
        handle.reset()
        return handle

    return empty


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "_BYTES_AT_ONCE", 40)
    monkeypatch.setattr(pieces, "_ENCODED_STEPS_AT_ONCE", 2)


def contents(handle):
    return handle.get(handle.keys()).data


def recorded(lead, end_chance=0.1):
    """Rows in float64, whose last ends its episode. Actions count up by environment."""
    rng = np.random.default_rng(0)
    terminated, truncated = rng.random((2, *lead)) < end_chance / 2
    truncated[-1] = True
    observations, later = rng.normal(size=(2, *lead, 3))
    continues = ~(terminated | truncated)[:-1]
    observations[1:][continues] = later[:-1][continues]
    return {
        "observations": observations,
        "actions": np.arange(terminated.size).reshape(lead[::-1]).T,
        "rewards": rng.normal(size=lead),
        "next_observations": later,
        "terminated": terminated,
        "truncated": truncated,
    }


def clean(rows):
    return {
        name: np.ascontiguousarray(array, "float32" if array.dtype == float else None)
        for name, array in rows.items()
    }


def written(handle, rows, *num_envs):
    """Returns the items that one write makes, in the order of its keys."""
    handle.reset()
    with handle.stream(*num_envs, autoreset="disabled") as stream:
        return handle.get(stream.extend(**rows)).data


def chain(observations, /, **changes):
    """Rows of one unfinished episode that has these observations. Rewards equal successors."""
    later, no = observations[1:], [False] * (len(observations) - 1)
    names = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")
    return dict(zip(names, (observations[:-1], later, later, later, no, no), strict=True)) | changes


@pytest.mark.parametrize("lead", [(50,), (20, 3), (20, 1)])
def test_what_files_hold_gives_the_same_table_as_clean_data(attach, lead, tiny_pieces):
    handle, rows = attach("steps"), recorded(lead)
    expected = written(handle, clean(rows), *lead[1:])
    assert expected["action"].tolist() == list(range(np.prod(lead)))
    columns = {name: rows[name][..., None] * 1.0 for name in ("rewards", "terminated", "truncated")}
    lists = {name: collections.deque(array.tolist()) for name, array in rows.items()}
    for given in (rows, rows | columns | {"where": np.ones((*lead, 1))}, lists):
        assert bits(written(handle, given, *lead[1:])) == bits(expected)


@pytest.mark.parametrize("lead", [(20_000,), (400, 50)])
def test_a_write_that_the_core_divides_equals_short_ones(attach, lead):
    handle, rows = attach("steps"), clean(recorded(lead, 0.01))
    whole = written(handle, rows, *lead[1:])
    assert whole["action"].tolist() == list(range(20_000))
    handle.reset()
    with handle.stream(*lead[1:], autoreset="disabled") as stream:
        for part in np.array_split(np.arange(lead[0]), 23):
            stream.extend(**{name: array[part] for name, array in rows.items()})
    short = contents(handle)
    order = np.argsort(short["action"])
    assert bits({name: array[order] for name, array in short.items()}) == bits(whole)


def test_a_break_is_refused_by_its_row_or_truncates(attach):
    handle = attach("numbers")
    rows = chain([0, 1, 2, 3, 4], observations=[0, 1, 9, 3])
    with handle.stream() as stream:
        with pytest.raises(ValueError, match=r"row 1 is neither.* row 2;.*breaks='truncate'"):
            stream.extend(**rows)
        with pytest.raises(ValueError, match=r"row 1 is neither.* row 3;"):
            stream.extend(**rows, where=[True, True, False, True])
        with pytest.raises(ValueError, match="breaks must be 'error' or 'truncate'"):
            stream.extend(**rows, breaks="skip")
        assert usage(handle)["rows_in_use"] == 0
        stream.extend(**rows, breaks="truncate")
        with pytest.raises(ValueError, match=r"the latest step is neither.* row 0;"):
            stream.extend(**chain([5, 6]))
    data = contents(handle)
    assert data["observation"].tolist() == [0, 1, 9, 3]
    assert data["next_observation"].tolist() == [2, 2, 4, 4]
    assert data["reward"].tolist() == [3, 2, 7, 4]
    assert data["bootstrap_discount"].tolist() == [1, 1, 1, 1]


def test_a_break_names_its_environment_and_is_found_bit_for_bit(attach, tiny_pieces):
    handle, rows = attach("steps"), recorded((9, 3), end_chance=0)
    rows["next_observations"][3, 0] = rows["observations"][4, 0] = np.nan
    rows["next_observations"][6, 2], rows["observations"][7, 2] = 0.0, -0.0
    with pytest.raises(ValueError, match="row 6 of environment 2 is neither"):
        written(handle, rows, 3)
    assert len(handle) == 0


def test_objects_and_text_continue_an_episode_from_write_to_write(attach):
    def rows(first, last):
        times = range(first, last + 1)
        things, words = [{"time": n} for n in times], [["é"] * n for n in times]
        now = {"thing": things[:-1], "words": words[:-1]}
        later = {"thing": things[1:], "words": words[1:]}
        return chain(list(times), observations=now, next_observations=later)

    handle = attach("things")
    with handle.stream() as stream:
        stream.extend(**rows(0, 2))
        stream.extend(**rows(2, 4))
        for name, other in (("thing", {"time": 5}), ("words", ["e"] * 4)):
            broken = rows(4, 6)
            broken["observations"][name][0] = other
            with pytest.raises(ValueError, match="the latest step"):
                stream.extend(**broken)
        assert handle.info.num_episodes == 1
    assert contents(handle)["observation"]["thing"].tolist() == [{"time": n} for n in range(4)]


def test_a_write_with_a_fault_in_its_last_piece_stores_nothing(attach, tiny_pieces):
    handle, rows = attach("steps"), recorded((30,))

    def last(name, value):
        changed = rows[name].astype(float)
        changed[-1] = value
        return {name: changed}

    with handle.stream() as stream:
        for change, cause in [
            (last("next_observations", 1e39), "'next_observations' holds 1e"),
            (last("actions", 0.5), "'actions' holds 0.5"),
            (last("rewards", 1e39), "'rewards' holds 1e"),
            (last("terminated", 0.5), "terminated holds 0.5"),
            ({"rewards": np.ma.masked_greater(np.arange(30.0), 28)}, "'rewards'.*masked"),
            ({"rewards": rows["rewards"][1:]}, r"'rewards' must have shape \(30, ...\)"),
            ({"rewards": np.ones((30, 2))}, "'rewards' must have shape"),
            ({"rewards": 1.0}, "'rewards' must have shape"),
            ({"truncated": rows["truncated"][1:]}, "truncated must have shape"),
            ({"extras": 1}, "'extras' is not in the signature"),
        ]:
            with pytest.raises(SignatureError, match=cause):
                stream.extend(**rows | change)
        with pytest.raises(TypeError, match="indices"):
            stream.extend(**rows, where=np.ones(30, int))
        with pytest.raises(ValueError, match="priorit"):
            stream.extend(**rows, priority=np.nan)
        assert usage(handle)["rows_in_use"] == 0
        assert len(stream.extend(**{name: array[:0] for name, array in rows.items()})) == 0
        assert len(stream.extend(**rows)) == 30


@pytest.mark.parametrize(
    ("name", "steps", "ends", "cause"),
    [
        ("windows", [1] * 99 + [256], None, "holds 256"),
        ("windows", [1] * 100, [0] * 99 + [2], "ends holds 2"),
        ("text", ["a"] * 9 + [1], [True] * 10, "int"),
        ("inferred", np.zeros(4), [True] * 3, "ends must have shape"),
    ],
)
def test_steps_with_a_fault_in_their_last_piece_store_nothing(
    attach, tiny_pieces, name, steps, ends, cause
):
    handle = attach(name)
    with handle.stream() as stream, pytest.raises(SignatureError, match=cause):
        stream.extend(steps, ends=ends)
    assert handle.info.num_inserted == 0
    assert (handle.signature is None) == (name == "inferred")


def test_data_that_needs_converting_takes_little_memory(attach):
    handle, steps = attach("wide"), np.broadcast_to(np.arange(256.0), (40_000, 256))
    with handle.stream() as stream:
        tracemalloc.start()
        keys = stream.extend(steps)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert len(keys) == 39_999
    assert peak < 40_000 * 256 * 4 / 4
    assert handle.sample(1).data[0].tolist() == steps[:2].tolist()


def test_a_write_that_timed_out_can_be_repeated(attach, tiny_pieces):
    handle = attach("queue")
    with handle.stream() as stream:
        assert len(stream.extend(**chain([0, 1, 2, 3, 4, 5]))) == 3
        for _ in range(2):
            with pytest.raises(DeadlineExceededError) as caught:
                stream.extend(**chain([5, 6, 7, 8, 9]), timeout=0)
            assert len(caught.value.keys) == 0
        assert handle.sample(3).data["reward"].tolist() == [6, 9, 12]
        stream.extend(**chain([5, 6, 7, 8, 9]), timeout=0)
        assert handle.sample(4).data["reward"].tolist() == [15, 18, 21, 24]


def test_an_error_between_pieces_has_the_keys_that_went_in(server, tiny_pieces):
    handle = server.attach("finishing")

    class Finishing(list):
        """Finishes the table when its second piece is read for writing, after the checks."""

        reads = 0

        def __getitem__(self, times):
            self.reads += 1
            if self.reads == 5:
                handle.finish()
            return super().__getitem__(times)

    with handle.stream() as stream, pytest.raises(TableFinishedError) as caught:
        stream.extend(Finishing(range(100)))
    assert caught.value.keys.tolist() == handle.keys().tolist()
    assert len(handle) == 40


def test_tails_start_windows_up_to_the_last_step(attach):
    handle = attach("chunks")
    with handle.stream() as stream:
        stream.extend(np.arange(1, 8), ends=np.arange(1, 8) == 5)
    steps, mask = contents(handle)
    assert steps.tolist() == [[1, 2, 3], [3, 4, 5], [5, 0, 0], [6, 7, 0]]
    assert mask.tolist() == (steps > 0).tolist()
