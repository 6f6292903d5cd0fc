"""Killing a process at each numbered point of an operation, and checking what it left.

This runs in a helper process, which forks a victim for each point. The helper is the coordinator of
its own tables, so that nothing repairs or reaps before the walk says so.
"""

import contextlib
import dataclasses
import functools
import itertools
import mmap
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from local_tables import local_attachment
from support import retry_if_stalled

from shmreplay import At, Ragged, Table, TableHandle, _core

PATIENCE = 60


@dataclasses.dataclass(frozen=True)
class Scenario:
    table: Table
    act: Callable[..., Iterator[None]]
    """Prepares until its first yield. What lies between two yields must be all or nothing."""
    batch: int = 0
    """If set, `act` takes this as the size of its last call, of which a prefix may go in."""
    prefixes: tuple[int, ...] = ()
    """If given, the only prefixes that a kill may leave. The walk must meet each of them."""
    leaves_some_prefix: bool = False
    """In place of `prefixes`, where they depend on the clock, by which key spans merge."""
    bystander: Callable[[TableHandle], Iterator[None]] | None = None
    """Runs in a process that survives: up to its yield before the victim, and on after it."""
    stride: int = 1
    """Above 1 for calls that have many points. Those at which the outcome changes are still met."""
    repairs: bool = False
    """Whether an ordinary run also walks the points of repair."""
    lasting_part: Callable = lambda data: data
    """Checks the part of the table's data that each read draws anew, and returns the rest."""


@contextlib.contextmanager
def helper_processes(*initializer):
    """Gives `start(function, *arguments)`, which returns a future."""
    pool = ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), *initializer)
    try:
        yield functools.partial(pool.submit, call_in_helper)
    finally:
        pool.shutdown(cancel_futures=True)


def selected_scenarios(request, test):
    """The cases of that test which this run has not left out."""
    return [
        item.callspec.params["scenario"]
        for item in request.session.items
        if getattr(item, "function", None) is test
    ]


def call_in_helper(function, *arguments):
    try:
        return function(*arguments)
    finally:
        signal.alarm(0)


def kill_at_crash_point(attachment, point):
    _core.signal_at_point(point, signal.SIGKILL)


def fresh_table(table, first_key=0):
    """A served table whose keys count from `first_key`. Its segments are already unlinked."""
    signal.alarm(2 * PATIENCE)  # ends a helper that hangs in the core
    return local_attachment(table._config, key_floor=first_key, key_span=2)


def handle_of(attachment):
    return TableHandle("walk", attachment.config.name, attachment, seed=0)


def fork(work):
    """Returns the id of a process that exits with 0 after `work`, and cleans nothing up."""
    if pid := os.fork():
        return pid
    try:
        signal.alarm(PATIENCE)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def was_killed(pid):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL), f"a victim ended with {code}"
    return code != 0


class Trial:
    """One run of a scenario on a new table, up to a point or a number of acknowledged steps."""

    def __init__(self, scenario, arm=None, point=0, *, steps=None, batch=None):
        self._arm, self._lasting_part = arm, scenario.lasting_part
        self.table = fresh_table(scenario.table)
        self._bystander = scenario.bystander and scenario.bystander(handle_of(self.table))
        if self._bystander:
            next(self._bystander)
        progress = np.frombuffer(mmap.mmap(-1, 8), np.int64)
        arguments = [batch or scenario.batch] if scenario.batch else []

        def victim():
            for step, _ in enumerate(scenario.act(handle_of(self.table), *arguments)):
                progress[0] = step
                if step == steps:
                    os._exit(0)
                if step == 0 and arm:
                    arm(self.table, point)

        self.killed = was_killed(fork(victim))
        self.acknowledged = int(progress[0])

    def kill_repairer(self, point):
        def repairer():
            self.table.core.enter()
            self._arm(self.table, point)
            self.table.core.reap()

        return was_killed(fork(repairer))

    def outcome(self):
        core = self.table.core
        faults = core.audit(PATIENCE)
        assert not faults, f"before the dead were reaped: {faults}"
        core.reap()
        if self._bystander:
            next(self._bystander, None)
        assert_nothing_leaked(core)
        return contents(self.table, self._lasting_part)


def assert_nothing_leaked(core):
    """The audit sees to it that a slot, row or blob in use belongs to an item or a pin."""
    assert core.audit(PATIENCE) == []
    assert core.clients() == [(os.getpid(), True, {})]
    assert core.waiters() == []
    assert core.counters()["reserved"] == core.counters()["claimed"] == 0


