"""Experience replay for reinforcement learning, in POSIX shared memory.

`ReplayBuffer` is the short way in. For any other kind of table, declare a `Table`, start a `Server`
with it, and `attach` to it from any process on the machine:

>>> from shmreplay import Server, Spec, Table, attach
>>> with Server([Table.queue("numbers", 100, signature=Spec((), "int64"))]):
...     numbers = attach("numbers")
...     keys = numbers.extend([1, 2, 3])
...     numbers.sample(2).data
array([1, 2])

The other examples in this package take `np` for NumPy, `replay` for the handle that `TableHandle`
shows, `server` for its server, and `client` for the client that `Client` shows.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

# Python that is started in a source checkout finds this folder first, and the compiled core only in
# the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from shmreplay import checkpointers, rate_limiters, selectors, storage
from shmreplay.common import forks, moved_names
from shmreplay.data.jpeg import Jpeg
from shmreplay.data.ragged import Ragged
from shmreplay.data.reads import At, Later
from shmreplay.data.spec import Spec
from shmreplay.errors import (
    CheckpointError,
    DeadlineExceededError,
    OutOfSpaceError,
    ReplayError,
    ReverbError,
    ServerStoppedError,
    SignatureError,
    TableFinishedError,
    TableNotFoundError,
)
from shmreplay.handle.table_handle import TableHandle, attach
from shmreplay.items import Episodes, Transitions, Windows
from shmreplay.replay_buffer import ReplayBuffer
from shmreplay.replay_sample import Goal, Padded, ReplaySample, SampleInfo
from shmreplay.server import Server
from shmreplay.table import Table

# These load at their first use, which spares most processes a third of the import.
if TYPE_CHECKING:
    from shmreplay import item_selectors, reverb_types
    from shmreplay import structured_writer as structured
    from shmreplay.handle.info import TableInfo
    from shmreplay.handle.mix import mix
    from shmreplay.handle.protocol import Handle
    from shmreplay.reverb.client import Client
    from shmreplay.reverb.columns import TrajectoryColumn
    from shmreplay.reverb.pattern_dataset import PatternDataset
    from shmreplay.reverb.sampling_datasets import TimestepDataset, TrajectoryDataset
    from shmreplay.reverb.trajectory_writer import TrajectoryWriter
    from shmreplay.reverb.writer import Writer
else:
    _LATE_NAMES = {
        "Client": "reverb.client",
        "Handle": "handle.protocol",
        "PatternDataset": "reverb.pattern_dataset",
        "TableInfo": "handle.info",
        "TimestepDataset": "reverb.sampling_datasets",
        "TrajectoryColumn": "reverb.columns",
        "TrajectoryDataset": "reverb.sampling_datasets",
        "TrajectoryWriter": "reverb.trajectory_writer",
        "Writer": "reverb.writer",
        "mix": "handle.mix",
    }
    _LATE_MODULES = (
        "client",
        "item_selectors",
        "pattern_dataset",
        "platform",
        "reverb_types",
        "structured_writer",
        "timestep_dataset",
        "trajectory_dataset",
        "trajectory_writer",
    )

    def _load(module: str) -> object:
        with forks.delaying_forks():
            return importlib.import_module(f"{__name__}.{module}")

    def __getattr__(name: str) -> object:
        if name in _LATE_NAMES:
            found = getattr(_load(_LATE_NAMES[name]), name)
        elif name in _LATE_MODULES:
            found = _load(name)
        elif name == "structured":
            found = _load("structured_writer")
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = found
        return found

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


moved_names.install()

__version__ = "0.2.0"

__all__ = [
    "At",
    "CheckpointError",
    "Client",
    "DeadlineExceededError",
    "Episodes",
    "Goal",
    "Handle",
    "Jpeg",
    "Later",
    "OutOfSpaceError",
    "Padded",
    "PatternDataset",
    "Ragged",
    "ReplayBuffer",
    "ReplayError",
    "ReplaySample",
    "ReverbError",
    "SampleInfo",
    "Server",
    "ServerStoppedError",
    "SignatureError",
    "Spec",
    "Table",
    "TableFinishedError",
    "TableHandle",
    "TableInfo",
    "TableNotFoundError",
    "TimestepDataset",
    "TrajectoryColumn",
    "TrajectoryDataset",
    "TrajectoryWriter",
    "Transitions",
    "Windows",
    "Writer",
    "attach",
    "checkpointers",
    "item_selectors",
    "mix",
    "rate_limiters",
    "reverb_types",
    "selectors",
    "storage",
    "structured",
]
