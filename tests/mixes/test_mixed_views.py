"""Views of a mix, and mixes of views."""

import multiprocessing
import pickle

import numpy as np
import pytest
from support import NUMBER, make_table

from shmreplay import At, DeadlineExceededError, Server, SignatureError, Table, Transitions, mix

MOVE = {"observation": NUMBER, "action": NUMBER}


@pytest.fixture(scope="module")
def server():
    tables = [
        make_table("long", MOVE, items=Transitions(3, 0.9)),
        make_table("short", MOVE, items=Transitions(2, 0.9)),
        make_table("other", {"x": NUMBER, "y": NUMBER}),
        Table.queue("queue", 10, signature={"x": NUMBER}),
    ]
    with Server(tables) as server:
        for name, first in (("long", 0), ("short", 100)):
            with server.attach(name).stream() as stream:
                times = first + np.arange(6)
                stream.extend(times, times, np.ones(6), times + 1, times % 100 == 5, times < 0)
        server.attach("other").insert({"x": 7, "y": 8})
        yield server


def both(server, seed=0):
    return mix({server.attach("long"): 1, server.attach("short"): 1}, seed=seed)


def test_a_view_of_a_mix_reads_each_table_with_one_horizon(server):
    tables = both(server)
    view = tables.view({"now": At("action", [0, 1]), "sum": "reward"}, n_step=2, discount=0.5)
    info, data = view.sample(100)
    out = {name: np.empty_like(leaf) for name, leaf in data.items()}
    copy = pickle.loads(pickle.dumps(view))
    for batch in (copy.sample(100, out=out), next(view.batches(100)), view.get(info.key)):
        now = batch.data["now"]
        assert (tables.source(batch.info.key) == now[:, 0] // 100).all()
        assert (now[:, 1] % 100 == np.minimum(now[:, 0] % 100 + 1, 5)).all()
        assert (batch.data["sum"] == np.where(now[:, 0] % 100 == 5, 1, 1.5)).all()
    view.close()
    assert (tables.get(info.key).data["action"] == data["now"][:, 0]).all()


def test_views_draw_from_the_mixs_seed(server):
    def draws(seed):
        tables = both(server, seed)
        return [tables.view("action", discount=it).sample(20).data.tolist() for it in (0, 0, 1)]

    assert draws(1) == draws(1) != draws(2)
    assert len(set(map(tuple, draws(1)))) == 3


def test_views_of_a_mix_with_no_seed_draw_from_the_handles_seeds(server):
    def draws(seed):
        tables = mix({server.attach(name, seed=seed): 1 for name in ("long", "short")})
        return tables.view("action").sample(60).data.tolist()

    assert draws(1) == draws(1) != draws(2)


@pytest.mark.parametrize("seed", [None, 0])
def test_views_that_forked_children_make_draw_apart(server, seed):
    tables, context = both(server, seed), multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def draw():
        results.put(tuple(tables.view("action").sample(60).data.tolist()))

    for _ in range(2):
        child = context.Process(target=draw)
        child.start()
        child.join()
        assert child.exitcode == 0
    draw()
    assert len({results.get() for _ in range(3)}) == 3


def test_tables_that_disagree_are_refused_with_the_remedy(server):
    with pytest.raises(ValueError, match=r"table 'short'.*raise n_step from 2 to 3"):
        both(server).view(n_step=3)
    long, other = server.attach("long"), server.attach("other")
    with pytest.raises(SignatureError, match="mix views of them"):
        mix({long: 1, other: 1})
    with pytest.raises(SignatureError, match="do not mix"):
        mix({long.view(At("action", [0])): 1, other.view("y"): 1})
    alike = mix({long.view("action"): 1, other.view("y"): 1})
    assert alike.sample(4).data[2:].tolist() == [8, 8]


def test_rows_drawn_before_a_timeout_come_with_the_next_equal_view(server):
    queue = server.attach("queue")
    tables = mix({queue: 1})
    queue.extend({"x": np.arange(10)})
    with pytest.raises(DeadlineExceededError):
        tables.view("x").sample(12, timeout=0)
    assert len(queue) == 0
    tables.view(["x"])
    assert tables.view("x").sample(10, timeout=0).data.tolist() == list(range(10))
