"""What the tests of sharded tables share."""

import contextlib

import numpy as np
import psutil
import pytest
from scipy import stats
from support import retry_if_stalled, wait_until

import shmreplay
from shmreplay import selectors
from shmreplay.coordinator import finding

PROPORTIONAL = selectors.Prioritized(1.0)


def retry_start(start):
    """Ray gives its own processes from 15 to 30 s to start, and has no setting for some of that."""
    return retry_if_stalled(start, 15)


def opened(server, table):
    """A seeded handle of the emptied table, and the ordinary handles of its shards."""
    replay = server.attach(table, seed=0)
    replay.reset()
    return replay, *[shmreplay.attach(f"{shard.server}/{table}") for shard in replay.info.shards]


def joined(batches):
    batches = list(batches)
    fields = zip(*(batch.info for batch in batches), strict=True)
    data = np.concatenate([batch.data for batch in batches])
    return shmreplay.SampleInfo(*map(np.concatenate, fields)), data


def assert_drawn_as_reported(info, data, probabilities):
    """Item n is the number n."""
    probabilities = np.asarray(probabilities) / np.sum(probabilities)
    assert info.probability == pytest.approx(probabilities[data], rel=1e-9)
    assert fit(data, probabilities) > 1e-6


def fit(data, weights):
    counts = np.bincount(data, minlength=len(weights))
    return stats.chisquare(counts, len(data) * np.divide(weights, np.sum(weights))).pvalue


@contextlib.contextmanager
def received_bytes(replay):
    """Gives a list, which has the size of each answer to the handle once the block ends."""
    sizes, calls = [], []
    with pytest.MonkeyPatch.context() as patch:
        for link in replay._links.all:
            patch.setattr(
                link, "complete", lambda it, real=link.complete: real(it) or calls.append(it)
            )
        yield sizes
    sizes += [call.reply_bytes for call in calls]


def actor_process(shard):
    return psutil.Process(finding.live_server(shard.server).owner_pid)


@contextlib.contextmanager
def stopped(process):
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()
