"""The release build is killed before each store that it makes to a table's index.

Crash points hold the compiler back, and are only where somebody put them. This walk has neither
weakness, but is slower: it covers a few scenarios, or with SHMREPLAY_EVERY_STORE=1 all of them.
"""

import ctypes
import os
import platform
import subprocess
from pathlib import Path

import pytest
from all_scenarios import SCENARIOS
from crash_walk import helper_processes, selected_scenarios, walk

EVERY_STORE = bool(os.environ.get("SHMREPLAY_EVERY_STORE"))
USUAL = ["extend", "sample_consuming_prioritized", "extend_long_rows", "reserve_commit_and_abandon"]
CHOSEN = list(SCENARIOS) if EVERY_STORE else USUAL

pytestmark = [
    pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86's trap flag"),
    pytest.mark.timeout(600),
]


@pytest.fixture(scope="module")
def walks(tmp_path_factory, request):
    library = tmp_path_factory.mktemp("stores") / "kill_at_store.so"
    source = Path(__file__).with_name("kill_at_store.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    chosen = selected_scenarios(request, test_a_kill_before_any_store_leaves_whole_calls_only)
    with helper_processes() as start:
        yield {name: start(walk_stores, name, library) for name in chosen}


def walk_stores(name, library):
    kill_at_store = ctypes.CDLL(library).kill_at_store
    kill_at_store.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long]

    def arm(attachment, store):
        maps = Path("/proc/self/maps").read_text().splitlines()
        # The segment is mapped in many parts, of which only some are accessible.
        parts = [
            line.split()[0].split("-") for line in maps if f"{attachment.stem}.control" in line
        ]
        kill_at_store(int(parts[0][0], 16), int(parts[-1][1], 16), store)

    return walk(SCENARIOS[name], arm)


@pytest.mark.parametrize("scenario", CHOSEN)
@pytest.mark.sampled(2)
def test_a_kill_before_any_store_leaves_whole_calls_only(walks, scenario):
    callers, repairers = walks[scenario].result()
    print(f"killed {callers} callers and {repairers} repairers")
    assert callers >= 15
