"""The private server of a buffer for Stable-Baselines3: its life, forks and deep copies."""

import copy
import gc
import pickle

import numpy as np
import psutil
import pytest

pytest.importorskip("stable_baselines3")

from sb3_support import (
    KINDS,
    VECTOR,
    assert_same_batches,
    ended,
    fill,
    in_a_child,
    make,
    noise,
    play,
)
from stable_baselines3.common import buffers

from shmreplay import attach
from shmreplay.errors import TableNotFoundError
from shmreplay.integrations.sb3 import ReplayBuffer


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("action", ["add", "reset", "assign", "add after the parent"])
def test_a_forked_child_has_a_buffer_of_its_own(action):
    env = noise(VECTOR)
    steps = ended(play(env, 16))
    kinds = (ReplayBuffer, buffers.NStepReplayBuffer)
    both = [fill(make(kind, env, n_steps=3), steps[:8]) for kind in kinds]

    def go_on():
        assert_same_batches(*(fill(buffer, steps[8:]) for buffer in both))

    def child():
        for buffer in both:
            if action == "reset":
                buffer.reset()
            elif action == "assign":
                buffer.pos, buffer.full = 0, False
        go_on()
        del both[0]

    def late_child():
        for call in (go_on, lambda: both[0].sample(1)):
            with pytest.raises(RuntimeError, match="changed this replay buffer since the fork"):
                call()
        for buffer in both:
            buffer.reset()
        child()

    if action == "add after the parent":
        in_a_child(late_child, go_on)
        assert_same_batches(*both)
    else:
        in_a_child(child)
        go_on()


def test_deep_copies_are_snapshots_that_pass_one_server_on():
    env = noise(VECTOR)
    steps = play(env, 40)
    ours, theirs = (fill(make(kind, env), steps[:10]) for kind in KINDS)
    gc.collect()
    before, started = set(psutil.Process().children()), set()
    for first in (10, 20, 30):
        copies = copy.deepcopy([ours, theirs])  # drops the last copy, as parallel training does
        for buffer in (ours, theirs):
            fill(buffer, steps[first : first + 10])
        assert_same_batches(*(fill(twin, steps[:1]) for twin in copies))
        assert_same_batches(ours, theirs)
        started |= set(psutil.Process().children()) - before
    assert len(started) == 1
    del copies, ours, buffer
    assert not any(server.is_running() for server in started)


def test_its_server_is_private_seeded_and_lasts_from_the_first_add_until_it_is_dropped():
    gc.collect()
    before = set(psutil.Process().children())
    env = noise(VECTOR)
    steps, batches = play(env, 5), []
    for _ in range(2):
        np.random.seed(1)
        ours = pickle.loads(pickle.dumps(make(ReplayBuffer, env)))
        assert set(psutil.Process().children()) <= before
        batches.append(fill(ours, steps).sample(20).rewards.tolist())
        assert len(set(psutil.Process().children()) - before) == 1
        with pytest.raises(TableNotFoundError):
            attach("sb3", timeout=0)
        del ours
    assert set(psutil.Process().children()) <= before
    assert batches[0] == batches[1]
