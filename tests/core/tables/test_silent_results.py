"""Input that could give a wrong result with no error gives the right one, or is refused."""

import concurrent.futures
import shutil

import numpy as np
import pytest
from core_support import in_thread, state
from support import NUMBER, audit, make_table

from shmreplay import (
    CheckpointError,
    Server,
    SignatureError,
    Spec,
    Transitions,
    Windows,
    checkpoint,
    selectors,
)

TABLES = [
    make_table("steep", sampler=selectors.Prioritized(8)),
    make_table("steep once", sampler=selectors.Prioritized(8), max_times_sampled=1),
    make_table("windows", items=Windows(1)),
    make_table("moves", {"observation": NUMBER, "action": NUMBER}, items=Transitions(2, 0.5)),
]


@pytest.fixture(scope="module")
def storage():
    return None


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int16", "float32", "float64"])
@pytest.mark.parametrize(
    "form", [np.asarray, list, lambda keys: keys[0]], ids=["array", "list", "one"]
)
def test_keys_that_have_lost_bits_are_refused(empty, dtype, form):
    table = empty("steep")
    keys = form(table.extend(np.arange(3)).astype(dtype))
    before = state(table)
    calls = [
        table.get,
        table.delete,
        lambda keys: table.update_priorities(keys, np.ones_like(keys)),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=dtype if "float" in dtype else f"(?s){dtype}.*JAX"):
            call(keys)
    assert state(table) == before


def test_keys_of_64_bits_are_taken_in_any_form(empty):
    table = empty("steep")
    keys = table.extend(np.arange(3))
    for form in (keys.astype("uint64"), keys.astype(">i8"), keys.tolist(), keys[::-1]):
        assert table.update_priorities(form, [2, 2, 2]) == len(table.get(form).data) == 3
    assert table.delete([]) == table.update_priorities([], []) == 0


@pytest.mark.parametrize("tiny", [1e-60, 5e-324])
@pytest.mark.parametrize("way", ["insert", "extend", "update", "load"])
def test_priority_zero_is_not_drawn_beside_powers_that_underflow(empty, tmp_path, way, tiny):
    priorities = np.tile([0, tiny], 10)
    for table in (empty("steep"), empty("steep once")):
        if way == "insert":
            for number, priority in enumerate(priorities):
                table.insert(number, priority)
        elif way == "update":
            table.update_priorities(table.extend(np.arange(20)), priorities)
        else:
            table.extend(np.arange(20), priorities)
        if way == "load":
            table.save(tmp_path)
            table.load(tmp_path)
        info, data = table.sample(10 if table.info.max_times_sampled else 500)
        assert set(data.tolist()) == set(range(1, 20, 2))
        assert info.probability[0] == pytest.approx(0.1)


@pytest.mark.parametrize("form", [np.float32, np.float64, list])
def test_flags_as_floats_choose_environments(empty, form):
    def flags(*values):
        return list(map(float, values)) if form is list else np.array(values, form)

    windows, moves = empty("windows"), empty("moves")
    stream = windows.stream(3)
    assert windows.get(stream.append([1, 2, 3], where=flags(1, 0, 1))).data.tolist() == [[1], [3]]
    with pytest.raises(SignatureError, match="where"):
        stream.append([1, 2, 3], where=flags(1, 0.5, 1))
    stream = moves.stream(2, autoreset="disabled")
    stream.start([10, 0], where=flags(1, 0))
    stream.start([0, 20], where=flags(0, 1))
    stream.step([1, 2], [0, 0], [11, 21], flags(0, 0), flags(0, 0))
    assert moves.get(stream.end_episode(where=flags(0, 1))).data["observation"].tolist() == [20]


def seeded_run(table, is_sequence):
    """What a program draws that writes, samples, updates and deletes, and wraps round."""
    writer = table.stream() if is_sequence else table
    drawn = []
    for first in range(0, 3000, 30):
        writer.extend(np.arange(first, first + 30))
        info, data = table.sample(4)
        table.update_priorities(info.key, data.reshape(4, -1)[:, 0] % 5 + 1)
        table.delete(info.key[0])
        drawn.append(data.tolist())
    return drawn


