"""A pytest plugin that divides the tests between `--quick` and `--rest`, and orders the files."""

import collections
import gc
import re

import pytest

# With `--dist=loadfile`, one of these that started late would end long after all the others.
LONG_FILES = [
    "test_crash_points.py",
    "test_ray_failures.py",
    "test_ray_cluster.py",
    "test_soak.py",
    "test_docs.py",
    "test_collector_workers.py",
    "test_process_limits.py",
    "test_sb3_saving.py",
    "test_table_model.py",
    "test_server.py",
    "test_checkpointers.py",
    "test_sequences_against_model.py",
    "test_docstrings.py",
    "test_interrupted_calls.py",
]


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="leave out slow tests, and most cases of sampled ones"
    )
    parser.addoption("--rest", action="store_true", help="run only what --quick leaves out")


def pytest_configure(config):
    if config.getoption("--quick") and config.getoption("--rest"):
        raise pytest.UsageError("to run both --quick and --rest, pass neither")
    config.option.loadscopereorder = False  # pytest-xdist would put the files of few tests last


@pytest.hookimpl(hookwrapper=True)
def pytest_collection():
    """The frameworks' imports make many lasting objects, which no garbage collection need visit."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def pytest_ignore_collect(collection_path, config):
    """A quick run does not even import a file that is slow as a whole."""
    if config.getoption("--quick") and collection_path.match("test_*.py"):
        is_slow = re.search(r"^pytestmark = .*mark\.slow", collection_path.read_text(), re.M)
        return True if is_slow else None  # False would overrule `--ignore`
    return None


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        places = {name: place for place, name in enumerate(LONG_FILES)}
        items.sort(key=lambda item: places.get(item.path.name, len(places)))
    if config.getoption("--quick") or config.getoption("--rest"):
        quick, rest = divide(items)
        kept, left_out = (quick, rest) if config.getoption("--quick") else (rest, quick)
        config.hook.pytest_deselected(items=left_out)
        items[:] = kept


def divide(items):
    """Returns the quick tests, and the rest."""
    cases_seen = collections.Counter()
    quick, rest = [], []
    for item in items:
        test = item.nodeid.partition("[")[0]
        sampled = item.get_closest_marker("sampled")
        is_passed_over = sampled and cases_seen[test] % sampled.args[0]
        cases_seen[test] += 1
        (rest if is_passed_over or item.get_closest_marker("slow") else quick).append(item)
    return quick, rest
