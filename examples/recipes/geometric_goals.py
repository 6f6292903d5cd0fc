"""Geometric goals and subgoals.

A goal-conditioned value function trains on three kinds of goal: the present state, a later state of
the same episode at a geometric distance, and any state. A hierarchical policy also has a subgoal 25
steps on.
"""

import numpy as np

from shmreplay import At, Later, Server, Spec, Table, Transitions

table = Table(
    "maze",
    max_size=100_000,
    signature={"observation": Spec((2,), "float32"), "action": Spec((2,), "float32")},
    items=Transitions(future=[""]),
)
random = np.random.default_rng(0)

with Server([table]) as server, server.attach("maze") as maze, maze.stream() as stream:
    for _ in range(20):
        states = random.normal(size=(201, 2)).cumsum(0)
        stream.extend(
            states[:-1],
            np.diff(states, axis=0),
            np.zeros(200),
            states[1:],
            terminated=np.zeros(200, bool),
            truncated=np.arange(200) == 199,
        )

    steps = maze.view(
        {
            "now": "observation",
            "action": "action",
            "next": "next_observation",
            "later": Later("observation", discount=0.99),
            "subgoal": At("observation", 25),
        }
    )
    anywhere = maze.view("observation")

    data = steps.sample(1024).data
    kind = random.choice(3, (1024, 1), p=[0.2, 0.5, 0.3])
    goal = np.choose(kind, [data["now"], data["later"].value, anywhere.sample(1024).data])
    reward = np.where(kind[:, 0] == 0, 0.0, -1.0)
    assert goal.shape == (1024, 2) and data["later"].offset.min() >= 1
