"""RLPD: learning from demonstrations and from online steps.

Half of each batch comes from demonstrations, and half from the agent's own steps. `mix` samples the
two tables as one. Here a scripted controller stands in for the person who demonstrates.
"""

import gymnasium
import numpy as np

from shmreplay import Server, Table, Transitions, mix, rate_limiters, selectors
from shmreplay.integrations.gymnasium import Collector


class Actor:
    def load_state_dict(self, q):
        self.q = q

    def __call__(self, observation):
        explores = np.random.random() < 0.1
        return np.random.randint(2) if explores else (self.q @ observation).argmax()


env = gymnasium.make("CartPole-v1")
online = Table(
    "online",
    sampler=selectors.Prioritized(0.6),
    max_size=100_000,
    rate_limiter=rate_limiters.SampleToInsertRatio(8, min_size_to_sample=100, error_buffer=1000),
    signature={"observation": env.observation_space, "action": env.action_space},
    items=Transitions(discount=0.99),
)
demos = online.replace("demos", selectors.Uniform(), rate_limiter=rate_limiters.MinSize(1))
q = np.zeros((2, 4))  # a linear Q-function

with Server([demos, online]) as server:
    with server.attach("demos").stream() as stream:
        observation, _ = env.reset(seed=0)
        stream.start(observation)
        for _ in range(200):
            action = int(observation[2] + observation[3] > 0)
            observation, reward, terminated, truncated, _ = env.step(action)
            stream.step(action, reward, observation, terminated, truncated)

    with Collector("online", lambda: gymnasium.make("CartPole-v1"), Actor, weights=q) as collector:
        both = mix({"demos": 1, "online": 1})
        for _ in range(100):
            info, data = both.sample(64)  # 32 rows of "demos", then 32 of "online"
            now, action, later = data["observation"], data["action"], data["next_observation"]
            future = data["bootstrap_discount"] * (later @ q.T).max(1)
            error = data["reward"] + future - (q[action] * now).sum(1)
            np.add.at(q, action, 1e-3 * (info.importance_weights(0.4) * error)[:, None] * now)
            both.update_priorities(info.key, abs(error) + 1e-6)
            collector.update_weights(q)
        print("error on the demonstrations:", abs(error[both.source(info.key) == 0]).mean())
