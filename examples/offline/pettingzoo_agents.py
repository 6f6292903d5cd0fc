"""Records PettingZoo agents that come and go.

Call `record` with a `ParallelEnv` whose agents share their spaces. Each possible agent is one
environment of a vector stream, and `where` picks those that moved or arrived.

Agents with other spaces go into a table of their own.
"""

import numpy as np

from shmreplay import Server, Table, Transitions


def record(env):
    """Plays three games at random, and returns the server and a handle of their steps."""
    agents = env.possible_agents
    observation_space, action_space = env.observation_space(agents[0]), env.action_space(agents[0])
    table = Table(
        "agents",
        max_size=10_000,
        signature={"observation": observation_space, "action": action_space},
        items=Transitions(),
    )
    server = Server([table])
    replay = server.attach("agents")

    def batch(by_agent):
        blank = np.zeros_like(next(iter(by_agent.values())))
        return np.array([by_agent.get(agent, blank) for agent in agents])

    def among(some):
        return np.array([agent in some for agent in agents])

    with replay.stream(len(agents), autoreset="disabled") as stream:
        for _ in range(3):
            observations, _ = env.reset()
            stream.start(batch(observations), where=among(env.agents))
            while env.agents:
                actions = {agent: env.action_space(agent).sample() for agent in env.agents}
                observations, rewards, terminated, truncated, _ = env.step(actions)
                moves = map(batch, (actions, rewards, observations, terminated, truncated))
                stream.step(*moves, where=among(actions))
                stream.start(batch(observations), where=among(env.agents) & ~among(actions))
    return server, replay
