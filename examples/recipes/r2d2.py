"""R2D2: a recurrent agent that learns from overlapping windows.

Overlapping windows share their steps, so each step is stored once. The actor stores its recurrent
state with each step. The learner starts from a window's first state, and spends some steps on
warming it up. Priorities mix a window's largest and mean error.
"""

import copy

import gymnasium
import torch
from torch.nn.functional import pad

from shmreplay import Server, Spec, Table, Windows, rate_limiters, selectors
from shmreplay.integrations.gymnasium import Collector, Decision
from shmreplay.integrations.torch import ReplayDataset

BURN_IN = 2
torch.set_num_threads(1)  # the other cores are the actors'


class Agent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.core, self.head = torch.nn.GRU(4, 16, batch_first=True), torch.nn.Linear(16, 2)

    def unroll(self, observations, state):
        outputs, state = self.core(observations, state[None])
        return self.head(outputs), state[0]

    def reset(self, starting):
        self.state = torch.zeros(1, 16)

    @torch.no_grad()
    def forward(self, observation):
        before = self.state
        q, self.state = self.unroll(torch.tensor(observation)[None, None], before)
        action = q.argmax() if torch.rand(()) > 0.3 else torch.randint(2, ())
        return Decision(action, extras=before[0])


step = {
    "observation": Spec((4,), "float32"),
    "action": Spec((), "int64"),
    "reward": Spec((), "float32"),
    "terminated": Spec((), bool),
    "extras": Spec((16,), "float32"),
}
table = Table(
    "replay",
    sampler=selectors.Prioritized(0.9),
    max_size=10_000,
    rate_limiter=rate_limiters.MinSize(50),
    signature=step,
    items=Windows(12, stride=6, pad=True),
)
agent = Agent()
target, optimizer = copy.deepcopy(agent), torch.optim.Adam(agent.parameters(), 1e-3)

with (
    Server([table]) as server,
    Collector(
        "replay", lambda: gymnasium.make("CartPole-v1"), Agent, weights=agent.state_dict()
    ) as collector,
):
    replay = server.attach("replay")
    batches = iter(ReplayDataset(replay, 16))
    for update in range(30):
        info, (steps, mask) = next(batches)
        observations, first_state = steps["observation"], steps["extras"][:, 0]
        with torch.no_grad():
            warm_state = agent.unroll(observations[:, :BURN_IN], first_state)[1]
            values = target.unroll(observations, first_state)[0].amax(2)
        part = slice(BURN_IN, None)
        q = agent.unroll(observations[:, part], warm_state)[0]
        q = q.gather(2, steps["action"][:, part, None])[..., 0]
        ended = steps["terminated"][:, part]
        future, has_next = (pad(leaf[:, BURN_IN + 1 :], (0, 1)) for leaf in (values, mask))
        known = has_next | ended
        error = known * (steps["reward"][:, part] + 0.997 * ~ended * future - q)

        optimizer.zero_grad()
        (torch.tensor(info.importance_weights(0.6)) @ error.square().sum(1)).backward()
        optimizer.step()
        mean = error.abs().sum(1) / known.sum(1).clamp(min=1)
        replay.update_priorities(info.key, 0.9 * error.abs().amax(1) + 0.1 * mean + 1e-6)
        if update % 10 == 0:
            target.load_state_dict(agent.state_dict())
            collector.update_weights(agent.state_dict())
