"""Reanalysis: a second process rewrites stored targets.

MuZero trains on targets that it stored with each step, and has a second process compute them anew
with the newest network. Declare such a field `mutable`, and write it back with `update`. Windows
share their steps, so every window sees the new value. `get` is no sample, so the rate limiter paces
the learner alone. Here the model is a table of values for a walk on a ring, and the search is one
step deep.
"""

import multiprocessing

import numpy as np

from shmreplay import Server, Spec, Table, Windows

STATES, DISCOUNT = 8, 0.5


def reanalyse(replay, models):
    random = np.random.default_rng()
    for _, (values,) in models.batches(1):
        info, steps = replay.get(random.choice(replay.keys(), 64))  # skips any that have gone
        targets = steps["reward"][:, :-1] + DISCOUNT * values[steps["state"][:, 1:]]
        replay.update(info.key, {"target": targets})  # of each window's first 4 steps


if __name__ == "__main__":
    number = Spec((), "float32")
    table = Table(
        "replay",
        max_size=1000,
        signature={"state": Spec((), "int64"), "reward": number, "target": number},
        items=Windows(5),
        mutable=["target"],
    )
    with Server([table, Table.queue("models", 1, signature=Spec((STATES,), "float32"))]) as server:
        replay, models = server.attach("replay"), server.attach("models")
        with replay.stream() as stream:
            states = np.arange(100) % STATES
            stream.extend({"state": states, "reward": states == 0, "target": np.zeros(100)})
        reanalyser = multiprocessing.Process(target=reanalyse, args=(replay, models))
        reanalyser.start()

        values = np.zeros(STATES)
        for _ in range(100):
            steps = replay.sample(32).data
            states, targets = steps["state"][:, :-1], steps["target"][:, :-1]
            np.add.at(values, states, 0.03 * (targets - values[states]))
            models.insert(values)
        models.finish()
        reanalyser.join()
        assert abs(values[-1] - DISCOUNT) < 0.05  # the reward is one step away
