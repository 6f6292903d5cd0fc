"""The scenarios of claims, expiry, compression, updates, recorded steps and mixes."""

import os

import numpy as np
from crash_scenarios import (
    MOVE,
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

from shmreplay import Spec, Table, Transitions, Windows, mix, rate_limiters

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


# Compression.

FRAME = Spec((1024,), "uint8")
# A writer takes its first dictionary after so many rows. If the scene then changes, it takes
# the next after the second number.
ROWS_TO_A_DICTIONARY, ROWS_TO_A_RENEWAL = 32, 208


def frames(count, scene=0):
    """Noise, which compresses only by a dictionary of its own scene."""
    batch = np.tile(np.random.default_rng(scene).integers(0, 256, 1024, np.uint8), (count, 1))
    batch[:, 0] = np.arange(count)
    return batch


def dictionary_bytes(handle):
    return handle._attached().core.usage()["dictionary_bytes"]


@scenario(small_table(FRAME, 1, compress=True), repairs=True, stride=5)
def make_and_free_a_dictionary(handle):
    handle.extend(frames(ROWS_TO_A_DICTIONARY))
    assert dictionary_bytes(handle) == 0
    yield
    key = handle.insert(frames(1)[0])
    assert dictionary_bytes(handle) > 0
    yield
    handle.delete([key])
    assert dictionary_bytes(handle) == 0
    yield


@scenario(small_table(FRAME, 1, compress=True, items=Windows(1)), stride=3)
def renew_a_dictionary(handle):
    writer = handle.stream()
    writer.extend(frames(ROWS_TO_A_DICTIONARY))
    writer.extend(frames(ROWS_TO_A_RENEWAL - ROWS_TO_A_DICTIONARY - 1, scene=1))
    writer.append(frames(1)[0])  # the last user of the old dictionary
    assert dictionary_bytes(handle) > 0
    yield
    writer.append(frames(1, scene=1)[0])
    assert dictionary_bytes(handle) > 0
    yield


@scenario(small_table(FRAME, 1, compress=True))
def reserve_a_compressed_row(handle):
    handle.insert(np.zeros(1024, np.uint8))
    yield
    with handle.reserve() as row:
        row[:] = 7
    yield


# Updates. Each step has two leaves, which a kill must leave both old or both new.

NOTED = {"data": SHORT, "first": SHORT, "second": SHORT}
MUTABLE = ["first", "second"]


def noted(count):
    return dict.fromkeys(NOTED, items(1, count))


@scenario(small_table(NOTED, mutable=MUTABLE), batch=2, repairs=True)
def update(handle, count):
    keys = handle.extend(noted(3))
    yield
    handle.update(keys[:count], dict.fromkeys(MUTABLE, items(50, count)))
    yield


@scenario(small_table(NOTED, mutable=MUTABLE, items=Windows(3)), batch=2)
def update_shared_steps(handle, count):
    with handle.stream() as writer:
        keys = writer.extend(noted(4))
    yield
    handle.update(keys[:1], dict.fromkeys(MUTABLE, items(50, count)[None]), start=1)
    yield


# Recorded steps, which bring rows that a stream has to put together.


@scenario(small_table(max_size=3, items=Windows(3, 2, pad=True, tails=True)), stride=2)
def stream_episodes_with_tails(handle):
    writer = handle.stream()
    yield
    writer.extend(items(1, 5), ends=[False, False, False, True, False])
    yield


@scenario(
    small_table(
        MOVE, 2, items=Transitions(2, 0.5, frame_stack=3, stack_axis=0), compress=["action"]
    ),
    stride=3,
)
def stream_recorded_stacks_with_breaks(handle):
    """The second row ends with a break, and the last does not continue its stack."""
    observations = [[1, 1, 1], [1, 1, 2], [5, 6, 7]]
    next_observations = [[1, 1, 2], [1, 2, 3], [9, 9, 8]]
    rows = (observations, [1, 2, 3], [1.0, 2.0, 4.0], next_observations)
    writer = handle.stream()
    yield
    writer.extend(*rows, [False, False, True], [False] * 3, breaks="truncate")
    yield


# A mix draws from its tables in turn. Here both are the same one.


@scenario(Table.queue("queue", 4, signature=SHORT), batch=2, prefixes=(1,))
def sample_a_mix(handle, count):
    fill(handle)
    twin = type(handle)("walk", "queue", handle._attached())
    mixed = mix({handle: 1, twin: count - 1}, seed=0)
    yield
    mixed.sample(count)
    yield
