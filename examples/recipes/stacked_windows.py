"""Frame stacks inside windows, as TD-MPC2 reads pixels.

The model unrolls over four observations, each a stack of three frames. Offsets of two dimensions
make the stacks as they are read, so each frame is stored once. A step holds the action and the
reward that led to its frame.

Windows are drawn evenly, while TorchRL's `SliceSampler` draws episodes evenly, and then a slice of
each. So there a step of a short episode comes more often. To get that, sample by `Prioritized(1)`,
and let each episode's windows share a priority of 1, as here. Otherwise use `Uniform()`.
"""

import numpy as np

from shmreplay import At, Server, Spec, Table, Windows, selectors

step = {
    "frame": Spec((3, 64, 64), "uint8"),
    "action": Spec((6,), "float32"),
    "reward": Spec((), "float32"),
}
table = Table(
    "replay",
    sampler=selectors.Prioritized(1),
    max_size=10_000,
    signature=step,
    items=Windows(4, before=2),
)
stacks = np.arange(4)[:, None] + np.arange(-2, 1)

with Server([table]) as server, server.attach("replay") as replay, replay.stream() as stream:
    for length in (10, 200):
        episode = {
            "frame": np.zeros((length, 3, 64, 64), np.uint8),
            "action": np.zeros((length, 6)),
            "reward": np.full(length, length),
        }
        stream.extend(episode, priority=1 / max(1, length - 3))
        stream.end_episode()

    slices = replay.view(
        {
            "observation": At("frame", stacks),
            "action": At("action", range(1, 4)),
            "reward": At("reward", range(1, 4)),
        }
    )
    data = slices.sample(256).data
    observations = data["observation"].reshape(256, 4, 9, 64, 64)
    assert 0.3 < (data["reward"] == 10).mean() < 0.7  # half are from the short episode
