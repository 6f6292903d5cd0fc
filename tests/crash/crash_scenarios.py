"""Every operation that changes a table, each in a state that makes it do the most."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path

import numpy as np
from crash_walk import Scenario, fork, fresh_table, handle_of, was_killed
from support import NUMBER, make_table

from shmreplay import (
    DeadlineExceededError,
    Episodes,
    OutOfSpaceError,
    Spec,
    Table,
    Transitions,
    Windows,
    _core,
    rate_limiters,
    selectors,
    storage,
)
from shmreplay.checkpoint import loading

SCENARIOS = {}

SHORT = Spec((3,), "int64")
LONG = Spec((4096,), "int64")  # copied outside the lock
VARIABLE = Spec((None,), "int64")
SELECTORS = {
    "uniform": selectors.Uniform(),
    "prioritized": selectors.Prioritized(0.6),
    "fifo": selectors.Fifo(),
    "lifo": selectors.Lifo(),
    "min_heap": selectors.MinHeap(),
    "max_heap": selectors.MaxHeap(),
    "without_replacement": selectors.WithoutReplacement(),
}
PRIORITIZED = SELECTORS["prioritized"]


def small_table(signature=SHORT, max_size=4, **changes):
    changes.setdefault("storage", storage.SharedMemory(16 << 20))
    return make_table(signature=signature, max_size=max_size, **changes)


def scenario(table, suffix="", **options):
    def register(act):
        SCENARIOS[act.__name__ + suffix] = Scenario(table, act, **options)
        return act

    return register


def item(number, length=3):
    return np.arange(length) + 10_000 * number


def items(first, count, length=3):
    return np.stack([item(number, length) for number in range(first, first + count)])


def fill(handle, count=4):
    length = handle.signature.shape[0]
    return handle.extend(items(1, count, length), np.arange(count) % 3 + 1.0)


# Inserting.


def insert_evicting(handle):
    fill(handle)
    yield
    handle.insert(item(9), 2.5)
    yield


for name, selector in SELECTORS.items():
    scenario(small_table(sampler=selector, remover=selector), f"_{name}")(insert_evicting)


@scenario(small_table(LONG, sampler=PRIORITIZED), repairs=True)
def insert_long_row(handle):
    fill(handle)
    yield
    handle.insert(item(9, 4096))
    yield


@scenario(small_table(sampler=PRIORITIZED), batch=3)
def extend(handle, count):
    fill(handle, 3)
    yield
    handle.extend(items(9, count), np.arange(count) + 0.5)
    yield


@scenario(small_table(LONG), batch=2)
def extend_long_rows(handle, count):
    fill(handle, 3)
    yield
    handle.extend(items(9, count, 4096))
    yield


@scenario(small_table(max_size=200, sampler=PRIORITIZED), batch=280, prefixes=(256,))
def extend_in_pieces(handle, count):
    fill(handle, 100)
    yield
    handle.extend(items(900, count))
    yield


@scenario(small_table(max_size=5), "_short_rows")
@scenario(small_table(LONG, max_size=5), "_long_rows")
def publish_several_spans(handle):
    keys = fill(handle, 5)
    handle.delete(keys[::2])
    yield
    handle.extend(items(9, 4, handle.signature.shape[0]))
    yield


@scenario(Table.queue("queue", 2, signature=SHORT))
def reserve_commit_and_abandon(handle):
    yield
    with handle.reserve() as row:
        row[:] = item(1)
    yield
    with contextlib.suppress(KeyError), handle.reserve() as row:
        row[:] = item(2)
        raise KeyError
    yield


@scenario(small_table("infer"))
def infer_signature(handle):
    first = {"obs": item(1), "reward": 1.0}
    yield
    handle._attached().infer_signature(first, (), None, None)  # what a first insert begins with
    yield
    handle.insert(first)
    yield


@scenario(small_table(Spec((12_000,), "int64")))
def grow_memory(handle):
    handle.insert(item(1, 12_000))
    yield
    before = handle._attached().core.usage()["rows_bytes"]
    for number in (2, 3):
        handle.insert(item(number, 12_000))
        yield
    assert handle._attached().core.usage()["rows_bytes"] > before


# Sampling.


@scenario(small_table(sampler=PRIORITIZED))
def sample(handle):
    fill(handle)
    yield
    handle.sample(5)
    yield


@scenario(small_table(sampler=PRIORITIZED), batch=270, prefixes=(256,), stride=23)
def sample_past_one_transaction(handle, count):
    fill(handle)
    yield
    handle.sample(count)
    yield


def sample_consuming(handle):
    fill(handle)
    handle.sample(2)
    yield
    handle.sample(3)
    yield


for name, selector in SELECTORS.items():
    scenario(small_table(sampler=selector, max_times_sampled=2), f"_{name}")(sample_consuming)


@scenario(Table.queue("queue", 4, signature=SHORT))
def sample_from_a_queue(handle):
    fill(handle)
    yield
    handle.sample(2)
    yield
    handle.insert(item(9))
    yield


@scenario(Table.queue("queue", 300, signature=SHORT), batch=270, prefixes=(256,), stride=13)
def drain_a_queue_in_spans(handle, count):
    keys = fill(handle, 300)
    handle.sample(20)
    handle.extend(items(900, 20))
    handle.delete(keys[[30, 100]])
    yield
    handle.sample(count)
    handle.keys()  # applies the released pins, which frees the slots
    yield


@scenario(small_table(sampler=SELECTORS["without_replacement"]))
def sample_across_an_epoch(handle):
    fill(handle)
    handle.sample(2)
    yield
    handle.sample(4)
    yield


@scenario(small_table(sampler=SELECTORS["fifo"]))
def borrow_evict_and_release(handle):
    fill(handle)
    yield
    borrowed = handle.borrow(2)
    yield
    handle.insert(item(9))
    yield
    del borrowed
    handle.get(handle.keys())
    yield


def borrower(handle):
    fill(handle, 1)
    [borrowed] = handle.borrow(1)
    yield
    handle.extend(items(100, 8))
    assert (borrowed.data == item(1)).all()


def reserver(handle):
    with handle.reserve() as row:
        row[:] = item(77)
        yield


@scenario(small_table(), "_a_borrower", bystander=borrower)
@scenario(small_table(), "_a_reservation", bystander=reserver)
def insert_beside(handle):
    fill(handle, 3)
    yield
    for number in (8, 9):
        handle.insert(item(number))
        yield


@scenario(small_table(rate_limiter=rate_limiters.Queue(2), max_times_sampled=1))
def wait_in_line(handle):
    fill(handle, 2)
    yield
    with contextlib.suppress(DeadlineExceededError):
        handle.insert(item(9), timeout=0.001)
    yield
    handle.sample(1)
    yield
    with contextlib.suppress(DeadlineExceededError):
        handle.sample(2, timeout=0.001)
    yield


# Changing and removing.


@scenario(small_table(sampler=PRIORITIZED, remover=SELECTORS["min_heap"]), batch=3)
def update_priorities(handle, count):
    keys = fill(handle)
    yield
    handle.update_priorities(keys[:count], [7.0, 0.0, 0.25][:count])
    yield


@scenario(small_table(sampler=PRIORITIZED, remover=SELECTORS["max_heap"]), batch=3)
@scenario(Table.queue("queue", 4, signature=SHORT), "_from_a_queue", batch=3)
def delete(handle, count):
    keys = fill(handle)
    yield
    handle.delete(keys[[1, 0, 3][:count]])
    yield


@scenario(small_table(max_size=300), batch=270, prefixes=(256,), stride=97)
def delete_past_one_transaction(handle, count):
    keys = fill(handle, 300)
    yield
    handle.delete(keys[:count])
    yield


@scenario(small_table(sampler=PRIORITIZED))
@scenario(small_table(max_size=270), "_several_spans")
def finish_and_reset(handle):
    fill(handle, handle.info.max_size)
    yield
    handle.finish()
    yield
    handle.reset()
    yield


# Giving memory back, and taking it again.

MEBIBYTE = 1 << 17  # in elements


def keeper_of_a_large_item(handle):
    """Its item lies between pages that go. Afterwards it takes whatever the victim left."""
    keys = handle.extend(list(items(1, 7, MEBIBYTE)))
    handle.update_priorities(keys[:1], [2.0])
    [borrowed] = handle.borrow(1)
    yield
    handle.extend(list(items(20, 2, MEBIBYTE)))
    assert (borrowed.data == item(1, MEBIBYTE)).all()


def data_bytes(handle):
    usage = handle._attached().core.usage()
    return usage["rows_bytes"] + usage["arena_bytes"]


def reset_gives_memory_back(handle):
    before = data_bytes(handle)
    yield
    handle.reset()
    assert data_bytes(handle) < before
    yield


def insert_takes_memory_again(handle):
    handle.reset()
    handle.extend(list(items(8, 2, MEBIBYTE)))
    before = data_bytes(handle)
    yield
    for number in (10, 11):
        handle.insert(item(number, MEBIBYTE))
        yield
    assert data_bytes(handle) > before


LARGE_TABLES = {
    suffix: small_table(Spec((length,), "int64"), 7, sampler=SELECTORS["max_heap"])
    for suffix, length in {"_rows": MEBIBYTE, "_blobs": None}.items()
}
for suffix, table in LARGE_TABLES.items():
    stride = 7 if suffix == "_blobs" else 1
    for act in (reset_gives_memory_back, insert_takes_memory_again):
        scenario(table, suffix, bystander=keeper_of_a_large_item, stride=stride)(act)


# The arena.


@scenario(small_table(VARIABLE, max_size=8), repairs=True)
def split_and_merge_blobs(handle):
    keys = [handle.insert(item(number, 40)) for number in range(5)]
    handle.delete([keys[1], keys[3]])
    yield
    handle.delete([keys[2]])  # merges on both sides
    yield
    handle.insert(item(8, 10))  # splits the free block
    yield
    handle.delete([keys[4]])  # lowers the top
    yield


@scenario(small_table(None, max_size=2))
def insert_a_long_blob_with_no_signature(handle):
    handle.extend([{"text": "one"}, (item(2), 2.0)])
    yield
    handle.insert({"tokens": item(3, 20_000)})
    yield


@scenario(small_table(VARIABLE, max_size=2, storage=storage.SharedMemory(64 << 10)), batch=3)
def extend_in_several_groups(handle, count):
    yield
    handle.extend([item(number, 60) for number in range(count)])
    yield


@scenario(small_table(VARIABLE, storage=storage.SharedMemory(64 << 10)))
def run_out_of_space(handle):
    handle.insert(item(1, 5000))
    yield
    with contextlib.suppress(OutOfSpaceError):
        handle.insert(item(2, 5000))
    assert len(handle) == 1
    yield


@scenario(small_table(max_size=1))
def insert_across_episodes(handle):
    attachment = handle._attached()
    first, second = _core.EpisodeToken(), _core.EpisodeToken()

    def insert(number, *episodes):
        packer, values, _, blobs = attachment.format.payload(item(number))
        attachment.core.insert_any(handle._random, packer, values, blobs, 1.0, None, 0, episodes)

    insert(1, first)
    yield
    insert(2, first, second)
    yield
    insert(3, second)
    yield


# Streams.


@scenario(small_table(max_size=2, items=Windows(3, stride=2, pad=True)), "_windows")
@scenario(small_table(max_size=1, items=Episodes(max_length=3)), "_episodes")
def stream(handle):
    writer = handle.stream()
    writer.extend(items(1, 4))
    yield
    writer.extend(items(5, 2))
    yield
    writer.close()
    yield


@scenario(small_table(VARIABLE, max_size=1, items=Windows(2, stride=2)), repairs=True)
def stream_blobs(handle):
    writer = handle.stream()
    writer.extend([item(number, 10 * number) for number in (1, 2, 3)])
    yield
    writer.append(item(4, 7))
    yield


@scenario(
    small_table(
        {"observation": SHORT, "action": Spec((), "int64")},
        max_size=2,
        sampler=PRIORITIZED,
        items=Transitions(n_step=2, discount=0.5, frame_stack=2),
    )
)
def stream_vector_transitions(handle):
    writer = handle.stream(2, autoreset="next_step")
    writer.start(items(1, 2))
    writer.step([1, 2], [1.0, 2.0], items(3, 2), [False, False], [False, False])
    yield
    writer.step([3, 4], [3.0, 4.0], items(5, 2), [True, False], [False, False])
    yield


def window_writer(handle):
    with handle.stream() as writer:
        writer.extend(items(50, 3))
        yield
        writer.extend(items(53, 1))


@scenario(small_table(max_size=2, items=Windows(2)), bystander=window_writer)
def open_a_stream_beside_another(handle):
    yield
    writer = handle.stream()
    yield
    writer.extend(items(1, 2))
    yield


def chunked_table(signature=SHORT, **changes):
    """Its chunks have 8 rows, which is enough for streams to take room ahead."""
    return small_table(signature, max_size=128, **changes)


def chunks_in_use(handle):
    usage = handle._attached().core.usage()
    assert usage["chunk_rows"] == 8
    return usage["rows_in_use"] // 8


def vector_steps(first, count):
    return items(first, 2 * count).reshape(count, 2, 3)


@scenario(chunked_table(items=Windows(3)), repairs=True)
def stream_across_chunks(handle):
    writer = handle.stream(2)
    writer.extend(vector_steps(1, 70))  # which fills the table
    before = chunks_in_use(handle)
    yield
    writer.append(items(200, 2))
    assert chunks_in_use(handle) == before + 2  # room for the step after the next
    yield
    for first in (202, 204, 206):
        writer.append(items(first, 2))
        yield
    assert chunks_in_use(handle) == before + 1  # one went with its last window


@scenario(
    chunked_table(
        {"observation": SHORT, "action": Spec((), "int64")},
        items=Transitions(2, 0.5, frame_stack=2),
    )
)
def stream_final_observations(handle):
    writer = handle.stream(2, autoreset="same_step")
    writer.start(items(1, 2))
    going_on = [False, False]
    for number in range(5):
        writer.step([number, -number], [1.0, 2.0], items(10 + 2 * number, 2), going_on, going_on)
    assert chunks_in_use(handle) == 2
    yield
    finals = items(50, 2)
    writer.step([5, 6], [3.0, 4.0], items(30, 2), [True, False], going_on, final_observation=finals)
    yield
    writer.step([7, 8], [5.0, 6.0], items(32, 2), going_on, [False, True], final_observation=finals)
    yield


@scenario(
    small_table(
        {"observation": Spec((6,), "int64"), "action": Spec((), "int64")},
        items=Transitions(2, frame_stack=2, stack_axis=0),
        compress=["observation"],
    )
)
def stream_recorded_stacks(handle):
    """The second stack continues the first, and the third does not."""
    stacks = np.stack([items(first, 2).ravel() for first in (1, 2, 7, 8)])
    writer = handle.stream()
    writer.extend(stacks[:2], [1, 2], [1.0, 2.0], stacks[1:3], [False] * 2, [False] * 2)
    yield
    writer.extend(stacks[2:], [3, 4], [3.0, 4.0], stacks[[3, 0]], [True, False], [False] * 2)
    yield


@scenario(small_table(items=Windows(3, pad=True, tails=True)))
def stream_tails_and_ends(handle):
    writer = handle.stream()
    writer.extend(items(1, 3))
    yield
    writer.extend(items(4, 2), ends=[True, False])
    yield


@scenario(chunked_table(items=Windows(2)))
def resume_an_unfilled_chunk(handle):
    writer = handle.stream()
    writer.extend(items(1, 3))
    yield
    writer.close()
    yield
    writer = handle.stream()
    yield
    writer.extend(items(10, 2))
    assert chunks_in_use(handle) == 1
    yield


@scenario(small_table(VARIABLE, items=Windows(2), storage=storage.SharedMemory(64 << 10)))
def refused_write_gives_room_back(handle):
    writer = handle.stream()
    writer.append(item(1, 5000))
    core = handle._attached().core
    before = core.usage()
    yield
    with contextlib.suppress(OutOfSpaceError):
        writer.extend([item(2, 5000)])
    assert (len(handle), core.usage()["rows_in_use"]) == (0, before["rows_in_use"])
    yield
    writer.append(item(3, 5))
    yield


@scenario(
    small_table(Spec((32,), "int64"), 2, items=Windows(2), storage=storage.SharedMemory(64 << 10)),
    batch=10,
    prefixes=(4, 8),
    stride=3,
)
def stream_in_pieces(handle, count):
    writer = handle.stream()
    yield
    writer.extend(items(1, count, 32))
    yield


@scenario(
    small_table(items=Windows(1), remover=SELECTORS["min_heap"]),
    batch=430,
    prefixes=(410,),
    stride=499,
)
def publish_past_one_transaction(handle, count):
    writer = handle.stream()
    writer.extend(items(1, 4))
    yield
    writer.extend(items(5, count))
    yield


@scenario(small_table(max_size=2, items=Episodes()), stride=29)
def stream_a_long_episode(handle):
    writer = handle.stream()
    for first in (0, 200):
        writer.extend(items(first, 140))
        writer.end_episode()
    yield
    writer.extend(items(400, 140))
    yield
    writer.end_episode()
    yield


@scenario(
    small_table(items=Windows(2), sampler=SELECTORS["fifo"], max_times_sampled=1), repairs=True
)
def consume_windows(handle):
    with handle.stream() as writer:
        writer.extend(items(1, 4))
    yield
    handle.sample(2)
    yield
    handle.keys()  # applies the released pins, which frees rows
    yield


# Reaping.


@scenario(small_table(LONG, sampler=SELECTORS["fifo"]))
def reap_a_dead_client(handle):
    def client():
        fill(handle)
        borrowed = handle.borrow(1)
        handle.delete([borrowed[0].info.key])
        with handle.reserve():
            os._exit(0)

    was_killed(fork(client))
    core = handle._attached().core
    core.enter()
    yield
    core.reap()
    yield


# Checkpoints.

FOLDER = functools.cache(tempfile.TemporaryDirectory)
SAVED_TABLES = {
    "_rows": small_table(max_size=3, sampler=SELECTORS["without_replacement"]),
    "_blobs": small_table(VARIABLE, max_size=2, remover=SELECTORS["min_heap"]),
    "_windows": small_table(max_size=2, items=Windows(2)),
    "_chunks": chunked_table(items=Windows(2)),
    "_several_leases": small_table(max_size=270),
}


def populate(handle, first):
    steps = list(items(first, handle.info.max_size + 1))
    if handle._attached().config.items:
        with handle.stream() as writer:
            writer.extend(steps)
    else:
        handle.extend(steps)
    handle.sample(1)


@functools.cache
def checkpoint(suffix):
    if suffix == "_large":
        handle = handle_of(fresh_table(LARGE_TABLES["_rows"], first_key=1 << 40))
        handle.insert(item(500, MEBIBYTE))
    else:
        handle = handle_of(fresh_table(SAVED_TABLES[suffix], first_key=1 << 40))
        populate(handle, 500)
    handle.save(path := Path(FOLDER().name) / suffix)
    return path


def keeper_of(suffix):
    def keeper(handle):
        checkpoint(suffix)  # in the helper, so that every victim inherits it
        yield

    return keeper


def checkpoint_scenarios(suffix, table):
    stride = 5 if table.info.max_size > 100 else 1

    @scenario(table, suffix, bystander=keeper_of(suffix), stride=stride, repairs=suffix == "_rows")
    def load(handle):
        populate(handle, 1)
        yield
        handle.load(checkpoint(suffix))
        yield

    @scenario(table, suffix, stride=stride)
    def snapshot_while_evicting(handle):
        populate(handle, 1)
        yield
        snapshot = _core.Snapshot(handle._attached().core, None)
        yield
        handle.delete(handle.keys()[:1])
        yield
        snapshot.release_before(2)
        yield


for suffix, table in SAVED_TABLES.items():
    checkpoint_scenarios(suffix, table)


@scenario(small_table("infer", 3), bystander=keeper_of("_rows"))
def load_an_inferred_signature(handle):
    yield
    handle.load(checkpoint("_rows"))
    yield


def later_writer(handle):
    """Wherever the load was killed, rows of another shape can take the place of its own."""
    checkpoint("_rows")
    checkpoint("_large")
    yield
    handle.insert(item(9, 5), timeout=0)


@scenario(small_table("infer", 3), bystander=later_writer)
def abandon_an_inferred_signature(handle):
    def give_up(done, total):
        raise InterruptedError

    yield
    with contextlib.suppress(InterruptedError):
        loading.load(handle._attached(), checkpoint("_rows"), progress=give_up)
    yield
    with contextlib.suppress(InterruptedError):
        loading.load(handle._attached(), checkpoint("_large"), progress=give_up)
    yield


@scenario(
    small_table(max_size=1, remover=SELECTORS["min_heap"]),
    bystander=keeper_of("_rows"),
    repairs=True,
)
def load_above_max_size(handle):
    fill(handle, 1)
    yield
    handle.load(checkpoint("_rows"))
    yield


@scenario(LARGE_TABLES["_rows"], bystander=keeper_of("_large"), stride=3)
def load_gives_memory_back(handle):
    handle.extend(items(1, 6, MEBIBYTE))
    before = data_bytes(handle)
    yield
    handle.load(checkpoint("_large"))
    assert data_bytes(handle) < before
    yield


@scenario(small_table(NUMBER, max_size=33_000), stride=211)
def list_in_pieces(handle):
    handle.extend(np.arange(33_000))
    yield
    handle.keys()
    _core.Snapshot(handle._attached().core, None)
    yield
