"""The scenarios of `Transitions(future=)`, whose items each hold the rest of their episode."""

import functools
from pathlib import Path

from crash_scenarios import MOVE, SELECTORS, chunked_table, item, scenario, small_table
from crash_walk import fresh_table, handle_of
from scenarios_of_checkpoints import FOLDER
from scenarios_of_streams import chunks_in_use

from shmreplay import Transitions, storage

FUTURE = Transitions(future="")
CHUNKED = chunked_table(MOVE, items=FUTURE, storage=storage.SharedMemory(4 << 20))
THREE_CHUNKS = 18  # steps


def begin_episode(handle, first, steps):
    """Returns the stream. Each action is the number of the observation that it followed."""
    writer = handle.stream()
    writer.start(item(first))
    for number in range(first, first + steps):
        writer.step(number, 1.0, item(number + 1), False, False)
    return writer


def write_episode(handle, first, steps):
    with begin_episode(handle, first, steps) as writer:
        return writer.end_episode()


def without_futures(data):
    futures, offsets = data.pop("future_observation"), data.pop("future_offset")
    newest_frames = futures.reshape(len(offsets), -1, 3)[:, -1]
    assert (newest_frames == [item(number) for number in data["action"] + offsets]).all()
    return data


hindsight_scenario = functools.partial(scenario, lasting_part=without_futures)


def later_writer(handle):
    """It reuses whatever is free, so a future that was freed too soon changes."""
    yield
    write_episode(handle, 900, 9)


@hindsight_scenario(small_table(MOVE, 1, items=FUTURE))
def stream_hindsight(handle):
    """Only the last transition stays, and it has only one future."""
    writer = begin_episode(handle, 1, 1)
    yield
    writer.step(2, 2.0, item(3), True, False)
    yield


@hindsight_scenario(CHUNKED, bystander=later_writer, repairs=True)
def end_hindsight_across_chunks(handle):
    writer = begin_episode(handle, 1, THREE_CHUNKS)
    yield
    writer.step(THREE_CHUNKS + 1, 1.0, item(THREE_CHUNKS + 2), True, False)
    assert len(handle) == THREE_CHUNKS + 1 and chunks_in_use(handle) >= 3
    yield


@hindsight_scenario(
    small_table(MOVE, 3, items=Transitions(frame_stack=2, future=""), remover=SELECTORS["lifo"]),
)
def end_hindsight_of_two_environments(handle):
    """The table has no room for both episodes."""
    writer = handle.stream(2, autoreset="disabled")
    writer.start([item(1), item(11)])
    writer.step([1, 11], [1.0, 2.0], [item(2), item(12)], [False, False], [False, False])
    yield
    writer.step([2, 12], [3.0, 4.0], [item(3), item(13)], [True, False], [False, False])
    yield
    writer.end_episode(where=[False, True])
    yield


@hindsight_scenario(CHUNKED, bystander=later_writer)
def delete_the_keeper_of_a_future(handle):
    keys = write_episode(handle, 1, THREE_CHUNKS)
    handle.delete(keys[1:-1])
    before = chunks_in_use(handle)
    yield
    handle.sample(2)
    yield
    handle.delete(keys[:1])
    handle.keys()  # applies the released pins, which frees rows
    assert chunks_in_use(handle) < before
    yield


@functools.cache
def checkpoint():
    handle = handle_of(fresh_table(CHUNKED, first_key=1 << 40))
    write_episode(handle, 500, 9)
    handle.save(path := Path(FOLDER().name) / "hindsight")
    return path


def keeper_of_the_checkpoint(handle):
    checkpoint()  # in the helper, so that every victim inherits it
    yield from later_writer(handle)


@hindsight_scenario(CHUNKED, bystander=keeper_of_the_checkpoint)
def load_hindsight(handle):
    write_episode(handle, 1, 2)
    yield
    handle.load(checkpoint())
    yield
