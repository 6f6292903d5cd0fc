"""Any view equals plain Python on the same steps."""

import dataclasses
import itertools
import multiprocessing
import pickle
from random import Random

import numpy as np
import pytest
from support import audit, usage, wait_until
from view_model import FIXED, LEAVES, Model, Writer

from shmreplay import At, Episodes, Transitions, Windows, selectors

REMOVERS = [
    selectors.Fifo(),
    selectors.Fifo(),
    selectors.Lifo(),
    selectors.Uniform(),
    selectors.MinHeap(),
    selectors.MaxHeap(),
    selectors.Prioritized(1),
]


def random_windows(random):
    pad = random.random() < 0.6
    return Windows(
        random.choice([1, 2, 3, 5, 12]),
        random.choice([1, 1, 2, 3, 5, 7]),
        pad,
        tails=pad and random.random() < 0.5,
        before=random.choice([0, 1, 2, 4, 11]),
    )


def random_transitions(random):
    stacking = {}
    if random.random() < 0.6:
        stacking = {"frame_stack": random.choice([1, 2, 4])}
        stacking["frame_padding"] = random.choice(["first", "zero"])
        if random.random() < 0.7:
            stacking |= {"stacked": ["frame"], "stack_axis": random.choice([None, 0, 1])}
    return Transitions(
        random.choice([1, 2, 3, 10]),
        0.5,
        future=random.choice([None, None, ["id"]]),
        before=random.choice([0, 0, 1, 2, 5]),
        **stacking,
    )


def random_episodes(random):
    return Episodes(random.choice([None, 1, 4, 12]))


KINDS = [random_windows, random_transitions, random_transitions, random_windows, random_episodes]


def random_table(random, seed):
    """Returns a model, and the arguments of its table."""
    names = random.choice([FIXED[:2], FIXED[:2], FIXED, tuple(LEAVES)])
    model = Model(KINDS[seed % len(KINDS)](random), names, random.choice([None, None, 3]))
    arguments = {"signature": model.signature(), "items": model.items}
    arguments |= {"max_size": random.choice([3, 20, 150]), "remover": random.choice(REMOVERS)}
    if random.random() < 0.4:
        large = [name for name in names if name in ("image", "tokens")] or ["id"]
        prefix = "observation." * model.has_transitions
        arguments["compress"] = [prefix + name for name in large]
    if random.random() < 0.3:
        arguments["mutable"] = ["extras.frame", "reward"] if model.has_transitions else ["frame"]
    return model, arguments


def open_writer(model, replay, random, numbers):
    num_envs = random.choice([None, 1, 3])
    autoreset = "disabled" if model.has_transitions and num_envs else None
    stream = None if replay is None else replay.stream(num_envs, autoreset=autoreset)
    return Writer(model, stream, num_envs, numbers, random, random.choice([0.02, 0.1, 0.5]))


def check_views(model, replay, random, count):
    """Reads every item, and some samples, through that many views."""
    for _ in range(count):
        reads, horizon = model.random_view(random)
        view = replay.view(reads, **horizon)
        keys = replay.keys()[-40:] if random.random() < 0.5 else replay.keys()[:40]
        first_steps = model.check(view.get(keys), reads, horizon)
        assert len(first_steps) == len(keys)
        if len(keys):
            model.check(view.sample(5), reads, horizon)


