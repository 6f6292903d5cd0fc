"""One table for each thing that only format 2 can hold, and what goes into each.

Running this file wrote the fixture format-2. Never write that again: it stands for old checkpoints.
"""

import sys
from pathlib import Path

import numpy as np
from saved_tables import plain
from support import NUMBER, audit, make_table

from shmreplay import Server, Spec, Table, Transitions, Windows, checkpoint

FRAME = Spec((8, 8), "uint8")
STACK = Spec((8, 8, 3), "uint8")
PIXELS = {"frame": FRAME, "tokens": Spec((None,), "int16"), "text": Spec((), str)}
LATENT = {"policy": NUMBER, "latent": Spec((2,), "float32")}
STEP = {"observation": NUMBER, "action": NUMBER}
GOAL = {"observation": {"at": NUMBER, "goal": NUMBER}, "action": NUMBER}
SIZE = 8


def added_tables():
    def table(name, signature, **changes):
        return make_table(name, signature, SIZE, **changes)

    return [
        table("compressed", PIXELS, compress=["frame", "tokens"]),
        table("described", None, compress=True),
        Table.queue("claimed", 20, signature=LATENT, mutable=["latent"], version="policy"),
        table("tails", NUMBER, items=Windows(3, pad=True, tails=True)),
        table(
            "stacks",
            {"observation": STACK, "action": NUMBER},
            items=Transitions(2, 0.5, 3, stack_axis=-1, keep_rewards=True),
            compress=["observation"],
        ),
        table("vector_rewards", STEP | {"reward": Spec((2,), "float32")}, items=Transitions(2)),
        table("mutable_rewards", STEP, items=Transitions(), mutable=["reward"]),
        table("future", GOAL, items=Transitions(future=["goal"])),
    ]


ADDED = [table.name for table in added_tables()]


def frame(n):
    """It compresses well only with earlier frames at hand."""
    pixels = np.array([value**3 % 251 for value in range(64)], np.uint8)
    pixels[0] = n % 256
    return pixels.reshape(8, 8)


def stack(n):
    """The stack at n = 5 does not continue the one before it."""
    newest = n + 50 * (n >= 5)
    return np.stack([frame(max(0, newest - age)) for age in (2, 1, 0)], axis=-1)


def write_episodes(replay, observation, reward=float):
    with replay.stream() as stream:
        for length in (3, 7):
            stream.start(observation(0))
            for n in range(1, length + 1):
                stream.step(n, reward(n), observation(n), n == length, False)


def fill_added(server):
    for n in range(100):
        tokens = np.full(n % 3 * 20, n, np.int16)
        server.attach("compressed").insert({"frame": frame(n), "tokens": tokens, "text": str(n)})
    server.attach("described").extend([{"zeros": np.zeros(1100, np.uint8)}, "text"])
    claimed = server.attach("claimed")
    keys = claimed.extend({"policy": np.arange(6), "latent": np.zeros((6, 2))})
    claimed.update(keys[3:4], {"latent": [[1.5, 2.5]]})
    claimed.expire(2)
    claimed.claim(2).abandon()
    claimed.claim(1).commit()
    with server.attach("tails").stream() as stream:
        stream.extend(np.arange(5))
        stream.end_episode()
    write_episodes(server.attach("stacks"), stack)
    write_episodes(server.attach("vector_rewards"), int, lambda n: [n, -n])
    write_episodes(relabelled := server.attach("mutable_rewards"), int)
    relabelled.update(relabelled.keys()[-1:], {"reward": [-7.0]})
    write_episodes(server.attach("future"), lambda n: {"at": n, "goal": 10 * n})


def without_future(data):
    """Checks the part of a batch that is drawn anew each time, and returns the rest."""
    if not isinstance(data, dict) or "future_offset" not in data:
        return plain(data)
    reached = data["observation"]["at"] + data["future_offset"]
    assert data["future_observation"]["goal"].tolist() == (10 * reached).tolist()
    return plain({name: value for name, value in data.items() if not name.startswith("future")})


def room(replay):
    """How many items the limiter would admit now, up to 50."""
    return sum(map(replay._attached().core.can_insert, range(1, 51)))


def contents(replay):
    """All but the keys, which differ from run to run."""
    assert audit(replay) == []
    info = replay.info
    counters = (info.num_inserted, info.num_sampled, info.num_expired, info.num_abandoned)
    limiter = (info.min_version, room(replay))
    return without_future(replay.get(replay.keys()).data), counters, limiter


def write_fixture(folder):
    with Server(added_tables()) as server:
        fill_added(server)
        tables = {name: server.attach(name)._attached() for name in ADDED}
        checkpoint.save(list(tables.values()), folder / "whole")
        # This one gets a second part, a dead row, and a group for a mutable leaf.
        some = [tables["compressed"], tables["mutable_rewards"]]
        relabelled = server.attach("mutable_rewards")
        for reward in (3.5, -7.0):
            relabelled.update(relabelled.keys()[-1:], {"reward": [reward]})
            checkpoint.save(some, folder / "incremental", incremental=True)


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
