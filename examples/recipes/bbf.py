"""BBF: a horizon and a discount that change during training.

The horizon falls from 10 steps to 3 while the discount rises, and a model learns to predict the
next five observations. Declare the longest horizon, and make a view for each batch. Each frame is
stored once.
"""

import numpy as np

from shmreplay import At, Server, Spec, Table, Transitions, selectors

table = Table(
    "replay",
    sampler=selectors.Prioritized(0.5),
    max_size=10_000,
    signature={"observation": Spec((84, 84), "uint8"), "action": Spec((), "int32")},
    items=Transitions(n_step=10, frame_stack=4, frame_padding="zero"),
)
reads = {
    "observations": At("observation", range(6)),
    "actions": At("action", range(6), mask=True),
    "return": "reward",
    "discount": "bootstrap_discount",
    "later": "next_observation",
}

with Server([table]) as server, server.attach("replay") as replay:
    with replay.stream() as stream:
        stream.start(np.zeros((84, 84), np.uint8))
        for time in range(1, 201):
            stream.step(0, 1.0, np.full((84, 84), time, np.uint8), time == 200, False)

    for progress in np.linspace(0, 1, 20):
        n_step = round(10 * (3 / 10) ** progress)
        discount = 1 - 0.03 * (0.003 / 0.03) ** progress
        info, data = replay.view(reads, n_step=n_step, discount=discount).sample(32)
        assert data["observations"].shape == (32, 6, 4, 84, 84)
        assert np.isclose(data["return"].max(), (discount ** np.arange(n_step)).sum())
        replay.update_priorities(info.key, np.ones(32))  # the losses
