"""Experience replay for reinforcement learning, in POSIX shared memory."""

import pkgutil

# Python that is started in a source checkout finds this folder first, and the compiled core only in
# the installed copy.
__path__ = pkgutil.extend_path(__path__, __name__)

from shmreplay import checkpointers, item_selectors, rate_limiters, reverb_types, selectors, storage
from shmreplay import structured_writer as structured
from shmreplay.client import Client, Writer
from shmreplay.compat.sampling_datasets import TimestepDataset, TrajectoryDataset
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
from shmreplay.handle import TableHandle, attach
from shmreplay.items import Episodes, Transitions, Windows
from shmreplay.pattern_dataset import PatternDataset
from shmreplay.replay_sample import Padded, ReplaySample, SampleInfo
from shmreplay.server import Server
from shmreplay.storage.ragged import Ragged
from shmreplay.storage.spec import Spec
from shmreplay.table import Table
from shmreplay.table_info import TableInfo
from shmreplay.trajectory_writer import TrajectoryColumn, TrajectoryWriter

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Client",
    "DeadlineExceededError",
    "Episodes",
    "OutOfSpaceError",
    "Padded",
    "PatternDataset",
    "Ragged",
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
    "rate_limiters",
    "reverb_types",
    "selectors",
    "storage",
    "structured",
]
