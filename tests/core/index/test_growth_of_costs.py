"""Costs grow no faster than the job. Each limit is a ratio, far from the right and the wrong."""

import time

import numpy as np
import pytest
from core_support import in_thread
from support import NUMBER, make_table, wait_until

from shmreplay import Server, Spec, Transitions, Windows, selectors


def cpu_time(call, *arguments):
    began = time.thread_time()
    call(*arguments)
    return time.thread_time() - began


@pytest.mark.slow
def test_the_cost_of_a_transitions_table_is_linear_in_its_leaves():
    def define(name, leaves):
        signature = {"observation": {f"k{n}": NUMBER for n in range(leaves)}, "action": NUMBER}
        tables.append(make_table(name, signature, 4, items=Transitions(frame_stack=2)))

    def use(name, leaves):
        table = server.attach(name)
        with table.stream() as stream:
            stream.start({f"k{n}": n for n in range(leaves)})
            stream.step(1, 1.0, {f"k{n}": -n for n in range(leaves)}, True, False)
        out = table.sample(2).data
        out["next_observation"]["k7"][:] = 0
        table.sample(2, out=out)
        assert out["next_observation"]["k7"].tolist() == [[7, -7]] * 2

    tables, sizes = [], {"first": 10, "small": 500, "large": 10_000}
    defining = {name: cpu_time(define, name, leaves) for name, leaves in sizes.items()}
    with Server(tables) as server:
        using = {name: cpu_time(use, name, leaves) for name, leaves in sizes.items()}
    for times in (defining, using):
        assert times["large"] < 120 * times["small"]  # linear is 20, and quadratic 400


def test_a_heap_finds_keys_as_fast_whichever_it_keeps(local_table):
    table = local_table(max_size=250, remover=selectors.MinHeap())

    def look_up_time(period):
        table.reset()
        priorities = np.zeros(period)
        priorities[0] = 1
        table.extend(np.arange(period * 250), np.tile(priorities, 250))
        keys = table.keys()
        assert (np.diff(keys) == period).all()
        keys = np.tile(keys, 80)
        return min(cpu_time(table.update_priorities, keys, np.ones(len(keys))) for _ in range(5))

    times = {period: look_up_time(period) for period in (1, 256, 1000, 1024, 4096)}
    assert max(times.values()) < 5 * times[1]


def test_the_cost_of_a_streams_write_is_linear_in_its_steps(open_table):
    table = open_table(max_size=1000, items=Windows(32))
    stream = table.stream()
    short, long = (cpu_time(stream.extend, np.zeros(steps, int)) for steps in (250_000, 5_000_000))
    assert table.info.allocated_bytes < 12 << 20
    assert long < 120 * short  # linear is 20, and quadratic 400


@pytest.mark.parametrize("items", [None, Windows(1)], ids=["items", "steps"])
def test_other_threads_run_during_a_long_write_of_small_items(local_table, items):
    table = local_table(signature=Spec((40,), "float32"), max_size=10_000, items=items)
    writer = table.stream() if items else table
    batch = np.zeros((1_030_000, 40), np.float32)  # 165 MB
    core = table._attached().core

    def sees_part_of_a_write():
        """This thread may get no core during one write. With the GIL held, it would during none."""
        writing, seen = in_thread(writer.extend, batch), set()
        while not writing.done():
            seen.add(core.counters()["inserted"])
        writing.result()
        return any(count % len(batch) for count in seen)

    wait_until(sees_part_of_a_write)
