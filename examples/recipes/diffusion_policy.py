"""A diffusion policy's chunks.

The policy sees two images and predicts sixteen actions, from the step before on. A view reads just
those, and repeats an episode's first or last step where they run over. Each step is stored once.
Training usually leaves out the chunks that are mostly padding, as here.
"""

import numpy as np

from shmreplay import At, Server, Spec, Table, Windows, selectors

step = {"image": Spec((96, 96, 3), "uint8"), "action": Spec((2,), "float32")}
table = Table(
    "demos",
    sampler=selectors.WithoutReplacement(),
    max_size=10_000,
    signature=step,
    items=Windows(15, pad=True, tails=True, before=1),
)

with Server([table]) as server, server.attach("demos") as demos, demos.stream() as stream:
    for length in (40, 55):
        times = np.arange(length)
        episode = {"image": np.zeros((length, 96, 96, 3), np.uint8), "action": np.c_[times, times]}
        keys = np.append(stream.extend(episode), stream.end_episode())
        demos.delete(keys[-7:])

    chunks = demos.view(
        {"image": At("image", [-1, 0]), "action": At("action", range(-1, 15), mask=True)}
    )
    data = chunks.sample(64).data
    actions, is_real = data["action"]
    assert (data["image"].shape, actions.shape) == ((64, 2, 96, 96, 3), (64, 16, 2))
    assert is_real[:, 1:9].all()  # the eight that the robot carries out
