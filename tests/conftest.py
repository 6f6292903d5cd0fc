import collections
import contextlib
import os
import secrets

import hypothesis
import psutil
import pytest
from support import make_table, wait_until

from shmreplay import Server
from shmreplay.coordinator import registry

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# Keeps Ray on the loopback address. Ray reads this as it is imported, and TorchRL imports it.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

RUN_VARIABLE = "SHMREPLAY_TEST_RUN"
# These belong to multiprocessing, and end with the interpreter.
STANDING_PROCESSES = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")
SEGMENTS_BEFORE = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="leave out slow tests, and most cases of sampled ones"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--quick"):
        return
    cases_seen = collections.Counter()
    kept, left_out = [], []
    for item in items:
        test = item.nodeid.partition("[")[0]
        sampled = item.get_closest_marker("sampled")
        is_passed_over = sampled and cases_seen[test] % sampled.args[0]
        cases_seen[test] += 1
        (left_out if is_passed_over or item.get_closest_marker("slow") else kept).append(item)
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


def pytest_configure(config):
    """Every process of this run inherits a mark, by which one that is left over is found."""
    if not hasattr(config, "workerinput"):  # with pytest-xdist, the first process checks for all
        os.environ.pop("SHMREPLAY_SERVER", None)
        os.environ[RUN_VARIABLE] = secrets.token_hex(8)
        config.stash[SEGMENTS_BEFORE] = segments()


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    if (before := session.config.stash.get(SEGMENTS_BEFORE, None)) is None:
        return
    mark = os.environ[RUN_VARIABLE]
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not marked_processes(mark), timeout=10)
    others = [registry.server_id(server.name) for server in registry.scan() if server.is_live()]
    left = [name for name in segments() - before if not any(other in name for other in others)]
    if left := left + marked_processes(mark):
        pytest.exit(f"the tests left behind {left}", pytest.ExitCode.TESTS_FAILED)


def segments():
    return {name for name in os.listdir("/dev/shm") if registry.user_prefix() in name}


def marked_processes(mark):
    commands = [
        " ".join(process.info["cmdline"] or ())
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get(RUN_VARIABLE) == mark
    ]
    return [line for line in commands if not any(name in line for name in STANDING_PROCESSES)]


@pytest.fixture
def serve():
    """`serve(*tables, **options)` starts a server that ends with the test."""
    with contextlib.ExitStack() as servers:
        yield lambda *tables, **options: servers.enter_context(Server(list(tables), **options))


@pytest.fixture
def open_table(serve):
    """Takes the arguments of `make_table`, and gives a seeded handle."""

    def start(**arguments):
        table = make_table(**arguments)
        return serve(table).attach(table.name, seed=0)

    return start


@pytest.fixture
def server_name():
    """A name that no other run uses. What a killed server leaves under it is removed."""
    name = f"test-{secrets.token_hex(6)}"
    yield name
    identity = registry.server_id(name)
    wait_until(lambda: not registry.is_live(identity))
    registry.remove_if_dead(identity, resumable_too=True)
