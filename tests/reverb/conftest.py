import itertools

import pytest
from support import make_table

from shmreplay import Server, Spec, Table

STEP = {"obs": Spec((2,), "float32"), "reward": Spec((), "float64")}
PAIR = {"obs": Spec((2, 2), "float32"), "reward": Spec((2,), "float64")}
RUN = {"obs": Spec((None, 2), "float32"), "reward": Spec((None,), "float64")}
KINDS = {
    "queue": lambda name: Table.queue(name, 1000),
    "short_queue": lambda name: Table.queue(name, 2),
    "step_queue": lambda name: Table.queue(name, 1000, signature=STEP),
    "pair_queue": lambda name: Table.queue(name, 1000, signature=PAIR),
    "run_queue": lambda name: Table.queue(name, 1000, signature=RUN),
    "plain": lambda name: make_table(name, None, 3),
}
OF_EACH_KIND = 16


@pytest.fixture(scope="module")
def module_server():
    tables = [make(f"{kind}{n}") for kind, make in KINDS.items() for n in range(OF_EACH_KIND)]
    with Server(tables) as server:
        yield server


@pytest.fixture
def client(module_server):
    return module_server.localhost_client()


@pytest.fixture(scope="module")
def fresh():
    """`fresh(kind)` is the name of an unused table of that kind in the module's server."""
    numbers = {kind: itertools.count() for kind in KINDS}
    return lambda kind: f"{kind}{next(numbers[kind])}"
