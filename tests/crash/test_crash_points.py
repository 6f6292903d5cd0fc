"""A process dies, or stops, at each numbered point of each operation.

SHMREPLAY_EVERY_REPAIR=1 also kills the repairer at each of its points after every one of those
deaths, which is far too slow for CI.
"""

import os

import crash_build
import crash_scenarios
import crash_stops
import pytest
from all_scenarios import SCENARIOS
from crash_walk import Scenario, helper_processes, selected_scenarios, walk
from scenarios_of_memory import LARGE_TABLES

from shmreplay import _core

EVERY_REPAIR = bool(os.environ.get("SHMREPLAY_EVERY_REPAIR"))

# The first test waits for the build.
pytestmark = [pytest.mark.timeout(0 if EVERY_REPAIR else 600), pytest.mark.slow]


@pytest.fixture(scope="module")
def helpers():
    with helper_processes(crash_build.import_instead, [crash_build.build()]) as start:
        yield start


def walk_points(name):
    return walk(SCENARIOS[name], every_repair=EVERY_REPAIR)


@pytest.fixture(scope="module")
def walks(helpers, request):
    """Starts the walks of all the selected tests, so that both helpers are kept busy."""
    chosen = selected_scenarios(request, test_a_kill_at_any_point_leaves_whole_calls_only)
    return {name: helpers(walk_points, name) for name in chosen}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_kill_at_any_point_leaves_whole_calls_only(walks, scenario):
    callers, repairers = walks[scenario].result()
    print(f"killed {callers} callers and {repairers} repairers")
    assert callers >= 5
    assert repairers >= 20 or not SCENARIOS[scenario].repairs


def two_inserts_as_one_step(handle):
    yield
    handle.insert(crash_scenarios.item(1))
    handle.insert(crash_scenarios.item(2))
    yield


def walk_what_is_not_atomic():
    walk(Scenario(crash_scenarios.small_table(), two_inserts_as_one_step))


def test_the_walk_notices_half_a_step(helpers):
    with pytest.raises(AssertionError, match="left what no whole call does"):
        helpers(walk_what_is_not_atomic).result()


@pytest.mark.parametrize("table", crash_stops.STOPS)
def test_a_stopped_process_keeps_its_rows_and_blocks_no_onlooker(helpers, table):
    with_the_lock, without = helpers(crash_stops.stop_at_each_point, table).result()
    assert with_the_lock >= 20
    assert without >= 5


@pytest.mark.parametrize("read", [crash_stops.list_runs, crash_stops.list_links])
def test_a_repair_cuts_no_episode_that_is_being_read_or_saved(helpers, read):
    assert helpers(crash_stops.read_links_beside_each_point_of_repair, read).result() >= 10


def test_a_timeout_behind_a_stopped_lock_holder_names_it(helpers):
    holder, message, seconds = helpers(crash_stops.time_out_behind_a_stopped_holder).result()
    assert f"process {holder} holds" in message
    assert seconds >= 1


def test_a_waiter_gets_the_item_of_an_insert_that_died_before_waking_it(helpers):
    assert helpers(crash_stops.kill_the_waker_at_each_point).result() >= 10


def test_the_coordinator_completes_an_expiry_that_died_between_its_pieces(helpers):
    after_the_kill, at_last = helpers(crash_stops.kill_an_expiry_between_its_pieces).result()
    assert 800 > after_the_kill > at_last == 10


@pytest.mark.parametrize("table", LARGE_TABLES)
def test_a_view_outlasts_a_kill_while_a_stopped_server_frees_its_pages(helpers, table):
    assert helpers(crash_stops.kill_the_dismantler_at_each_point, table).result() >= 5


def test_the_release_build_has_no_crash_points():
    assert not hasattr(_core, "signal_at_point")
