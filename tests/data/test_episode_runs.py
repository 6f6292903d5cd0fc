"""`episodes()` and `export --episodes`, against a model that knows each item's steps by number."""

import itertools
import pickle
import random
import threading

import numpy as np
import pytest
from support import ROOT, audit, make_table, usage
from typer.testing import CliRunner

from shmreplay import (
    Episodes,
    Ragged,
    Server,
    ServerStoppedError,
    Spec,
    Transitions,
    Windows,
    _core,
    selectors,
)
from shmreplay.checkpoint import Checkpoint
from shmreplay.checkpoint.episodes import read_runs
from shmreplay.checkpoint.skeleton import reached_rows
from shmreplay.cli.commands import app
from shmreplay.data import episode_runs

NUMBER = Spec((), "int64")
FRAMES = 3
EPISODE = 1000  # step t of episode e has the number EPISODE * e + t
REMOVERS = [
    selectors.Fifo(),
    selectors.Uniform(),
    selectors.Lifo(),
    selectors.MinHeap(),
    selectors.MaxHeap(),
    selectors.Prioritized(1),
]
# For each kind of table: its items, whether it has leaves that vary, and other arguments.
KINDS = {
    "windows": (Windows(4), False, {}),
    "single": (Windows(1), False, {}),
    "strided": (Windows(4, 2, pad=True), True, {}),
    "adjoining": (Windows(3, 3, pad=True), False, {"compress": ["frame"]}),
    "apart": (Windows(2, 3), False, {}),
    "tails": (Windows(5, 2, pad=True, tails=True), False, {"mutable": ["frame"]}),
    "episodes": (Episodes(), True, {}),
    "parts": (Episodes(3), False, {}),
    "transitions": (Transitions(), True, {"compress": ["observation.frame", "observation.tokens"]}),
    "myopic": (Transitions(discount=0, frame_stack=FRAMES), False, {"mutable": ["reward"]}),
    "n_step": (Transitions(3, 0.5, 2), True, {}),
    "vector_rewards": (Transitions(2), False, {}),
    "future": (Transitions(future=["number"]), False, {}),
    "n_step_future": (Transitions(2, future=["number"]), False, {}),
    "stacks": (Transitions(1, 0.5, FRAMES, stack_axis=0, stacked=["frame"]), True, {}),
    "n_step_stacks": (
        Transitions(3, 0.5, FRAMES, stack_axis=-1, stacked=["frame"], frame_padding="zero"),
        False,
        {"compress": ["observation.frame"]},
    ),
    "future_stacks": (
        Transitions(1, 0.5, FRAMES, stack_axis=0, stacked=["frame"], future=["frame"]),
        False,
        {},
    ),
}


