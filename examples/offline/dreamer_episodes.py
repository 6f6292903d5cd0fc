"""Loads DreamerV3's episodes as windows.

An `.npz` file has an array for each field. It holds one episode, or a chunk of a longer run. A
chunk's name has four parts and ends with its length; the arrays of older releases have unwritten
rows beyond that.

No window crosses from one episode or file into the next. To go on with a run's own replay, in which
they do, use `shmreplay.integrations.dreamer`.
"""

from pathlib import Path

import numpy as np

from shmreplay import Server, Spec, Table, Windows

step = {
    "image": Spec((64, 64, 3), "uint8"),
    "action": Spec((6,), "float32"),
    "reward": Spec((), "float32"),
    "is_first": Spec((), "bool"),
    "is_terminal": Spec((), "bool"),
}
table = Table(
    "offline",
    max_size=10_000,
    signature=step,
    items=Windows(64, pad=True),
)
server = Server([table])
replay = server.attach("offline")
with replay.stream() as stream:
    for path in sorted(Path("episodes").glob("*.npz")):
        parts = path.stem.split("-")
        rows = slice(int(parts[3]) if len(parts) == 4 else None)
        with np.load(path) as file:
            steps = {name: file[name][rows].reshape(-1, *step[name].shape) for name in step}
        stream.extend(steps, ends=np.append(steps["is_first"][1:] != 0, True))
