"""Loads a LeRobot file as action chunks.

A Parquet file has a row for each frame, and `episode_index` tells the episodes apart. With
`tails=True`, every frame starts a chunk of actions, and `mask` shows where one passes the episode's
end.
"""

import numpy as np
import pyarrow.parquet

from shmreplay import Server, Spec, Table, Windows, selectors

frames = pyarrow.parquet.read_table("file-000.parquet")
episode = frames["episode_index"].to_numpy()
columns = {"state": frames["observation.state"], "action": frames["action"]}
steps = {name: np.stack(column.to_numpy()) for name, column in columns.items()}
table = Table(
    "chunks",
    sampler=selectors.WithoutReplacement(),
    max_size=len(frames),
    signature={name: Spec(leaf.shape[1:], "float32") for name, leaf in steps.items()},
    items=Windows(16, pad=True, tails=True),
)
server = Server([table])
replay = server.attach("chunks")
with replay.stream() as stream:
    stream.extend(steps, ends=np.append(episode[1:] != episode[:-1], True))

steps, mask = replay.sample(32).data
state, actions = steps["state"][:, 0], steps["action"]  # for 6 joints, (32, 6) and (32, 16, 6)
