"""IMPALA: a queue of unrolls, with a bounded lag.

Each unroll is learned from once, oldest first. An unroll is 20 steps of one episode, padded at the
episode's end. Actors store the probability of each action for V-trace.

A short queue keeps most unrolls fresh, but bounds nothing: a slow actor may finish an unroll long
after it began. So each step records the version of its weights, and the learner expires what is too
old before each batch. An unroll is as old as its oldest step. One that arrives too late is dropped,
and holds up nobody.

The floor holds at the moment of a draw. A batch that was prefetched was drawn under an earlier
floor, so `prefetch` adds to the lag.
"""

import gymnasium
import numpy as np

from shmreplay import Server, Spec, Table, Windows
from shmreplay.integrations.gymnasium import Collector, Decision


def chance_of_right(weights, observation):
    return 1 / (1 + np.exp(-observation @ weights))


class Actor:
    def load_state_dict(self, weights):
        self.weights = weights

    def __call__(self, observation):
        right = chance_of_right(self.weights, observation)
        action = int(np.random.random() < right)
        return Decision(action, extras=right if action else 1 - right)


number, observation = Spec((), "float32"), Spec((4,), "float32")
step = {
    "observation": observation,
    "next_observation": observation,
    "action": Spec((), "int64"),
    "reward": number,
    "terminated": Spec((), bool),
    "extras": number,
    "weights_version": Spec((), "int64"),
}
table = Table.queue(
    "unrolls", 16, signature=step, items=Windows(20, stride=20, pad=True), version="weights_version"
)
policy, critic = np.zeros(4), np.zeros(5)
MOST_LAG = 2

with (
    Server([table]) as server,
    Collector(
        "unrolls",
        lambda: gymnasium.make("CartPole-v1"),
        Actor,
        num_workers=2,
        weights=policy,
        include=["weights_version"],
    ) as collector,
):
    unrolls = server.attach("unrolls")
    for _ in range(40):
        version = collector.weights_version  # after a restart, it goes on from the table's
        unrolls.expire(version - MOST_LAG)
        steps, mask = unrolls.sample(8).data
        assert version - steps["weights_version"][mask].min() <= MOST_LAG
        seen, action, reward = steps["observation"], steps["action"], steps["reward"]
        features = np.dstack([seen, mask])
        value, right = features @ critic, chance_of_right(policy, seen)
        future = np.dstack([steps["next_observation"], mask]) @ critic * ~steps["terminated"]
        rho = mask * np.minimum(1, np.where(action, right, 1 - right) / (steps["extras"] + 1e-8))
        advantage = rho * (reward + 0.99 * future - value)  # the V-trace target less the value
        for t in reversed(range(19)):
            advantage[:, t] += 0.99 * rho[:, t] * advantage[:, t + 1]
        critic += 1e-3 * np.einsum("bt,btf->f", advantage, features)
        policy += 1e-3 * np.einsum("bt,btf->f", advantage * (action - right), seen)
        collector.update_weights(policy)
    print(np.mean([episode.reward for episode in collector.take_episodes()]))
    print(unrolls.info.num_expired, "unrolls were too old")
