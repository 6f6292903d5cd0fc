"""What a view shows of writes that are refused, or under way."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import make_table, wait_until

from shmreplay import At, DeadlineExceededError, Spec, Table, Transitions, Windows

NUMBER = Spec((), "float32")


def test_an_end_of_episode_that_timed_out_does_not_show(serve):
    signature = {"observation": NUMBER, "action": NUMBER}
    table = Table.queue("steps", 2, signature=signature, items=Transitions(3))
    queue = serve(table).attach("steps")
    with queue.stream() as stream:
        stream.start(0)
        for step in range(4):
            stream.step(0, 0, step + 1, False, False)
        with pytest.raises(DeadlineExceededError):
            stream.end_episode(timeout=0)
        assert queue.view(At("truncated", 2)).sample(2).data.tolist() == [False, False]
        queue.finish()


def test_an_end_of_episode_shows_only_once_it_has_gone_in(serve):
    signature = {"observation": NUMBER, "action": NUMBER}
    table = Table.queue("steps", 2, signature=signature, items=Transitions(3))
    queue = serve(table).attach("steps")
    truncated = queue.view(At("truncated", 2))
    with queue.stream() as stream, ThreadPoolExecutor(1) as pool:
        stream.start(0)
        for step in range(4):
            stream.step(0, 0, step + 1, False, False)
        ending = pool.submit(stream.end_episode)
        wait_until(queue._attached().core.waiters)
        before = truncated.get(queue.keys()).data.tolist()
        queue.sample(1)
        wait_until(lambda: len(queue) == 2)
        after = truncated.get(queue.keys()[:1]).data.tolist()
        queue.sample(1)
        assert len(ending.result()) == 2
    assert (before, after) == ([False, False], [True])


def update_for_ever(replay, keys, fields, shape):
    for value in range(1, 2**24):
        replay.update(keys, dict.fromkeys(fields, np.full(shape, value, "float32")))


def check_beside_updates(replay, fields, shape, read):
    keys = replay.keys()
    arguments = (replay, keys, fields, (len(keys), *shape))
    updater = multiprocessing.get_context("fork").Process(target=update_for_ever, args=arguments)
    updater.start()
    try:
        seen = set()
        while len(seen) < 300:
            one, other = read()
            assert np.array_equal(one, other)
            seen.add(one.flat[0])
    finally:
        updater.kill()
        updater.join()


def test_leaves_that_are_read_apart_show_a_step_whole(serve):
    table = make_table(signature={"a": NUMBER, "b": NUMBER}, items=Windows(4), mutable=["a", "b"])
    replay = serve(table).attach("replay")
    with replay.stream() as stream:
        stream.extend({"a": np.zeros(8), "b": np.zeros(8)})
    view = replay.view({"a": "a", "b": At("b", [3, 2, 1, 0])})

    def read():
        data = view.sample(256).data
        return data["a"], data["b"][:, ::-1]

    check_beside_updates(replay, ["a", "b"], (4,), read)


def test_a_sum_of_rewards_and_another_leaf_show_a_step_whole(serve):
    signature = {"observation": NUMBER, "action": NUMBER, "extras": NUMBER}
    items = Transitions(2, discount=0)
    table = make_table(signature=signature, items=items, mutable=["extras", "reward"])
    replay = serve(table).attach("replay")
    with replay.stream() as stream:
        stream.start(0)
        for step in range(8):
            stream.step(0, 0, step + 1, False, False, extras=0)

    def read():
        data = replay.sample(256).data
        return data["extras"], data["reward"]

    check_beside_updates(replay, ["extras", "reward"], (), read)
