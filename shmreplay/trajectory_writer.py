"""Reverb's path to `shmreplay.reverb.trajectory_writer`."""

from shmreplay.reverb.columns import TrajectoryColumn
from shmreplay.reverb.trajectory_writer import TrajectoryWriter

__all__ = ["TrajectoryColumn", "TrajectoryWriter"]
