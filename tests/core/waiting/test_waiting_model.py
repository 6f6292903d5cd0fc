"""If some order of the waiting calls would let one proceed, one proceeds; or a call says why not.

Seeded programs start random calls, one at a time. After each, the table must come to a state in
which a plain model of the limiter lets none of the unfinished calls go. No clock decides that.
"""

import random
import time

import numpy as np
from core_support import in_thread, waiters
from support import audit, make_table

from shmreplay import DeadlineExceededError, Server, TableFinishedError, Windows, selectors
from shmreplay.rate_limiters import MinSize, Queue, RateLimiter, SampleToInsertRatio

SEEDS = 40
CALLS = 30
SIZES = (1, 1, 2, 3, 5, 7, 8, 11, 20)
POLLS, RETRIES, OUTLASTS_THE_TEST = 0, 0.003, 600
SELECTORS = [
    selectors.Fifo(),
    selectors.Lifo(),
    selectors.Uniform(),
    selectors.Prioritized(0.7),
    selectors.MaxHeap(),
    selectors.WithoutReplacement(),
]


def random_table(seed):
    rng = random.Random(seed)
    rate, least = rng.choice([0.5, 1, 1, 2, 2.5]), rng.choice([1, 1, 4, 10])
    size = rng.choice([8, 12])
    limiter, times, max_size = rng.choice(
        [
            (Queue(size), 1, size),
            (Queue(size), 1, size),
            (MinSize(least), rng.choice([1, 3]), 16),
            (SampleToInsertRatio(rate, least, rng.choice([3, 6, 10])), 0, 40),
            (SampleToInsertRatio(rate, least, rng.choice([3, 6, 10])), rng.choice([1, 3]), 40),
            (RateLimiter(rate, least, rng.choice([-2, 0, 1.5]), rng.choice([6, 11.5])), 0, 16),
        ]
    )
    return make_table(
        f"table-{seed}",
        max_size=max_size,
        sampler=rng.choice(SELECTORS),
        remover=rng.choice(SELECTORS),
        rate_limiter=limiter,
        max_times_sampled=times,
        items=Windows(1) if seed % 3 else None,
    )


class LimiterModel:
    """Reverb's rules, applied to the table as it is now."""

    def __init__(self, handle, limits):
        self.limits = limits
        while True:
            self.info = handle.info
            times_sampled = handle.get(handle.keys()).info.times_sampled
            if handle.info == self.info:
                break
        self.size = self.info.current_size
        self.balance = self.info.num_inserted * limits.samples_per_insert - self.info.num_sampled
        self.draws_left = np.sort(self.info.max_times_sampled - times_sampled)

    def admits(self, writes, count):
        limits = self.limits
        if writes:
            within = self.balance + count * limits.samples_per_insert <= limits.max_diff
            return within or self.size + count <= limits.min_size_to_sample
        spare = self.size - limits.min_size_to_sample
        if spare < 0 or self.balance - count < limits.min_diff:
            return False
        return not self.info.max_times_sampled or self.draws_left[: spare + 1].sum() >= count


class Call:
    """A call that is made again after each timeout: by a thread, or by `poll` if it never waits."""

    def __init__(self, handle, way, count, timeout):
        self.handle, self.way, self.count, self.timeout = handle, way, count, timeout
        self.writes = way in ("extend", "stream")
        self.is_whole = way == "sample" or (way == "stream" and timeout is not None)
        self.is_patient = timeout in (None, OUTLASTS_THE_TEST)
        self.least = count if self.is_whole else 1
        self.stream = handle.stream() if way == "stream" else None
        self.batches = handle.batches(count, timeout=timeout) if way == "batches" else None
        self.moved, self.is_done = 0, False
        self.thread = None if timeout == POLLS else in_thread(self.repeat)

    def __repr__(self):
        return f"{self.way}({self.count}, timeout={self.timeout})"

    def repeat(self):
        while not self.is_done:
            self.attempt()

    def poll(self):
        if self.thread is None and not self.is_done:
            self.attempt()
        elif self.thread and self.thread.done():
            self.thread.result()

    def attempt(self):
        try:
            self.moved += len(self.make())
        except (DeadlineExceededError, TableFinishedError, StopIteration) as error:
            self.moved += len(getattr(error, "keys", ()))
            if isinstance(error, DeadlineExceededError):
                return
        except ValueError as error:
            if not (self.is_whole and ("for ever" in str(error) or "at once" in str(error))):
                raise
            assert self.count > 1 or self.writes, error
        self.is_done = True

    def make(self):
        if self.way == "batches":
            return next(self.batches).data
        if self.way == "sample":
            return self.handle.sample(self.count, timeout=self.timeout).data
        write = self.stream.extend if self.stream else self.handle.extend
        return write(np.arange(self.count - self.moved), timeout=self.timeout)


