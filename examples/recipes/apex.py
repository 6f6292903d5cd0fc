"""Ape-X: prioritized replay, filled by actor processes.

Actors with different exploration rates write 3-step transitions. The learner samples by priority
and corrects for it with importance weights. The limiter holds sampling near 8 draws for each
insert. New items get the table's highest priority; actors that compute their own pass it to
`stream.step`.
"""

from functools import partial

import gymnasium
import numpy as np

from shmreplay import Server, Table, Transitions, rate_limiters, selectors
from shmreplay.integrations.gymnasium import Collector


class Actor:
    def __init__(self, epsilon):
        self.epsilon = epsilon

    def load_state_dict(self, q):
        self.q = q

    def __call__(self, observation):
        explores = np.random.random() < self.epsilon
        return np.random.randint(2) if explores else (self.q @ observation).argmax()


make_env = partial(gymnasium.make, "CartPole-v1")
env = make_env()
table = Table(
    "replay",
    sampler=selectors.Prioritized(0.6),
    max_size=100_000,
    rate_limiter=rate_limiters.SampleToInsertRatio(8, min_size_to_sample=500, error_buffer=1000),
    signature={"observation": env.observation_space, "action": env.action_space},
    items=Transitions(n_step=3, discount=0.99),
)
q = np.zeros((2, 4))  # a linear Q-function
actors = [partial(Actor, epsilon) for epsilon in (0.4, 0.01)]

with Server([table]) as server, Collector("replay", make_env, actors, weights=q) as collector:
    replay = server.attach("replay")
    for update in range(300):
        if update % 50 == 0:
            target_q = q.copy()
            collector.update_weights(q)
        info, data = replay.sample(64)
        now, action, later = data["observation"], data["action"], data["next_observation"]
        future = (target_q[(later @ q.T).argmax(1)] * later).sum(1)  # double Q-learning
        error = data["reward"] + data["bootstrap_discount"] * future - (q[action] * now).sum(1)
        np.add.at(q, action, 1e-3 * (info.importance_weights(0.4) * error)[:, None] * now)
        replay.update_priorities(info.key, abs(error) + 1e-6)
    print(collector.steps, "steps")