def update_an_item(model, replay, random):
    key = random.choice(replay.keys().tolist())
    frame = [[random.randrange(256)] * 2] * 2
    if model.has_transitions:
        step = -replay.get([key]).data["action"][0]
        replay.update([key], {"extras": {"frame": [frame]}})
    else:
        step = replay.view(At("id")).get([key]).data[0]
        replay.update([key], {"frame": [[frame]]})
    model.changed[step] = frame


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", range(200))
def test_a_view_equals_plain_python_through_eviction_and_a_load(seed, local_table, tmp_path):
    random, numbers = Random(seed), itertools.count(1)
    model, arguments = random_table(random, seed)
    replay = local_table(**arguments)
    writers = [open_writer(model, replay, random, numbers) for _ in range(random.randint(1, 2))]
    for _ in range(4):
        for _ in range(30):
            random.choice(writers).step()
        replay.delete([key for key in replay.keys().tolist() if random.random() < 0.15])
        if "mutable" in arguments and len(replay):
            update_an_item(model, replay, random)
        check_views(model, replay, random, 2)
        assert audit(replay) == []

    replay.save(tmp_path / "saved")
    if getattr(model.items, "before", 0):
        model.items = dataclasses.replace(model.items, before=random.randint(1, model.items.before))
    changes = {"items": model.items, "max_size": random.choice([2, 10, 150])}
    for _ in range(2):
        loaded = local_table(**(arguments | changes))
        loaded.load(tmp_path / "saved", allow_pickle=True)
        assert len(loaded) == min(len(replay), changes["max_size"])
        check_views(model, loaded, random, 2)
        assert audit(loaded) == []
        loaded.save(tmp_path / "saved", incremental=True)

    for writer in writers:
        writer.stream.close()
    replay.delete(replay.keys())
    assert usage(replay)["rows_in_use"] == 0


@pytest.mark.parametrize("stride", [1, 3, 4, 5, 6, 9])
@pytest.mark.parametrize("options", [{}, {"pad": True}, {"pad": True, "tails": True}])
def test_before_changes_neither_the_items_nor_their_episodes(stride, options, local_table):
    found = []
    for before in (0, 2):
        replay = local_table(items=Windows(3, stride, before=before, **options), max_size=1000)
        with replay.stream() as stream:
            for length in range(1, 20):
                stream.extend(range(100 * length, 101 * length))
                stream.end_episode()
        runs = [run.tolist() for run in replay.episodes()]
        found.append((replay.view("").get(replay.keys()).data.tolist(), runs))
    assert found[0] == found[1]


def write_steps(model, replay, seed, count):
    writer = open_writer(model, replay, Random(seed), itertools.count(10**6 * seed + 1))
    for _ in range(count):
        writer.step()


@pytest.mark.parametrize(
    "items",
    [
        Windows(4, 6, pad=True, before=3),
        Transitions(3, 0.5, 3, stacked=["frame"], stack_axis=1, before=2),
        Transitions(2, 0.5, future=[""], before=4),
    ],
    ids=["windows", "stacks", "future"],
)
def test_a_view_equals_plain_python_beside_live_writers(items, open_table):
    model, random, count = Model(items, FIXED[:2]), Random(0), 4000
    replay = open_table(signature=model.signature(), items=items, max_size=16)
    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=write_steps, args=(model, replay, n, count)) for n in (1, 2)]
    for seed in (1, 2):
        write_steps(model, None, seed, count)
    for writer in writers:
        writer.start()
    wait_until(lambda: len(replay))
    while True:
        are_done = not any(writer.is_alive() for writer in writers)
        reads, horizon = model.random_view(random)
        view = pickle.loads(pickle.dumps(replay.view(reads, **horizon)))
        for batch in [view.sample(4) for _ in range(5)]:
            model.check(batch, reads, horizon)
        if are_done:
            break
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert audit(replay) == []


@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 3), (1, 2, 1, 3, 1)])
@pytest.mark.parametrize("frame_stack", [None, 2])
def test_leaves_of_varying_size_take_offsets_of_any_shape(shape, frame_stack, local_table):
    model, random = Model(Transitions(3, 0.5, frame_stack), tuple(LEAVES)), Random(0)
    replay = local_table(signature=model.signature(), items=model.items)
    writer = open_writer(model, replay, random, itertools.count(1))
    for _ in range(20):
        writer.step()
    offsets = np.reshape([0, 1, 2, 3, 2, 0], shape)
    reads = {"first": At("observation.id"), "all": At("observation", offsets)}
    model.check(replay.view(reads).sample(5), reads, {})
