"""Loads a D4RL file as transitions.

Such a file has a row for each step, with `terminals` and often `timeouts` at the ends of episodes.
A file without `timeouts` needs the environment's time limit, which is `env.spec.max_episode_steps`.

Some files start a new episode with neither flag. `breaks="truncate"` ends an episode wherever a
successor is not the next row's observation. Without it, such a row is an error.
"""

import h5py
import numpy as np

from shmreplay import Server, Spec, Table, Transitions

TIME_LIMIT = 1000

with h5py.File("hopper.hdf5") as file:
    observations, actions = file["observations"][:], file["actions"][:]
    rewards = file["rewards"][:].ravel()
    terminated = file["terminals"][:].ravel() != 0
    truncated = file["timeouts"][:].ravel() != 0 if "timeouts" in file else None
    successors = file["next_observations"][:] if "next_observations" in file else None

if truncated is None:
    # Count the steps since the last terminal one. With successors, their breaks show the ends.
    row = np.arange(len(rewards))
    began = np.maximum.accumulate(np.where(np.append(True, terminated[:-1]), row, 0))
    truncated = ((row - began + 1) % TIME_LIMIT == 0) & (successors is None)

known = None
if successors is None:
    # The next row has the successor, except at an episode's end. A terminal step needs none.
    # A step that timed out does, so it is left out, and the step before it ends the episode.
    successors = np.roll(observations, -1, axis=0)
    successors[terminated] = observations[terminated]
    truncated[-1] = True
    known = terminated | ~truncated
    truncated = np.roll(~known, -1)

table = Table(
    "offline",
    max_size=len(rewards),
    signature={
        "observation": Spec(observations.shape[1:], "float32"),
        "action": Spec(actions.shape[1:], "float32"),
    },
    items=Transitions(),
)
server = Server([table])
replay = server.attach("offline")
with replay.stream() as stream:
    stream.extend(
        observations,
        actions,
        rewards,
        successors,
        terminated,
        truncated,
        where=known,
        breaks="truncate",
    )
