"""Streams whose processes fork, race or die."""

import multiprocessing
import os
import random
from time import sleep

import numpy as np
import pytest
from support import NUMBER, rows_in_chunks, usage, wait_until

from shmreplay import Episodes, Spec, Transitions, Windows, storage

FORK = multiprocessing.get_context("fork")
EPISODE = 7
# Step t of an episode is 100 * (the episode's number) + t.
STEP = {"id": NUMBER, "tokens": Spec((None,), "int64")}


def step_of(number):
    return {"id": number, "tokens": np.full(number % 100 * 50, number)}


def write_episodes(handle, writer):
    is_transitions = "action" in handle.signature
    with handle.stream() as stream:
        for first in range(writer * 10**9, (writer + 1) * 10**9, 100):
            if is_transitions:
                stream.start(step_of(first))
                for time in range(1, EPISODE):
                    stream.step(time, 1.0, step_of(first + time), time == EPISODE - 1, False)
            else:
                for time in range(EPISODE):
                    stream.append(step_of(first + time))
                stream.end_episode()


def whole_runs(steps):
    """The ids of each item, once every step has been seen to be untorn."""
    for ids, tokens in zip(steps["id"], steps["tokens"], strict=True):
        for number, found in zip(ids, tokens, strict=True):
            assert np.array_equal(found, step_of(number)["tokens"])
    return [ids.tolist() for ids in steps["id"]]


def check_windows(data):
    for ids in whole_runs(data):
        assert ids == list(range(ids[0], ids[0] + 3))


def check_episodes(data):
    for ids in whole_runs(data):
        assert ids[0] % 100 == 0 and ids == list(range(ids[0], ids[0] + EPISODE))


def check_transitions(data):
    stacks = zip(whole_runs(data["observation"]), whole_runs(data["next_observation"]), strict=True)
    for (now, later), action, reward in zip(stacks, data["action"], data["reward"], strict=True):
        time, steps = now[1] % 100, min(2, EPISODE - 1 - now[1] % 100)
        assert now[0] == now[1] - (time > 0)
        assert later == [now[1] + steps - 1, now[1] + steps]
        assert (action, reward) == (time + 1, steps)


@pytest.mark.parametrize(
    ("items", "signature", "check", "in_files"),
    [
        (Windows(3), STEP, check_windows, False),
        (Episodes(), STEP, check_episodes, True),
        (Transitions(2, 1, 2), {"observation": STEP, "action": NUMBER}, check_transitions, False),
    ],
)
def test_busy_streams_killed_at_any_moment_leave_whole_items_and_no_row(
    open_table, tmp_path, items, signature, check, in_files
):
    kind = storage.Memmap(tmp_path) if in_files else None
    handle = open_table(signature=signature, max_size=8, items=items, storage=kind)
    rng = random.Random(0)
    for round_number in range(6):
        inserted = handle.info.num_inserted
        writers = [
            FORK.Process(target=write_episodes, args=(handle, 2 * round_number + n)) for n in (0, 1)
        ]
        try:
            for writer in writers:
                writer.start()
            wait_until(lambda: handle.info.num_inserted > inserted + 20)  # noqa: B023
            check(handle.sample(16).data)
            sleep(rng.random() / 200)
        finally:
            for writer in writers:
                writer.kill()
                writer.join()
        assert [writer.exitcode for writer in writers] == [-9, -9]
        check(handle.get(handle.keys()).data)
    handle.delete(handle.keys())
    wait_until(lambda: usage(handle)["rows_in_use"] == 0)
    assert usage(handle)["arena_live_bytes"] == 0


def test_a_killed_stream_loses_only_the_steps_that_no_item_covers(open_table):
    handle = open_table(items=Windows(3, stride=3, pad=True), max_size=32)

    def write_and_die():
        stream = handle.stream()
        stream.extend(np.arange(1, 9))
        os.kill(os.getpid(), 9)

    writer = FORK.Process(target=write_and_die)
    writer.start()
    writer.join()
    wait_until(lambda: usage(handle)["rows_in_use"] == rows_in_chunks(handle, 6))
    assert handle.get(handle.keys()).data.steps.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_forked_child_neither_uses_nor_closes_its_parents_stream(open_table):
    handle = open_table(items=Episodes())

    def in_child():
        with stream, pytest.raises(RuntimeError, match="belongs to the process that made it"):
            stream.append(99)
        with handle.stream() as own:
            own.append(50)

    with handle.stream() as stream:
        stream.append(1)
        child = FORK.Process(target=in_child)
        child.start()
        child.join()
        assert child.exitcode == 0
        stream.append(2)
    assert [episode.tolist() for episode in handle.get(handle.keys()).data] == [[50], [1, 2]]
    assert usage(handle)["rows_in_use"] == rows_in_chunks(handle, 1, 2)