def contents(attachment, lasting_part):
    """All that users can learn of the table, as values that compare."""
    core = attachment.core
    fields = _core.Snapshot(core, PATIENCE).fields()
    fields.pop("tie_rank", None)  # a killed update may have changed a priority and not its rank
    # A killed call may have added a column, which says no more than its absence.
    count = len(fields["key"])
    absent = {"priority": np.ones(count), "form": np.zeros(count), "episode": np.arange(count)}
    fields = absent | fields
    handle, items = handle_of(attachment), attachment.config.items
    if items and items.before:
        handle = handle.view(At("", range(-items.before, items.length)))
    data = handle.get(fields["key"]).data if len(fields["key"]) else None
    data = data if data is None else lasting_part(data)
    state = {"data": data, "finished": core.finished(), "signature": core.signature()}
    return plain(fields | core.counters() | state)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.tolist() if value.size < 1000 else (value.shape, value.tobytes())
    if isinstance(value, list | tuple | Ragged | np.ndarray):
        return [plain(part) for part in value]
    return value


class Walk:
    """What a killed run may leave is what a run that ends between two calls leaves."""

    def __init__(self, scenario, arm):
        self.scenario, self.arm = scenario, arm
        self.steps = Trial(scenario).acknowledged
        self.outcome_of = functools.cache(lambda **limits: Trial(scenario, **limits).outcome())

    def check(self, trial, place):
        """Returns the limits of the unharmed run that left the same."""
        try:
            found = trial.outcome()
        except AssertionError as error:
            raise AssertionError(f"killed at {place}: {error}") from error
        done = trial.acknowledged
        allowed = [{"steps": done}, {"steps": min(done + 1, self.steps)}]
        if done == self.steps - 1:
            sizes = self.scenario.prefixes or reversed(range(1, self.scenario.batch))
            allowed += [{"batch": size} for size in sizes]
        for limits in allowed:
            if self.outcome_of(**limits) == found:
                return limits
        raise AssertionError(
            f"killed at {place}, after {done} steps, it left what no whole call does:\n"
            f"{found!s:.5000}\n"
            f"The last acknowledged step left:\n{self.outcome_of(steps=done)!s:.5000}"
        )

    def kill_the_caller(self):
        """Returns the outcome at each point."""
        outcomes = {}  # None for a point beyond the last

        def kill_at(point):
            trial = Trial(self.scenario, self.arm, point)
            outcomes[point] = self.check(trial, f"point {point}") if trial.killed else None

        def bisect(low, high):
            if low + 1 < high and outcomes[low] != outcomes[high]:
                middle = (low + high) // 2
                kill_at(middle)
                bisect(low, middle)
                bisect(middle, high)

        for point in itertools.count(1, self.scenario.stride):
            kill_at(point)
            if outcomes[point] is None:
                break
        for low, high in itertools.pairwise(list(outcomes)):
            bisect(low, high)
        return {point: outcomes[point] for point in sorted(outcomes) if outcomes[point]}

    def kill_the_repairer(self, point, outcome):
        """Returns how many points the repairer had. Its death must not change the outcome."""
        for kills, repair_point in enumerate(itertools.count(1, self.scenario.stride)):
            trial = Trial(self.scenario, self.arm, point)
            if not trial.kill_repairer(repair_point):
                return kills
            place = f"point {point}, and its repairer at point {repair_point}"
            if self.check(trial, place) != outcome:
                retry_if_stalled(functools.partial(self.compare, point, repair_point, place), 0)

    def compare(self, point, repair_point, place):
        """Spans merge only within a tenth of a second, so a stall can shift a trial's points."""
        outcome = self.check(Trial(self.scenario, self.arm, point), place)
        trial = Trial(self.scenario, self.arm, point)
        trial.kill_repairer(repair_point)
        assert self.check(trial, place) == outcome, place


def walk(scenario, arm=kill_at_crash_point, every_repair=False):
    """Returns how many callers and how many repairers were killed."""
    walker = Walk(scenario, arm)
    outcomes = walker.kill_the_caller()
    for size in scenario.prefixes:
        assert {"batch": size} in outcomes.values(), f"no kill left a prefix of {size}"
    if scenario.leaves_some_prefix:
        assert any("batch" in limits for limits in outcomes.values()), "no kill left a prefix"
    points = list(outcomes) if every_repair else []
    if scenario.repairs and not every_repair:
        # Repair has most to undo just before a call takes effect, and most to finish just after.
        pairs = itertools.pairwise(outcomes)
        points = next(pair for pair in pairs if outcomes[pair[0]] != outcomes[pair[1]])
    return len(outcomes), sum(walker.kill_the_repairer(point, outcomes[point]) for point in points)