class Kind:
    """Makes the values of a step from its number, and says which steps an item covers."""

    def __init__(self, name):
        self.name = name
        self.items, self.varies, self.options = KINDS[name]
        self.is_transitions = isinstance(self.items, Transitions)
        self.stack_axis = getattr(self.items, "stack_axis", None)

    def signature(self):
        frame = Spec(self.frame(1).shape, "int32")
        step = {"number": NUMBER, "frame": frame}
        if self.varies:
            step |= {"tokens": Spec((None,), "int32"), "text": Spec((), str)}
        if not self.is_transitions:
            return step
        signature = {"observation": step, "action": NUMBER}
        if self.name == "vector_rewards":
            signature["reward"] = Spec((2,), "float32")
        return signature | ({"extras": {"thing": Spec((), object)}} if self.varies else {})

    def frame(self, number):
        if self.stack_axis is None:
            return np.array([[number, 1], [2, -number]])
        first = number - number % EPISODE
        padding = 0 if self.items.frame_padding == "zero" and first % (3 * EPISODE) else first
        shown = [n if n >= first else padding for n in range(number + 1 - FRAMES, number + 1)]
        if number % 7 == 3:  # neither this stack nor the next continues the one before it
            shown[1] = -5
        return np.concatenate([np.array([[1, 2], [3, 4]]) * n for n in shown], self.stack_axis)

    def steps(self, numbers):
        values = {"number": list(numbers), "frame": [self.frame(n).tolist() for n in numbers]}
        if self.varies:
            values["tokens"] = [[n] * (n % 3) for n in numbers]
            values["text"] = [f"é{n}" for n in numbers]
        return values

    def transitions(self, numbers, terminal_steps):
        """`step`'s arguments for the transitions that start from these observations."""
        rewards = [[n % 5, -n] if self.name == "vector_rewards" else n % 5 - 1.5 for n in numbers]
        run = {
            "observations": self.steps(numbers),
            "actions": [-n for n in numbers],
            "rewards": rewards,
            "next_observations": self.steps([n + 1 for n in numbers]),
            "terminated": [n in terminal_steps for n in numbers],
        }
        return run | ({"extras": {"thing": [{n} for n in numbers]}} if self.varies else {})

    def run(self, numbers, terminal_steps):
        if not self.is_transitions:
            return self.steps(numbers)
        truncated = [n == numbers[-1] and n not in terminal_steps for n in numbers]
        return self.transitions(numbers, terminal_steps) | {"truncated": truncated}

    def covered(self, handle):
        """The numbers of each item's steps, oldest item first, as samples show them."""
        data = handle.get(handle.keys()).data
        if self.is_transitions:
            ends = [data[name]["number"] for name in ("observation", "next_observation")]
            newest = [numbers.reshape(len(numbers), -1)[:, -1].tolist() for numbers in ends]
            return [list(range(*pair)) for pair in zip(*newest, strict=True)]
        numbers = (data.steps if getattr(self.items, "pad", False) else data)["number"]
        return [[n for n in item.tolist() if n] for item in numbers]


for_each_kind = pytest.mark.parametrize("kind", list(map(Kind, KINDS)), ids=KINDS)


