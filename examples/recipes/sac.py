"""SAC in one process.

Uniform replay with one update for each step. That needs no second process: the loop writes through
a stream. `bootstrap_discount` is 0 only on termination, so Pendulum's time limit is handled
rightly. For several environments at the same ratio, use a `Collector` with `lockstep=True`.
"""

import copy

import gymnasium
import torch
from torch import nn

from shmreplay import Server, Table, Transitions, rate_limiters
from shmreplay.integrations.torch import to_tensors


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, outputs))


def act(observation):
    """An action from -1 to 1, and its log-probability."""
    mean, log_std = actor(observation).chunk(2, -1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
    raw = normal.rsample()
    action = raw.tanh()
    return action, (normal.log_prob(raw) - (1 - action**2 + 1e-6).log()).sum(-1)


def values(networks, observation, action):
    return torch.cat([network(torch.cat([observation, action], -1)) for network in networks], -1)


def soft_value(networks, observation):
    action, log_prob = act(observation)
    return values(networks, observation, action).amin(-1) - 0.2 * log_prob


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), -1, 1)
actor, critics = mlp(3, 2), nn.ModuleList([mlp(4, 1), mlp(4, 1)])
targets = copy.deepcopy(critics).requires_grad_(False)
actor_optimizer, critic_optimizer = (
    torch.optim.Adam(n.parameters(), 3e-4) for n in (actor, critics)
)
table = Table(
    "replay",
    max_size=100_000,
    rate_limiter=rate_limiters.MinSize(200),
    signature={"observation": env.observation_space, "action": env.action_space},
    items=Transitions(discount=0.99),
)

with Server([table]) as server, server.attach("replay") as replay, replay.stream() as stream:
    ended = True
    for _ in range(250):
        if ended:
            observation, _ = env.reset()
            stream.start(observation)
        action = act(torch.tensor(observation))[0].detach().numpy()
        observation, reward, terminated, truncated, _ = env.step(action)
        stream.step(action, reward, observation, terminated, truncated)
        ended = terminated or truncated
        if not table.can_sample(64):
            continue

        data = to_tensors(replay.sample(64).data)
        future = soft_value(targets, data["next_observation"]).detach()
        wanted = data["reward"] + data["bootstrap_discount"] * future
        q = values(critics, data["observation"], data["action"])
        descend(critic_optimizer, (q - wanted[:, None]).square().mean())
        descend(actor_optimizer, -soft_value(critics, data["observation"]).mean())
        for slow, fast in zip(targets.parameters(), critics.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.005)
