"""A Decision Transformer's contexts.

The model sees the last 20 steps up to any step, with zeros before the episode's start. The returns
to go are worked out once, as an episode is written.
"""

import numpy as np

from shmreplay import At, Server, Spec, Table, Windows

CONTEXT = 20
step = {
    "state": Spec((11,), "float32"),
    "action": Spec((3,), "float32"),
    "return_to_go": Spec((), "float32"),
    "time": Spec((), "int32"),
}
table = Table("hopper", max_size=100_000, signature=step, items=Windows(1, before=CONTEXT - 1))
random = np.random.default_rng(0)

with Server([table]) as server, server.attach("hopper") as hopper, hopper.stream() as stream:
    for length in (8, 100, 300):
        rewards = random.random(length)
        stream.extend(
            {
                "state": random.random((length, 11)),
                "action": random.random((length, 3)),
                "return_to_go": rewards[::-1].cumsum()[::-1],
                "time": np.arange(length),
            }
        )
        stream.end_episode()

    contexts = hopper.view(At("", range(1 - CONTEXT, 1), pad="zero", mask=True))
    steps, attention_mask = contexts.sample(64).data
    assert steps["state"].shape == (64, CONTEXT, 11)
    assert (attention_mask.sum(1) == np.minimum(steps["time"][:, -1] + 1, CONTEXT)).all()
