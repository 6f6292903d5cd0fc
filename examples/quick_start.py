"""The manual's first table: an actor process inserts, and a learner samples by priority."""

import multiprocessing

import numpy as np

import shmreplay
from shmreplay import Server, Spec, Table, rate_limiters, selectors


def actor():
    replay = shmreplay.attach("replay")  # by name, from any process
    for step in range(10_000):
        replay.insert({"obs": np.full(17, step, np.float32), "reward": 1.0})


if __name__ == "__main__":
    table = Table(
        "replay",
        sampler=selectors.Prioritized(0.6),
        max_size=100_000,
        rate_limiter=rate_limiters.MinSize(1_000),
        signature={"obs": Spec((17,), "float32"), "reward": Spec((), "float32")},
    )
    with Server([table]):
        worker = multiprocessing.Process(target=actor)
        worker.start()
        replay = shmreplay.attach("replay")
        batch = replay.sample(256)  # waits for 1,000 items
        replay.update_priorities(batch.info.key, np.random.rand(256))
        worker.join()
        print(batch.data["obs"].shape, len(replay))  # (256, 17) 10000