def unbroken_runs(covered):
    """Sorts the covered steps into runs, in the order of their oldest items."""
    ages = {}
    for age, numbers in enumerate(covered):
        for number in numbers:
            ages.setdefault(number, age)
    groups = itertools.groupby(enumerate(sorted(ages)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    return sorted(runs, key=lambda run: ages[run[0]])


def write_episodes(handle, kind, seed, moments=24, environments=3):
    """Leaves the last episodes open. Returns the stream, and the steps that terminated."""
    chance = random.Random(seed)
    episodes = itertools.count(EPISODE, EPISODE)
    numbers = [next(episodes) for _ in range(environments)]
    terminal_steps = set()
    stream = handle.stream(environments, autoreset="disabled" if kind.is_transitions else None)
    if kind.is_transitions:
        stream.start(kind.steps(numbers))
    for _ in range(moments):
        ends = [chance.random() < 0.1 for _ in numbers]
        terminal_steps |= {n for n, end in zip(numbers, ends, strict=True) if end and n % 2}
        priorities = [chance.random() for _ in numbers]
        if kind.is_transitions:
            row = kind.transitions(numbers, terminal_steps)
            moves = [
                row[name] for name in ("actions", "rewards", "next_observations", "terminated")
            ]
            stream.step(*moves, ends, priorities, extras=row.get("extras"))
        else:
            stream.append(kind.steps(numbers), priorities)
            stream.end_episode(priorities, where=ends)
        numbers = [next(episodes) if end else n + 1 for n, end in zip(numbers, ends, strict=True)]
        if kind.is_transitions:
            stream.start(kind.steps(numbers), where=ends)
    return stream, terminal_steps


def plain(nest):
    if isinstance(nest, dict):
        return {name: plain(child) for name, child in nest.items()}
    return [plain(part) for part in nest] if isinstance(nest, Ragged) else nest.tolist()


def numbers_of(run):
    return run.get("observations", run)["number"].tolist()


@pytest.fixture(scope="module")
def server():
    tables = [make_table("plain"), make_table("inferred", "infer", items=Windows(2))]
    tables.append(make_table("ring", NUMBER, 3000, items=Windows(8)))
    for place, kind in enumerate(map(Kind, KINDS)):
        options = {"signature": kind.signature(), "items": kind.items, **kind.options}
        tables.append(make_table(kind.name, max_size=1000, **options))
        tables.append(make_table(f"{kind.name} copy", max_size=1000, **options))
        size = 4 if kind.name == "episodes" else 14
        remover = REMOVERS[place % len(REMOVERS)]
        tables.append(make_table(f"{kind.name} full", max_size=size, remover=remover, **options))
    with Server(tables) as shared:
        yield shared


@pytest.fixture
def attach(server, monkeypatch):
    # Small batches, so that small tables have many.
    monkeypatch.setattr(episode_runs, "_BATCH_STEPS", 20)

    def attach_emptied(name):
        handle = server.attach(name, seed=0)
        handle.reset()
        return handle

    return attach_emptied


def check_runs(handle, kind, terminal_steps):
    expected = unbroken_runs(kind.covered(handle))
    runs = list(handle.episodes())
    assert list(map(numbers_of, runs)) == expected != []
    assert list(map(plain, runs)) == [kind.run(run, terminal_steps) for run in expected]
    return runs


def delete_some(handle, share):
    keys = handle.keys()
    handle.delete(keys[np.random.default_rng(0).random(len(keys)) < share])


@for_each_kind
def test_each_stored_step_comes_once_in_unbroken_runs(attach, kind, tmp_path):
    handle = attach(kind.name)
    stream, terminal_steps = write_episodes(handle, kind, seed=1)
    check_runs(handle, kind, terminal_steps)
    stream.close()
    delete_some(handle, 0.45)
    check_runs(handle, kind, terminal_steps)
    handle.save(tmp_path, incremental=kind.varies)
    handle.load(tmp_path, allow_pickle=True)
    check_runs(handle, kind, terminal_steps)
    assert handle.info.num_sampled == 0 and audit(handle) == []


@for_each_kind
def test_under_every_remover(attach, kind):
    """The kinds take turns with the removers, so that each has windows and transitions."""
    handle = attach(f"{kind.name} full")
    stream, terminal_steps = write_episodes(handle, kind, seed=2)
    stream.close()
    assert handle.info.num_evicted > 0
    check_runs(handle, kind, terminal_steps)


@for_each_kind
def test_runs_written_into_a_second_table_give_the_same_steps_and_items(attach, kind):
    handle, copy = attach(kind.name), attach(f"{kind.name} copy")
    write_episodes(handle, kind, seed=3)[0].close()
    with copy.stream() as stream:
        for run in handle.episodes():
            if kind.is_transitions:
                stream.extend(**run)
            else:
                stream.extend(run)
                stream.end_episode()
    assert list(map(plain, copy.episodes())) == list(map(plain, handle.episodes()))
    assert sorted(kind.covered(copy)) == sorted(kind.covered(handle))


@for_each_kind
def test_long_runs_are_cut_with_no_step_lost_or_repeated(attach, kind, monkeypatch):
    monkeypatch.setattr(episode_runs, "MOST_RUN_STEPS", 4)
    handle = attach(kind.name)
    stream, terminal_steps = write_episodes(handle, kind, seed=4)
    stream.close()
    whole = unbroken_runs(kind.covered(handle))
    runs = list(handle.episodes())
    assert sorted(n for run in runs for n in numbers_of(run)) == sorted(itertools.chain(*whole))
    for run in runs:
        first, *_ = numbers = numbers_of(run)
        assert plain(run) == kind.run(range(first, first + len(numbers)), terminal_steps)
        assert len(numbers) <= 4 + 7 or kind.name == "episodes"
    assert len(runs) > len(whole) or kind.name in ("episodes", "apart")


@pytest.mark.parametrize("name", ["windows", "adjoining", "transitions", "n_step_stacks", "future"])
def test_items_that_leave_meanwhile_are_skipped_and_no_others(attach, name, monkeypatch):
    monkeypatch.setattr(episode_runs, "MOST_RUN_STEPS", 9)
    handle, kind = attach(name), Kind(name)
    stream, terminal_steps = write_episodes(handle, kind, seed=5, moments=50)
    stream.close()
    given = []
    for run in handle.episodes():
        first, *_ = numbers = numbers_of(run)
        assert plain(run) == kind.run(range(first, first + len(numbers)), terminal_steps)
        given += numbers
        delete_some(handle, 0.03)
    assert len(given) == len(set(given))
    assert set(given) >= set(itertools.chain(*kind.covered(handle))) != set()


@for_each_kind
def test_items_that_leave_after_the_call_split_their_runs(attach, kind):
    handle = attach(kind.name)
    stream, terminal_steps = write_episodes(handle, kind, seed=6)
    stream.close()
    runs = handle.episodes()
    delete_some(handle, 0.45)
    expected = [
        kind.run(run, terminal_steps) for run in sorted(unbroken_runs(kind.covered(handle)))
    ]
    assert list(map(plain, sorted(runs, key=numbers_of))) == expected != []


def test_an_iterator_holds_nothing_and_gives_no_later_step(attach):
    handle = attach("ring")
    with handle.stream() as stream:
        stream.extend(np.arange(4000), ends=np.arange(4000) % 100 == 99)
        rows = usage(handle)["rows_in_use"]
        runs = handle.episodes()
        next(runs)
        stream.extend(np.arange(4000, 8000), ends=np.arange(4000) % 100 == 99)
        assert usage(handle)["rows_in_use"] <= rows + 64
        assert all(run.max() < 4000 for run in runs)
        runs = handle.episodes()
        stream.extend(np.arange(8000, 8100))
        assert [run[-1] for run in runs][-1] == 7999


def test_beside_a_writer_each_run_is_unbroken(server, monkeypatch):
    monkeypatch.setattr(episode_runs, "_BATCH_STEPS", 256)
    handle, done = server.attach("ring"), threading.Event()
    handle.reset()

    def write():
        with handle.stream(4) as stream:
            for first in itertools.count(0, 10):
                if done.wait(0.0005):
                    return
                times = np.arange(first, first + 10)[:, None].repeat(4, axis=1)
                stream.extend(times + 10**9 * np.arange(4), ends=times % 100 == 99)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        runs_read = 0  # a pass gives none if the writer overtakes it
        while (runs_read < 40 or handle.info.num_evicted < 5000) and writer.is_alive():
            runs = list(handle.episodes())
            runs_read += len(runs)
            assert all(
                (np.diff(run) == 1).all() and run[0] // 100 == run[-1] // 100 for run in runs
            )
            assert len(set(itertools.chain(*runs))) == sum(map(len, runs))
        assert writer.is_alive()
    finally:
        done.set()
        writer.join()
    assert audit(handle) == []


def test_a_load_ends_the_iteration_although_it_brings_the_same_keys(attach, tmp_path):
    handle = attach("windows")
    write_episodes(handle, Kind("windows"), seed=7)[0].close()
    handle.save(tmp_path)
    runs = handle.episodes()
    handle.load(tmp_path)
    assert list(runs) == [] != list(handle.episodes())


def test_an_iterator_that_failed_does_not_pass_for_a_finished_one(serve):
    server = serve(make_table(items=Episodes()))
    with server.attach("replay").stream() as stream:
        stream.append(1)
    runs = server.attach("replay").episodes()
    server.stop()
    with pytest.raises(ServerStoppedError):
        next(runs)
    with pytest.raises(RuntimeError, match="call episodes"):
        next(runs)


def test_a_checkpoint_of_the_first_release_gives_each_step_once():
    for name in ("windows", "episodes"):
        saved = Checkpoint(ROOT / "tests" / "checkpoints" / "format-1").tables[name]
        lengths = [length for batch in read_runs(saved) for length in batch.lengths.tolist()]
        assert sum(lengths) == saved.rows
        assert len(lengths) == (3 if name == "windows" else len(saved))


def test_an_old_checkpoint_that_has_only_sums_says_so(tmp_path):
    result = export(ROOT / "tests" / "checkpoints" / "format-1", tmp_path / "a.npz", "transitions")
    assert result.exit_code == 1 and "sums of 2 rewards" in " ".join(result.output.split())


@pytest.mark.parametrize("links", [[1], [0], [-2], [2, 2, -1], [-1, 0]])
def test_unsound_links_are_refused(links):
    rows = len(links)
    steps = {"next": np.array(links, np.int32), "ending": np.zeros(rows, np.uint8)}
    saved = Checkpoint(ROOT / "tests" / "checkpoints" / "format-1").tables["windows"]
    saved.rows, saved.steps = rows, lambda: steps
    with pytest.raises(ValueError, match="contradict"):
        reached_rows(saved, {"key": [0], "step": np.zeros(1, np.uint32)}, saved.config.items)


def test_the_list_of_the_steps_takes_few_bytes_for_each(local_table):
    handle = local_table(max_size=100_000, items=Windows(4))
    with handle.stream(64) as stream:
        stream.extend(np.zeros((1500, 64), np.int64))
    lists = _core.list_runs(handle._attached().core, 1 << 18, None)[:-1]
    assert sum(each.nbytes for each in lists) < 9 * 1500 * 64


def test_tables_with_no_steps_to_give(attach):
    assert list(attach("inferred").episodes()) == list(attach("future").episodes()) == []
    with pytest.raises(ValueError, match=r"no items=.*get\(keys\(\)\)"):
        attach("plain").episodes()


def export(target, path, table=None):
    arguments = ["export", str(target), str(path), "--episodes", "--force"]
    arguments += ["--table", table] if table else []
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def exported_leaf(arrays, field):
    """Reads a leaf as the manual says to."""
    values = arrays[f"data.{field}"]
    if f"lengths1.{field}" not in arrays:
        return values.tolist()
    parts = np.split(values, arrays[f"lengths1.{field}"].cumsum()[:-1])
    read = {"text": lambda part: bytes(part).decode(), "thing": pickle.loads}
    return list(map(read.get(field.split(".")[-1], np.ndarray.tolist), parts))


def flattened(nest, prefix=""):
    for name, child in nest.items():
        if isinstance(child, dict):
            yield from flattened(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


@pytest.mark.parametrize(
    "name", ["strided", "adjoining", "parts", "transitions", "myopic", "n_step", "future_stacks"]
)
def test_export_writes_the_runs_from_a_table_and_from_its_checkpoint(
    server, attach, name, tmp_path
):
    handle, kind = attach(name), Kind(name)
    write_episodes(handle, kind, seed=8)[0].close()
    delete_some(handle, 0.3)
    handle.save(tmp_path / "saved", incremental=not kind.varies)
    runs = list(handle.episodes())
    lengths = [len(numbers_of(run)) for run in runs]
    expected = {}
    for run in runs:
        for field, values in flattened(plain(run)):
            is_next = field.startswith("next_")
            expected.setdefault(field.replace("next_", "final_"), []).extend(values[-is_next:])
    for target in (f"{server.name}/{kind.name}", tmp_path / "saved"):
        result = export(target, tmp_path / "steps.npz")
        assert f"Wrote {sum(lengths)} steps in {len(runs)} runs" in result.output
        with np.load(tmp_path / "steps.npz") as arrays:
            assert arrays["episode_lengths"].tolist() == lengths
            assert np.flatnonzero(arrays["ends"]).tolist() == (np.cumsum(lengths) - 1).tolist()
            fields = [name.removeprefix("data.") for name in arrays if name.startswith("data.")]
            assert {field: exported_leaf(arrays, field) for field in fields} == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("plain", "without --episodes"),
        ("inferred", "no steps"),
        ("windows", "no steps"),
    ],
)
def test_export_says_why_it_has_no_steps(server, attach, name, message, tmp_path):
    attach(name).save(tmp_path / "saved")
    for target in (f"{server.name}/{name}", tmp_path / "saved"):
        result = export(target, tmp_path / "steps.npz")
        assert result.exit_code == 1 and message in result.output
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