def is_stalled(model, calls, writes):
    """Whether only the other side can help that side."""
    if writes and not model.admits(True, 1):
        return True
    return any(not model.admits(writes, call.least) for call in calls if call.writes == writes)


def is_overdue(model, calls, call):
    """Whether the call must go on, or be refused, with no help from a later call."""
    limits = model.limits
    other_side_is_stalled = is_stalled(model, calls, not call.writes)
    if call.way == "stream" and call.is_whole:
        window = limits.max_diff - min(limits.min_diff, model.balance)
        too_large = call.count * limits.samples_per_insert > window
        if too_large and call.count + model.size > limits.min_size_to_sample:
            return True
        if model.size < limits.min_size_to_sample and not model.admits(True, call.count):
            return other_side_is_stalled  # no sample can come to its help
    if call.way == "sample" and model.admits(False, 1) and not model.admits(True, 1):
        return True
    if other_side_is_stalled:
        return model.admits(call.writes, call.least)
    # The other side may yet come, so a waiter keeps its booking, and a batch stays whole. Any
    # waiter may be the older, since a call goes to the back after each piece and each timeout.
    for other in calls:
        is_rival = other is not call and other.writes == call.writes and other.timeout != POLLS
        if is_rival and not model.admits(other.writes, other.count):
            return False
    return model.admits(call.writes, call.least if call.writes else call.count)


def settle(handle, limits, calls):
    """Returns once no call is overdue, and every call that is to wait has its place in the line."""
    hang = time.monotonic() + 30
    while True:
        for call in calls:
            call.poll()
        open_calls = [call for call in calls if not call.is_done]
        model = LimiterModel(handle, limits)
        overdue = [call for call in open_calls if is_overdue(model, open_calls, call)]
        patient = [call for call in open_calls if call.is_patient]
        if not overdue and len(waiters(handle)) >= len(patient):
            assert model.balance >= limits.min_diff or not model.info.num_sampled
            return
        assert time.monotonic() < hang, f"{overdue} of {open_calls} wait: {waiters(handle)}"
        time.sleep(0.0002)


def run(handle, seed):
    rng = random.Random(seed)
    config = handle._attached().config
    ways = ["stream" if config.items else "extend"] * 2 + ["sample", "batches"]
    calls = []
    try:
        for _ in range(CALLS):
            timeout = rng.choice([None, None, POLLS, RETRIES, OUTLASTS_THE_TEST])
            calls.append(Call(handle, rng.choice(ways), rng.choice(SIZES), timeout))
            settle(handle, config.limiter, calls)
    finally:
        handle.finish()
    for call in calls:  # first, since a waiter that has not woken yet holds up a call that polls
        if call.thread:
            call.thread.result(30)
    for call in calls:
        call.poll()
        assert call.is_done, call
    info = handle.info
    assert info.num_sampled == sum(call.moved for call in calls if not call.writes)
    assert info.num_inserted == sum(call.moved for call in calls if call.writes)
    assert audit(handle) == []


def test_no_call_waits_that_some_order_of_the_calls_would_let_go():
    tables = [random_table(seed) for seed in range(SEEDS)]
    with Server(tables) as server:
        for seed, table in enumerate(tables):
            print(table)  # shown if it fails
            run(server.attach(table.name, seed=seed), seed)
