"""Hindsight relabelling.

With `future`, each sample brings a goal that was reached later in the same episode. The rewards for
those goals are yours to compute.
"""

import numpy as np

from shmreplay import Server, Spec, Table, Transitions

point = Spec((2,), "float32")
table = Table(
    "goals",
    max_size=10_000,
    signature={"observation": {"achieved_goal": point, "desired_goal": point}, "action": point},
    items=Transitions(future=["achieved_goal"]),
)
server = Server([table])
replay = server.attach("goals")
random = np.random.default_rng(0)


def reward_for(achieved, goal):
    return np.where(np.linalg.norm(achieved - goal, axis=-1) < 0.05, 0.0, -1.0)


with replay.stream() as stream:
    for _ in range(20):
        position, goal = np.zeros(2), random.uniform(5, 6, 2)
        stream.start({"achieved_goal": position, "desired_goal": goal})
        for time in range(10):
            action = random.uniform(-0.5, 0.5, 2)
            position = position + action
            observation = {"achieved_goal": position, "desired_goal": goal}
            stream.step(action, reward_for(position, goal), observation, False, time == 9)

data = replay.sample(256).data
relabelled = random.random(256) < 0.8
goals = np.where(
    relabelled[:, None],
    data["future_observation"]["achieved_goal"],
    data["observation"]["desired_goal"],
)
data["observation"]["desired_goal"] = data["next_observation"]["desired_goal"] = goals
data["reward"] = reward_for(data["next_observation"]["achieved_goal"], goals)
