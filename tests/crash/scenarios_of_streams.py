"""The scenarios of streams, and of the items that they make."""

import contextlib

import numpy as np
from crash_scenarios import (
    PRIORITIZED,
    SELECTORS,
    SHORT,
    VARIABLE,
    chunked_table,
    item,
    items,
    scenario,
    side_by_side_table,
    small_table,
    vector_step,
)

from shmreplay import (
    Episodes,
    OutOfSpaceError,
    Spec,
    Transitions,
    Windows,
    storage,
)


@scenario(small_table(max_size=2, items=Windows(3, stride=2, pad=True)), "_windows")
@scenario(small_table(max_size=1, items=Windows(1, stride=4, before=2)), "_windows_apart")
@scenario(small_table(max_size=1, items=Windows(2, stride=2, before=3)), "_windows_with_past")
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
    for first in (200, 202, 204, 206):
        writer.append(items(first, 2))
        yield
    assert chunks_in_use(handle) == before + 2 - 1  # each took one; one went with its last window


def later_vector_writer(handle):
    """It reuses whatever is free, so steps that were freed too soon change."""
    yield
    with handle.stream(3, autoreset="next_step") as writer:
        for time in (0, *range(900, 905)):
            vector_step(writer, time)


@scenario(side_by_side_table(), bystander=later_vector_writer, repairs=True)
@scenario(side_by_side_table(sampler=PRIORITIZED), "_prioritized", stride=3)
def stream_side_by_side(handle):
    """The table is full, and the steps fill a chunk."""
    writer = handle.stream(3, autoreset="next_step")
    for time in range(50):
        vector_step(writer, time)
    yield
    vector_step(writer, 50)
    yield
    vector_step(writer, 51, [1.0, 2.0, 3.0], where=[True, False, True])
    yield
    vector_step(writer, 52, ends=[False, True, False])
    yield
    vector_step(writer, 53)
    yield
    writer.close()
    yield


@scenario(side_by_side_table(), bystander=later_vector_writer, stride=3)
def resume_a_stalled_environment(handle):
    """Its transition leads across chunks that have been freed."""
    writer = handle.stream(3, autoreset="next_step")
    for time in range(150):
        vector_step(writer, time, where=[time < 2, True, True])
    assert chunks_in_use(handle) < 300 // 8
    yield
    vector_step(writer, 150)
    yield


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
    prefixes=(3, 6, 9),
    stride=3,
)
def stream_in_pieces(handle, count):
    writer = handle.stream()
    yield
    writer.extend(items(1, count, 32))
    yield


@scenario(
    small_table(items=Windows(1), remover=SELECTORS["min_heap"]),
    batch=1020,
    leaves_some_prefix=True,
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
