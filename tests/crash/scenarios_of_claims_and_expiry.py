"""The scenarios of claims and expiry."""

import os

import numpy as np
from crash_scenarios import (
    PRIORITIZED,
    SELECTORS,
    SHORT,
    fill,
    item,
    items,
    scenario,
    small_table,
)
from crash_walk import fork, was_killed
from support import NUMBER

from shmreplay import Table, Windows, rate_limiters

# Claims. A victim's open claims are abandoned when it is reaped, and the outcome counts that.


def work_table(max_size=4, signature=SHORT, **changes):
    limiter = rate_limiters.Queue(max_size)
    return small_table(signature, max_size, rate_limiter=limiter, max_times_sampled=1, **changes)


@scenario(work_table(sampler=SELECTORS["fifo"]), "_fifo", repairs=True)
@scenario(work_table(sampler=PRIORITIZED, remover=SELECTORS["min_heap"]), "_prioritized")
@scenario(work_table(sampler=SELECTORS["without_replacement"]), "_without_replacement")
def claim_abandon_and_commit(handle):
    fill(handle)
    yield
    claim = handle.claim(2)
    yield
    claim.abandon()
    yield
    claim = handle.claim(3)
    yield
    claim.commit()
    yield


@scenario(Table.queue("queue", 300, signature=SHORT), batch=270, prefixes=(256,), stride=97)
def claim_past_one_transaction(handle, count):
    fill(handle, 300)
    yield
    claim = handle.claim(count)
    yield claim


def claimer(handle):
    fill(handle, 2)
    claim = handle.claim(2)
    yield
    claim.commit()


@scenario(
    small_table(max_size=3, sampler=SELECTORS["lifo"], max_times_sampled=1), bystander=claimer
)
def evict_delete_and_reset_beside_a_claim(handle):
    handle.insert(item(7))
    yield
    handle.insert(item(8))
    yield
    handle.delete(handle.keys()[:1])
    yield
    handle.reset()
    yield


# Expiry.

STEP = {"data": SHORT, "v": NUMBER}


def steps(*versions):
    return {"data": items(versions[0], len(versions)), "v": np.array(versions)}


@scenario(work_table(signature=STEP, version="v", sampler=SELECTORS["max_heap"]))
def expire_and_insert_late(handle):
    handle.extend(steps(1, 5, 2, 1), [4.0, 3.0, 2.0, 1.0])
    claim = handle.claim(1)
    yield
    handle.expire(3)
    yield
    claim.abandon()
    yield
    handle.extend(steps(6, 1))
    yield
    handle.extend(steps(2))
    yield


@scenario(small_table(STEP, version="v", items=Windows(2)))
def expire_windows(handle):
    writer = handle.stream()
    writer.extend(steps(1, 1, 2, 2))
    yield
    handle.expire(2)
    yield
    writer.extend(steps(2, 1))
    yield


@scenario(small_table(NUMBER, 800, version=""), stride=499)
def expire_in_pieces(handle):
    handle.extend(np.arange(800))
    core = handle._attached().core
    core.time_lock(True)
    yield
    handle.expire(790)
    assert core.time_lock(False)[0] > 1
    yield


@scenario(work_table(signature=STEP, version="v", sampler=SELECTORS["fifo"]))
def reap_a_dead_claimer(handle):
    def client():
        handle.extend(steps(1, 5, 5))
        with handle.claim(2):
            handle.expire(3)
            os._exit(0)

    was_killed(fork(client))
    core = handle._attached().core
    core.enter()
    yield
    core.reap()
    yield
