"""Loads a Minari data set, and writes the table back out as another.

The data set must be on your disk. It goes in as 3-step transitions.
"""

import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

from shmreplay import Server, Table, Transitions


def each(function, *nests):
    """Applies the function leaf by leaf, for the values of Dict and Tuple spaces."""
    if isinstance(nests[0], dict):
        return {key: each(function, *(nest[key] for nest in nests)) for key in nests[0]}
    if isinstance(nests[0], tuple):
        return tuple(each(function, *parts) for parts in zip(*nests, strict=True))
    return function(*nests)


dataset = minari.load_dataset("cartpole/random-v0")
table = Table(
    "offline",
    max_size=dataset.total_steps,
    signature={"observation": dataset.observation_space, "action": dataset.action_space},
    items=Transitions(n_step=3),
)
server = Server([table])
replay = server.attach("offline")
with replay.stream() as stream:
    for episode in dataset.iterate_episodes():
        stream.extend(
            each(lambda leaf: leaf[:-1], episode.observations),
            episode.actions,
            episode.rewards,
            each(lambda leaf: leaf[1:], episode.observations),
            episode.terminations,
            episode.truncations,
        )
        stream.end_episode()  # in case its last step has neither flag


def with_last(observations, successors):
    joined = np.concatenate([observations, successors[-1:]])
    return joined.tolist() if joined.dtype == object else joined  # Minari takes text as lists


episodes = [
    EpisodeBuffer(
        observations=each(with_last, run["observations"], run["next_observations"]),
        actions=run["actions"],
        rewards=run["rewards"],
        terminations=run["terminated"],
        truncations=run["truncated"],
    )
    for run in replay.episodes()
]
minari.create_dataset_from_buffers(
    "cartpole/replayed-v0",
    episodes,
    observation_space=dataset.observation_space,
    action_space=dataset.action_space,
)