def test_seeded_runs_agree_while_nothing_else_pins_items():
    samplers = [selectors.Uniform(), selectors.Prioritized(0.6), selectors.WithoutReplacement()]
    choices = [
        {"sampler": sampler, "remover": remover, "items": items}
        for sampler in samplers
        for remover in (selectors.Fifo(), selectors.Uniform())
        for items in (None, Windows(3))
    ]
    tables = [
        make_table(f"{number}{twin}", max_size=300, **choice)
        for number, choice in enumerate(choices)
        for twin in "ab"
    ]
    with Server(tables) as server:
        for number, choice in enumerate(choices):
            first, second = (server.attach(f"{number}{twin}", seed=3) for twin in "ab")
            assert seeded_run(first, choice["items"]) == seeded_run(second, choice["items"]), choice


def test_seeded_runs_agree_whenever_the_coordinator_allocates_ahead(serve):
    def run(table, between_writes):
        sizes, drawn = np.random.default_rng(0), []
        for first in range(0, 900, 30):
            table.extend([np.full(sizes.integers(1, 5000), first + n) for n in range(30)])
            info, data = table.sample(4)
            table.delete(info.key[0])
            drawn.append([item[0] for item in data])
            between_writes()
        return drawn

    server = serve(*(make_table(name, Spec((None,), "int64"), 500) for name in "ab"))
    first, second = (server.attach(name, seed=0) for name in "ab")
    assert run(first, lambda: None) == run(second, second._attached().core.manage_memory)


@pytest.fixture(scope="module")
def inferring(tmp_path_factory):
    """Gives tables with no signature yet, and the path of a checkpoint of 3,000 items for each."""
    kinds = {"rows": None, "steps": Windows(1)}
    tables = [
        make_table(f"{kind} {number}", "infer", 3000, items=items)
        for kind, items in kinds.items()
        for number in range(7)
    ]
    with Server(tables) as server:
        unused = {kind: [server.attach(f"{kind} {n}") for n in range(7)] for kind in kinds}
        paths = {kind: tmp_path_factory.mktemp(kind) for kind in kinds}
        for kind, path in paths.items():
            source = unused[kind].pop()
            write(source, {"saved": np.ones((3000, 100))})
            source.save(path)
        yield lambda kind: (unused[kind].pop(), paths[kind])


def write(table, items):
    if table._attached().config.items is None:
        return table.extend(items)
    with table.stream() as stream:
        return stream.extend(items)


def load(table, path, progress):
    checkpoint.load(table._attached(), path, progress=progress)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("width", [1, 1000])
@pytest.mark.parametrize("failure", ["damaged", "interrupted"])
@pytest.mark.parametrize("kind", ["rows", "steps"])
def test_a_failed_load_fixes_no_signature(inferring, tmp_path, kind, failure, width):
    table, path = inferring(kind)
    if failure == "damaged":
        shutil.copytree(path, tmp_path, dirs_exist_ok=True)
        (leaf,) = tmp_path.rglob("*leaf0.npy")
        leaf.write_bytes(leaf.read_bytes()[:-1] + b"!")
    with pytest.raises(CheckpointError if failure == "damaged" else KeyboardInterrupt):
        table.load(tmp_path) if failure == "damaged" else load(table, path, interrupt)
    assert (table.signature, len(table)) == (None, 0)
    items = np.arange(3000 * width).reshape(3000, width)
    assert (table.get(write(table, items)).data.reshape(items.shape) == items).all()
    assert audit(table) == []


@pytest.mark.parametrize("kind", ["rows", "steps"])
def test_of_a_load_and_a_first_insert_beside_it_one_fixes_the_signature(inferring, kind):
    table, path = inferring(kind)
    writes = []

    def write_beside(items):
        def progress(*_):
            if not writes:
                writes.append(in_thread(write, table, items))
                concurrent.futures.wait(writes, timeout=0.05)

        return progress

    # Rows of another size must wait for the load, and then do not fit.
    load(table, path, write_beside({"other": np.ones((1, 7))}))
    assert isinstance(writes.pop().exception(30), SignatureError)
    assert (table.get(table.keys()).data["saved"] == 1).all() and len(table) == 3000

    # Rows of the same size need not wait, and then the load does not fit.
    table, path = inferring(kind)
    items = {"other": np.full((1, 100), 2.0)}
    with pytest.raises(CheckpointError, match="does not fit"):
        load(table, path, lambda *_: len(table) or write(table, items))
    assert (table.get(table.keys()).data["other"] == 2).all() and len(table) == 1
    assert audit(table) == []
