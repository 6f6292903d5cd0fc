"""`num_episodes` is the number of episodes that the items belong to, however items come and go."""

import numpy as np
import pytest
from support import audit

from shmreplay import Spec, Transitions

SIGNATURE = {"observation": Spec((), "int64"), "action": Spec((), "int64")}


class Environments:
    """Each observation is the number of its episode."""

    def __init__(self, replay, count, first_episode, random):
        self.random, self.count = random, count
        self.episodes = first_episode + np.arange(count)
        self.ended = np.zeros(count, bool)
        self.stream = replay.stream(count, autoreset="next_step")
        self.stream.start(self.episodes)

    def step(self, some_rest):
        moving = self.random.random(self.count) < (0.9 if some_rest else 1)
        self.episodes[self.ended & moving] += self.count
        ends = (self.random.random(self.count) < 0.03) & ~self.ended
        zeros = np.zeros(self.count, int)
        self.stream.step(zeros, zeros, self.episodes, ends, zeros > 0, where=moving)
        self.ended = np.where(moving, ends, self.ended)


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("max_size", [30, 700, 5000])
def test_the_count_follows_evictions_deletes_and_resets(local_table, n_step, max_size):
    replay = local_table(signature=SIGNATURE, items=Transitions(n_step), max_size=max_size)
    random = np.random.default_rng(max_size + n_step)
    writers = [Environments(replay, 70, 0, random), Environments(replay, 3, 10**9, random)]
    for turn in range(400):
        writers[random.random() < 0.2].step(some_rest=turn % 50 > 45)
        keys = replay.keys()
        if turn % 37 == 36:
            replay.delete(random.choice(keys, len(keys) // 2, replace=False))
        elif turn % 41 == 40:
            replay.delete(keys[:20])
        elif turn == 300:
            replay.reset()
        episodes = replay.get(replay.keys()).data["observation"]
        assert replay.info.num_episodes == len(np.unique(episodes))
        assert audit(replay) == []


def test_an_episode_that_came_in_one_write_lasts_until_its_last_item_leaves(local_table):
    replay = local_table(signature=SIGNATURE, items=Transitions(), max_size=10)
    zeros, ends = np.zeros(6, int), np.arange(6) == 5
    with replay.stream() as stream:
        for _ in range(3):
            stream.extend(zeros, zeros, zeros, zeros, ends, zeros > 0)
    assert (replay.info.num_episodes, replay.info.num_deleted_episodes) == (2, 1)
    keys = replay.keys()
    replay.delete(keys[1:4])
    assert replay.info.num_episodes == 2
    replay.delete(keys[:1])
    assert (replay.info.num_episodes, replay.info.num_deleted_episodes) == (1, 2)
